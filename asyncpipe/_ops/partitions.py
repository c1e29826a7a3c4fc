"""`from_partitions`: an interleave of one rank's partitions, whose state can be taken apart by partition.

An interleave's mark is a snapshot and a count of elements since. Two logs let `unravel` turn that into a mark for each
partition, without reading anything: one has the first mark of every partition, and the other says when each one ended.
`deal` puts such marks together for another rank. `_runtime/merging.py` uses both.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.replay_log import InnerMark, InnerMarkLog, LogCursor, LogUsage
from asyncpipe._checkpoint.schemas import Many, Schema, count, count_below, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node, ShardId
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.interleave.node import Interleave, InterleaveStage, Settings, make_opener, plan_inputs
from asyncpipe._ops.interleave.slot import SAVED_FAILURE, Opener, is_saved_dataset
from asyncpipe._sources.indexed import Range


@dataclass(eq=False, repr=False)
class _Numbers(Range):
    """The immutable node of the numbers of a rank's partitions."""

    hidden = True


@dataclass(eq=False, repr=False)
class Partitions(Node):
    """The immutable node of `from_partitions`. The partition in slot k has the number `index + k * num_shards`."""

    kind = "from_partitions"
    opens_datasets = True

    fn: Callable[[int], Any]
    num_partitions: int
    shard: ShardId
    settings: Settings  # Its cycle has a place for each of the rank's partitions.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.numbers = range(self.shard.rank, self.num_partitions, self.shard.num_shards)
        numbers = _Numbers(self.numbers.start, self.numbers.stop, self.numbers.step, name=self.name)
        self.interleave = Interleave(numbers, self.fn, self.settings, name=self.name)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _PartitionsStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"num_partitions": self.num_partitions, "num_shards": self.shard.num_shards, "index": self.shard.rank}

    def state_schema(self) -> Schema:
        """The interleave's state, the log of endings, each slot's seed unless it is the pass's, and the offset."""
        ending = count, count_below(len(self.numbers))  # The position at which a slot lost its turn, and the slot.
        return self.interleave.state_schema(), log_of(ending), optional(Many(list, int)), int

    def state_is_consistent(self, mark: Mark) -> bool:
        _, _, seeds, _ = mark.state
        return seeds is None or len(seeds) == len(self.numbers)

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def shard_id(self) -> ShardId:
        return self.shard

    def parallel_inputs(self) -> int:
        return self.interleave.parallel_inputs()


class _EveryStartLog(InnerMarkLog):
    """Keeps the first mark of every input, and not only of those that log something. It is used on the loop."""

    __slots__ = ()

    def add_start(self, key: int, start: Any, usage: LogUsage) -> None:
        self.write(InnerMark(key, start, LogUsage(True)))


class _PartitionsStage(InterleaveStage):
    """An interleave whose inputs are known by their partitions' numbers. It runs on the loop.

    Like a shard, it stands for every `num_shards`-th position of the whole job, from an offset that is 0 unless the job
    was resumed on another number of ranks. A `random_map` after it draws by those positions.
    """

    def __init__(self, node: Partitions, context: Context, mark: Mark | None) -> None:
        state, cursor, seeds, offset = state_of(mark, (None, None, None, 0))
        self._partitions = node
        self._seeds: list[int] | None = seeds
        self._offset: int = offset
        self._endings = context.replay_log(cursor)
        super().__init__(node.interleave, context, None if mark is None else mark._replace(state=state))
        self._cycle.on_leave = lambda position, slot: self._endings.record((position, slot.position))
        if not node.numbers:
            context.warn(
                f"{node.name} gives this rank nothing, since there are only {node.num_partitions} partitions for "
                f"{node.shard.num_shards} ranks",
                "no partition",
            )

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        num_shards, index = self._partitions.shard
        return [self._offset + index + position * num_shards for position in positions]

    def _open_inner_marks(self, cursor: LogCursor | None) -> InnerMarkLog:
        return self.context.inner_mark_log(cursor, _EveryStartLog)

    def _make_opener(self, node: Interleave) -> Opener:
        plan = plan_inputs(node, self.context)._replace(numbers=self._partitions.numbers, seeds=self._seeds)
        opener = make_opener(node, self.context, self._inner_marks, plan)
        opener.logs_lists = True
        return opener

    def _snapshot_state(self) -> Any:
        return super()._snapshot_state(), self._endings.cursor, self._seeds, self._offset


def for_rank(node: Partitions, shard: ShardId) -> Partitions:
    """The node that another rank has, as far as its state goes."""
    slots = len(range(shard.rank, node.num_partitions, shard.num_shards))
    return replace(node, shard=shard, settings=Settings(cycle_length=max(1, slots)))


class Progress(NamedTuple):
    """Where one partition stands that has not ended. Immutable."""

    saved: Any  # As in `SLOT_SCHEMA`.
    seed: int

    @property
    def position(self) -> int:
        if self.saved is None or self.saved == SAVED_FAILURE:
            return 0 if self.saved is None else 1
        return int(self.saved[1].position if is_saved_dataset(self.saved) else self.saved[0])


def unravel(node: Partitions, mark: Mark, position: int, pass_seed: int) -> dict[int, Progress]:
    """By number, the partitions that had not ended once a rank had given `position` elements.

    `mark` is one of `node`, at that position or before it, and has been checked.
    """
    (_, (opened, turn, _, _, slots), starts, _), endings, seeds, _ = mark.state
    saved = {start.key: start.start for start in starts}
    saved.update((slot, state) for _, slot, state in slots if state is not None)
    live = sorted({slot for _, slot, _ in slots}.union(range(opened, len(node.numbers))))
    turns = deque(live)
    turns.rotate(-bisect_left(live, turn))
    given = dict.fromkeys(live, 0)
    reached = mark.base
    for stop, ended in [*(ending for ending in endings if ending[0] < position), (position, None)]:
        if turns:
            rounds, extra = divmod(stop - reached, len(turns))
            for place, slot in enumerate(turns):
                given[slot] += rounds + (place < extra)
            turns.rotate(-extra)
        reached = stop
        if ended is not None and turns.popleft() != ended:
            raise ValueError("a partition has ended out of its turn")
    started = {slot for _, slot, state in slots if state is not None}
    return {
        node.numbers[slot]: Progress(
            _advanced(saved[slot], given[slot]) if given[slot] or slot in started else None,
            pass_seed if seeds is None else seeds[slot],
        )
        for slot in turns
    }


def _advanced(saved: Any, elements: int) -> Any:
    if saved == SAVED_FAILURE:
        return saved
    if is_saved_dataset(saved):
        signature, mark = saved
        return signature, mark.at(mark.position + elements)
    head, length = saved
    return head + elements, length


def deal(node: Partitions, partitions: dict[int, Progress], position: int, offset: int, pass_seed: int) -> Mark:
    """The mark at which `node` goes on with its own of the `partitions`, first with the one furthest behind."""
    own = {slot: partitions[number] for slot, number in enumerate(node.numbers) if number in partitions}
    turn = min(own, key=lambda slot: own[slot].position, default=0)
    slots = tuple((slot, slot, progress.saved) for slot, progress in own.items())
    seeds = [own[slot].seed if slot in own else pass_seed for slot in range(len(node.numbers))]
    interleave = Mark(0), (len(node.numbers), turn, 0, 0, slots), LogCursor(), LogCursor()
    return Mark(position, (interleave, LogCursor(), seeds, offset))
