"""SHIM"""

from asyncpipe._formats.scan import Later as Later
from asyncpipe._formats.scan import difference as difference
from asyncpipe._formats.scan import is_summary as is_summary
from asyncpipe._formats.scan import summary as summary
