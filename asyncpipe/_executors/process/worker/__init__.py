"""The code that runs in a worker process, and the formats that it shares with the parent.

A worker loads this package without the packages above it, so that it starts quickly. Nothing here may import the rest
of asyncpipe, asyncio or NumPy.
"""
