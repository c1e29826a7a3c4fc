"""Matching wildcards against folders, in one way for every kind of storage. Blocks.

The standard library's `glob` and fsspec's both take a folder that cannot be listed for an empty one, and they disagree
on hidden folders and links.
"""

import enum
import errno
import fnmatch
import glob
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from asyncpipe._io.names import shown

_MAGIC = re.compile(r"[*?[]")


class Kind(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    BROKEN_LINK = enum.auto()  # it may have been either


class Entry(NamedTuple):
    """A name in a folder. A link counts as what it leads to, and what the listing did not tell is `None`."""

    name: str
    path: str  # a folder's ends in a separator
    kind: Kind
    size: int | None = None
    version: str | None = None
    target: Hashable = None  # the same for all ways to one folder, where there are links


Listings = dict[str, list[Entry]]  # by the folder's path


class Tree:
    """The folders of one storage."""

    def listings(self, folders: Sequence[str], prefix: str, deep: bool) -> Listings:
        """The entries of each folder that exists. A listing that fails raises.

        Names that do not start with `prefix` may be left out. If `deep`, the folders beneath are wanted next, and may
        be given already.
        """
        raise NotImplementedError

    def named(self, folders: Sequence[str], name: str, last: bool) -> Iterable[Entry]:
        """What has this plain name in each folder. On the way to the `last` name, a folder need not exist."""
        if not last:
            return [Entry(name, f"{folder}{name}/", Kind.FOLDER) for folder in folders]
        name = self.plain(name)
        listings = self.listings(folders, name, deep=False)
        return [entry for folder in folders for entry in listings.get(folder, ()) if entry.name == name]

    def target(self, folder: str) -> Hashable:
        """As an entry of this folder would have it."""
        return None

    def plain(self, name: str) -> str:
        """The name that a piece of a path stands for."""
        return name

    def matcher(self, pattern: str) -> Callable[[str], object]:
        return re.compile(fnmatch.translate(pattern)).match


def not_hidden(name: str) -> bool:
    return not name.startswith(".")


def matches(tree: Tree, root: str, parts: Sequence[str], shows: Callable[[str], bool] = not_hidden) -> list[Entry]:
    """The files that `parts` lead to from the folder `root`, and every broken link that may hide some; sorted.

    A wildcard passes over the names that `shows` refuses, unless the part itself starts like one.
    """
    walk = _Walk(tree, shows)
    found: list[Entry] = []
    folders = [root]
    for at, part in enumerate(parts, 1):
        last = at == len(parts)
        if part == "**":
            entries = walk.beneath(folders)
        elif glob.has_magic(part):
            entries = walk.matching(folders, part)
        else:
            entries = list(tree.named(folders, part, last))
        found += (entry for entry in entries if entry.kind is Kind.BROKEN_LINK or (last and entry.kind is Kind.FILE))
        inner = [entry.path for entry in entries if entry.kind is Kind.FOLDER]
        folders = list(dict.fromkeys(folders + inner)) if part == "**" else inner
    return sorted({entry.path: entry for entry in found}.values(), key=lambda entry: entry.path)


def as_listings(folder: str, files: Iterable[Entry]) -> Listings:
    """Listings from a flat one, where each name is a path from `folder`. One that ends in a slash is a folder."""
    listings: Listings = {folder: []}
    for file in files:
        *names, name = file.name.split("/")
        spellings, parent = file.path.removeprefix(folder).split("/"), folder
        for inner, spelling in zip(names, spellings, strict=False):
            path = f"{parent}{spelling}/"
            if path not in listings:
                listings[parent].append(Entry(inner, path, Kind.FOLDER))
                listings[path] = []
            parent = path
        if name:
            listings[parent].append(file._replace(name=name))
    return listings


class _Walk:
    """Lists no folder twice, and never takes one that it was told of, and then cannot find, for empty."""

    def __init__(self, tree: Tree, shows: Callable[[str], bool]) -> None:
        self._tree, self._shows = tree, shows
        self._listings: Listings = {}
        self._known: set[str] = set()  # folders that a listing has named

    def matching(self, folders: list[str], pattern: str) -> list[Entry]:
        match, hidden_too = self._tree.matcher(pattern), not self._shows(pattern)
        listings = self._list(folders, self._tree.plain(_MAGIC.split(pattern)[0]), deep=False)
        entries = (entry for folder in folders for entry in listings.get(folder, ()))
        return [entry for entry in entries if match(entry.name) and (hidden_too or self._shows(entry.name))]

    def beneath(self, folders: list[str]) -> list[Entry]:
        """Everything at any depth. No way leads through one folder twice."""
        found: list[Entry] = []
        level: dict[str, frozenset[Hashable]] = {folder: frozenset([self._tree.target(folder)]) for folder in folders}
        while level:
            listings, above, level = self._list(list(level), "", deep=True), level, {}
            for folder, targets in above.items():
                for entry in listings.get(folder, ()):
                    if self._shows(entry.name) and (entry.target is None or entry.target not in targets):
                        found.append(entry)
                        if entry.kind is Kind.FOLDER:
                            level[entry.path] = targets | {entry.target}
        return found

    def _list(self, folders: list[str], prefix: str, deep: bool) -> Listings:
        new = self._tree.listings([folder for folder in folders if folder not in self._listings], prefix, deep)
        listings = {**new, **self._listings} if prefix else self._listings
        if not prefix:
            listings.update(new)
        for folder in folders:
            if folder not in listings and folder in self._known:
                raise OSError(errno.EIO, "This folder was listed, and then could not be found", shown(folder))
            self._known.update(entry.path for entry in listings.get(folder, ()) if entry.kind is Kind.FOLDER)
        return listings
