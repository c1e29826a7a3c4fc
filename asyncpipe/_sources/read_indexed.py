"""The source behind a `read_*` function with `index=`: the records of some files, in any order.

`_index` does the reading, on threads. `_engine/orders.py` describes how the stages after this one tell it the order.
"""

import weakref
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import Schema, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, FileSet, Node, OneToOne, counted
from asyncpipe._engine.orders import FollowingStage, IndexView, Order, Scattered, Schedule
from asyncpipe._engine.runs import AnyRun, cut
from asyncpipe._engine.session import Session
from asyncpipe._formats.parquet import Parquet
from asyncpipe._formats.scan import DeferredSummary, is_summary
from asyncpipe._index.catalog import Catalog
from asyncpipe._index.loads import MAX_AHEAD_BYTES, runs_in_order
from asyncpipe._index.scan import Reader
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.compression import COMPRESSIONS
from asyncpipe._io.paths import redact
from asyncpipe._sources.fetcher import Fetcher
from asyncpipe._sources.read_files import stored_arguments
from asyncpipe._util import threads
from asyncpipe._util.memo import Memo

_MAX_SHARED_CATALOGS = 4
_SHORT_GAP_BYTES = 1 << 20
_MIN_AHEAD_SHARE = 1 << 20  # The open inputs of an interleave share what may be loaded ahead.


@dataclass(eq=False, repr=False)
class ReadIndexed(Node):
    """The immutable node of a reader with `index=`, or of a concatenation of them.

    Neither the patterns nor the index's place is among its `arguments`, so a user may move both and then restore.
    """

    kind = "read_indexed"
    has_index = True

    readers: tuple[Reader, ...]

    def open(self, context: Context, mark: Mark | None) -> FollowingStage:
        return _ReadIndexedStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        first, *others = (stored_arguments(reader.format, reader.compression) for reader in self.readers)
        return first | ({"the readers after it": others} if others else {})

    def state_schema(self) -> Schema:
        """The summary of the files' names and records."""
        return optional(is_summary)

    def file_sets(self) -> list[FileSet]:
        return [FileSet(reader.patterns, reader.storage_options, reader.format) for reader in self.readers]

    def cardinality(self) -> Cardinality:
        return counted(self)

    def count_by_index(self, session: Session) -> int:
        return self.open_catalog(session).size

    def open_catalog(self, session: Session) -> Catalog:
        """It blocks, and builds what the index lacks. A Ctrl-C stops the threads that do that."""
        cancel_token = CancelToken()
        session.on_end(cancel_token.set)
        return Catalog(self.readers, session, cancel_token)


def check_seekable(indexed: Node) -> None:
    """For `shuffle()`: raise if the source's arguments alone show that its records cannot be read singly."""
    source = next(indexed.walk())
    assert isinstance(source, ReadIndexed)
    suffixes = tuple(suffix for compression in COMPRESSIONS.values() for suffix in compression.suffixes)
    for reader in source.readers:
        if isinstance(reader.format, Parquet):
            raise _not_seekable_error("Parquet is read a row group at a time")
        for name in map(redact, reader.patterns):
            if reader.compression in COMPRESSIONS or (reader.compression and name.lower().endswith(suffixes)):
                raise _not_seekable_error(f"{name} is compressed")


def _not_seekable_error(reason: str) -> ValueError:
    return ValueError(
        f"shuffle() reads an index's records singly, but {reason}; use block_shuffle(), or give shuffle a buffer_size"
    )


def concatenated(parts: list[Node]) -> Node | None:
    """One source for all the `parts`, if each is an indexed reader. Their options and buffers come after it."""
    sources = []
    wrappers: list[OneToOne] = []
    for part in parts:
        while isinstance(part, OneToOne) and (part.has_no_stage or part.only_buffers):
            wrappers.append(part)
            part = part.input
        if not isinstance(part, ReadIndexed):
            return None
        sources.append(part)
    name = "+".join(dict.fromkeys(name for source in sources for name in source.name.split("+")))
    readers = tuple(reader for source in sources for reader in source.readers)
    node: Node = ReadIndexed(readers, name=name, serial=min(source.serial for source in sources))
    for wrapper in wrappers:
        node = replace(wrapper, input=node)
    return node


