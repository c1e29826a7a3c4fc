"""What a state keeps of a listing: enough to notice and name a changed file, in at most a few hundred bytes."""

import re
import struct
from collections.abc import Sequence
from typing import Any

import xxhash

from asyncpipe._checkpoint.marks import Deferred, SaveOptions
from asyncpipe._checkpoint.schemas import count, fits
from asyncpipe._io.names import File, shown

_GROUPS = 32
_PRIME = 2**31 - 1
_SUMS = struct.Struct("<II")
_FOLDER = re.compile(r".*[/\\]", re.DOTALL)

Summary = tuple[int, bytes]


class Later(Deferred):
    """A part of a mark that is learnt by the first read, and belongs in the marks taken before that too."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def freeze(self, saving: SaveOptions) -> Any:
        return self.value


def summary(files: Sequence[File]) -> Summary:
    """The count, and checksums of names and sizes. Folders are left out, so that the data may be moved."""
    return len(files), b"".join(_SUMS.pack(*_sums(group)) for group in _groups(files))


def is_summary(value: Any) -> bool:
    """The schema of a summary in a stored state: a file count, and one pair of checksums for each group."""
    files, sums = value
    return fits((count, bytes), value) and len(sums) == _SUMS.size * -(-files // max(1, -(-files // _GROUPS)))


def difference(saved: Summary, files: Sequence[File]) -> str | None:
    advice = "put the old files back, or start without the state"
    if len(files) != saved[0]:
        return f"there were {saved[0]} files and are now {len(files)}; {advice}"
    for group, before in zip(_groups(files), _SUMS.iter_unpack(saved[1]), strict=True):
        plain, weighted = (now - old for now, old in zip(_sums(group), before, strict=True))
        if plain or weighted:
            at = weighted * pow(plain, -1, _PRIME) % _PRIME if plain else len(group)
            first, last = shown(group[0].path), shown(group[-1].path)
            which = shown(group[at].path) if at < len(group) else f"more than one file from {first} to {last}"
            return f"{which} has another size or name than the file that was in its place; {advice}"
    return None


def _sums(group: Sequence[File]) -> tuple[int, int]:
    """Of the files' hashes, plain and weighted by index. If one file changes, the changes' ratio is its index."""
    facts = (f"{_FOLDER.sub('', shown(file.path))}\0{file.size}".encode(errors="replace") for file in group)
    hashes = list(map(xxhash.xxh3_64_intdigest, facts))
    return sum(hashes) % _PRIME, sum(at * value for at, value in enumerate(hashes)) % _PRIME


def _groups(files: Sequence[File]) -> list[Sequence[File]]:
    length = max(1, -(-len(files) // _GROUPS))
    return [files[at : at + length] for at in range(0, len(files), length)]
