"""From patterns to files. Blocks."""

import errno
import glob
import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from asyncpipe._io.globbing import Entry, Kind, matches, not_hidden
from asyncpipe._io.local import LocalTree
from asyncpipe._io.names import File, UrlParts, is_http, is_url, shown
from asyncpipe._io.storage import FILE_URL, Storage

_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_RANGE = re.compile(r"(\d+)\.\.(\d+)")
_MAX_NAMES = 10_000_000


def expand(pattern: str, storage: Storage) -> list[File]:
    """The files that `pattern` stands for: each glob's sorted, braces in the order written.

    A plain name stands for itself whether it exists or not, so that opening it raises in its turn. So does a broken
    link. A glob that matches nothing raises here.
    """
    if not is_url(pattern):
        files = _expand_local(pattern, storage)
    elif url := FILE_URL.fullmatch(pattern):
        files = _expand_file_url(pattern[: url.start("path")], url["path"], storage)
    else:
        files = _expand_url(pattern, storage)
    if not files:
        raise no_match(pattern, storage)
    return files


def existing(patterns: Sequence[str], storage: Storage) -> list[File]:
    """The files of all `patterns`, sorted, each once. Raises if one is not there."""
    files = {file.path: file for pattern in patterns for file in expand(pattern, storage)}
    unseen = [path for path, file in files.items() if file.size is None]
    for path, file in zip(unseen, look_up(unseen, storage), strict=True):
        if file is None:
            raise not_a_file(path, storage) or no_match(path, storage)
        files[path] = file
    return sorted(files.values())


def look_up(paths: Sequence[str], storage: Storage) -> list[File | None]:
    """What the storage knows of each path, or `None` if it is no file. Remote ones are asked about side by side."""
    found = {path: storage.local_file(path) for path in paths if not is_url(path)}
    for _, group in itertools.groupby(sorted(filter(is_url, paths)), lambda url: url.partition("://")[0]):
        urls = list(group)
        files = storage.store(urls[0]).look_up(list(map(storage.anchored, urls)))
        found.update((url, file and file._replace(path=url)) for url, file in zip(urls, files, strict=True))
    return [found[path] for path in paths]


def beneath(folder: str, storage: Storage, shows: Callable[[str], bool]) -> list[tuple[File, list[str]]]:
    """The files at any depth of a folder, each with the names of the folders on its way. Empty if it is none."""
    if local := FILE_URL.fullmatch(folder):
        found = beneath(local["path"], storage, shows) or beneath(unquote(local["path"]), storage, shows)
        return [(_as_url(folder[: local.start("path")], file, storage), way) for file, way in found]
    if not is_url(folder):
        root = os.path.join(_with_home(folder, storage), "")
        return [(file, file.path[len(root) :].split(os.sep)[:-1]) for file in _local(root, ["**"], storage, shows)]
    url = UrlParts.of(folder)
    tree, root = storage.store(folder).tree(folder), url.start + url.path
    root += "" if root.endswith("/") else "/"
    return [
        (_remote_file(url, entry), [tree.plain(name) for name in entry.path[len(root) :].split("/")[:-1]])
        for entry in matches(tree, root, ["**"], shows)
    ]


def not_a_file(path: str, storage: Storage) -> OSError | None:
    """An error that says more than the system's, if a local `path` is a folder or a broken link."""
    url = FILE_URL.fullmatch(storage.anchored(path))
    if is_url(path) and url is None:
        return None
    local = url["path"] if url else storage.anchored(path)
    if os.path.isdir(local):
        advice = f"This is a folder; for the files in it, use a pattern such as {os.path.join(path, '*')!r}"
        return IsADirectoryError(errno.EISDIR, advice, path)
    if os.path.islink(local) and not os.path.exists(local):
        problem = f"This link leads to {os.readlink(local)!r}, which cannot be reached; mend the link, or remove it"
        return FileNotFoundError(errno.ENOENT, problem, path)
    return None


def no_match(pattern: str, storage: Storage) -> FileNotFoundError:
    where = "" if is_url(pattern) or os.path.isabs(pattern) else f" under {storage.session.folder}"
    return FileNotFoundError(errno.ENOENT, f"No file{where} matches", shown(pattern))


def _with_home(pattern: str, storage: Storage) -> str:
    return pattern if os.path.lexists(storage.anchored(pattern)) else os.path.expanduser(pattern)


