"""SHIM"""

from asyncpipe._formats.base import Cursor as Cursor
from asyncpipe._formats.base import Format as Format
from asyncpipe._formats.base import Records as Records
from asyncpipe._formats.base import listed as listed
from asyncpipe._formats.scan import ReadOptions as ReadOptions
