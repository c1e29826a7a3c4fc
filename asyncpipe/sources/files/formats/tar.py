"""WebDataset samples: neighbouring members of a tar file whose names agree up to the first dot."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from asyncpipe.engine.failure import Failure, flagged
from asyncpipe.sources.files.formats.tar_members import BLOCK, ZEROS, Member, is_header, padded, read_member
from asyncpipe.sources.files.reader import Block, Cursor, Format
from asyncpipe.sources.files.stream import Stream

_BLOCK_SAMPLES = 128
_MAX_FIELDS = 100_000  # empty members add nothing to a sample's size


@dataclasses.dataclass(frozen=True)
class Tar(Format):
    max_record_bytes: int

    block_bytes = 1 << 20

    def recognizes(self, stream: Stream) -> bool:
        header = stream.peek(BLOCK)
        return header == ZEROS or is_header(header)

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        if cursor is not None:
            stream.seek(cursor[0])
        ready: list[Any] = []
        after = 0
        try:
            for sample, end in self._samples(stream):
                if sample is not None:
                    ready.append(sample)
                    after = end
                if ready and (sample is None or len(ready) == _BLOCK_SAMPLES):
                    yield flagged(ready), (after,)
                    ready = []
        except Exception:
            yield flagged(ready), (after,)
            raise
        yield flagged(ready), (after,)

    def _samples(self, stream: Stream) -> Iterator[tuple[Any, int]]:
        """Each sample with the offset after it, and `None` before a read that may have to wait.

        A sample is known to be whole only once the next header, or the archive's end mark, has been seen.
        """
        sample: _Sample | None = None
        ended = False
        while True:
            start = stream.offset
            if stream.in_hand < 3 * BLOCK:
                yield None, 0
            header = stream.peek(BLOCK)
            if header == ZEROS or (ended and not header.strip(b"\0")):
                # Reading on finds archives that were joined, and lets a decompressor verify its checksum.
                if sample is not None:
                    yield sample.result(), start
                if not header:
                    return
                sample, ended = None, True
                stream.skip(len(header))
                continue
            if not header:
                if start == 0:
                    return
                raise stream.damage("the file is truncated: the archive's end mark is missing; fetch it again")
            member, ended = read_member(stream), False
            key, extension = _split(member)
            if extension is not None and (sample is None or key != sample.key):
                if sample is not None:
                    yield sample.result(), start
                sample = _Sample(key, stream, self.max_record_bytes)
            if stream.in_hand < member.size:
                yield None, 0
            if extension is not None and sample is not None:
                sample.read(extension, member, start)
            else:
                stream.skip(padded(member.size))


class _Sample:
    def __init__(self, key: str, stream: Stream, max_bytes: int) -> None:
        self.key = key
        self._stream = stream
        self._max_bytes = max_bytes
        self._size = 0
        self._fields: dict[str, Any] = {"__key__": key}
        self._failure: Failure | None = None

    def result(self) -> Any:
        return self._failure or self._fields

    def read(self, extension: str, member: Member, offset: int) -> None:
        stream, problem = self._stream, None
        self._size += member.size
        if self._size > self._max_bytes:
            problem = f"the sample {self.key!r} is longer than max_record_bytes ({self._max_bytes:,}); raise that limit"
            if stream.offset + member.size > (stream.raw.size() or math.inf):  # nothing follows it
                raise stream.damage(problem, offset)
        elif extension in self._fields:
            problem = f"the sample {self.key!r} has two members with the extension {extension!r}; rename one"
        elif len(self._fields) > _MAX_FIELDS:
            problem = f"the sample {self.key!r} has more than {_MAX_FIELDS:,} members; give them different names"
        if problem is not None and self._failure is None:
            self._failure, self._fields = Failure(stream.damage(problem, offset)), {}
        if self._failure is None:
            self._fields[extension] = data = stream.peek(member.size)
            if len(data) < member.size:
                raise stream.damage(f"the file is truncated inside {member.name!r}; fetch it again", offset)
        stream.skip(padded(member.size))


def _split(member: Member) -> tuple[str, str | None]:
    """The key and the extension, which is `None` for what belongs to no sample: folders, links, hidden files."""
    folder, slash, name = member.name.rpartition("/")
    stem, dot, extension = name.partition(".")
    top = member.name.partition("/")[0]
    if not (member.is_file and stem and dot) or (top.startswith("__") and top.endswith("__")):
        return "", None
    return folder + slash + stem, extension.lower()
