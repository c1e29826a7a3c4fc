"""SHIM"""

from asyncpipe._io.paths import File as File
from asyncpipe._io.paths import UrlParts as UrlParts
from asyncpipe._io.paths import is_http as is_http
from asyncpipe._io.paths import is_url as is_url
from asyncpipe._io.paths import scrubbed as scrubbed
from asyncpipe._io.paths import shown as shown
