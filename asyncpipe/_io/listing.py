"""SHIM"""

from asyncpipe._io.storage import beneath as beneath
from asyncpipe._io.storage import existing as existing
from asyncpipe._io.storage import expand as expand
from asyncpipe._io.storage import look_up as look_up
from asyncpipe._io.storage import not_a_file as not_a_file
