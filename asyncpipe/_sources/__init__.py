"""Sources: the operators that have no input. Each is a node and its stage.

- `indexed`: `range`, `from_items` and `from_slices`. Their only state is a position, so read this one first.
- `list_files`: the paths that match some patterns.
- `read_files`: the stage behind every `read_*` function. The parsing is in `_formats`, and the storage in `_io`.
- `from_iterable`: a user's sync or async iterable.
- `service_client`: `read_remote`, the elements that a server computes.
"""
