"""Digests of values and functions, by which a file cache knows whether its upstream has changed.

A digest must be equal in every process, change when the results might, and not change merely because the pipeline has
run. Data is simply hashed. Functions are the hard part:

>>> from asyncpipe._fingerprint.digest import fingerprints
>>> __name__ = "__main__"  # Only the user's own code is analysed, so this example poses as a script.
>>> config = {"scale": 2, "title": "first try"}
>>> log = []
>>> def scaled(x):
...     log.append(x)
...     return x * config["scale"]
>>> before = fingerprints([scaled])
>>> scaled(21)  # It changes `log` itself, so `log` is left out.
42
>>> config["title"] = "second try"  # It does not read this item.
>>> fingerprints([scaled]) == before
True
>>> config["scale"] = 3
>>> fingerprints([scaled]) == before
False

None of the user's functions is called to find that out. The modules, in the order in which to read them:

1. `instructions` strips a function's bytecode of line numbers, comments and the names of local variables.
2. `bytecode` lists the *paths* that the code reads, assigns and calls: here `log.append` and `config["scale"]`.
3. `resolve` follows a path from the function's globals, closure or known arguments to the live object.
4. `mutations` uses those two to collect what the functions change as they run: here the list `log`.
5. `digest` hashes the instructions and the value at each path that is read, leaving out what is changed. It goes into
   the user's other functions and classes in the same way. An installed library's are known by their names.
6. `mutable_inputs` covers the values that were left out although results depend on them, such as a vocabulary that a
   function both reads and extends. Each counts as it was before this process's passes changed it.

The analysis is a heuristic. Where it cannot tell, it hashes more, which costs at worst a needless rebuild of the cache.

Digests are part of the cache's stored format: a cache's folder is named after them. Any change to what is hashed, or in
which order, makes every user's cache compute again. `stable_names` keeps that from happening when our own code moves.
"""
