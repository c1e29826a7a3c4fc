"""SHIM"""

from asyncpipe._io.byte_reader import LocalFile as LocalFile
