"""Tar archives in the WebDataset convention. `tar_headers.py` parses the members, and this module groups them.

Consecutive members whose names agree up to the first dot form one *sample*. The common part is the sample's *key*, and
the rest of a name, the *extension*, names a field: `a/1.jpg` and `a/1.cls` become `{"__key__": "a/1", "jpg": ...,
"cls": ...}`.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import xxhash

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._formats.base import Block, Cursor, Extents, IndexableFormat
from asyncpipe._formats.tar_headers import (
    END_MARK,
    TAR_BLOCK_BYTES,
    USUAL_HEADER_BYTES,
    Member,
    MemberType,
    buffered_files,
    is_header,
    padded,
    read_member,
)
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe.errors import DataError

Sample = dict[str, Any]
_Found = tuple[Sample | Failure, int, int]  # With the offsets at which it starts and stops.

# With small samples, this limit and not the size of a read keeps a block from holding the GIL for long.
_MAX_BLOCK_SAMPLES = 128
# Empty members do not count toward `max_record_bytes`, so their number needs a limit of its own.
_MAX_FIELDS = 100_000
# An extent takes in the skipped members after its sample only up to this size, since an index loads all of an extent.
_MAX_TRAILING_BYTES = 1 << 20
# No file system allows a longer name. A longer extension counts toward `max_record_bytes`, since its sample holds it.
_FREE_NAME_LENGTH = 255
# These bound the memory that `_IncompleteSampleWarner` uses for a large archive.
_MAX_REMEMBERED_KEYS = 1 << 16
_MAX_REMEMBERED_CHARACTERS = 1 << 22


@dataclasses.dataclass(frozen=True)
class Tar(IndexableFormat):
    """The format of `read_tar`. Immutable. A bad sample is one failure, and the rest of the archive is still read.

    A cursor is the offset of a sample's first header, and whether that sample has been reported as failed already.
    """

    stored_name = "Tar"
    stored_fields = ("max_record_bytes",)
    cursor_schema = (count, bool)
    block_bytes = 1 << 20
    has_small_records = False

    max_record_bytes: int

    def recognizes(self, stream: ByteReader) -> bool:
        block = stream.peek(TAR_BLOCK_BYTES)
        return block == END_MARK or is_header(block)

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        offset, already_failed = cursor or (0, False)
        stream.seek(offset)
        for samples, starts, stops in self._groups(stream, skip_first=already_failed):
            yield samples, (starts[-1], True) if type(samples[-1]) is Failure else (stops[-1], False)

    def extents(self, stream: ByteReader) -> Iterator[Extents]:
        """A sample reaches from its first header to that of the next sample or to an end mark, if that is near."""
        for samples, starts, stops in self._groups(stream, skip_first=False):
            yield Extents(starts, [stop - start for start, stop in zip(starts, stops, strict=True)], samples)

    def cut(self, data: bytes, starts: list[int], stops: list[int]) -> list[Any]:
        """The samples are read as an archive of their own. An end mark takes the place of each gap between them."""
        if starts[0] == 0 and stops[-1] == len(data) and starts[1:] == stops[:-1]:
            pieces = [data, END_MARK]
        else:
            view = memoryview(data)
            pieces = [END_MARK.join(view[start:stop] for start, stop in zip(starts, stops, strict=True)), END_MARK]
        samples = [item[0] for item in self._samples(ByteReader.over(pieces), skip_first=False) if item is not None]
        if len(samples) != len(starts) or Failure in map(type, samples):
            raise DataError("these are not the samples that were expected")
        return samples

    def hashes(self, records: list[Any]) -> Iterator[int]:
        """The sum of those of a sample's members."""
        for sample in records:
            yield sum(map(xxhash.xxh3_64_intdigest, itertools.islice(sample.values(), 1, None))) % (1 << 64)

    def _groups(self, stream: ByteReader, *, skip_first: bool) -> Iterator[tuple[list[Any], list[int], list[int]]]:
        """Yield the samples of each block that is not empty, with the offsets at which they start and stop."""
        found: list[_Found] = []
        try:
            for item in self._samples(stream, skip_first=skip_first):
                if item is not None:
                    found.append(item)
                if found and (item is None or len(found) == _MAX_BLOCK_SAMPLES):
                    yield _as_group(found)
                    found = []
        except Exception:
            if found:
                yield _as_group(found)  # the samples before the damage come before its error
            raise
        if found:
            yield _as_group(found)

    def _samples(self, stream: ByteReader, *, skip_first: bool) -> Iterator[_Found | None]:
        """Yield each sample with its extent. Yield None where the block should end, as before a slow read.

        A good sample is known to be complete only once the next header or the end mark has been seen. A bad sample is
        reported at once, because skipping the rest of it may take long.
        """
        key: str | None = None  # the current sample's key; None at the start and after an end mark
        sample: Sample = {}  # empty if there is no current sample, or if it has failed and is being skipped
        sample_offset = 0
        sample_end = 0  # the offset after its last member
        sample_bytes = 0
        after_end_mark = False
        max_bytes = self.max_record_bytes
        warner = _IncompleteSampleWarner(stream)
        while True:
            offset = stream.offset
            if sample:
                # Most members are plain files that continue a good sample or begin the next. The rest of the outer loop
                # can handle any member, and takes over for one wherever this stops.
                for name, data, next_offset in buffered_files(stream):
                    member_key, extension = split_name(name)
                    size = len(data)
                    if extension is None or extension == "__key__" or size > max_bytes:
                        break
                    if len(extension) > _FREE_NAME_LENGTH:
                        break
                    if member_key != key:
                        warner.check_sample(sample)
                        yield sample, sample_offset, _stop(sample_end, offset)
                        key = member_key
                        sample = {"__key__": key}
                        sample_offset = offset
                        sample_bytes = 0
                    elif extension in sample or sample_bytes + size > max_bytes or len(sample) > _MAX_FIELDS:
                        break
                    sample[extension] = data
                    sample_bytes += size
                    offset = sample_end = next_offset
                stream.seek(offset)

            if stream.buffered < USUAL_HEADER_BYTES:
                yield None
            header = stream.peek(TAR_BLOCK_BYTES)

            # The padding after an end mark need not be a whole number of tar blocks.
            if header == END_MARK or (after_end_mark and not header.strip(b"\0")):
                if sample:
                    warner.check_sample(sample)
                    yield sample, sample_offset, _stop(sample_end, offset)
                if not header:
                    return
                # Reading on finds archives that were concatenated, and lets a decompressor verify its checksum.
                key = None
                sample = {}
                after_end_mark = True
                stream.skip(len(header))
                continue
            if not header:
                # An empty file is an empty archive. A file that ends inside a failed sample has had its error.
                if offset == 0 or (key is not None and not sample):
                    return
                raise stream.data_error("the file is truncated: the archive's end mark is missing; fetch it again")

            after_end_mark = False
            member = read_member(stream)
            data_end = stream.offset + member.size
            next_offset = stream.offset + padded(member.size)
            member_key, extension = ("", None) if member.type is MemberType.OTHER else split_name(member.name)
            if extension is not None:
                if member.type is MemberType.SYMBOLIC_LINK:
                    warner.report_symbolic_link(member.name)
                    continue
                if member_key != key:
                    if sample:
                        warner.check_sample(sample)
                        yield sample, sample_offset, _stop(sample_end, offset)
                    key = member_key
                    sample = {} if skip_first else {"__key__": key}
                    sample_offset = offset
                    sample_bytes = 0
                    skip_first = False
                elif extension in sample and _is_link_to_itself(member):
                    continue

            if extension is not None and sample:
                sample_end = next_offset
                sparse_map = member.sparse_map
                sample_bytes += member.size if sparse_map is None else max(member.size, sparse_map.full_size)
                sample_bytes += max(0, len(extension) - _FREE_NAME_LENGTH)
                problem = self._find_problem(sample, sample_bytes, member, extension)
                if problem is None:
                    # Sparse members take little room in the archive, so one read could expand to very many bytes.
                    # A long name may have taken reads of its own.
                    if stream.buffered < member.size or sparse_map is not None or len(member.name) > _FREE_NAME_LENGTH:
                        yield None
                    data = _take_data(stream, member.size)
                    if len(data) < member.size:
                        raise stream.data_error(f"the file is truncated inside {member.name!r}; fetch it again", offset)
                    try:
                        sample[extension] = data if sparse_map is None else sparse_map.expand(data)
                    except ValueError as error:
                        problem = f"has the damaged sparse member {member.name!r} ({error}); replace the file"
                if problem is not None:
                    yield Failure(stream.data_error(f"the sample {key!r} {problem}", offset)), sample_offset, offset
                    sample = {}

            if stream.buffered < data_end - stream.offset:
                yield None
            stream.seek(next_offset)

    def _find_problem(self, sample: Sample, sample_bytes: int, member: Member, extension: str) -> str | None:
        """Why `member` cannot be added to `sample`, worded to follow "the sample KEY", or None if it can."""
        if sample_bytes > self.max_record_bytes:
            return f"is longer than max_record_bytes ({self.max_record_bytes:,}); raise that limit"
        if member.type is MemberType.HARD_LINK:
            return (
                f"has {member.name!r} only as a hard link to {member.link_target!r}, which has gone by; "
                "make the archive with tar --hard-dereference"
            )
        if extension in sample:
            return f"has two members with the extension {extension!r}; rename one"
        if len(sample) > _MAX_FIELDS:
            return f"has more than {_MAX_FIELDS:,} members; give them different names"
        return None


