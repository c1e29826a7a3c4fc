"""`batch`: consecutive elements, collated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema, count, log_of, optional
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import RunWithFailures, group_failure, join_runs, same_run_type
from asyncpipe._engine.node import Cardinality
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.collator import Batching, Collator


@dataclass(eq=False, repr=False)
class Batch(Batching):
    kind = "batch"

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _BatchStage(self, context, mark)

    def state_schema(self) -> Schema:
        return MarkOf(self.input), count, optional(log_of(True))

    def cardinality(self) -> Cardinality:
        count = self.input.cardinality()
        if count is None or count == math.inf:
            return count
        return count // self.batch_size if self.drop_remainder else -(-count // self.batch_size)

    def rows(self) -> int | None:
        return self.batch_size if self.drop_remainder and self.collate in (None, list) else None


class _BatchStage(Stage):
    """Its state is the input's mark at the start of the next batch, and by how much a last batch fell short.

    A remainder that holds a failure is never dropped, since that may be why the input ended. The tape notes it.
    """

    lazy = True

    def __init__(self, node: Batch, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, self._shortfall, cursor = state_of(mark, (None, 0, None))
        self._spoilt_remainder = context.replay_log(cursor)
        rows = node.input.sliced() if node.stacks_plainly else None
        env = context.env._replace(find_rows=rows.at if rows else None)
        self._tracked = TrackedInput(Port(context, node.input, input_mark, env=env))
        self._node, self._size = node, node.batch_size
        self._collator = Collator(context, node, rows)
        self._consumed = self._tracked.position
        self._loose: list[Any] = []  # fewer than a batch
        self._groups: list[Any] = []  # not yet collated
        if node.stacks_plainly:
            self._tracked.port.stage.expect_batches(self._size, self._consumed)

    async def pull(self, n: int) -> list[Any]:
        self._tracked.at(self._consumed)
        n = min(n, self._collator.stride)
        while not self._groups:
            if run := await self._tracked.pull(n * self._size - len(self._loose)):
                self._group(run)
            elif not self._group_remainder():
                return []
        return await self._collate(n)

    def mark(self) -> Mark:
        return Mark(self.position, (self._tracked.at(self._consumed), self._shortfall, self._spoilt_remainder.cursor))

    async def skip(self, n: int) -> int | None:
        if self._groups or self._loose:
            return None
        node = self._node
        if node.drop_remainder and not self.context.replaying and (total := node.cardinality()) is not None:
            if self.position >= total:
                return None
            n = int(min(n, total - self.position))
        count, rest = divmod(await self._tracked.skip(n * self._size), self._size)
        count += rest > 0 and (not node.drop_remainder or self._was_spoilt())
        self._advance(count)
        return count

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        """Asks for the wanted batches' elements only, so that a parallel map does not run ahead into the others."""
        if self._groups or self._loose:
            return None
        batches: list[Any] = []
        for position in positions:
            start = self._consumed + (position - self.position) * self._size
            self._group(await self._tracked.gather(range(start, start + self._size)))
            if not self._groups and not self._group_remainder():
                break
            self._consumed, self.position = start, position
            batches = join_runs(batches, await self._collate(1))
            self.position += 1
        return batches

    def close(self) -> None:
        self._loose, self._groups = [], []
        self._collator.close()

    def _group(self, run: list[Any]) -> None:
        loose, size = join_runs(self._loose, run), self._size
        whole = len(loose) - len(loose) % size
        if whole:
            self._groups = [loose[start : start + size] for start in range(0, whole, size)]
            if type(loose) is RunWithFailures:
                self._groups = RunWithFailures(group_failure(group) or group for group in self._groups)
            loose = same_run_type(loose, loose[whole:])
        self._loose = loose

    def _group_remainder(self) -> bool:
        rest, self._loose = list(self._loose), []
        failure = group_failure(rest)
        if not self._node.drop_remainder:
            self._groups = RunWithFailures([failure]) if failure else [rest] * bool(rest)
        elif self.context.replaying:
            self._groups = RunWithFailures([earlier_failure()] * self._was_spoilt())
        elif failure:
            failure.uncertain = True
            self._spoilt_remainder.write(True)
            self._groups = RunWithFailures([failure])
        return bool(self._groups)

    def _was_spoilt(self) -> bool:
        if spoilt := bool(self._spoilt_remainder.peek()):
            self._spoilt_remainder.advance()
        return spoilt

    async def _collate(self, n: int) -> list[Any]:
        groups = self._groups
        group_bytes = self._size * self._tracked.port.element_bytes
        batches = await self._collator.apply(self.position, same_run_type(groups, groups[:n]), group_bytes)
        self._groups = same_run_type(groups, groups[len(batches) :])
        self._advance(len(batches))
        return batches

    def _advance(self, batches: int) -> None:
        nominal = self._consumed + batches * self._size
        self._consumed = min(nominal, self._tracked.position)
        self._shortfall += nominal - self._consumed
