"""`cache`: later passes get the elements that the first one stored, in memory or in a folder.

Beside the elements, a cache stores *waypoints*: marks of its upstream. From those, a pass carries on where another was
interrupted, and a saved state resumes even if the stored elements have been deleted or replaced since.

Read the modules in this order:

1. `stage` has the node, and the stage with its three modes.
2. `store` has what the stage asks of a store, and the metadata that is kept with each *segment* of elements.
3. `state` has the stage's mark, and decides whether a restored pass may use what is stored.
4. `memory` and `disk` are the two stores.
5. `folder` and `segments` are the files under `disk`. docs/formats.md describes them.
6. `identity` works out which folder belongs to an upstream, and says what has changed if there is none.
"""
