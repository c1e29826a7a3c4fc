"""SHIM"""

from asyncpipe._codec.wire import decode_error as rebuild
from asyncpipe._codec.wire import error_text as text_of

__all__ = ["rebuild", "text_of"]
