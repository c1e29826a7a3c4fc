"""SHIM"""

from asyncpipe._io.byte_reader import CancelToken as CancelToken
from asyncpipe._io.byte_reader import ReadCancelled as ReadCancelled
