"""The code that runs in a worker process, and the formats that it shares with the parent.

    boot        the script that a worker starts with
    main        the worker's message loop, and the loop that makes the calls of a chunk
    function    the user's function, as a worker keeps it between passes
    suspension  what a function finds when it comes back after another has had the worker
    ipc         the messages, the socket that carries them, and shared memory
    pickling    the pickler for functions, classes and arrays
    mappings    how a function's mapped files and shared tensors are pickled
    type_hints  how annotations, type aliases and type parameters are pickled
    outcomes    how a call's result or exception is encoded
    exceptions  how an exception is pickled

A worker loads this package without the packages above it, so that it starts quickly. Nothing here may import asyncio,
NumPy, or any other part of asyncpipe than `_util.origins`. Nor may a pickle name a class or a function of this package,
because unpickling the name would import asyncpipe. That is why messages and outcomes are plain tuples, and why the
functions that pickles do name are marked `@portable`.
"""
