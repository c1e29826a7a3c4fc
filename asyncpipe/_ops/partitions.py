"""`from_partitions`: an interleave of one rank's partitions, whose state can be taken apart by partition.

An interleave's mark is a snapshot and a count of elements since. Two logs let `unravel` turn that into a mark for each
partition, without reading anything: one has the first mark of every partition, and the other says when each one ended.
`deal` puts such marks together for another rank. `_runtime/merging.py` uses both.
"""

from bisect import bisect_left, bisect_right, insort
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

MAX_PARTITIONS = 1 << 16  # All of a rank's are open at once, and a merged state has a mark for each.


@dataclass(eq=False, repr=False)
class _Numbers(Range):
    """The immutable node of the numbers of a rank's partitions."""

    hidden = True


@dataclass(eq=False, repr=False)
class Partitions(Node):
    """The immutable node of `from_partitions`. The partition in slot k has the number `index + k * num_shards`."""

    kind = "from_partitions"
    opens_datasets = True
    depends_on_positions = True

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
        """The interleave's state, the log of endings, and each slot's seed unless it is the pass's."""
        ending = count, count_below(len(self.numbers))  # The position at which a slot lost its turn, and the slot.
        return self.interleave.state_schema(), log_of(ending), optional(Many(list, int))

    def state_is_consistent(self, mark: Mark) -> bool:
        _, _, seeds = mark.state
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


class _Turns:
    """Says which slot gives each position from a snapshot on. One thread at a time uses it.

    The slots take turns in *rounds*. It must have been told of every ending up to a position that it is asked about.

    Attributes:
        live: The slots that had not ended by the position that it was last asked about, or told of, in order.
    """

    def __init__(self, slot_count: int, mark: Mark | None) -> None:
        """`mark` is one of `Partitions`."""
        opened, turn, _, _, slots = (0, 0, 0, 0, ()) if mark is None else mark.state[0][1]
        self.live = sorted({slot for _, slot, _ in slots}.union(range(opened, slot_count)))
        self._first_turn: int = turn
        self._given_before = {slot: _position_in(saved) for _, slot, saved in slots}
        # Between two endings: the first position, and its round and place among the live slots.
        self._stretches = [(0 if mark is None else mark.base, 0, bisect_left(self.live, turn))]
        self._ended: list[int] = []
        self._current = 0  # The stretch that `live` is for.

    def end(self, position: int, slot: int) -> None:
        round, place = self._find(position)
        if self._current != len(self._ended) or self.live[place : place + 1] != [slot]:
            raise ValueError("a partition has ended out of its turn")
        self._stretches.append((position, round, place))
        self._ended.append(slot)

    def giver(self, position: int) -> tuple[int, int]:
        """The slot, and how many elements it has given before that one."""
        round, place = self._find(position)
        slot = self.live[place]
        return slot, self._given_before.get(slot, 0) + round - (slot < self._first_turn)

    def given_since(self, position: int) -> dict[int, int]:
        """For each live slot, how many elements it has given between the snapshot and `position`."""
        round, turn = self._find(position)
        return {slot: round + (place < turn) - (slot < self._first_turn) for place, slot in enumerate(self.live)}

    def _find(self, position: int) -> tuple[int, int]:
        wanted = max(0, bisect_right(self._stretches, position, key=lambda stretch: stretch[0]) - 1)
        for slot in self._ended[self._current : wanted]:
            del self.live[bisect_left(self.live, slot)]
        for slot in self._ended[wanted : self._current]:
            insort(self.live, slot)
        self._current = wanted
        start, round, place = self._stretches[wanted]
        rounds, place = divmod(position - start + place, max(1, len(self.live)))
        return round + rounds, place


def _position_in(saved: Any) -> int:
    """How many elements a slot has given, by what `SLOT_SCHEMA` holds of it."""
    if saved is None or saved == SAVED_FAILURE:
        return 0 if saved is None else 1
    return int(saved[1].position if is_saved_dataset(saved) else saved[0])


