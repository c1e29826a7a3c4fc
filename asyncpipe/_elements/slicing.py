"""SHIM"""

from asyncpipe._elements.collate import collate_rows as batch_of
from asyncpipe._elements.structure import Rows

in_memory = Rows.is_in_memory  # SHIM: write rows.is_in_memory()

__all__ = ["batch_of", "in_memory"]
