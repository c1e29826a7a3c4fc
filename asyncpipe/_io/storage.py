"""Finding and opening files, local or remote: `Storage`, and the functions that turn patterns into files.

A pattern may hold wildcards (`*`, `?`, `[ab]`, `**`) and braces (`{a,b}`, `{00..99}`). A name that exists is never
taken for a pattern, so `data [old]/*.txt` works; much of this module finds out which part of a pattern exists.
Everything here blocks, runs on a worker thread, and raises `ReadCancelled` soon after the storage's token is set.
"""

import errno
import glob
import itertools
import math
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol
from urllib.parse import unquote

from asyncpipe._io.byte_reader import CancelToken, LocalFile, OpenFile
from asyncpipe._io.paths import (
    Entry,
    EntryKind,
    File,
    LocalTree,
    Tree,
    UrlParts,
    is_http,
    is_not_hidden,
    is_s3,
    is_url,
    match_files,
    redact,
)
from asyncpipe._io.remote.ranges import RemoteFile
from asyncpipe._io.session import SessionLike
from asyncpipe._util.extras import require

_FILE_URL = re.compile(r"(?P<scheme>(?:file|local)://)(?P<path>.*)", re.DOTALL)
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_RANGE = re.compile(r"(\d+)\.\.(\d+)")
_MAX_NAMES = 10_000_000  # A longer range is probably a typing mistake, and its names would take gigabytes.


class RemoteStore(Protocol):
    """One kind of remote storage. Its methods block, retry transient failures, and raise no credentials."""

    def open(self, url: str, expected: File | None = None) -> RemoteFile:
        """Given what `look_up` has said, it raises `DataError` rather than give bytes of another version."""

    def upload(self, data: bytes, url: str) -> None:
        """Make `data` the contents of `url`."""

    def tree(self, url: str) -> Tree:
        """The folders of the storage that `url` is in."""

    def look_up(self, urls: Sequence[str]) -> list[File | None]:
        """A description of each URL, or None for one that is not a file."""


class Storage:
    """One stage's access to files during one pass. It is immutable, and its methods block on a worker thread.

    A relative path starts at the working folder that the pass began in, even if the program has changed it since.
    `options` are the user's `storage_options`.
    """

    def __init__(self, session: SessionLike, options: Mapping[str, Any], cancel_token: CancelToken) -> None:
        self.session = session
        self.options = options
        self.cancel_token = cancel_token

    def absolute(self, path: str) -> str:
        """A form of the path or URL that does not depend on the working folder."""
        file_url = _FILE_URL.fullmatch(path)
        if file_url and not file_url["path"].startswith(("/", "~")):
            return file_url["scheme"] + os.path.join(self.session.folder, file_url["path"].removeprefix("./"))
        return path if is_url(path) else os.path.join(self.session.folder, path)

    def open(self, path: str) -> OpenFile:
        return self.open_remote(path) if is_url(path) else LocalFile(self.absolute(path))

    def open_remote(self, url: str, expected: File | None = None) -> RemoteFile:
        """As `RemoteStore.open`, through the `download_dir` if there is one."""
        store = self.remote_store(url)
        url = self.absolute(url)
        if self.session.options.download_dir is None or _FILE_URL.fullmatch(url):
            return store.open(url, expected)
        from asyncpipe._io.remote.cached import open_cached

        file = expected or store.look_up([url])[0]
        if file is None:  # Reading it gives the right error.
            return store.open(url)
        return open_cached(file._replace(path=url), store.open(url, file), self.session)

    def look_up_local(self, path: str) -> File | None:
        """A description of a local file. None for a folder, or on any error, which opening the path then reports."""
        self.cancel_token.check()
        try:
            status = os.stat(self.absolute(path))
        except OSError:
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        return File(path, size, str(status.st_mtime_ns))

    def remote_store(self, url: str) -> RemoteStore:
        """The store for `url`'s scheme. Each is imported on first use, because it needs optional packages."""
        if is_http(url):
            for module in ("fsspec", "aiohttp"):
                require(module, "reading over HTTP", "fsspec", "aiohttp")
            from asyncpipe._io.remote.http import HttpClient
            from asyncpipe._io.remote.streaming import StreamingStore

            return StreamingStore(HttpClient, self.session, self.options, self.cancel_token)
        if is_s3(url):
            require("s3fs", "reading from S3")
            from asyncpipe._io.remote.s3 import S3Client
            from asyncpipe._io.remote.streaming import StreamingStore

            return StreamingStore(S3Client, self.session, self.options, self.cancel_token)
        require("fsspec", "reading a URL")
        from asyncpipe._io.remote.generic import GenericStore

        return GenericStore(self.options, self.cancel_token)