def _stop(sample_end: int, next_offset: int) -> int:
    """Where a sample's extent stops, given the end of its last member and the next sample's or end mark's offset."""
    return next_offset if next_offset - sample_end <= _MAX_TRAILING_BYTES else sample_end


def _as_group(found: list[_Found]) -> tuple[list[Any], list[int], list[int]]:
    samples, starts, stops = zip(*found, strict=True)
    return as_run(list(samples)), list(starts), list(stops)


def _take_data(stream: ByteReader, size: int) -> bytes:
    """The same as `stream.take`, which would copy all of the next read to join it to the buffer's last bytes."""
    pieces = []
    while size and stream.fill(1):
        pieces.append(stream.take(min(size, stream.buffered)))
        size -= len(pieces[-1])
    return b"".join(pieces)


def split_name(name: str) -> tuple[str, str | None]:
    """A file's key and extension. The extension is None if the file belongs to no sample."""
    folder, slash, file_name = name.rpartition("/")
    stem, dot, extension = file_name.partition(".")
    if not stem or not dot:  # a folder, hidden, or without an extension
        return "", None
    if name[:2] == "__" and name.partition("/")[0].endswith("__"):  # WebDataset reserves such names for metadata
        return "", None
    return folder + slash + stem, extension.lower()


def _is_link_to_itself(member: Member) -> bool:
    """True for what `tar` stores when it is given the same file a second time."""
    return member.type is MemberType.HARD_LINK and member.link_target == member.name


