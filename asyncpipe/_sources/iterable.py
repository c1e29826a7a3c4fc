"""SHIM"""

from asyncpipe._sources.from_iterable.opening import is_iterable
from asyncpipe._sources.from_iterable.stage import FromIterable, Returned

__all__ = ["FromIterable", "Returned", "is_iterable"]
