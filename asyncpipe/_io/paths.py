"""Paths and URLs: taking them apart, showing them without credentials, and matching their wildcards against folders.

Wildcards are matched here, in one way for every kind of storage. The standard library's `glob` and fsspec's would not
do: both take a folder that cannot be listed for an empty one, and they disagree on hidden folders and links.
"""

import abc
import enum
import errno
import fnmatch
import glob
import os
import re
import stat
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import xxhash

from asyncpipe._io.byte_reader import CancelToken

_SCHEME = re.compile(r"(?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")  # fsspec chains filesystems with "::".
# The "user:password@" of a URL. The second branch is for a password with slashes, which it tells from a port number.
_USER_INFO = re.compile(r"(?<=://)([^/\s]*|[^/\s:@\[]*:(?![\d:]*[/\\])[^\s@]*)@")
# These two match a URL up to its query, and then the query. Outside HTTP, a question mark is a wildcard unless "name="
# follows it. White space ends a URL that is inside a message, but not one that stands alone.
_QUERY_IN_MESSAGE = re.compile(r"(https?://[^?\s]*|://[^?\s]*(?=\?[\w.-]+=))\?(\S*)", re.IGNORECASE)
_QUERY_IN_URL = re.compile(r"(https?://[^?]*|://.*?(?=\?[\w.-]+=))\?.*", re.IGNORECASE | re.DOTALL)
_SHORTEST_SECRET = 4  # Blanking out shorter strings would only garble a message.
_PUBLIC_OPTIONS = ("endpoint_url", "region_name")  # These storage options are no secret, and help to explain an error.
# How S3, Google, CloudFront and Azure sign a URL: the parameters that show it, and all those that are part of it.
_SIGNATURES = [
    ({"x-amz-signature"}, re.compile(r"x-amz-.*")),
    ({"x-goog-signature"}, re.compile(r"x-goog-.*")),
    ({"signature", "awsaccesskeyid"}, re.compile(r"signature|awsaccesskeyid|expires|x-amz-security-token")),
    ({"signature", "googleaccessid"}, re.compile(r"signature|googleaccessid|expires")),
    ({"signature", "key-pair-id"}, re.compile(r"signature|key-pair-id|expires|policy")),
    ({"sig", "sv"}, re.compile(r"sig|s[eprtv]|spr|sk[a-z]+")),
]
_WILDCARD = re.compile(r"[*?[]")


class File(NamedTuple):
    """An immutable description of a listed file. What the listing did not tell is None."""

    path: str
    size: int | None = None
    version: str | None = None  # An entity tag, or the time of the last change.
    partition: tuple[tuple[str, Any], ...] = ()  # In a table, the columns that its `key=value` folders stand for.


class UrlParts(NamedTuple):
    """A URL, split around the part that may hold wildcards. Immutable; joining the fields gives the URL.

    >>> UrlParts.of("https://127.0.0.1/a/*.txt?b=c"), UrlParts.of("zip://*.txt::s3://b/a.zip")[1:]
    (UrlParts(start='https://127.0.0.1/', path='a/*.txt', end='?b=c'), ('*.txt', '::s3://b/a.zip'))
    """

    start: str  # The scheme, and also the host and its slash if the URL certainly has a host.
    path: str
    end: str  # A query, or the chained filesystems that this one reads from.

    @classmethod
    def of(cls, url: str) -> "UrlParts":
        after_scheme = url.index("://") + len("://")
        user_info = _USER_INFO.match(url, after_scheme)
        path_start = user_info.end() if user_info else after_scheme
        path_end = url.find("?" if is_http(url) else "::", path_start)
        if path_end < 0:
            path_end = len(url)
        if user_info or is_http(url) or is_s3(url):
            slash = url.find("/", path_start, path_end)
            path_start = path_end if slash < 0 else slash + 1
        return cls(url[:path_start], url[path_start:path_end], url[path_end:])


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


def is_http(path: str) -> bool:
    return path[: len("https://")].lower().startswith(("http://", "https://"))


def is_s3(path: str) -> bool:
    return path.startswith(("s3://", "s3a://"))


