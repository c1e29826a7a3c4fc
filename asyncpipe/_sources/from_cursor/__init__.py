"""`from_cursor`: a source whose rows may come and go between a save and a restore.

The stages downstream know elements only by their positions. So the source logs each element's cursor, and a replay
goes by that log: it skips without asking the source, and finds an element that is still needed by its cursor. A stage
such as `filter` must see even the finished elements again, which may have left. Before one, the log has the values too.

- `stage`: the node and the stage. Read it first.
- `log`: the entries of the log, and the marks.
- `query`: one call of the user's function, and finding logged elements in what it gives.
"""
