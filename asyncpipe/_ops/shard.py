"""`shard`: every so-manyth element. It is moved beneath one-to-one stages, which then compute only this rank's."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import join_runs, same_run_type
from asyncpipe._engine.node import Cardinality, Node, ShardId, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage


def refuse_hazards(operator: str, input: Node) -> None:
    for node in input.walk():
        if reason := node.nondeterminism_reason():
            raise ValueError(
                f"{operator} cannot follow {node.name}: {reason}. The parts could overlap or miss elements; "
                f"put {operator} before that stage"
            )


def _gives_files(node: Node, context: Context) -> bool:
    """Whether the elements of `node` are the names of files: a listing, or paths that a later stage opens."""
    items = getattr(node, "sequence", None)
    if not (isinstance(items, list | tuple) and items and isinstance(items[0], str | os.PathLike)):
        return node.kind == "list_files"
    return any(reader.info.opens_datasets for reader in context.ancestors())


@dataclass(eq=False, repr=False)
class Shard(Unary):
    kind = "shard"
    selects = ignores_values = True

    num_shards: int
    index: int
    remainder: str

    @property
    def random_access(self) -> bool:
        return self.input.random_access

    def state_schema(self) -> Schema:
        return MarkOf(self.input), int

    def shard_id(self) -> ShardId:
        return ShardId(self.num_shards, self.index)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return (_PickingShard if self.random_access else _StreamingShard)(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"num_shards": self.num_shards, "index": self.index, "remainder": self.remainder}

    def cardinality(self) -> Cardinality:
        count = self.input.cardinality()
        return count if count is None or count == math.inf else self.share(int(count))

    def share(self, count: int) -> int:
        """This rank's number of `count` elements."""
        rounds, rest = divmod(max(count, 0), self.num_shards)
        return rounds + {"keep": self.index < rest, "drop": 0, "pad": rest > 0}[self.remainder]


class _ShardStage(Stage):
    """Element `i` is from the round that starts at `offset + i * num_shards`; padding repeats a round's first.

    The offset is 0 unless the job was resumed on another number of ranks.
    """

    def __init__(self, node: Shard, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, self.offset = state_of(mark, (None, 0))
        self.node = node
        self.input = Port(context, node.input, input_mark)
        self.end: int | float = math.inf  # of the input, once known

    def round_start(self, position: int) -> int:
        return int(self.offset + position * self.node.num_shards)

    def sources(self, positions: Sequence[int]) -> list[int]:
        first, step, index = self.offset + self.node.index, self.node.num_shards, self.node.index
        sources = [first + position * step for position in positions]
        if sources and max(sources) >= self.end:
            return [source if source < self.end else source - index for source in sources]
        return sources

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        return self.input.stage.origins(self.sources(positions), depth - 1) if depth else positions

    def note_no_share(self) -> None:
        """The input has ended before this rank got anything."""
        sources = [node for node in self.node.input.walk() if not node.inputs]
        opened = any(node.opens_datasets for node in self.node.input.walk())
        if self.end and not opened and any(_gives_files(source, self.context) for source in sources):
            self.context.session.warn(
                f"{self.node.name} gives this rank no file, since there are only {self.end}, so it takes no steps; "
                'write more files, shard the records instead, or pass remainder="pad"',
                (self.node, "no share"),
            )

    def locate(self, position: int) -> str | None:
        return self.input.stage.locate(self.sources([position])[0])


class _PickingShard(_ShardStage):
    lazy = True

    async def size(self) -> int:
        self.end = await self.input.size()
        size = self.position + self.node.share(self.end - self.round_start(self.position))
        if not size:
            self.note_no_share()
        return size

    async def pull(self, n: int) -> list[Any]:
        return await self.gather(range(self.position, min(self.position + n, await self.size())))

    def mark(self) -> Mark:
        return Mark(self.position, (self.input.mark(), self.offset))

    async def skip(self, n: int) -> int:
        return min(n, await self.size() - self.position)

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        size = await self.size()
        return await self.input.gather(self.sources([position for position in positions if position < size]))


class _StreamingShard(_ShardStage):
    """A shard of an input that is read in order. It skips the other ranks' elements where that spares work."""

    def __init__(self, node: Shard, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._tracked = TrackedInput(self.input)
        self._held: list[Any] = []  # the start of a round that may prove incomplete
        self._known = node.input.cardinality()

    @property
    def lazy(self) -> bool:
        return self.input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        node, tracked = self.node, self._tracked
        start = self.round_start(self.position)
        tracked.at(min(start, tracked.position - len(self._held)))
        if tracked.position < start:
            await tracked.skip(start - tracked.position)
        if self.lazy and not self._held and tracked.position == start:
            return await self._pick(start)
        while True:
            rounds = len(self._held) // node.num_shards
            if node.remainder != "drop":
                rounds += len(self._held) % node.num_shards > node.index
            if rounds or tracked.ended:
                break
            last = start + (n - 1) * node.num_shards + (node.num_shards - 1 if node.remainder == "drop" else node.index)
            self._held = join_runs(self._held, await tracked.pull(last + 1 - tracked.position))
        held = self._held
        if not rounds:
            self._held, self.end = [], tracked.position
            return self._own(held, held[:1] if node.remainder == "pad" else [])
        rounds = min(rounds, n)
        self._held = same_run_type(held, held[rounds * node.num_shards :])
        del held[rounds * node.num_shards :]
        return self._own(held, held[node.index :: node.num_shards])

    def mark(self) -> Mark:
        consumed = min(self.round_start(self.position), self._tracked.position - len(self._held))
        return Mark(self.position, (self._tracked.at(consumed), self.offset))

    async def skip(self, n: int) -> int | None:
        node, tracked = self.node, self._tracked
        if self._held:
            return None
        start = self.round_start(self.position)
        enough = {"keep": node.index + 1, "drop": node.num_shards, "pad": 1}[node.remainder]
        await tracked.skip(start + (n - 1) * node.num_shards + enough - tracked.position)
        return node.share(tracked.position - start)

    async def _pick(self, start: int) -> list[Any]:
        """One element, without computing the other ranks'."""
        node, tracked = self.node, self._tracked
        own = start + node.index
        may_pad = node.remainder == "pad" and node.index and (self._known is None or own >= self._known)
        run = await tracked.gather([start, own] if may_pad else [own])
        if tracked.ended:
            self.end = own
        rest = node.num_shards - 1 - node.index
        if run and node.remainder == "drop" and await tracked.skip(rest) < rest:
            return self._own(run, [])
        return self._own(run, run[-1:])

    def _own(self, run: list[Any], kept: list[Any]) -> list[Any]:
        if not kept and not self.position:
            self.end = self._tracked.position
            self.note_no_share()
        self.context.passed_over(run, kept)
        return same_run_type(run, kept)
