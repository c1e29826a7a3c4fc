"""The paths that match some patterns."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from asyncpipe._checkpoint.marks import Mark, RestoreFailed, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import Schema, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Node
from asyncpipe._engine.stage import Stage
from asyncpipe._formats.scan import DeferredSummary, describe_change, is_summary, summarize
from asyncpipe._io.storage import Storage, list_existing
from asyncpipe._sources.blocking import Worker


@dataclass(eq=False, repr=False)
class ListFiles(Node):
    kind: ClassVar[str] = "list_files"

    patterns: tuple[str, ...]
    storage_options: Mapping[str, Any]

    @property
    def random_access(self) -> bool:
        return True

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _Listing(self, context, mark)

    def state_schema(self) -> Schema:
        return optional(is_summary), log_of(True), bool


class _Listing(Stage):
    """A listing that fails is one failed element if it is read in order.

    Whoever picks from it or skips it gets the error raised instead, or a rank could take it for a part with no files.
    """

    def __init__(self, node: ListFiles, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node = node
        inventory, tape, self._failed = state_of(mark, (None, None, False))
        self._inventory = DeferredSummary(inventory)
        self._tape = context.replay_log(tape)
        self._paths: list[str] | None = None
        self._worker = Worker(context, node.storage_options, self._list)

    async def pull(self, n: int) -> list[Any]:
        if self._tape.peek():
            self._tape.advance()
            self._failed = True
            return RunWithFailures([earlier_failure()])
        try:
            paths = await self._listed()
        except (OSError, ValueError) as error:
            self._failed = True
            self._tape.write(True)
            failure = Failure(error.with_traceback(None), None, self.context.location(0))
            return RunWithFailures([failure.truncates(self.context.name)])
        return paths[self.position : self.position + n]

    async def skip(self, n: int) -> int | None:
        return None if self._tape.peek() else min(n, max(0, await self.size() - self.position))

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        paths = await self._listed()
        return [paths[position] for position in positions if position < len(paths)]

    async def size(self) -> int:
        return len(await self._listed())

    def mark(self) -> Mark:
        return Mark(self.position, (self._inventory, self._tape.cursor, self._failed))

    def close(self) -> None:
        self._worker.close()

    async def _listed(self) -> list[str]:
        if self._failed:
            return []
        if self._paths is None:
            try:
                self._paths = await self._worker.next() or []
            except FileNotFoundError as error:
                if self._inventory.value is None:
                    raise
                raise state_mismatch(self.context.name, f"no file matches {error.filename!r} any more") from None
            except OSError as error:
                if self.context.replaying:
                    raise RestoreFailed(error) from None
                raise
        return self._paths

    def _list(self, storage: Storage) -> Generator[list[str], None, None]:
        files = list_existing(self._node.patterns, storage)
        if self._inventory.value is not None and (problem := describe_change(self._inventory.value, files)):
            raise state_mismatch(self._node.name, problem)
        self._inventory.value = summarize(files)
        yield [file.path for file in files]