class _IncompleteSampleWarner:
    """Warns, once for each read of an archive, that samples lack some of their members. It belongs to that read.

    This cannot be an error, because the incomplete sample may have been delivered by the time the problem shows.
    """

    def __init__(self, stream: ByteReader) -> None:
        self._stream = stream
        self._fields_by_key_hash: dict[int, frozenset[str]] = {}
        # Most samples have the same fields as the one before, and share this set to save memory.
        self._last_fields: frozenset[str] = frozenset()
        self._characters = 0  # Of the names in all the sets.
        self._has_warned = False

    def check_sample(self, sample: Sample) -> None:
        """Warn if `sample` looks like the rest of an earlier one: it has the same key and no other field in common."""
        key = sample["__key__"]
        key_hash = hash(key)
        earlier_fields = self._fields_by_key_hash.get(key_hash)
        if earlier_fields is not None and earlier_fields.intersection(sample) == {"__key__"}:
            self._warn(
                f"the members of the sample {key!r} lie apart, so it comes in pieces that each lack some fields, and "
                "others may too; make the archive with tar --sort=name"
            )
        if len(self._fields_by_key_hash) < _MAX_REMEMBERED_KEYS and self._characters < _MAX_REMEMBERED_CHARACTERS:
            if self._last_fields != sample.keys():
                self._last_fields = frozenset(sample)
                self._characters += sum(map(len, sample))
            self._fields_by_key_hash[key_hash] = self._last_fields

    def report_symbolic_link(self, name: str) -> None:
        self._warn(f"{name!r} is a symbolic link, so its data is missing; make the archive with tar --dereference")

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._stream.warn(f"{self._stream.name}: {problem}")
