"""The machinery that every operator is built on. It knows no operator by name. docs/architecture.md explains it.

Read `node` and `stage` first: they are what an operator implements. `port` is how a stage reads its input, `context`
is what else it gets from the engine, and `pipeline` runs the whole tree.
"""