class _PartitionsStage(InterleaveStage):
    """An interleave whose inputs are known by their partitions' numbers. It runs on the loop.

    Element k of partition i has the position `k * num_partitions + i` in the whole job, whatever the ranks are. A
    `random_map` after it draws by that.
    """

    def __init__(self, node: Partitions, context: Context, mark: Mark | None) -> None:
        state, cursor, seeds = state_of(mark, (None, None, None))
        self._partitions = node
        self._seeds: list[int] | None = seeds
        self._turns = _Turns(len(node.numbers), mark)
        self._endings = context.replay_log(cursor)
        super().__init__(node.interleave, context, None if mark is None else mark._replace(state=state))
        self._cycle.may_jump_in_drain = False  # `merge_states` works out the turns from the position.
        self._cycle.on_leave = lambda position, slot: (
            None if context.is_cut_off else self._note_ending(position, slot.position)
        )
        if not node.numbers:
            context.warn(
                f"{node.name} gives this rank nothing, since there are only {node.num_partitions} partitions for "
                f"{node.shard.num_shards} ranks",
                "no partition",
            )

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        node = self._partitions
        return [given * node.num_partitions + node.numbers[slot] for slot, given in map(self._turns.giver, positions)]

    def _note_ending(self, position: int, slot: int) -> None:
        self._endings.record((position, slot))
        self._turns.end(position, slot)

    def _open_inner_marks(self, cursor: LogCursor | None) -> InnerMarkLog:
        return self.context.inner_mark_log(cursor, _EveryStartLog)

    def _make_opener(self, node: Interleave) -> Opener:
        plan = plan_inputs(node, self.context)._replace(numbers=self._partitions.numbers, seeds=self._seeds)
        opener = make_opener(node, self.context, self._inner_marks, plan)
        opener.logs_lists = True
        return opener

    def _snapshot_state(self) -> Any:
        return super()._snapshot_state(), self._endings.cursor, self._seeds


def cycle_length(num_partitions: int, shard: ShardId) -> int:
    """A place for each of the rank's partitions, and one even if it has none."""
    return max(1, -((shard.rank - num_partitions) // shard.num_shards))


def for_rank(node: Partitions, shard: ShardId) -> Partitions:
    """The node that another rank has, as far as its state goes."""
    return replace(node, shard=shard, settings=Settings(cycle_length=cycle_length(node.num_partitions, shard)))


class Progress(NamedTuple):
    """Where one partition stands that has not ended. Immutable."""

    saved: Any  # As in `SLOT_SCHEMA`.
    seed: int


def unravel(node: Partitions, mark: Mark, position: int, pass_seed: int) -> dict[int, Progress]:
    """By number, the partitions that had not ended once a rank had given `position` elements.

    `mark` is one of `node`, at that position or before it, and has been checked.
    """
    (_, (*_, slots), starts, _), endings, seeds = mark.state
    started = {slot: state for _, slot, state in slots if state is not None}
    saved = {start.key: start.start for start in starts} | started
    turns = _Turns(len(node.numbers), mark)
    for ending in endings:
        if ending[0] < position:
            turns.end(*ending)
    return {
        node.numbers[slot]: Progress(
            _advanced(saved[slot], given) if given or slot in started else None,
            pass_seed if seeds is None else seeds[slot],
        )
        for slot, given in turns.given_since(position).items()
    }


def _advanced(saved: Any, elements: int) -> Any:
    if saved == SAVED_FAILURE:
        return saved
    if is_saved_dataset(saved):
        signature, mark = saved
        return signature, mark.at(mark.position + elements)
    head, length = saved
    return head + elements, length


def deal(node: Partitions, partitions: dict[int, Progress], position: int, pass_seed: int) -> Mark:
    """The mark at which `node` goes on with its own of the `partitions`, first with the one furthest behind."""
    own = {slot: partitions[number] for slot, number in enumerate(node.numbers) if number in partitions}
    turn = min(own, key=lambda slot: _position_in(own[slot].saved), default=0)
    slots = tuple((slot, slot, progress.saved) for slot, progress in own.items())
    seeds = [own[slot].seed if slot in own else pass_seed for slot in range(len(node.numbers))]
    interleave = Mark(0), (len(node.numbers), turn, 0, 0, slots), LogCursor(), LogCursor()
    return Mark(position, (interleave, LogCursor(), seeds))
