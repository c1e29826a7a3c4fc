"""The folder of a table, as Spark, Hive or pyarrow writes it: its files, and the columns in their paths. Blocks."""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

from asyncpipe._formats.reader import listed
from asyncpipe._io.listing import beneath, expand, look_up
from asyncpipe._io.names import File, UrlParts, is_http, is_url
from asyncpipe._io.storage import Storage

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # as a writer spells one, so "01234" was text


def files(patterns: Sequence[str], storage: Storage) -> list[list[File] | Exception]:
    """For each of `patterns`, the files of the table if it names a folder, and else what it stands for anywhere."""
    unsure = [pattern for pattern in patterns if is_url(pattern) and not is_http(pattern) and "*" not in pattern]
    known: set[str] = set()
    with contextlib.suppress(OSError):  # then each is asked about by itself, and fails in its turn
        known = {file.path for file in look_up(unsure, storage) if file is not None}
    return [listed(partial(_files, pattern in known), pattern, storage) for pattern in patterns]


def _files(is_file: bool, pattern: str, storage: Storage) -> list[File]:
    # A web server is asked for an index only if the URL says that it is a folder.
    if is_file or "*" in pattern or (is_http(pattern) and not UrlParts.of(pattern).path.endswith("/")):
        return expand(pattern, storage)
    try:
        found = beneath(pattern, storage, lambda name: not name.startswith(("_", ".")))
    except PermissionError:
        if not is_url(pattern) or pattern.endswith("/"):
            raise
        found = []  # it may be a file or a range of names, in a bucket that cannot be listed
    return _with_partitions(found) or expand(pattern, storage)


def _is_integer(value: str | None) -> bool:
    return value is None or _INTEGER.fullmatch(value) is not None


def _with_partitions(found: list[tuple[File, list[str]]]) -> list[File]:
    """Every file gets every column. One whose values are all integers has ints, and any other has text."""
    pairs = [[name.partition("=")[::2] for name in way if "=" in name[1:]] for _, way in found]
    places = [{unquote(key): None if value == _NULL else unquote(value) for key, value in own} for own in pairs]
    keys = dict.fromkeys(key for place in places for key in place)
    texts = {key for place in places for key, value in place.items() if not _is_integer(value)}

    def typed(key: str, value: str | None) -> Any:
        return value if value is None or key in texts else int(value)

    return [
        file._replace(partition=tuple((key, typed(key, place.get(key))) for key in keys))
        for (file, _), place in zip(found, places, strict=True)
    ]