def expand(pattern: str, storage: Storage) -> list[File]:
    """The files that `pattern` stands for. Braces expand in the order written, and each wildcard's matches are sorted.

    A literal name stands for itself whether or not it exists, and so does a broken link, so that the error comes when
    its turn comes to be opened. A pattern that matches nothing raises `FileNotFoundError` here.
    """
    if not is_url(pattern):
        files = _expand_local(pattern, storage)
    elif file_url := _FILE_URL.fullmatch(pattern):
        files = _expand_file_url(file_url["scheme"], file_url["path"], storage)
    else:
        files = _expand_remote(pattern, storage)
    if not files:
        raise _no_match_error(pattern, storage)
    return files


def list_existing(patterns: Sequence[str], storage: Storage) -> list[File]:
    """The files of all `patterns`, sorted and without repeats. Unlike `expand`, it raises if one does not exist."""
    checked = storage.cancel_token.checked
    files = {file.path: file for pattern in patterns for file in checked(expand(pattern, storage))}
    unverified = [path for path, file in files.items() if file.size is None]
    for path, file in checked(zip(unverified, look_up(unverified, storage), strict=True)):
        if file is None:
            raise not_a_file_error(path, storage) or _no_match_error(path, storage)
        files[path] = file
    return sorted(files.values())


def look_up(paths: Sequence[str], storage: Storage) -> list[File | None]:
    """A description of each path, or None for one that is not a file. Each store gets all of its URLs at once."""
    checked = storage.cancel_token.checked
    found = {path: storage.look_up_local(path) for path in checked(paths) if not is_url(path)}
    for _, same_scheme in itertools.groupby(
        sorted(filter(is_url, checked(paths))), lambda url: url.partition("://")[0]
    ):
        urls = list(checked(same_scheme))
        files = storage.remote_store(urls[0]).look_up([storage.absolute(url) for url in checked(urls)])
        for url, file in checked(zip(urls, files, strict=True)):
            found[url] = None if file is None else file._replace(path=url)
    return [found[path] for path in paths]


def list_recursively(folder: str, storage: Storage, is_visible: Callable[[str], bool]) -> list[tuple[File, list[str]]]:
    """The files with visible names at any depth of `folder`, each with the names of the subfolders that lead to it.

    The list is empty if `folder` is not a folder.
    """
    checked = storage.cancel_token.checked
    if file_url := _FILE_URL.fullmatch(folder):
        found = list_recursively(file_url["path"], storage, is_visible)
        if not found:
            found = list_recursively(unquote(file_url["path"]), storage, is_visible)
        return [(_as_file_url(file_url["scheme"], file, storage), subfolders) for file, subfolders in checked(found)]
    if not is_url(folder):
        root = os.path.join(_expand_home(folder, storage), "")
        files = _match_local(root, ["**"], storage, is_visible)
        return [(file, file.path[len(root) :].split(os.sep)[:-1]) for file in checked(files)]
    url = UrlParts.of(folder)
    tree = storage.remote_store(folder).tree(folder)
    root = (url.start + url.path).removesuffix("/") + "/"
    found = []
    for entry in checked(match_files(tree, root, ["**"], is_visible)):
        subfolders = [tree.unescape(name) for name in entry.path[len(root) :].split("/")[:-1]]
        found.append((_remote_file(url, entry), subfolders))
    return found


