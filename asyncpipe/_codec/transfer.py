"""SHIM"""

from asyncpipe._codec.frames import fill_buffers as fill
from asyncpipe._codec.frames import write_buffers as write

__all__ = ["fill", "write"]
