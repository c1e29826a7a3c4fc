"""SHIM"""

from asyncpipe._io.compression import Decompressed as Decompressed
