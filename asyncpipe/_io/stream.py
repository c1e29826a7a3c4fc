"""SHIM"""

from asyncpipe._io.byte_reader import Stream as Stream
