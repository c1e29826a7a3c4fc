"""SHIM"""

from asyncpipe._ops.interleave.node import Settings, checked_settings

__all__ = ["Settings", "checked_settings"]
