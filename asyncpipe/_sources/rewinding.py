"""SHIM"""

from asyncpipe._sources.from_iterable.opening import is_one_shot

__all__ = ["is_one_shot"]
