"""What a job does with its files, and in which order.

A job works on one *part* at a time. That has a *draft* of its next file and one of its failures, on the local disk.

If the output is local too, all that goes to the drafts also goes to the part's journal, and a *commit* adds the state
there. The next run writes the drafts again from the journal, so a kill may leave them in any condition.

A part that is full, or the last, is *published*:

1. The drafts are finished, and *staged*: moved or uploaded to hidden names beside their final ones.
2. The record is replaced. It now lists those files and has the state after them, so this is the commit.
3. The staged files get their final names, and the journal is removed.
4. The file is added to the index, while the next part goes on.

A run that finds the record reads and checks first, and changes nothing until it has something to write. Then it
*settles* what the last run left: it does steps 3 and 4 again, and removes whatever the record does not name.
"""

import concurrent.futures
import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from msgspec.structs import replace

from asyncpipe._checkpoint.marks import state_mismatch
from asyncpipe._checkpoint.signature import check_signature, signature
from asyncpipe._codec import codec
from asyncpipe._engine.node import Node
from asyncpipe._engine.runs import AnyRun
from asyncpipe._formats.scan import describe_change, summarize
from asyncpipe._index.builder import Builder
from asyncpipe._index.folder import BESIDE_DATA
from asyncpipe._index.scan import Reader
from asyncpipe._io.paths import File, digest_of_names, is_url, redact
from asyncpipe._io.storage import Storage, look_up
from asyncpipe._sinks.folders import Folders, Series
from asyncpipe._sinks.formats.base import OutputFormat
from asyncpipe._sinks.inputs import input_files
from asyncpipe._sinks.job import Written
from asyncpipe._sinks.journal import FAILURES, OUTPUT, Journal
from asyncpipe._sinks.lease import Lease
from asyncpipe._sinks.part import Part
from asyncpipe._sinks.record import Progress, Record
from asyncpipe._sinks.summary import WriteSummary
from asyncpipe._util import threads
from asyncpipe._util.files import make_folder
from asyncpipe._util.locks import try_lock
from asyncpipe.errors import CheckpointError, PipelineError

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_KEPT = "lock", "record"  # Of the files in a job's own folder.
_MAYBE_UNINDEXED = 2  # The last files, of which one was being indexed when the next was published.
_START_AGAIN = "to start again, pass overwrite=True"


class NoRoomError(PipelineError, OSError):
    """A job's disk is full. What it had committed is whole."""


class Settings(NamedTuple):
    """The immutable arguments of a `write_*` method. The folders are absolute paths or URLs."""

    folder: str
    prefix: str
    format: OutputFormat
    max_file_bytes: int
    failures: str | None
    overwrite: bool
    storage_options: Mapping[str, Any]


