"""SHIM"""

from asyncpipe._ops.map.executor import Settings, checked_settings

__all__ = ["Settings", "checked_settings"]
