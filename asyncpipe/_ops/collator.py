"""SHIM"""

from asyncpipe._ops.batch import Collation as Batching

__all__ = ["Batching"]
