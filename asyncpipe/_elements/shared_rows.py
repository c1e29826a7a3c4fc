"""SHIM"""

from asyncpipe._elements.collate import claim_shared_batch as assembled
from asyncpipe._elements.collate import register_shared_block as offer

__all__ = ["assembled", "offer"]
