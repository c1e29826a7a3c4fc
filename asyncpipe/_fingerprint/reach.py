"""SHIM"""

from asyncpipe._fingerprint.mutations import Mutations as Scratch
from asyncpipe._fingerprint.resolve import is_iterator as is_iterator

__all__ = ["Scratch", "is_iterator"]