def not_a_file_error(path: str, storage: Storage) -> OSError | None:
    """A more helpful error than the system's if `path` is a local folder or a broken link, and otherwise None."""
    local_path = storage.absolute(path)
    if file_url := _FILE_URL.fullmatch(local_path):
        local_path = file_url["path"]
    elif is_url(path):
        return None
    if os.path.isdir(local_path):
        advice = f"This is a folder; for the files in it, use a pattern such as {os.path.join(path, '*')!r}"
        return IsADirectoryError(errno.EISDIR, advice, path)
    if os.path.islink(local_path) and not os.path.exists(local_path):
        target = os.readlink(local_path)
        problem = f"This link leads to {target!r}, which cannot be reached; mend the link, or remove it"
        return FileNotFoundError(errno.ENOENT, problem, path)
    return None


def _no_match_error(pattern: str, storage: Storage) -> FileNotFoundError:
    where = "" if is_url(pattern) or os.path.isabs(pattern) else f" under {storage.session.folder}"
    return FileNotFoundError(errno.ENOENT, f"No file{where} matches", redact(pattern))


# Local patterns


def _expand_local(pattern: str, storage: Storage, scheme: str = "") -> list[File]:
    """Expand a local pattern, into URLs if there is a `scheme`."""

    def literal(path: str) -> File:
        # Saved states record sizes, and for every kind of URL they have only those of what a wildcard matched.
        if scheme:
            return File(scheme + path)
        return storage.look_up_local(path) or File(path)

    if storage.look_up_local(pattern):
        return [literal(pattern)]
    folder, rest = _split_existing(_expand_home(pattern, storage), storage)
    files: list[File] = []
    for alternative in _expand_braces(rest, storage.cancel_token):
        path = os.path.join(folder, alternative) if alternative else folder
        root, remainder = _split_existing(path, storage)
        if not glob.has_magic(remainder):
            files.append(literal(path))
        elif root and not os.path.exists(storage.absolute(root)):  # The root is a broken link.
            files.append(literal(root))
        else:
            matches = _match_local(os.path.join(root, ""), remainder.split(os.sep), storage, is_not_hidden)
            files += (
                _as_file_url(scheme, file, storage) if scheme else file
                for file in storage.cancel_token.checked(matches)
            )
    return files


def _expand_file_url(scheme: str, path: str, storage: Storage) -> list[File]:
    """Expand a `file://` URL. Percent escapes, as `Path.as_uri` writes them, are undone unless real names have them."""
    files = _expand_local(path, storage, scheme)
    if "%" in path and not any(storage.look_up_local(file.path.removeprefix(scheme)) for file in files):
        return _expand_local(unquote(path), storage, scheme)
    return files


def _as_file_url(scheme: str, file: File, storage: Storage) -> File:
    return File(storage.absolute(scheme + file.path), file.size)


def _expand_home(pattern: str, storage: Storage) -> str:
    """Expand a leading `~`, unless something really has that name."""
    return pattern if os.path.lexists(storage.absolute(pattern)) else os.path.expanduser(pattern)


def _match_local(root: str, components: list[str], storage: Storage, is_visible: Callable[[str], bool]) -> list[File]:
    tree = LocalTree(storage.session.folder, storage.cancel_token)
    entries = match_files(tree, root, components, is_visible)
    return [storage.look_up_local(entry.path) or File(entry.path) for entry in entries]


def _split_existing(pattern: str, storage: Storage) -> tuple[str, str]:
    """Split `pattern` into its longest leading path that exists, and so is literal, and the rest."""
    head = pattern
    removed = []
    while head and not os.path.lexists(storage.absolute(head)):
        parent, name = os.path.split(head)
        if parent == head:
            break
        head = parent
        removed.append(name)
    return head, os.path.join("", *reversed(removed))


# Remote patterns


def _expand_remote(pattern: str, storage: Storage) -> list[File]:
    url = UrlParts.of(pattern)
    has_braces = _BRACES.search(pattern) is not None
    if not has_braces and not glob.has_magic(url.path):
        return [File(pattern)]
    # Many web servers answer any URL, so an answer there does not show that stars or braces are part of a name.
    may_be_literal = not (is_http(pattern) and (has_braces or "*" in url.path))
    if may_be_literal and _existing_urls([pattern], storage):
        return [File(pattern)]

    names = _expand_remote_braces(url, storage)
    globs: dict[str, UrlParts] = {}
    for name in storage.cancel_token.checked(names):
        parts = UrlParts.of(name)
        if glob.has_magic(parts.path):
            globs[name] = parts
    # A name with only brackets or question marks may be a file's own. The whole pattern has been looked up above.
    candidates = [name for name, parts in globs.items() if "*" not in parts.path and name != pattern]
    literals = _existing_urls(candidates, storage)
    files: list[File] = []
    for name in storage.cancel_token.checked(names):
        # An HTTP URL with a query names one resource, and has no index page to match against.
        if name not in globs or name in literals or (is_http(name) and globs[name].end):
            files.append(File(name))
        else:
            files += _match_remote(globs[name], storage)
    return files


