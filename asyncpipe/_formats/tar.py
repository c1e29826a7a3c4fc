"""WebDataset samples: neighbouring members of a tar file whose names agree up to the first dot."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._formats.reader import Block, Cursor, Format
from asyncpipe._formats.tar_members import BLOCK, ZEROS, Kind, Member, is_header, padded, read_member
from asyncpipe._io.stream import Stream

_BLOCK_SAMPLES = 128
_MAX_FIELDS = 100_000  # empty members add nothing to a sample's size
_KEYS_REMEMBERED = 1 << 16


@dataclasses.dataclass(frozen=True)
class Tar(Format):
    """A sample that cannot be given is one error, and the rest of the archive is still read."""

    stored_name = "Tar"
    stored_fields = ("max_record_bytes",)
    cursor_schema = (count, bool)

    max_record_bytes: int

    block_bytes = 1 << 20

    def recognizes(self, stream: Stream) -> bool:
        header = stream.peek(BLOCK)
        return header == ZEROS or is_header(header)

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        """A cursor is the offset of a sample, and whether that sample has been refused already."""
        after = cursor or (0, False)
        stream.seek(after[0])
        ready: list[Any] = []
        try:
            for step in self._samples(stream, after[1]):
                if step is not None:
                    ready.append(step[0])
                    after = step[1]
                if ready and (step is None or len(ready) == _BLOCK_SAMPLES):
                    yield as_run(ready), after
                    ready = []
        except Exception:
            yield as_run(ready), after
            raise
        yield as_run(ready), after

    def _samples(self, stream: Stream, refused: bool) -> Iterator[tuple[Any, Cursor] | None]:
        """Each sample with the cursor after it, and `None` before a read that may have to wait.

        A sample is known to be whole only once the next header, or the archive's end mark, has been seen. One that is
        refused fails at once, because passing over the rest of it may take long.
        """
        key: str | None = None
        fields: dict[str, Any] = {}  # empty if the sample is refused
        first = size = 0
        ended, gaps = False, _Gaps(stream)
        while True:
            start = stream.offset
            if stream.in_hand < 3 * BLOCK:
                yield None
            header = stream.peek(BLOCK)
            if header == ZEROS or (ended and not header.strip(b"\0")):
                # Reading on finds archives that were joined, and lets a decompressor verify its checksum.
                if fields:
                    gaps.sample(fields)
                    yield fields, (start, False)
                if not header:
                    return
                key, fields, ended = None, {}, True
                stream.skip(len(header))
                continue
            if not header:
                if start == 0 or (key is not None and not fields):  # the second has had its error
                    return
                raise stream.damage("the file is truncated: the archive's end mark is missing; fetch it again")
            member, ended = read_member(stream), False
            stem, extension = _split(member)
            if extension is not None and member.kind is Kind.SYMBOLIC_LINK:
                gaps.link(member.name)
                continue
            if member.kind is Kind.HARD_LINK and member.link == member.name and stem == key and extension in fields:
                continue  # tar was given this name twice
            if extension is not None and stem != key:
                if fields:
                    gaps.sample(fields)
                    yield fields, (start, False)
                key, first, size = stem, start, 0
                fields, refused = {} if refused else {"__key__": key}, False
            if extension is not None:
                size += member.size if member.sparse is None else max(member.size, member.sparse.length)
            if extension is not None and fields:
                if not (problem := self._problem(member, fields, extension, size)):
                    if (
                        stream.in_hand < member.size or member.sparse
                    ):  # a block of few bytes must not make many large ones
                        yield None
                    data = stream.peek(member.size)
                    if len(data) < member.size:
                        raise stream.damage(f"the file is truncated inside {member.name!r}; fetch it again", start)
                    try:
                        fields[extension] = data if member.sparse is None else member.sparse.expanded(data)
                    except ValueError as error:
                        problem = f"has the damaged sparse member {member.name!r} ({error}); replace the file"
                if problem:
                    yield Failure(stream.damage(f"the sample {key!r} {problem}", start)), (first, True)
                    fields = {}
            if stream.in_hand < member.size:
                yield None
            stream.skip(padded(member.size))

    def _problem(self, member: Member, fields: dict[str, Any], extension: str, size: int) -> str | None:
        if size > self.max_record_bytes:
            return f"is longer than max_record_bytes ({self.max_record_bytes:,}); raise that limit"
        if member.kind is Kind.HARD_LINK:
            return (
                f"has {member.name!r} only as a hard link to {member.link!r}, which has gone by; "
                "make the archive with tar --hard-dereference"
            )
        if extension in fields:
            return f"has two members with the extension {extension!r}; rename one"
        if len(fields) > _MAX_FIELDS:
            return f"has more than {_MAX_FIELDS:,} members; give them different names"
        return None


class _Gaps:
    """Warns of samples that lack a member. It shows too late for an error, when such a sample has been given."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._fields: dict[int, frozenset[str]] = {}  # of the first samples, by the hashes of their keys
        self._usual: frozenset[str] = frozenset()
        self._warned = False

    def sample(self, fields: dict[str, Any]) -> None:
        key = fields["__key__"]
        # A key may come again with the same fields. With other fields, it is the rest of the same sample.
        earlier = self._fields.get(hash(key))
        if earlier is not None and len(earlier.intersection(fields)) == 1:
            self._warn(
                f"the members of the sample {key!r} lie apart, so it comes in pieces that each lack some fields, and "
                "others may too; make the archive with tar --sort=name"
            )
        if len(self._fields) < _KEYS_REMEMBERED:
            self._usual = self._usual if self._usual == fields.keys() else frozenset(fields)
            self._fields[hash(key)] = self._usual

    def link(self, name: str) -> None:
        self._warn(f"{name!r} is a symbolic link, so its data is missing; make the archive with tar --dereference")

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            self._stream.warn(f"{self._stream.name}: {problem}")


def _split(member: Member) -> tuple[str, str | None]:
    """The key and the extension, which is `None` for what belongs to no sample: folders, devices, hidden files."""
    folder, slash, name = member.name.rpartition("/")
    stem, dot, extension = name.partition(".")
    top = member.name.partition("/")[0]
    if not (member.kind is not Kind.OTHER and stem and dot) or (top.startswith("__") and top.endswith("__")):
        return "", None
    return folder + slash + stem, extension.lower()
