"""From patterns to files. Blocks."""

import errno
import glob
import itertools
import math
import os
import re
import stat
from collections.abc import Mapping, Sequence
from typing import Any

from asyncpipe.sources.files.halt import Halt
from asyncpipe.sources.files.names import File, is_http, is_url, shown
from asyncpipe.sources.files.storage import remote_store

_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_RANGE = re.compile(r"(\d+)\.\.(\d+)")
_MAX_NAMES = 10_000_000


def expand(pattern: str, options: Mapping[str, Any], halt: Halt) -> list[File]:
    """The files that `pattern` stands for: each glob's sorted, braces in the order written.

    A plain name stands for itself whether it exists or not, so that opening it raises in its turn. A glob that
    matches nothing raises here.
    """
    files = _expand_url(pattern, options, halt) if is_url(pattern) else _expand_local(pattern, halt)
    if not files:
        raise _no_match(pattern)
    return files


def existing(patterns: Sequence[str], options: Mapping[str, Any], halt: Halt) -> list[File]:
    """The files of all `patterns`, sorted, each once. Raises if one is not there."""
    files = {file.path: file for pattern in patterns for file in expand(pattern, options, halt)}
    unseen = [path for path, file in files.items() if file.size is None]
    for path, file in zip(unseen, look_up(unseen, options, halt), strict=True):
        if file is None:
            raise not_a_file(path)
        files[path] = file
    return sorted(files.values())


def look_up(paths: Sequence[str], options: Mapping[str, Any], halt: Halt) -> list[File | None]:
    """What the storage knows of each path, or `None` if it is no file. Remote ones are asked about side by side."""
    found = {path: _local_file(path) for path in paths if not is_url(path)}
    for _, group in itertools.groupby(sorted(filter(is_url, paths)), lambda url: url.partition("://")[0]):
        urls = list(group)
        found.update(zip(urls, remote_store(urls[0], options, halt).look_up(urls), strict=True))
    return [found[path] for path in paths]


def not_a_file(path: str) -> OSError:
    if not is_url(path) and os.path.isdir(path):
        advice = f"This is a folder; for the files in it, use a pattern such as {os.path.join(path, '*')!r}"
        return IsADirectoryError(errno.EISDIR, advice, path)
    return _no_match(path)


def _no_match(pattern: str) -> FileNotFoundError:
    where = "" if is_url(pattern) or os.path.isabs(pattern) else f" under {os.getcwd()}"
    return FileNotFoundError(errno.ENOENT, f"No file{where} matches", shown(pattern))


def _expand_local(pattern: str, halt: Halt) -> list[File]:
    if file := _local_file(pattern):
        return [file]
    if not os.path.lexists(pattern):
        pattern = os.path.expanduser(pattern)
    folder, rest = _split_existing(pattern)
    files: list[File] = []
    for name in _alternatives(rest):
        halt.check()
        path = os.path.join(folder, name) if name else folder
        inner, wild = _split_existing(path)
        if glob.has_magic(wild):
            matches = sorted(set(glob.iglob(os.path.join(glob.escape(inner), wild), recursive=True)))
            files += filter(None, map(_local_file, matches))
        else:
            files.append(_local_file(path) or File(path))
    return files


def _split_existing(pattern: str) -> tuple[str, str]:
    """The longest start of `pattern` that exists, and so is no pattern ("data [old]"), and the rest."""
    head, parts = pattern, []
    while head and not os.path.lexists(head):
        parent, name = os.path.split(head)
        if parent == head:
            break
        head = parent
        parts.append(name)
    return head, os.path.join("", *reversed(parts))


def _local_file(path: str) -> File | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):
        return None
    return File(path, status.st_size if stat.S_ISREG(status.st_mode) else None, str(status.st_mtime_ns))


def _expand_url(pattern: str, options: Mapping[str, Any], halt: Halt) -> list[File]:
    query = ""
    if is_http(pattern):
        pattern, mark, query = pattern.partition("?")
        query = mark + query
    if not _BRACES.search(pattern + query) and not _is_remote_glob(pattern):
        return [File(pattern + query)]
    store = remote_store(pattern, options, halt)
    # Many web servers answer any URL, so there a pattern's own name says nothing unless it has only brackets.
    if not (is_http(pattern) and ("*" in pattern or _BRACES.search(pattern + query))):
        (file,) = store.look_up([pattern + query])
        if file is not None:
            return [File(file.path)]
    files: list[File] = []
    for url in _alternatives(pattern + query):
        if not query and _is_remote_glob(url):
            hidden_too = url.rpartition("/")[2].startswith(".")
            matches = sorted(store.glob(url))
            files += (file for file in matches if hidden_too or not file.path.rpartition("/")[2].startswith("."))
        else:
            files.append(File(url))
    return files


def _is_remote_glob(url: str) -> bool:
    # The brackets of an IPv6 host are no pattern.
    return glob.has_magic(url.partition("://")[2].partition("/")[2] if is_http(url) else url)


def _alternatives(pattern: str) -> list[str]:
    """Braces spelled out, as a shell does.

    >>> _alternatives("{a,b}-{09..10}")
    ['a-09', 'a-10', 'b-09', 'b-10']
    """
    pieces = _BRACES.split(pattern)
    ranges = [_RANGE.fullmatch(body) for body in pieces[1::2]]
    if math.prod(abs(int(ends[2]) - int(ends[1])) + 1 for ends in ranges if ends) > _MAX_NAMES:
        raise ValueError(
            f"{shown(pattern)!r} stands for more than {_MAX_NAMES:,} names; use a glob, or a shorter range"
        )
    choices = [[piece] for piece in pieces]
    choices[1::2] = [
        _numbers(ends[1], ends[2]) if ends else body.split(",") for body, ends in zip(pieces[1::2], ranges, strict=True)
    ]
    return ["".join(choice) for choice in itertools.product(*choices)]


def _numbers(first: str, last: str) -> list[str]:
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]
