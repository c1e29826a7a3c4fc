"""SHIM"""

from asyncpipe._ops.map.ordered import Map
from asyncpipe._ops.map.sloppy import SloppyMap as Sloppy

__all__ = ["Map", "Sloppy"]
