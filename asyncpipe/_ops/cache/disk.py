"""The store of a cache in a folder. It decides when to read ahead and when to commit, and keeps that off the loop."""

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
from asyncpipe._engine.runs import AnyRun, as_rows
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.storage import Storage
from asyncpipe._ops.cache.elements import copy_run
from asyncpipe._ops.cache.folder import CacheLocation, Chain, Folder
from asyncpipe._ops.cache.segments import ROOT, Frame, Segment, SegmentReader, SegmentWriter
from asyncpipe._ops.cache.store import SIZES, Recording, SegmentMetadata, Store
from asyncpipe._util import threads
from asyncpipe.errors import DataError, PipelineError

_READ_BYTES = 1 << 22
_IDENTITY_BYTES = 8  # How much of the folder's digest a state keeps. It is part of the state format.
_LAST_COMMIT_SECONDS = 3.0  # The longest that a pass waits for the last commit of the one before.

# The last commits of passes that were closed early, with their folders. The next pass carries on from after them.
_last_commits: dict[concurrent.futures.Future[Any], Path] = {}


class CacheWriteError(PipelineError, OSError):
    """A cache's files cannot be written. It ends the pass, and is raised on the consumer's thread."""


class DiskStore(Store):
    """Reads committed segments, and appends new ones that outlive a kill of the process.

    Elements are encoded and decoded on the loop, but files are touched only on threads. At most one *job* is under way
    there, which may be one read or one write ahead of the stage. A method runs on the loop unless it says otherwise.
    """

    def __init__(self, context: Context, location: CacheLocation) -> None:
        self._context = context
        self._location = location
        self._cancel_token = CancelToken()
        self._allow_pickle = context.session.options.allow_pickle
        self._job: concurrent.futures.Future[Any] | None = None
        self._segments: list[Segment] = []
        # For reading.
        self._reader: SegmentReader | None = None
        self._metadata: SegmentMetadata | None = None  # That of the reader's segment.
        self._frames: deque[Frame] = deque()
        self._decoded: list[Any] = []  # The elements of the current frame.
        self._decoded_start = 0
        self._share_blocks = False  # Whether arrays may be views of the block that they were read into.
        # For writing.
        self._writer: SegmentWriter | None = None
        self._began_at = 0.0
        self._committed_at = 0.0

    @property
    def _folder(self) -> Folder:
        return self._location.folder

    async def open(self) -> None:
        try:
            self._segments, self.complete = await threads.run(self._find_chain)
        except FrameError as error:
            raise await self._remove_damaged(self._folder.marker.name, error) from None
        self.identity = self._folder.digest[:_IDENTITY_BYTES]
        self.end = self._segments[-1].end if self._segments else 0
        self.committed = self.end

    def _find_chain(self) -> Chain:
        """Runs on a thread."""
        self._location.find(Storage(self._context.session, {}, self._cancel_token))
        commits = [job for job, path in _last_commits.copy().items() if path == self._folder.path]
        concurrent.futures.wait(commits, _LAST_COMMIT_SECONDS)
        return self._folder.find_chain()

    async def _finish_job(self) -> Any:
        """The outcome of the job that is under way, if any. If this wait is cancelled, `close` still finds the job."""
        job = self._job
        if job is None:
            return None
        await threads.finished(job)
        self._job = None
        return job.result()

    # Reading.

    def expect_batches(self) -> None:
        self._share_blocks = True

    async def metadata(self, position: int) -> SegmentMetadata | None:
        if self._reader is not None and self._reader.segment.start <= position < self._reader.segment.end:
            return self._metadata
        segment = self._segments[bisect_right(self._segments, position, key=lambda segment: segment.start) - 1]
        await self._drop_read_ahead()
        self._job = threads.submit(self._open_segment, segment)
        try:
            await self._finish_job()
        except FileNotFoundError:
            return None
        except FrameError as error:
            raise await self._remove_damaged(segment.name, error) from None
        return self._metadata

    def _open_segment(self, segment: Segment) -> None:
        """Runs on a thread."""
        self._close_reader()
        self._reader = SegmentReader(self._folder.path, segment)
        try:
            self._metadata = SegmentMetadata.decode(self._reader.metadata)
            if any(not segment.start <= position <= segment.end for position in self._metadata.positions):
                raise ValueError("a waypoint lies outside its segment")
        except (codec.DecodeError, TypeError, ValueError):
            self._close_reader()
            raise FrameError("its note cannot be read") from None

    async def read(self, position: int, n: int) -> list[Any]:
        if not 0 <= position - self._decoded_start < len(self._decoded):
            assert self._reader is not None
            name = self._reader.segment.name
            try:
                frame = await self._frame_at(self._reader, position)
                self._decoded = self._decode(frame)
                self._decoded_start = frame.start
            except FrameError as error:
                raise await self._remove_damaged(name, error) from None
            except codec.DecodeError as error:  # The file is sound, and may only need `allow_pickle`, so it stays.
                path = self._folder.path / name
                raise DataError(f"{self._context.name}: {path} cannot be read: {error}") from error.__cause__
        offset = position - self._decoded_start
        return self._decoded[offset : offset + n]

    async def _frame_at(self, reader: SegmentReader, position: int) -> Frame:
        frames = self._frames
        while True:
            while frames:
                frame = frames.popleft()
                if position < frame.end:
                    return frame
            read = partial(reader.read, max_bytes=_READ_BYTES, share_block=self._share_blocks)
            if self._job is None:
                self._job = threads.submit(read, position)
            frames += await self._finish_job()
            if position < frames[-1].end < reader.segment.end:  # Read ahead, unless a skip has gone past these frames.
                self._job = threads.submit(read, frames[-1].end)

    def _decode(self, frame: Frame) -> list[Any]:
        elements = frame.elements(self._allow_pickle)
        if not frame.shares_block or len(frame.parts) == 1:
            return elements
        _, *views = frame.parts
        smallest = min(map(len, views))
        stacked = [array for array in stacked_arrays(elements) if array.nbytes >= smallest]
        if len(stacked) == len(views):
            return elements
        # The batch may hand one of these arrays on as it is, and that view would keep the whole block alive.
        self._share_blocks = False
        return frame.detached().elements(self._allow_pickle)

    async def _drop_read_ahead(self) -> None:
        with contextlib.suppress(FrameError, OSError):  # Nobody needs those frames, so their errors do not matter.
            await self._finish_job()
        self._frames.clear()
        self._decoded = []

    def _close_reader(self) -> None:
        reader = self._reader
        if reader is not None:
            self._reader = None
            reader.close()

    async def _remove_damaged(self, name: str, error: Exception) -> DataError:
        """Remove a damaged file, so that the next pass repairs the cache. Gives the error for this pass."""
        removed = await threads.run(self._folder.remove, name)
        remedy = "It has been removed, and the next pass" if removed else "Remove it, and the next pass"
        return DataError(
            f"{self._context.name}: the cache's file {self._folder.path / name} is damaged: {error}. "
            f"{remedy} computes what is missing"
        )

    async def abandon(self, *, remove: bool) -> None:
        await self._drop_read_ahead()
        self._close_reader()
        if remove:
            await threads.run(self._remove_segments)
        self._segments = []
        self.end = 0
        self.committed = 0

    def _remove_segments(self) -> None:
        """Runs on a thread. The last goes first, so that what is left at any moment is a chain from the start."""
        for segment in reversed(self._segments):
            self._folder.remove(segment.name)

    # Writing.

    async def start_writing(self) -> None:
        await self._drop_read_ahead()
        self._close_reader()
        in_inner_dataset = self._context.env.scope.path != 0
        self._job = threads.submit(self._location.prepare, in_inner_dataset)
        if replaced := await self._finish_write():
            self._context.session.warn(
                f"{self._context.name}: building the cache anew, because {replaced.reason}. "
                f"The old one lies in {replaced.path}; delete that folder if you no longer need it"
            )
        self._began_at = monotonic()
        self._committed_at = self._began_at
        self._writer = SegmentWriter(self._folder.path, self.end, self._segments[-1].id if self._segments else ROOT)

    def append(self, run: AnyRun) -> AnyRun:
        assert self._writer is not None
        rows = as_rows(run)  # The files hold rows.
        self._writer.add(codec.encode_parts(rows, allow_pickle=self._allow_pickle), len(rows))
        try:
            # The originals may be a source's own. An edit downstream would then change the cache's identity.
            return copy_run(rows)
        except codec.EncodeError:  # They can be pickled, but not copied.
            return rows

    def check(self, element: Any) -> None:
        codec.encode_parts(element, allow_pickle=self._allow_pickle)

    async def commit_if_due(self, recording: Recording) -> Recording:
        writer = self._writer
        assert writer is not None
        if self._location.should_record_changes:
            await threads.run(self._location.record_changes)
        if writer.write_is_due:
            await self._finish_write()
            self._job = threads.submit(writer.write, writer.take())
        share = (self._committed_at - self._began_at) * SIZES.segment_time_share
        period = min(max(share, SIZES.min_segment_seconds), SIZES.max_segment_seconds)
        full = writer.bytes >= SIZES.segment_bytes or recording.waypoint_count >= SIZES.segment_waypoints
        if monotonic() - self._committed_at < period and not full:
            return recording
        await self._finish_write()
        metadata = recording.metadata()
        self._job = threads.submit(self._commit, metadata)
        await self._finish_write()
        self._committed_at = monotonic()
        return recording.next_segment(metadata)

    async def finish(self, recording: Recording, *, complete: bool) -> None:
        await self._finish_write()
        await threads.run(self._location.record_changes)
        self._job = threads.submit(self._commit_last, recording.metadata(), complete)
        await self._finish_write()
        self._writer = None

    async def _finish_write(self) -> Any:
        """`_finish_job`, for a job that writes."""
        try:
            return await self._finish_job()
        except OSError as error:
            self.accepting = False
            if isinstance(error, FileNotFoundError) and self._writer is not None:
                return None  # The folder was deleted, or a writer that finished first has removed our file.
            raise CacheWriteError(
                error.errno,
                f"{self._context.name}: cannot write to the cache in {self._folder.path}: {error.strerror or error}. "
                "Make room there or choose another path; the next pass carries on from what is stored",
            ) from error

    def _commit(self, metadata: SegmentMetadata) -> None:
        """Runs on a thread."""
        assert self._writer is not None
        if not self.accepting or self._folder.marker.exists():
            self.accepting = False
        elif self._writer.segment.size:
            segment = self._writer.commit(metadata.encode())
            self._segments.append(segment)
            self._writer = SegmentWriter(self._folder.path, segment.end, segment.id)
            self.committed = segment.end

    def _commit_last(self, metadata: SegmentMetadata, complete: bool) -> None:
        """Runs on a thread. An unfinished pass is kept only if another could carry it on."""
        assert self._writer is not None
        can_carry_on = metadata.unsaveable_reason is None
        try:
            if complete or can_carry_on:
                self._commit(metadata)
            if self.accepting and complete:
                self._location.publish(self._writer.segment.parent)
                return
        finally:
            self.accepting = False
            self._writer.discard()
        if not can_carry_on and not self._folder.marker.exists():
            self._remove_segments()
        self._folder.remove_unpublished()

    # Closing.

    def close(self, recording: Recording | None) -> None:
        self._cancel_token.set()
        self._frames.clear()
        self._decoded = []
        if self._job is None and self._writer is None:
            self._close_reader()
            return
        metadata = None
        end = None
        if recording is not None and self._writer is not None:
            metadata = recording.metadata()
            end = recording.end.position
        try:
            job = threads.submit(self._close_files, self._job, metadata, end)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            return
        _last_commits[job] = self._folder.path
        job.add_done_callback(_last_commits.pop)
        self._context.wait_at_close(job)

    def _close_files(
        self, job: concurrent.futures.Future[Any] | None, metadata: SegmentMetadata | None, end: int | None
    ) -> None:
        """Runs on a thread. After `job`, it commits the elements before `end`, which `metadata` describes."""
        failed = job is not None and job.exception() is not None
        self._close_reader()
        if self._writer is None:
            return
        if metadata is not None and not failed and self._writer.segment.end == end:
            with contextlib.suppress(OSError):  # Nobody is left to tell, and the next pass will meet the same error.
                self._commit_last(metadata, complete=False)
        self._writer.discard()