def _expand_remote_braces(url: UrlParts, storage: Storage) -> list[str]:
    """Expand the braces of a URL, except those in the name of a folder that exists. Over HTTP, all are expanded."""
    pattern = "".join(url)
    literal_start = ""
    has_braces_in_folder = _BRACES.search(url.path.rpartition("/")[0])
    can_be_listed = not is_http(pattern) and not _BRACES.search(url.start)
    if has_braces_in_folder and can_be_listed and (folder := _literal_folder(url, storage)):
        literal_start = url.start + folder
    return [literal_start + rest for rest in _expand_braces(pattern[len(literal_start) :], storage.cancel_token)]


def _existing_urls(urls: list[str], storage: Storage) -> set[str]:
    """Those of `urls` that are the literal names of files."""
    try:
        return {file.path for file in look_up(urls, storage) if file is not None}
    except PermissionError:  # S3 answers "denied" for a missing name to a user who may not list the bucket.
        return set()


def _match_remote(url: UrlParts, storage: Storage) -> list[File]:
    folder = _literal_folder(url, storage)
    components = url.path[len(folder) :].split("/")
    while len(components) > 1 and not glob.has_magic(components[0]):
        folder += components.pop(0) + "/"
    tree = storage.remote_store(url.start).tree("".join(url))
    entries = match_files(tree, url.start + folder, components)
    return [_remote_file(url, entry) for entry in storage.cancel_token.checked(entries)]


def _literal_folder(url: UrlParts, storage: Storage) -> str:
    """The URL's path up to its last folder that looks like a pattern but exists ("data [old]/"); "" if none does."""
    tree = storage.remote_store(url.start).tree("".join(url))
    literal = ""
    parent = ""
    for name in url.path.split("/")[:-1]:
        if "*" in name:
            break
        if glob.has_magic(name) or _BRACES.search(name):
            try:
                entries = tree.find_name([url.start + parent], name, must_exist=True)
            except PermissionError:  # Braces have to work for a user who may not list.
                break
            if not any(entry.kind is EntryKind.FOLDER for entry in entries):
                break
            literal = f"{parent}{name}/"
        parent += f"{name}/"
    return literal


def _remote_file(pattern: UrlParts, entry: Entry) -> File:
    return File(entry.path + pattern.end, entry.size, entry.version)


# Braces


def _expand_braces(pattern: str, cancel_token: CancelToken) -> Iterator[str]:
    """Expand braces as a shell does.

    >>> list(_expand_braces("{a,b}-{09..10}", CancelToken()))
    ['a-09', 'a-10', 'b-09', 'b-10']
    """
    pieces = _BRACES.split(pattern)  # Literal text alternates with the contents of braces.
    bodies = pieces[1::2]
    if math.prod(map(_count_choices, bodies)) > _MAX_NAMES:
        raise ValueError(
            f"{redact(pattern)!r} stands for more than {_MAX_NAMES:,} names; use a glob, or a shorter range"
        )
    choices = [[piece] for piece in pieces]
    choices[1::2] = (list(cancel_token.checked(_brace_choices(body))) for body in bodies)
    return cancel_token.checked(map("".join, itertools.product(*choices)))


def _count_choices(body: str) -> int:
    ends = _RANGE.fullmatch(body)
    return body.count(",") + 1 if ends is None else abs(int(ends[2]) - int(ends[1])) + 1


def _brace_choices(body: str) -> Iterable[str]:
    """What the contents of one pair of braces stand for. A leading zero pads the numbers of a range."""
    ends = _RANGE.fullmatch(body)
    if ends is None:
        return body.split(",")
    first, last = ends.groups()
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 0
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))
