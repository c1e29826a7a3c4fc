"""A cache in a folder. Files are touched only on threads, one job at a time and at most one job ahead of the stage."""

import concurrent.futures
import contextlib
from bisect import bisect_right
from collections import deque
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from asyncpipe._codec import codec
from asyncpipe._codec.frames import FrameError
from asyncpipe._elements.collate import stacked_arrays
from asyncpipe._engine.context import Context
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.storage import Storage
from asyncpipe._ops.cache.copies import duplicate
from asyncpipe._ops.cache.notes import Recording, SegmentMetadata
from asyncpipe._ops.cache.segments import ROOT, Frame, Segment, SegmentReader, SegmentWriter
from asyncpipe._ops.cache.site import CacheLocation
from asyncpipe._util import threads
from asyncpipe.errors import DataError, PipelineError

_READ_BYTES = 1 << 22
_COMMIT_SECONDS = 3.0  # that a pass waits for the last commit of the one before
_SEGMENT_BYTES = 1 << 28
_SEGMENT_WAYPOINTS = 256
# A segment takes a share of the time spent so far, within these bounds: a kill loses little, and files stay few.
_SEGMENT_SHARE, _SHORTEST_SECONDS, _LONGEST_SECONDS = 0.2, 0.02, 10.0

# The last commits of abandoned passes. The next pass waits for them, so that it carries on from there.
_closing: dict[concurrent.futures.Future[Any], Path] = {}


class CacheWriteError(PipelineError, OSError):
    """A cache's files cannot be written."""


