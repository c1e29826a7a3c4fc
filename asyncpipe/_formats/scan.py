"""Reading the files of several patterns, one after another. Blocks, so it runs on a thread."""

import contextlib
import copy
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from asyncpipe._checkpoint.marks import RestoreFailed, changed
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._formats.inventory import Later, difference, summary
from asyncpipe._formats.reader import Cursor, ReadOptions, Records, is_at_end, read_blocks
from asyncpipe._io.cancel import ReadCancelled
from asyncpipe._io.names import File, is_url, shown
from asyncpipe._io.storage import Storage
from asyncpipe.errors import CheckpointError

E = TypeVar("E", bound=BaseException)
Place = tuple[int, int]  # the index of a pattern, and of a file among its matches


class Piece(NamedTuple):
    """A block of records, or the error that ends a file."""

    place: Place
    file: File
    records: Records
    cursor: Cursor | None
    error: Exception | None = None
    final: bool = False  # nothing follows, and every file is closed

    def own_error(self) -> Exception:
        """A copy for the loop to deliver, since the thread that made this piece may hold it a moment longer."""
        assert self.error is not None
        return _detached(self.error)


def following(place: Place) -> Place:
    return place[0], place[1] + 1


class Scan:
    """Lists the files of a reader and reads them in turn. A file that breaks gives one error, and the next is read."""

    def __init__(self, stage: str, patterns: Sequence[str], method: ReadOptions) -> None:
        self._stage, self._patterns, self._method = stage, patterns, method

    def pieces(
        self, place: Place, cursor: Cursor | None, inventory: Later, storage: Storage
    ) -> Generator[Piece, None, None]:
        """From `cursor` in the file at `place`. Checks the files against `inventory`, and notes them there."""
        listings = self._method.format.files(self._patterns, storage)
        if inventory.value is not None:
            self._check(listings, *inventory.value)
        # What is missing now may be put in place before a restore.
        missing = [at for at, listing in enumerate(listings) if _has_gaps(listing)]
        inventory.value = summary(_files(listings, missing)), missing
        for at in range(place[0], len(listings)):
            listing, first = listings[at], place[1] if at == place[0] else 0
            if isinstance(listing, Exception):
                if first == 0:
                    yield Piece((at, 0), File(self._patterns[at]), [], None, _detached(listing))
                continue
            for index in range(first, len(listing)):
                pieces = self._read((at, index), listing[index], cursor if (at, index) == place else None, storage)
                yield from _with_the_end(pieces) if (at + 1, index + 1) == (len(listings), len(listing)) else pieces

    def _check(self, listings: list[list[File] | Exception], saved: Any, missing: list[int]) -> None:
        excused = set(missing)
        for at, listing in enumerate(listings):
            if isinstance(listing, Exception) and at not in excused:
                if isinstance(listing, FileNotFoundError):
                    raise changed(self._stage, f"no file matches {shown(self._patterns[at])!r} any more")
                raise RestoreFailed(_detached(listing))
        if problem := difference(saved, _files(listings, missing)):
            raise changed(self._stage, problem)

    def _read(self, place: Place, file: File, cursor: Cursor | None, storage: Storage) -> Generator[Piece, None, None]:
        blocks = read_blocks(file, self._method, cursor, storage)
        try:
            for records, after in blocks:
                yield Piece(place, file, _with_detached_errors(records), after)
                del records
        except CheckpointError as error:
            raise changed(self._stage, str(error)) from None
        except (ReadCancelled, ImportError):
            raise
        except Exception as error:
            yield Piece(place, file, [], None, _detached(error.with_traceback(None)))
        finally:
            blocks.close()


def _with_the_end(pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
    """The end of a local file comes with its last block. For a small file, that spares one of two trips to a thread."""
    with contextlib.closing(pieces):
        for piece in pieces:
            if piece.cursor is None or is_url(piece.file.path) or not is_at_end(piece.cursor):
                yield piece
            elif (further := next(pieces, None)) is None:
                yield piece._replace(final=True)
            else:
                yield from (piece, further)
            del piece


def _detached(error: E) -> E:
    """A copy to deliver. Once raised, an error holds the consumer's frames, and so the iterator. The original is still
    in some suspended generator or reference cycle here, and would keep a dropped iterator from closing."""
    try:
        twin = copy.copy(error)
    except Exception:
        return error
    if str(twin) != str(error):  # its constructor does not take its own `args`
        return error
    twin.__cause__, twin.__traceback__ = error.__cause__, error.__traceback__
    return twin


def _with_detached_errors(records: Records) -> Records:
    if type(records) is RunWithFailures:
        for record in records:
            if type(record) is Failure and record.error is not None:
                record.error = _detached(record.error)
    return records


def _has_gaps(listing: list[File] | Exception) -> bool:
    return isinstance(listing, Exception) or any(file.version is None and not is_url(file.path) for file in listing)


def _files(listings: list[list[File] | Exception], missing: list[int]) -> list[File]:
    left_out = set(missing)
    kept = (listing for at, listing in enumerate(listings) if at not in left_out)
    return [file for listing in kept if not isinstance(listing, Exception) for file in listing]
