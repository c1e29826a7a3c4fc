"""The operators. Each is a node and its stage, in one file, or in one folder if it is large or has close kin.

Read `take` first, then `filter`, which calls a user's function, and `prefetch`, which works ahead. docs/architecture.md
says how to add one. `answers`, `combination`, `ending`, `permutation` and `resharding` hold what several share.
"""