def redact(path: str) -> str:
    """`path` without the parts of a URL that may grant access: the user, the password and the query.

    >>> redact("https://ann:secret@127.0.0.1/a.txt?signature=abc")
    'https://127.0.0.1/a.txt'
    >>> [redact(url) for url in ("s3://key:se/cret@bucket/a?.txt?sig=abc", "http://127.0.0.1:80/a@b")]
    ['s3://bucket/a?.txt', 'http://127.0.0.1:80/a@b']
    """
    if not is_url(path):
        return path
    return _QUERY_IN_URL.sub(r"\1", _USER_INFO.sub("", path))


def folder_and_name(path: str) -> tuple[str, str]:
    """What tells a file from all others, in a form that may be stored: it has no credentials, and outlasts a signature.

    >>> folder_and_name("https://ann:secret@127.0.0.1/a/b.txt?X-Amz-Signature=abc")
    ('https://127.0.0.1/a', 'b.txt')
    >>> folder_and_name("https://127.0.0.1/get?st=CA") == folder_and_name("https://127.0.0.1/get?st=NY")
    False
    """
    if not is_url(path):
        return os.path.split(os.path.normpath(path))
    public = redact(path)
    folder, _, name = public.rpartition("/")
    query = _USER_INFO.sub("", path)[len(public) + 1 :]
    parameters = [(part.partition("=")[0].lower(), part) for part in query.split("&") if part]
    for telling, signing in _SIGNATURES if parameters else ():
        if telling.issubset(key for key, _ in parameters):
            parameters = [(key, part) for key, part in parameters if not signing.fullmatch(key)]
    if parameters:
        name += "?" + digest_of_names(*(part for _, part in parameters))
    return folder, name


def digest_of_names(*names: str) -> str:
    """16 hexadecimal digits that stand for `names` in the name of a stored file."""
    return xxhash.xxh3_64_hexdigest("\0".join(names).encode(errors="surrogatepass"))


