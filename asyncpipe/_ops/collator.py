"""Turns groups of elements into batches. A group that holds a failure fails as a whole."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncpipe._elements.collate import claim_shared_batch, collate, collate_rows, stack_simple_batches
from asyncpipe._elements.structure import Rows
from asyncpipe._engine.calls import Caller
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Unary
from asyncpipe._util import threads

_OFF_LOOP_BYTES = 8 << 20  # copying more than this would hold the loop for too long


@dataclass(eq=False, repr=False)
class Batching(Unary):
    batch_size: int
    drop_remainder: bool
    collate: Callable[[list[Any]], Any] | None  # the user's

    def stack(self, elements: list[Any]) -> Any:
        """The built-in collation."""
        return collate(elements)

    @property
    def stacks_plainly(self) -> bool:
        return self.collate is None and type(self).stack is Batching.stack

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "drop_remainder": self.drop_remainder}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"collate": self.collate}


class Collator:
    def __init__(self, context: Context, node: Batching, rows: Rows | None = None) -> None:
        """With `rows`, the groups hold numbers of those."""
        self._context, self._node, self._rows = context, node, rows
        self._plain = node.stacks_plainly and rows is None
        self._caller = Caller(context, node.collate or self._stack, context.location, builtin=node.collate is None)

    @property
    def stride(self) -> int:
        return self._caller.timer.stride

    async def apply(self, start: int, groups: list[Any], group_bytes: int) -> list[Any]:
        """The batches of as many of the first `groups` as a run has time for. Pass each through `spoiled` first."""
        if self._plain and len(groups) > 1 and type(groups) is not RunWithFailures:
            started = perf_counter()
            if (batches := stack_simple_batches(groups)) is not None:
                self._caller.timer.learn(len(batches), started)
                return batches
        if self._node.collate is None and group_bytes > _OFF_LOOP_BYTES and type(groups[0]) is not Failure:
            try:
                ready = claim_shared_batch(groups[0]) if self._plain else None
                return [await threads.run(self._stack, groups[0]) if ready is None else ready]
            except Exception as error:
                batches = RunWithFailures([Failure(error, groups[0], self._context.location(start))])
        else:
            batches = await self._caller.apply(start, groups)
        if type(batches) is RunWithFailures:
            for group, batch in zip(groups, batches, strict=False):
                if type(batch) is Failure and batch is not group:
                    batch.covers = len(group)
                    batch.argument = group if self._rows is None else self._rows.at(group)
        return batches

    def close(self) -> None:
        self._caller.close()

    def _stack(self, group: list[Any]) -> Any:
        try:
            return self._node.stack(group) if self._rows is None else collate_rows(self._rows, group)
        except ValueError as error:
            raise ValueError(f"{self._node.name}: {error}") from None
