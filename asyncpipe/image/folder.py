"""`list_folder`: the image files of a folder that has a subfolder for each class."""

import errno
import os
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from asyncpipe import _checks as checks
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import Entry, EntryKind, LocalTree, is_not_hidden
from asyncpipe._sources.indexed import Indexed
from asyncpipe.dataset import Dataset

_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_SYSTEM_FOLDERS = ("__MACOSX", "lost+found")  # As classes, they would shift the labels on some machines only.


def list_folder(root: str | os.PathLike[str]) -> Dataset[dict[str, Any]]:
    """`{"path", "label", "class"}` for each image in the subfolders of `root`, at any depth, with random access.

    Each subfolder is a class, even an empty one, and a label is its index among their sorted names. The images come
    sorted by class and then by path. They are known by their suffixes, in any letter case. Hidden names, and files that
    lie in `root` itself, are passed over.

    Unlike `list_files`, it lists the folder once, in this call, so that the length is known. In a coroutine, call it
    with `asyncio.to_thread`. A state fits only the same names, wherever the folder lies.

    >>> from asyncpipe import image
    >>> for name in ("dog", "cat"):
    ...     (folder / name).mkdir()
    ...     (folder / name / "1.jpg").touch()
    >>> [(sample["label"], sample["class"]) for sample in image.list_folder(folder)]
    [(0, 'cat'), (1, 'dog')]
    """
    root = os.path.join(os.path.realpath(checks.local_path("root", root)), "")
    return Dataset(ImageFolder(root, Listing(root), name="list_folder"))


class Listing:
    """The classes and images that a folder had when this was made. It never changes, and has no object for a file."""

    def __init__(self, root: str) -> None:
        if not os.path.isdir(root):
            raise _no_folder_error(root)
        tree = LocalTree(root, CancelToken())
        ancestors = frozenset([tree.folder_id("")])
        folders = [entry for entry in _entries(tree, root, "", ancestors) if entry.kind is EntryKind.FOLDER]
        self.classes = [folder.name for folder in folders]
        self._class_ends: list[int] = []
        self._paths = bytearray()  # From the root, each followed by a zero byte.
        self._offsets = array("q", [0])
        for folder in folders:
            for path in _image_paths(tree, root, folder, ancestors):
                self._paths += os.fsencode(path) + b"\0"
                self._offsets.append(len(self._paths))
            self._class_ends.append(len(self))
        if not len(self):
            raise _no_images_error(root, has_classes=bool(folders))
        digest = xxhash.xxh3_64(self._paths.replace(os.fsencode(os.sep), b"/"))
        digest.update(os.fsencode("/".join(self.classes)))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def path(self, position: int) -> str:
        return os.fsdecode(bytes(self._paths[self._offsets[position] : self._offsets[position + 1] - 1]))

    def label(self, position: int) -> int:
        return bisect_right(self._class_ends, position)


@dataclass(eq=False, repr=False)
class ImageFolder(Indexed):
    """The immutable node of `list_folder`. The root is not among its `arguments`, so that a user may move the data."""

    kind = "list_folder"

    root: str  # It is absolute, and ends in a separator.
    listing: Listing

    def length(self) -> int:
        return len(self.listing)

    def at(self, positions: Sequence[int]) -> list[Any]:
        listing = self.listing
        labels = map(listing.label, positions)
        return [
            {"path": self.root + listing.path(position), "label": label, "class": listing.classes[label]}
            for position, label in zip(positions, labels, strict=True)
        ]

    def arguments(self) -> dict[str, Any]:
        return {"the number of images": self.length(), "the digest of their names": self.listing.digest}

    def fingerprint_inputs(self) -> dict[str, Any]:
        """A cache looks up the sizes and times of the files in a list of paths, so it notices an edited image."""
        return {"paths": [self.root + self.listing.path(position) for position in range(self.length())]}


def _image_paths(tree: LocalTree, root: str, folder: Entry, ancestors: frozenset[Hashable]) -> Iterator[str]:
    """The images at any depth of `folder`, sorted name by name, so that the system's separator does not matter."""
    ancestors |= {folder.folder_id}
    for entry in _entries(tree, root, folder.path, ancestors):
        if entry.kind is EntryKind.FOLDER:
            yield from _image_paths(tree, root, entry, ancestors)
        elif entry.name.lower().endswith(_SUFFIXES):
            yield entry.path


def _entries(tree: LocalTree, root: str, folder: str, ancestors: frozenset[Hashable]) -> list[Entry]:
    """The visible entries of `folder`, sorted, without links that lead back to one of its `ancestors`."""
    listings = tree.list_folders([folder], "", recursive=False)
    if folder not in listings:
        raise FileNotFoundError(errno.ENOENT, "This folder went away while it was listed", root + folder)
    entries = []
    for entry in listings[folder]:
        is_cycle = entry.folder_id is not None and entry.folder_id in ancestors
        if is_cycle or not is_not_hidden(entry.name) or entry.name in _SYSTEM_FOLDERS:
            continue
        # A missing image fails when it is read, but a missing folder would drop images or shift labels in silence.
        if entry.kind is EntryKind.BROKEN_LINK and not entry.name.lower().endswith(_SUFFIXES):
            raise FileNotFoundError(errno.ENOENT, "This link leads nowhere; mend or remove it", root + entry.path)
        entries.append(entry)
    return sorted(entries, key=lambda entry: os.fsencode(entry.name))


def _no_folder_error(root: str) -> OSError:
    path = os.path.dirname(root)
    if os.path.exists(path):
        return NotADirectoryError(errno.ENOTDIR, "list_folder needs a folder, and this is a file", path)
    return FileNotFoundError(errno.ENOENT, "list_folder needs a folder, with no wildcards, and found none", path)


def _no_images_error(root: str, *, has_classes: bool) -> OSError:
    problem = f"no subfolder has a {', '.join(_SUFFIXES)} file" if has_classes else "there is no subfolder"
    return FileNotFoundError(
        errno.ENOENT,
        f"list_folder needs a subfolder of images for each class, as in cats/1.jpg, but {problem}; "
        "for images without classes, use asyncpipe.list_files",
        os.path.dirname(root),
    )