class DiskStore:
    """One pass's access to a file cache. It reads committed segments, and appends new ones that outlive a kill."""

    def __init__(self, context: Context, site: CacheLocation) -> None:
        self._context = context
        self._site = site
        self._halt = CancelToken()
        self._allow_pickle = context.session.options.allow_pickle
        self._job: concurrent.futures.Future[Any] | None = None
        self._segments: list[Segment] = []
        self.end = self.durable = 0
        self.complete = False
        self.identity = b""
        # Reading.
        self._reader: SegmentReader | None = None
        self._note: SegmentMetadata | None = None
        self._frames: deque[Frame] = deque()
        self._block: list[Any] = []
        self._block_start = 0
        self.fleeting = False
        # Writing.
        self._writer: SegmentWriter | None = None
        self.wanted = True  # no other writer has finished, and the folder is still there
        self._began = self._committed_at = 0.0

    async def open(self) -> None:
        try:
            self._segments, self.complete = await threads.run(self._survey)
        except FrameError as error:
            raise await self._damaged(self._folder.marker.name, error) from None
        self.identity = self._folder.digest[:8]
        self.end = self.durable = self._segments[-1].end if self._segments else 0

    def _survey(self) -> tuple[list[Segment], bool]:
        self._folder = self._site.locate(Storage(self._context.session, {}, self._halt))
        commits = [job for job, path in _closing.copy().items() if path == self._folder.path]
        concurrent.futures.wait(commits, _COMMIT_SECONDS)
        return self._folder.survey()

    async def _settle(self) -> Any:
        """The outcome of the job under way, if any. Should this be cancelled, `close` still finds the job."""
        if self._job is None:
            return None
        await threads.finished(self._job)
        job, self._job = self._job, None
        return job.result()

    async def _damaged(self, name: str, error: Exception) -> DataError:
        removed = await threads.run(self._folder.remove, name)
        remedy = "It has been removed, and the next pass" if removed else "Remove it, and the next pass"
        return DataError(
            f"{self._context.name}: the cache's file {self._folder.path / name} is damaged: {error}. "
            f"{remedy} computes what is missing"
        )

    async def note(self, position: int) -> SegmentMetadata | None:
        if self._reader is not None and self._reader.segment.start <= position < self._reader.segment.end:
            return self._note
        segment = self._segments[bisect_right(self._segments, position, key=lambda segment: segment.start) - 1]
        await self._stop_reading()
        self._job = threads.submit(self._open_segment, segment)
        try:
            await self._settle()
        except FileNotFoundError:
            return None
        except FrameError as error:
            raise await self._damaged(segment.name, error) from None
        return self._note

    def _open_segment(self, segment: Segment) -> None:
        self._close_reader()
        self._reader = SegmentReader(self._folder.path, segment)
        try:
            self._note = SegmentMetadata.decode(self._reader.note)
            if any(not segment.start <= position <= segment.end for position in self._note.positions):
                raise ValueError
        except (codec.DecodeError, TypeError, ValueError):
            self._close_reader()
            raise FrameError("its note cannot be read") from None

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    async def _stop_reading(self) -> None:
        with contextlib.suppress(FrameError, OSError):  # it was read ahead, and is not needed
            await self._settle()
        self._frames.clear()
        self._block = []

    async def read(self, position: int, n: int) -> list[Any]:
        if not 0 <= position - self._block_start < len(self._block):
            assert self._reader is not None
            name = self._reader.segment.name
            try:
                frame = await self._frame(self._reader, position)
                self._block_start, self._block = frame.start, self._decode(frame)
            except FrameError as error:
                raise await self._damaged(name, error) from None
            except codec.DecodeError as error:
                path = self._folder.path / name
                raise DataError(f"{self._context.name}: {path} cannot be read: {error}") from error.__cause__
        return self._block[position - self._block_start : position - self._block_start + n]

    def _decode(self, frame: Frame) -> list[Any]:
        elements = frame.elements(self._allow_pickle)
        if frame.fleeting and (sizes := [len(part) for part in frame.parts[1:]]):
            least = min(sizes)
            if sum(array.nbytes >= least for array in stacked_arrays(elements)) != len(sizes):
                self.fleeting = False  # an array that outlives its batch must not keep a whole block alive
                return frame.detached().elements(self._allow_pickle)
        return elements

    async def _frame(self, reader: SegmentReader, position: int) -> Frame:
        frames = self._frames
        while True:
            while frames:
                if position < (frame := frames.popleft()).end:
                    return frame
            read = partial(reader.read, max_bytes=_READ_BYTES, fleeting=self.fleeting)
            if self._job is None:
                self._job = threads.submit(read, position)
            frames += await self._settle()
            if position < frames[-1].end < reader.segment.end:
                self._job = threads.submit(read, frames[-1].end)

    async def reject(self, remove: bool) -> None:
        await self._stop_reading()
        self._close_reader()
        if remove:
            await threads.run(self._remove_segments)
        self._segments, self.end, self.durable = [], 0, 0

    def _remove_segments(self) -> None:
        for segment in reversed(self._segments):
            self._folder.remove(segment.name)

    async def begin(self) -> None:
        await self._stop_reading()
        self._close_reader()
        self._job = threads.submit(self._site.prepare, self._context.env.scope.path != 0)
        if replaced := await self._written():
            self._context.session.warn(
                f"{self._context.name}: building the cache anew, because {replaced[1]}. "
                f"The old one lies in {replaced[0]}; delete that folder if you no longer need it"
            )
        self._began = self._committed_at = monotonic()
        self._writer = SegmentWriter(self._folder.path, self.end, self._segments[-1].id if self._segments else ROOT)

    async def _written(self) -> Any:
        try:
            return await self._settle()
        except OSError as error:
            self.wanted = False
            if isinstance(error, FileNotFoundError) and self._writer is not None:
                return None  # the folder was deleted, or tidied by a writer that finished first
            raise CacheWriteError(
                error.errno,
                f"{self._context.name}: cannot write to the cache in {self._folder.path}: {error.strerror or error}. "
                "Make room there or choose another path; the next pass carries on from what is stored",
            ) from error

    def add(self, run: list[Any]) -> list[Any]:
        assert self._writer is not None
        parts = codec.encode_parts(run, allow_pickle=self._allow_pickle)
        self._writer.add(parts, len(run))
        try:
            return duplicate(run)  # the originals may be a source's own, whose contents are in the identity
        except codec.EncodeError:  # they can be pickled, but not copied
            return run

    def check(self, element: Any) -> None:
        codec.encode_parts(element, allow_pickle=self._allow_pickle)

    async def keep(self, recording: Recording) -> Recording:
        assert self._writer is not None
        if self._site.wants_a_note:
            await threads.run(self._site.note_changes)
        if self._writer.due:
            await self._written()
            self._job = threads.submit(self._writer.write, self._writer.take())
        period = min(max((self._committed_at - self._began) * _SEGMENT_SHARE, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        full = self._writer.bytes >= _SEGMENT_BYTES or recording.waypoints >= _SEGMENT_WAYPOINTS
        if monotonic() - self._committed_at < period and not full:
            return recording
        await self._written()
        note = recording.note()
        self._job = threads.submit(self._commit, note)
        await self._written()
        self._committed_at = monotonic()
        return recording.after(note)

    def _commit(self, note: SegmentMetadata) -> None:
        assert self._writer is not None
        if not self.wanted or self._folder.marker.exists():
            self.wanted = False
        elif self._writer.segment.size:
            segment = self._writer.commit(note.encode())
            self._segments.append(segment)
            self._writer = SegmentWriter(self._folder.path, segment.end, segment.id)
            self.durable = segment.end

    async def finish(self, recording: Recording, complete: bool) -> None:
        await self._written()
        await threads.run(self._site.note_changes)
        self._job = threads.submit(self._conclude, recording.note(), complete)
        await self._written()
        self._writer = None

    def _conclude(self, note: SegmentMetadata, complete: bool) -> None:
        assert self._writer is not None
        try:
            if complete or note.refusal is None:
                self._commit(note)
            if self.wanted and complete:
                self._site.publish(self._writer.segment.parent)
                return
        finally:
            self.wanted = False
            self._writer.discard()
        if note.refusal is not None and not self._folder.marker.exists():
            self._remove_segments()  # no pass could carry on from them
        self._folder.tidy()

    def contents(self, recording: Recording | None, stage: str) -> None:
        return None

    def load(self, contents: Any) -> None:
        pass  # the state was saved with a cache in memory

    def close(self, recording: Recording | None) -> None:
        self._halt.set()
        self._frames.clear()
        self._block = []
        if self._job is None and self._writer is None:
            self._close_reader()
            return
        note = recording.note() if recording is not None and self._writer is not None else None
        try:
            job = threads.submit(self._wind_up, self._job, recording and recording.tail.position, note)
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            return
        _closing[job] = self._folder.path
        job.add_done_callback(_closing.pop)
        self._context.wait_at_close(job)

    def _wind_up(
        self, job: concurrent.futures.Future[Any] | None, position: int | None, note: SegmentMetadata | None
    ) -> None:
        failed = job is not None and job.exception() is not None
        self._close_reader()
        if self._writer is not None:
            # The note must describe exactly what was added.
            if note is not None and not failed and self._writer.segment.end == position:
                with contextlib.suppress(OSError):  # nobody is left to tell, and the next pass will find out
                    self._conclude(note, complete=False)
            self._writer.discard()
