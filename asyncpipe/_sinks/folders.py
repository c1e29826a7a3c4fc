"""The folders of one job: the names that it uses there, and whether what lies there agrees with its record."""

import errno
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import is_url, redact
from asyncpipe._sinks import record
from asyncpipe._sinks.places import Place, place_at
from asyncpipe._sinks.record import Record, Removal, Stored
from asyncpipe.errors import DataError

_JOBS = ".asyncpipe-jobs"
_FAILURES_EXTENSION = ".jsonl"
_STAGED = ".staged"


class Series:
    """The immutable names of the files of one prefix in one place: the output, or the failures. Its methods block."""

    def __init__(self, place: Place, prefix: str, extension: str) -> None:
        self.place = place
        self.own_folder = f"{_JOBS}/{prefix}"
        self._prefix = prefix
        self._extension = extension
        # It takes in what other tools write under this prefix, but not the files of the prefix `PREFIX-00000`.
        self._pattern = re.compile(rf"{re.escape(prefix)}-[0-9]{{5,}}(?![0-9])(?!-[0-9]{{5,}}\.)")

    def name(self, number: int) -> str:
        return f"{self._prefix}-{number:05}{self._extension}"

    def path(self, number: int) -> str:
        return f"{self.place.path}/{self.name(number)}"

    def staged_name(self, job: Record, number: int) -> str:
        return f"{self.own_folder}/{job.job}-{job.writer}-{number}{_STAGED}"

    def present(self) -> dict[str, int]:
        """The sizes of the files that have its prefix, by name."""
        return {name: size for name, size in self.place.sizes().items() if self._pattern.match(name)}

    def refuse_others(self, present: Collection[str], own: Collection[str]) -> None:
        if others := set(present).difference(own):
            raise FileExistsError(
                errno.EEXIST,
                f"This file has the prefix {self._prefix!r}, but this job did not write it, so not even overwrite=True "
                "removes it; move it away, or choose another folder or prefix",
                redact(f"{self.place.path}/{min(others)}"),
            )

    def check_whole(self, present: Mapping[str, int], job: Record, sizes: tuple[int, ...]) -> None:
        """Raise unless it has each of the files with these `sizes`. The last may still be staged."""
        for number, size in enumerate(sizes):
            found = present.get(self.name(number))
            if found is None and number == len(sizes) - 1:
                found = self._staged_size(job, number)
            if found != size:
                problem = "is missing" if found is None else f"has {found:,} bytes, and had {size:,}"
                raise DataError(
                    f"{redact(self.path(number))}, which this job has written, {problem}; put it back, or start again "
                    "with overwrite=True"
                )

    def show_staged(self, job: Record, count: int) -> None:
        """Give the last of `count` files its name if it lacks that, and remove the job's other staged files."""
        if count and self._staged_size(job, count - 1) is not None and self.name(count - 1) not in self.present():
            self.place.move(self.staged_name(job, count - 1), self.name(count - 1))
        self.remove_staged(job.job)

    def claim(self, job: Record) -> None:
        """Note whose files these are, in a place that has no record."""
        self.place.make(self.own_folder)
        self.place.write(f"{self.own_folder}/owner", job.job.encode())

    def is_claimed_by_another(self, job: Record) -> bool:
        return self.place.read(f"{self.own_folder}/owner") not in (None, job.job.encode())

    def remove_staged(self, job: str) -> None:
        for name in self.place.sizes(self.own_folder):
            if name.startswith(job) and name.endswith(_STAGED):
                self.place.remove(f"{self.own_folder}/{name}")

    def _staged_size(self, job: Record, number: int) -> int | None:
        return self.place.sizes(self.own_folder).get(self.staged_name(job, number).rpartition("/")[2])


class Folders:
    """The folder of a job, and any that it has named for its failures. It is immutable, and its methods block."""

    def __init__(self, path: str, prefix: str, options: Mapping[str, Any], cancel_token: CancelToken) -> None:
        self._prefix = prefix
        self._options = options
        self._cancel_token = cancel_token
        self.place = place_at(path, options, cancel_token)
        self.own_folder = self.output("").own_folder
        self._record_name = f"{self.own_folder}/record"

    def output(self, extension: str) -> Series:
        return Series(self.place, self._prefix, extension)

    def failures(self, path: str) -> Series:
        return Series(place_at(path, self._options, self._cancel_token), self._prefix, _FAILURES_EXTENSION)

    def stored_form(self, path: str) -> str:
        """How a record names the folder of failures, so that the two may be moved together."""
        return redact(path) if is_url(path) or is_url(self.place.path) else os.path.relpath(path, self.place.path)

    def whole_form(self, stored: str) -> str:
        """The inverse of `stored_form`."""
        is_whole = is_url(stored) or is_url(self.place.path)
        return stored if is_whole else os.path.normpath(os.path.join(self.place.path, stored))

    def read_record(self) -> Record | None:
        data = self.place.read(self._record_name)
        if data is None:
            return None
        name = f"the job's record {redact(self.place.path)}/{self._record_name}"
        remedy = "to start again, remove the folder that it lies in, and the job's files"
        return record.decode(data, Record, Stored(name, remedy))

    def write_record(self, job: Record) -> None:
        self.place.write(self._record_name, record.encode(job))

    def files_of(self, job: Record) -> tuple[Removal, ...]:
        """All that `job` has published, and what it has yet to remove."""
        found = [Removal(None, job.job, tuple(map(self.output(job.extension).name, range(len(job.sizes)))))]
        if job.failures_place is not None:
            series = self.failures(self.whole_form(job.failures_place))
            count = 0 if series.is_claimed_by_another(job) else len(job.failure_sizes)
            found.append(Removal(job.failures_place, job.job, tuple(map(series.name, range(count)))))
        return (*job.removals, *found)

    def remove(self, removal: Removal) -> None:
        series = self.output("") if removal.place is None else self.failures(self.whole_form(removal.place))
        for name in sorted(series.present().keys() & removal.names, reverse=True):
            series.place.remove(name)
        series.remove_staged(removal.job)