class Output:
    """The files of one run of a job. Its methods block, and all but the constructor belong to one thread.

    `open` must come first, and `close` last. After any error, only `close` may follow.
    """

    _folders: Folders
    _files: Series
    _record: Record
    _progress: Progress  # Of the last commit.
    _work_folder: Path  # For the lock, the drafts and the journal.

    def __init__(self, root: Node, settings: Settings, storage: Storage) -> None:
        self._root = root
        self._settings = settings
        self._storage = storage
        self._name = settings.format.name
        self._is_remote = is_url(settings.folder)
        self._writer = os.urandom(8).hex()
        self._held = contextlib.ExitStack()
        self._lease: Lease | None = None
        self._failure_files: Series | None = None
        self._stored: Record | None = None  # The record as it lies in the folder.
        self._journal: Journal | None = None
        self._part: Part | None = None  # There is none until it has settled.
        self._indexing: concurrent.futures.Future[None] | None = None

    @property
    def is_finished(self) -> bool:
        return self._record.is_finished

    @property
    def summary(self) -> WriteSummary:
        sizes = self._record.sizes
        return WriteSummary(self._progress.elements, self._progress.failures, len(sizes), sum(sizes))

    def open(self) -> bytes | None:
        """Take the prefix, and return the state to go on from. Raises if the folder does not fit the job."""
        settings = self._settings
        self._folders = Folders(settings.folder, settings.prefix, settings.storage_options, self._storage.cancel_token)
        self._files = self._folders.output(settings.format.extension)
        if self._folders.read_record() is None:  # Not even a lock is left in a folder that is somebody else's.
            present = self._files.present()
            if present and self._folders.read_record() is None:  # Another run may have just written both.
                self._files.refuse_others(present, ())
        self._lock()

        job = self._stored = self._folders.read_record()
        progress = Progress()
        if job is not None and not settings.overwrite:
            self._journal = self._journal_of(job)
            progress = (self._journal and self._journal.load()) or job.progress
        goes_on = job is not None and not settings.overwrite and (progress.position > 0 or job.is_finished)
        self._progress = progress if goes_on else Progress()
        self._record = job if job is not None and goes_on else self._new_record(job)
        self._find_failures_place()
        if goes_on:
            self._check_pipeline()
        self._check_files()
        self._check_inputs()
        return self._progress.state

    def write(self, run: AnyRun, position: int) -> Written:
        with self._explaining_errors():
            return (self._part or self._settle()).write(run, position)

    def commit(self, state: bytes | None, is_last: bool, is_finished: bool) -> None:
        if self._part is None and not is_finished:
            return
        with self._explaining_errors():
            part = self._part or self._settle()
            # What no journal keeps for another run is published as it is.
            is_stranded = is_last and not part.is_empty and (self._journal is None or state is None)
            if part.is_full or is_stranded or (is_finished and not self.is_finished):
                self._publish(part, state, is_finished)
            elif self._journal is not None and not self.is_finished:
                part.commit(state)
                self._progress = part.progress
            if is_last:
                self._wait_for_index()

    def close(self) -> None:
        with self._held:
            if self._part is not None:
                self._part.close()
            if self._indexing is not None:
                concurrent.futures.wait([self._indexing])

    # Opening.

    def _lock(self) -> None:
        settings = self._settings
        if self._is_remote:
            options = settings.storage_options
            endpoint = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
            name = digest_of_names(redact(settings.folder), redact(str(endpoint)), settings.prefix)
            self._work_folder = platformdirs.user_cache_path("asyncpipe", appauthor=False) / "jobs" / name
        else:
            self._work_folder = Path(settings.folder, self._folders.own_folder)
        make_folder(self._work_folder)
        lock = self._work_folder / "lock"
        if not self._held.enter_context(try_lock(lock)):
            raise self._second_writer()
        if self._is_remote:
            self._lease = Lease(self._folders.place, f"{self._folders.own_folder}/lease", lock, self._second_writer)
            self._lease.wait_until_free(self._storage.cancel_token)
            self._held.callback(self._lease.release)
            self._folders.place.make(self._folders.own_folder)
            try:
                self._lease.take()
            except FileNotFoundError as error:  # An object store needs no folder, so it lacks more than that.
                problem = f"{self._name}: the folder's bucket does not exist; make it first"
                raise FileNotFoundError(errno.ENOENT, problem, redact(settings.folder)) from error

    def _second_writer(self) -> PipelineError:
        return PipelineError(
            f"{self._name}: another writer is at work on the prefix {self._settings.prefix!r} in "
            f"{redact(self._settings.folder)}; give each its own prefix, or wait until that one has ended"
        )

    def _journal_of(self, job: Record) -> Journal | None:
        return None if self._is_remote else Journal(self._work_folder, job.job, job.part)

    def _new_record(self, earlier: Record | None) -> Record:
        job = Record(
            job=os.urandom(8).hex(),
            writer=self._writer,
            extension=self._settings.format.extension,
            signature=codec.encode(signature(self._root)),
            removals=() if earlier is None else self._folders.files_of(earlier),
        )
        self._journal = self._journal_of(job)
        return job

    def _find_failures_place(self) -> None:
        """Without `failures=`, those of an earlier run still go where they were meant to."""
        path = self._settings.failures
        if path is not None:
            self._record = replace(self._record, failures_place=self._folders.stored_form(path))
        elif self._record.failures_place is not None and self._progress.failures:
            path = self._folders.whole_form(self._record.failures_place)
        self._failure_files = None if path is None else self._folders.failures(path)

    def _check_pipeline(self) -> None:
        job = self._record
        where = f"the job with the prefix {self._settings.prefix!r} in {redact(self._settings.folder)}"
        if job.extension != self._settings.format.extension:
            raise CheckpointError(
                f"{self._name}: {where} writes {job.extension} files, and not {self._settings.format.extension}; "
                f"choose another prefix or, {_START_AGAIN}"
            )
        try:
            check_signature(codec.decode(job.signature), self._root)
        except CheckpointError as error:
            raise CheckpointError(f"{self._name}: {where} had another pipeline: {error}; {_START_AGAIN}") from None
        if self._progress.state is None and not job.is_finished:
            raise CheckpointError(
                f"{self._name}: {where} was interrupted, and cannot be continued since its pipeline cannot be saved; "
                f"choose another prefix or, {_START_AGAIN}"
            )

    def _series(self) -> Iterator[tuple[Series, str | None, tuple[int, ...]]]:
        """Each with its place as a `Removal` has it, and the sizes of its files."""
        yield self._files, None, self._record.sizes
        if self._failure_files is not None:
            yield self._failure_files, self._record.failures_place, self._record.failure_sizes

    def _check_files(self) -> None:
        job = self._record
        for series, place, sizes in self._series():
            present = series.present()
            old = [name for removal in job.removals if removal.place == place for name in removal.names]
            series.refuse_others(present, [*old, *map(series.name, range(len(sizes)))])
            series.check_whole(present, job, sizes)

    def _check_inputs(self) -> None:
        job = self._record
        files = input_files(self._root, self._storage)
        if files is None:
            return
        own = self._own_files_among(files)
        if own and job.removals:
            raise ValueError(
                f"{self._name}: the pipeline reads {redact(min(own).path)}, which overwrite=True would remove; write "
                "to another folder or prefix"
            )
        if own and not job.is_finished:
            raise ValueError(
                f"{self._name}: the pipeline would now read {redact(min(own).path)}, which this job has written; to go "
                "on, give the reader a pattern that matches only the input"
            )
        files = [file for file in files if file not in own]
        token = self._storage.cancel_token
        if not job.is_finished:
            self._record = replace(job, inputs=summarize(files, token))
        elif job.inputs is not None and (change := describe_change(job.inputs, files, token)):
            raise state_mismatch(self._name, f"the job has finished on other input: {change}, with overwrite=True")

    def _own_files_among(self, files: list[File]) -> set[File]:
        paths: set[str] = set()
        for removal in self._folders.files_of(self._record):
            folder = self._settings.folder if removal.place is None else self._folders.whole_form(removal.place)
            paths.update(_identity(f"{folder}/{name}") for name in removal.names)
        names = set(map(os.path.basename, paths))
        return {file for file in files if os.path.basename(file.path) in names and _identity(file.path) in paths}

    # Writing.

    def _settle(self) -> Part:
        for series, _, _ in self._series():
            series.place.make(series.own_folder if series is self._files else "")
        if self._record != self._stored:
            self._write_record(self._record)
        if self._record.removals:
            for removal in self._record.removals:
                self._folders.remove(removal)
            self._write_record(replace(self._record, removals=()))
        for series, _, sizes in self._series():
            series.show_staged(self._record, len(sizes))
        for path in self._work_folder.iterdir():
            if path.name not in _KEPT and (self._journal is None or path != self._journal.path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        count = len(self._record.sizes)
        self._begin_index(range(max(0, count - _MAYBE_UNINDEXED), count), None)
        return self._begin_part()

    def _begin_part(self) -> Part:
        settings = self._settings
        part = self._part = Part(
            settings.format,
            self._work_folder / str(self._record.part),
            self._progress,
            None if self.is_finished else self._journal,
            max_bytes=settings.max_file_bytes,
            takes_failures=settings.failures is not None,
            is_settled=bool(self._record.sizes),
            warn=self._storage.session.warn,
        )
        part.restore()
        return part

    def _publish(self, part: Part, state: bytes | None, is_finished: bool) -> None:
        progress = replace(part.progress, state=state, open_bytes=0, open_failure_bytes=0)
        job = replace(self._record, writer=self._writer, progress=progress, is_finished=is_finished)
        job = replace(job, part=job.part + 1)
        staged: list[tuple[Series, int]] = []
        if part.progress.open_failure_bytes:
            assert self._failure_files is not None
            if not job.failure_sizes:
                self._failure_files.claim(job)
            staged.append((self._failure_files, len(job.failure_sizes)))
            job = replace(job, failure_sizes=(*job.failure_sizes, self._stage(part, FAILURES, job, *staged[-1])))
        if part.progress.open_bytes:
            staged.append((self._files, len(job.sizes)))
            job = replace(job, sizes=(*job.sizes, self._stage(part, OUTPUT, job, *staged[-1])))
        self._write_record(job)
        self._progress = progress
        for series, number in staged:
            series.place.move(series.staged_name(job, number), series.name(number))
        if self._journal is not None:
            self._journal.remove()
        part.drafts[FAILURES].drop()
        if part.progress.open_bytes:
            self._begin_index(range(len(job.sizes) - 1, len(job.sizes)), part.drafts[OUTPUT].path)
        self._journal = self._journal_of(job)
        self._begin_part()

    def _stage(self, part: Part, kind: int, job: Record, series: Series, number: int) -> int:
        """Returns the file's size."""
        size = part.drafts[kind].finish()
        series.place.make(series.own_folder)
        series.place.take_in(part.drafts[kind].path, series.staged_name(job, number))
        return size

    def _write_record(self, job: Record) -> None:
        if self._lease is not None:
            self._lease.check()
        self._folders.write_record(job)
        self._record = self._stored = job

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise NoRoomError(
                error.errno,
                f"{self._name}: element {self._progress.position} cannot be written in {self._work_folder}: "
                f"{os.strerror(error.errno)}. All before it are committed; make room, and run the job again",
            ) from error

    # The index.

    def _begin_index(self, numbers: range, copy: Path | None) -> None:
        self._wait_for_index()
        if numbers:
            self._indexing = threads.submit(self._index, list(map(self._files.path, numbers)), copy)

    def _wait_for_index(self) -> None:
        indexing, self._indexing = self._indexing, None
        if indexing is not None:
            indexing.result()

    def _index(self, paths: list[str], copy: Path | None) -> None:
        """Runs on a thread of its own. `copy` has the bytes of the last file, if it still exists."""
        settings = self._settings
        place = f"{settings.folder}/{BESIDE_DATA}"
        reader = Reader(tuple(paths), *settings.format.reader(), settings.storage_options, place)
        try:
            files = [file for file in look_up(paths, self._storage) if file is not None]
            Builder(reader, self._storage, copies={} if copy is None else {paths[-1]: str(copy)}).entries(files)
        except OSError as error:
            self._storage.session.warn(f"{self._name} could not write the index, so a reader will build it: {error}")
        finally:
            if copy is not None:
                copy.unlink(missing_ok=True)


def _identity(path: str) -> str:
    """It is equal for two spellings of one file's path."""
    path = path.removeprefix("file://")
    return redact(path) if is_url(path) else os.path.realpath(path)