class _Catalogs:
    """The latest catalogs of one group's stages, which the rounds of a `repeat` and the partitions of a job share.

    Any thread may call it.
    """

    def __init__(self) -> None:
        self._catalogs = Memo[str, Catalog](_MAX_SHARED_CATALOGS)
        self._tokens: weakref.WeakSet[CancelToken] = weakref.WeakSet()

    def open(self, readers: tuple[Reader, ...], session: Session, opening_token: CancelToken) -> Catalog:
        def make() -> Catalog:
            cancel_token = CancelToken()  # It outlasts the stage, as the catalog may.
            self._tokens.add(cancel_token)
            session.on_end(self._cancel_all)
            with opening_token.on_cancel(cancel_token.set):
                catalog = Catalog(readers, session, cancel_token)
            opening_token.check()  # Or other stages would be given a catalog that has been cancelled.
            return catalog

        return self._catalogs.get(repr(readers), make)

    def _cancel_all(self) -> None:
        self._catalogs = Memo(_MAX_SHARED_CATALOGS)  # The group outlives the pass.
        for token in list(self._tokens):
            token.set()


class _ReadIndexedStage(FollowingStage):
    """Steps a blocking generator of the order's runs. It runs on the loop, and never touches a file there.

    A bad record is a failure in its place. A file that cannot be read ends the pass instead: each of its records has a
    position, so going on would lose them all, while a state that is saved then loses none.
    """

    def __init__(self, node: ReadIndexed, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node = node
        self._summary = DeferredSummary(state_of(mark, None))
        self._opening_token = CancelToken()
        self._opening: Future[Catalog] | None = None  # While a thread is at work on it.
        self._fetcher: Fetcher[AnyRun] | None = None
        self._run: AnyRun = []
        self._taken = 0

    def mark(self) -> Mark:
        return Mark(self.mark_position, self._summary)

    def locate(self, position: int) -> str | None:
        if self._view is None or not 0 <= position < self._view.size:
            return None
        catalog: Catalog = self._view.catalog
        return catalog.file_at(position).name

    def close(self) -> None:
        self._close_fetcher()
        if self._opening is not None:
            self._opening_token.set()
            self.context.wait_at_close(self._opening)

    async def open_view(self) -> IndexView:
        self._opening = threads.submit(self._open_catalog, self.context.shared(_Catalogs))
        await threads.finished(self._opening)
        try:
            catalog = self._opening.result()
        finally:
            self._opening = None  # It may hold an error, which will hold the consumer's frames.
        short_gap = max(_SHORT_GAP_BYTES, catalog.longest_span_weight) // catalog.mean_weight
        return IndexView(catalog.size, short_gap, catalog)

    async def begin(self, order: Order | Schedule) -> None:
        self._close_fetcher()
        catalog: Catalog = (await self.index_view()).catalog
        if isinstance(order, Scattered) and not order.is_rising and (file := catalog.first_unseekable()):
            raise _not_seekable_error(f"{file.name} is compressed")
        context = self.context
        cancel_token = CancelToken()
        runs: Generator[AnyRun, None, None]
        max_ahead = max(_MIN_AHEAD_SHARE, MAX_AHEAD_BYTES // context.env.max_open)
        if isinstance(order, range | Scattered):
            runs = runs_in_order(catalog, order, context.name, cancel_token, max_ahead)
        else:
            runs = order.runs(context.name, cancel_token, max_ahead)
        self._fetcher = Fetcher(runs, cancel_token)

    async def read(self, n: int) -> AnyRun:
        assert self._fetcher is not None
        if self._taken == len(self._run):
            self._run = []
            self._taken = 0
            self._run = await self._fetcher.next() or []
            if self.context.session.max_run_length > 1:
                self._fetcher.start()
        start = self._taken
        self._taken = min(start + n, len(self._run))
        return cut(self._run, start, self._taken)

    def _open_catalog(self, catalogs: _Catalogs) -> Catalog:
        """This blocks, so it runs on a thread."""
        catalog = catalogs.open(self._node.readers, self.context.session, self._opening_token)
        self._summary.confirm(self._node.name, catalog.identities(), self._opening_token, "other records")
        return catalog

    def _close_fetcher(self) -> None:
        fetcher = self._fetcher
        self._fetcher = None
        self._run = []
        self._taken = 0
        if fetcher is not None and (cleanup := fetcher.close()):
            self.context.wait_at_close(cleanup)
