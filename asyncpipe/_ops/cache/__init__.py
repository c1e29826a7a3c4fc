"""`cache`: one stage, over a store in memory or in a folder."""

from asyncpipe._ops.cache.node import Cache

__all__ = ["Cache"]
