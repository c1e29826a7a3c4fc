"""What a state keeps of a listing: enough to notice and name a changed file, in at most a few hundred bytes."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

from asyncpipe.engine.mark import Deferred, Saving
from asyncpipe.sources.files.names import File, shown

_GROUPS = 64
_FOLDER = re.compile(r".*[/\\]", re.DOTALL)

Summary = tuple[int, bytes]


class Later(Deferred):
    """A part of a mark that is learnt by the first read, and belongs in the marks taken before that too."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def freeze(self, saving: Saving) -> Any:
        return self.value


def summary(files: Sequence[File]) -> Summary:
    """The count, and checksums of names and sizes. Folders are left out, so that the data may be moved."""
    texts = (
        "\0".join(f"{_FOLDER.sub('', shown(file.path))}\0{file.size}" for file in group) for group in _groups(files)
    )
    return len(files), b"".join(zlib.crc32(text.encode(errors="replace")).to_bytes(4) for text in texts)


def difference(saved: Summary, files: Sequence[File]) -> str | None:
    count, checksums = summary(files)
    advice = "put the old files back, or start without the state"
    if count != saved[0]:
        return f"there were {saved[0]} files and are now {count}; {advice}"
    for at, group in enumerate(_groups(files)):
        if checksums[4 * at : 4 * at + 4] != saved[1][4 * at : 4 * at + 4]:
            first, last = shown(group[0].path), shown(group[-1].path)
            which = first if len(group) == 1 else f"one of the files from {first} to {last}"
            return f"{which} has another size or name than the file that was in its place; {advice}"
    return None


def _groups(files: Sequence[File]) -> list[Sequence[File]]:
    length = max(1, -(-len(files) // _GROUPS))
    return [files[at : at + length] for at in range(0, len(files), length)]
