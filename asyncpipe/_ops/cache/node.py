"""SHIM"""

from asyncpipe._ops.cache.stage import Cache as Cache
