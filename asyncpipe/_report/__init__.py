"""Seeing inside a pass: `explain()` and the trace. Both only read what the engine and the tuner have recorded.

Read `explain` first. It has `bottleneck` ask the tuner's model which stage holds the pass back, and `advice` and
`caching` say what to do about it. `render` holds the result as plain data and shows it as text or HTML, and `report`
is its public face. `trace` writes the file for `with_options(trace=...)`.
"""