def redact_message(message: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message about `url`, with its URLs redacted and any secret of `url` or `options` blanked."""
    message = _QUERY_IN_MESSAGE.sub(r"\1", _USER_INFO.sub("", message))
    secrets = list(_secrets_in(options))
    for user_info in _USER_INFO.findall(url):
        secrets += user_info.split(":")
    for _, query in _QUERY_IN_MESSAGE.findall(url):
        secrets += (parameter.rpartition("=")[2] for parameter in query.split("&"))
    # The longest go first, because one secret may contain another.
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "***")
    return message


def _secrets_in(option: object) -> Iterator[str]:
    """Every string, at any depth of a storage option, that might be a credential."""
    if isinstance(option, str):
        yield option
        yield option.rpartition(" ")[2]  # The token of "Bearer token" may appear alone.
    elif isinstance(option, Mapping):
        for key, item in option.items():
            if key not in _PUBLIC_OPTIONS:
                yield from _secrets_in(item)
    elif isinstance(option, list | tuple):
        for item in option:
            yield from _secrets_in(item)


class EntryKind(enum.Enum):
    """What a name in a folder is. A link that works counts as what it leads to."""

    FILE = enum.auto()
    FOLDER = enum.auto()
    BROKEN_LINK = enum.auto()  # It may have led to either.


class Entry(NamedTuple):
    """An immutable description of a name in a folder. What the listing did not tell is None."""

    name: str
    path: str  # The path of a folder ends in a separator.
    kind: EntryKind
    size: int | None = None
    version: str | None = None
    folder_id: Hashable = None  # Equal for all paths to one folder, which reveals a cycle of links.


Listings = dict[str, list[Entry]]  # The entries of folders, by each folder's path.


class Tree(abc.ABC):
    """The folders of one storage, as wildcard matching needs them. Its methods block, on a worker thread.

    They take many folders at once, so that remote storage can list them concurrently. They raise `ReadCancelled`
    soon after `cancel_token` is set, and so does matching.
    """

    def __init__(self, cancel_token: CancelToken) -> None:
        self.cancel_token = cancel_token

    @abc.abstractmethod
    def list_folders(self, folders: Sequence[str], prefix: str, *, recursive: bool) -> Listings:
        """The entries of those of `folders` that exist. A listing that fails raises.

        The other arguments are hints. Names that do not start with `prefix` may be left out. `recursive` says that
        the subfolders will be wanted next, so their listings may be included.
        """

    def find_name(self, folders: Sequence[str], name: str, *, must_exist: bool) -> Iterable[Entry]:
        """The entry with the literal `name` in each folder that has one.

        Unless it `must_exist`, it may be assumed to be a folder. That saves a listing, which may not be permitted.
        """
        if not must_exist:
            return [Entry(name, f"{folder}{name}/", EntryKind.FOLDER) for folder in folders]
        name = self.unescape(name)
        listings = self.list_folders(folders, name, recursive=False)
        return [entry for folder in folders for entry in listings.get(folder, ()) if entry.name == name]

    def folder_id(self, folder: str) -> Hashable:
        """The `Entry.folder_id` of `folder`."""
        return None

    def unescape(self, name: str) -> str:
        """The name that a component of a path stands for."""
        return name

    def matcher(self, pattern: str) -> Callable[[str], object]:
        """A test of whether a name matches one component of a pattern."""
        return re.compile(fnmatch.translate(pattern)).match


class LocalTree(Tree):
    """Local folders, with relative paths starting at `base`. Entries have no size, which would cost a call for each."""

    def __init__(self, base: str, cancel_token: CancelToken) -> None:
        super().__init__(cancel_token)
        self._base = base

    def list_folders(self, folders: Sequence[str], prefix: str, *, recursive: bool) -> Listings:
        listings: Listings = {}
        checked = self.cancel_token.checked
        for folder in checked(folders):
            try:
                with os.scandir(self._absolute(folder)) as found:
                    listings[folder] = [self._scanned_entry(folder, entry) for entry in checked(found)]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                if Path(folder).name != "lost+found":  # Every ext4 disk has this folder, which only root may read.
                    raise
                listings[folder] = []
        return listings

    def find_name(self, folders: Sequence[str], name: str, *, must_exist: bool) -> Iterator[Entry]:
        for folder in self.cancel_token.checked(folders):
            try:
                os.lstat(self._absolute(folder + name))
            except (FileNotFoundError, NotADirectoryError):
                continue
            yield self._stat_entry(folder, name)

    def folder_id(self, folder: str) -> Hashable:
        return self._stat_entry(folder, "").folder_id

    def matcher(self, pattern: str) -> Callable[[str], object]:
        if os.name == "nt":  # Windows ignores the case of names, and so does `fnmatch` there.
            return partial(fnmatch.fnmatch, pat=pattern)
        return super().matcher(pattern)

    def _absolute(self, path: str) -> str:
        return os.path.join(self._base, path) or os.curdir

    def _scanned_entry(self, folder: str, entry: os.DirEntry[str]) -> Entry:
        if entry.is_symlink() or entry.is_dir():
            return self._stat_entry(folder, entry.name)
        return Entry(entry.name, folder + entry.name, EntryKind.FILE)

    def _stat_entry(self, folder: str, name: str) -> Entry:
        path = folder + name
        try:
            status = os.stat(self._absolute(path))
        except OSError:  # The reason is reported when the path is opened.
            return Entry(name, path, EntryKind.BROKEN_LINK)
        if not stat.S_ISDIR(status.st_mode):
            return Entry(name, path, EntryKind.FILE)
        folder_id = (status.st_dev, status.st_ino) if status.st_ino else None  # Some filesystems have no inodes.
        return Entry(name, os.path.join(path, ""), EntryKind.FOLDER, folder_id=folder_id)


def group_by_folder(root: str, objects: Iterable[Entry]) -> Listings:
    """The listings of `root` and its subfolders, made from an object store's flat listing.

    The name of each object is its path from `root`. One that ends in a slash stands for a folder.
    """
    listings: Listings = {root: []}
    for entry in objects:
        *folder_names, file_name = entry.name.split("/")
        escaped_names = entry.path.removeprefix(root).split("/")
        parent = root
        for folder_name, escaped_name in zip(folder_names, escaped_names, strict=False):
            folder = f"{parent}{escaped_name}/"
            if folder not in listings:
                listings[parent].append(Entry(folder_name, folder, EntryKind.FOLDER))
                listings[folder] = []
            parent = folder
        if file_name:
            listings[parent].append(entry._replace(name=file_name))
    return listings


def is_not_hidden(name: str) -> bool:
    return not name.startswith(".")


def match_files(
    tree: Tree, root: str, components: Sequence[str], is_visible: Callable[[str], bool] = is_not_hidden
) -> list[Entry]:
    """The files under the folder `root` that match the `components` of a pattern, sorted by path.

    Broken links are included wherever they might have led to a match, so that reading them raises. A wildcard skips
    names that are not visible, unless its component starts like such a name (".*").
    """
    walker = _Walker(tree, is_visible)
    found: dict[str, Entry] = {}
    folders = [root]
    for depth, component in enumerate(components, 1):
        is_last = depth == len(components)
        if component == "**":
            entries = walker.descendants(folders)
        elif glob.has_magic(component):
            entries = walker.matching(folders, component)
        else:
            entries = list(tree.find_name(folders, component, must_exist=is_last))
        subfolders = []
        for entry in tree.cancel_token.checked(entries):
            if entry.kind is EntryKind.FOLDER:
                subfolders.append(entry.path)
            elif is_last or entry.kind is EntryKind.BROKEN_LINK:
                found[entry.path] = entry
        # "**" also matches no folder at all, so the search goes on in the current folders too.
        folders = list(dict.fromkeys(folders + subfolders)) if component == "**" else subfolders
    return [found[path] for path in tree.cancel_token.checked(sorted(found))]


class _Walker:
    """Lists folders for one call of `match_files`, on its thread.

    It reuses complete listings. A folder that appeared in its parent's listing and then cannot be found is an error,
    since taking it for empty would silently leave files out.
    """

    def __init__(self, tree: Tree, is_visible: Callable[[str], bool]) -> None:
        self._tree = tree
        self._checked = tree.cancel_token.checked
        self._is_visible = is_visible
        self._complete_listings: Listings = {}
        self._seen_folders: set[str] = set()

    def matching(self, folders: list[str], pattern: str) -> list[Entry]:
        """The entries of `folders` whose names match `pattern`."""
        matches = self._tree.matcher(pattern)
        include_hidden = not self._is_visible(pattern)
        literal_prefix = self._tree.unescape(_WILDCARD.split(pattern)[0])
        listings = self._list(folders, literal_prefix, recursive=False)
        entries = self._checked(entry for folder in folders for entry in listings.get(folder, ()))
        return [entry for entry in entries if matches(entry.name) and (include_hidden or self._is_visible(entry.name))]

    def descendants(self, folders: list[str]) -> list[Entry]:
        """The visible entries at any depth of `folders`, level by level. A link to an ancestor is skipped."""
        found: list[Entry] = []
        # Each folder of the level, with its own id and those of its ancestors.
        level: dict[str, frozenset[Hashable]] = {
            folder: frozenset([self._tree.folder_id(folder)]) for folder in self._checked(folders)
        }
        while level:
            listings = self._list(list(level), "", recursive=True)
            next_level = {}
            for folder, ancestor_ids in level.items():
                for entry in self._checked(listings.get(folder, ())):
                    is_cycle = entry.folder_id is not None and entry.folder_id in ancestor_ids
                    if is_cycle or not self._is_visible(entry.name):
                        continue
                    found.append(entry)
                    if entry.kind is EntryKind.FOLDER:
                        next_level[entry.path] = ancestor_ids | {entry.folder_id}
            level = next_level
        return found

    def _list(self, folders: list[str], prefix: str, *, recursive: bool) -> Listings:
        unlisted = [folder for folder in folders if folder not in self._complete_listings]
        new_listings = self._tree.list_folders(unlisted, prefix, recursive=recursive)
        if prefix:  # These listings may be partial, so they are not kept.
            listings = {**new_listings, **self._complete_listings}
        else:
            self._complete_listings.update(new_listings)
            listings = self._complete_listings
        for folder in self._checked(folders):
            if folder not in listings and folder in self._seen_folders:
                raise OSError(errno.EIO, "This folder was listed, and then could not be found", redact(folder))
            entries = self._checked(listings.get(folder, ()))
            self._seen_folders.update(entry.path for entry in entries if entry.kind is EntryKind.FOLDER)
        return listings