def _expand_local(pattern: str, storage: Storage, scheme: str = "") -> list[File]:
    """With a `scheme` it gives URLs. As for any URL, a state then knows the sizes only of what a wildcard matched."""

    def named(path: str) -> File:
        return File(scheme + path) if scheme else storage.local_file(path) or File(path)

    if storage.local_file(pattern):
        return [named(pattern)]
    folder, rest = _split_existing(_with_home(pattern, storage), storage)
    files: list[File] = []
    for name in _alternatives(rest):
        storage.halt.check()
        path = os.path.join(folder, name) if name else folder
        inner, wild = _split_existing(path, storage)
        if not glob.has_magic(wild):
            files.append(named(path))
        elif inner and not os.path.exists(storage.anchored(inner)):  # a broken link
            files.append(named(inner))
        else:
            found = _local(os.path.join(inner, ""), wild.split(os.sep), storage, not_hidden)
            files += (_as_url(scheme, file, storage) if scheme else file for file in found)
    return files


def _expand_file_url(scheme: str, path: str, storage: Storage) -> list[File]:
    """Percent escapes, as from `Path.as_uri`, are undone unless the names have them."""
    files = _expand_local(path, storage, scheme)
    if "%" in path and not any(storage.local_file(file.path.removeprefix(scheme)) for file in files):
        return _expand_local(unquote(path), storage, scheme)
    return files


def _as_url(scheme: str, file: File, storage: Storage) -> File:
    return File(storage.anchored(scheme + file.path), file.size)


def _local(root: str, parts: list[str], storage: Storage, shows: Callable[[str], bool]) -> list[File]:
    entries = matches(LocalTree(storage.session.folder, storage.halt), root, parts, shows)
    return [storage.local_file(entry.path) or File(entry.path) for entry in entries]


def _split_existing(pattern: str, storage: Storage) -> tuple[str, str]:
    """The longest start of `pattern` that exists, and so is no pattern ("data [old]"), and the rest."""
    head, parts = pattern, []
    while head and not os.path.lexists(storage.anchored(head)):
        parent, name = os.path.split(head)
        if parent == head:
            break
        head = parent
        parts.append(name)
    return head, os.path.join("", *reversed(parts))


def _expand_url(pattern: str, storage: Storage) -> list[File]:
    url = UrlParts.of(pattern)
    if not _BRACES.search(pattern) and not glob.has_magic(url.path):
        return [File(pattern)]
    # Many web servers answer any URL, so there a pattern's own name says nothing unless it has only brackets.
    if not (is_http(pattern) and ("*" in url.path or _BRACES.search(pattern))) and _present([pattern], storage):
        return [File(pattern)]
    in_folders = _BRACES.search(url.path.rpartition("/")[0]) and not (is_http(pattern) or _BRACES.search(url.start))
    folder = _existing_folder(url, storage) if in_folders else ""
    head = url.start + folder if folder else ""
    names = [head + rest for rest in _alternatives(pattern[len(head) :])]
    globs = {name: parts for name in names if glob.has_magic((parts := UrlParts.of(name)).path)}
    literal = _present([name for name, parts in globs.items() if "*" not in parts.path and name != pattern], storage)
    files: list[File] = []
    for name in names:
        is_glob = name in globs and name not in literal and not (is_http(name) and globs[name].end)
        files += _glob_url(globs[name], storage) if is_glob else [File(name)]
    return files


def _present(urls: list[str], storage: Storage) -> set[str]:
    """Those of these patterns that are the names of files. S3 denies a missing name to whoever may not list."""
    try:
        return {file.path for file in look_up(urls, storage) if file is not None}
    except PermissionError:
        return set()


def _glob_url(url: UrlParts, storage: Storage) -> list[File]:
    folder = _existing_folder(url, storage)
    parts = url.path[len(folder) :].split("/")
    while len(parts) > 1 and not glob.has_magic(parts[0]):
        folder += parts.pop(0) + "/"
    tree = storage.store(url.start).tree("".join(url))
    return [_remote_file(url, entry) for entry in matches(tree, url.start + folder, parts)]


def _existing_folder(url: UrlParts, storage: Storage) -> str:
    """The path up to the last folder that looks like a pattern, and exists ("data [old]/"). It may be empty."""
    tree = storage.store(url.start).tree("".join(url))
    found = folder = ""
    for name in itertools.takewhile(lambda name: "*" not in name, url.path.split("/")[:-1]):
        if glob.has_magic(name) or _BRACES.search(name):
            try:
                entries = tree.named([url.start + folder], name, last=True)
            except PermissionError:
                break
            if not any(entry.kind is Kind.FOLDER for entry in entries):
                break
            found = f"{folder}{name}/"
        folder += f"{name}/"
    return found


def _remote_file(url: UrlParts, entry: Entry) -> File:
    return File(entry.path + url.end, entry.size, entry.version)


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
