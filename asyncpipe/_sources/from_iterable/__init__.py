"""`from_iterable`: any sync or async iterable, or a function that makes one.

The *source* is what the user passed. A pass gets an iterator from it and reads that as a `for` loop would. An error
ends an iterator, so it is the last element. A source is *stateful* if it has `state_dict` and `load_state_dict`.

- `stage`: the nodes and the stage, which tie the rest together. Read it first.
- `opening`: getting the iterator, and refusing one that an earlier pass has used up or a later pass has rewound.
- `feeds`: reading the iterator inline, in a task or on a thread. `pipe` uses these too.
- `snapshots`: copying `state_dict()` for marks, and checking after a restore that the source gives what it gave.
"""
