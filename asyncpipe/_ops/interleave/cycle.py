"""The order of an interleave: which inputs are in the cycle, and whose turn it is."""

from collections import deque
from collections.abc import Callable
from operator import attrgetter, itemgetter
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.replay_log import ReplayLog
from asyncpipe._checkpoint.schemas import Many, Schema, count, count_below, fits
from asyncpipe._engine.draining import may_regroup
from asyncpipe._engine.pacing import SLICE
from asyncpipe._engine.port import Port
from asyncpipe._engine.runs import AnyRun, in_turns, join_all
from asyncpipe._engine.speculation import AheadInput
from asyncpipe._ops.interleave.slot import ENDED_STATES, SAVED_FAILURE, SLOT_SCHEMA, Opener, Slot, SlotState

_ENDLESS_BLOCK = 1 << 62  # The only input of a cycle keeps the turn until it ends.
_LONG_REQUEST = 32  # A sloppy cycle that is asked for so many elements jumps in order to fill the run.


def turns_schema(cycle_length: int, block_length: int) -> Schema:
    """The schema of the turns in `Cycle.snapshot`."""
    index = count_below(cycle_length)
    given = count_below(block_length) if cycle_length > 1 else count
    return count, index, given, count, Many(tuple, (index, count, SLOT_SCHEMA))


def jump_schema(cycle_length: int) -> Schema:
    """The schema of an entry in the log of jumps."""
    return lambda jump: type(jump) is list and fits((count, count, count_below(cycle_length)), tuple(jump))


class Cycle:
    """Takes elements from the slots' queues in turn. It is used on the loop, and `take` never waits.

    The cycle has indexes from 0 up to its length. Each is vacant or has an *active* slot. Outer elements are admitted
    as *upcoming* slots, and the oldest of those becomes active when a vacant index has its turn. When none is left to
    admit, such an index is dropped instead, and the interleave ends with the last.

    A sloppy order is the ordinary order plus *jumps* past slots that had nothing ready. The same inputs and the same
    jumps always give the same order, so only the jumps are logged. An entry is a list of the stage's position, the
    number of changes so far, and the index that got the turn. A *change* is a slot's entering or leaving the cycle;
    their number tells apart the moments between two elements.
    """

    def __init__(self, outer: Port, opener: Opener, jumps: ReplayLog, length: int, block_length: int) -> None:
        self.length = length
        self.on_leave: Callable[[int, Slot], None] | None = None  # It is told the stage's position when a slot leaves.
        self.may_jump_in_drain = True
        self._outer = AheadInput(outer)
        self._opener = opener
        self._jumps = jumps
        self._block_length = block_length if length > 1 else _ENDLESS_BLOCK
        self._indexes = deque(range(length))  # The first has the turn.
        self._active: dict[int, Slot] = {}
        self._upcoming: deque[Slot] = deque()
        self._next_position = 0  # In the outer input, of the next slot to become active.
        self._given = 0  # In this turn.
        self._changes = 0

    @property
    def width(self) -> int:
        """How many indexes are left. It is 0 once the interleave has ended."""
        return len(self._indexes)

    @property
    def active_count(self) -> int:
        return len(self._active)

    @property
    def slot_count(self) -> int:
        return len(self._active) + len(self._upcoming)

    def current(self) -> Slot | None:
        """The slot whose turn it is. After a `take` that gave nothing, None means that a slot must be admitted."""
        return self._active.get(self._indexes[0])

    def active_slots(self) -> list[Slot]:
        """In the order of their turns."""
        active = self._active
        return [active[index] for index in self._indexes if index in active]

    def slots(self) -> list[Slot]:
        return [*self.active_slots(), *self._upcoming]

    # The outer input.

    @property
    def outer_ended(self) -> bool:
        return self._outer.ended

    def begin_read_ahead(self) -> None:
        self._outer.port.begin_read_ahead()

    def speculate(self) -> None:
        """From now on slots are admitted ahead of a replay, which must call `need` and `note_taken`."""
        self._outer.speculate(self._next_position)

    def need(self, n: int) -> None:
        """The replay wants `n` more elements, and `take` has given none."""
        if (slot := self.current()) is not None:
            slot.need(self.share_of_current(n))
        elif self._outer.speculator is not None:
            self._outer.speculator.need(self._next_position + 1)

    def note_taken(self, visited: set[Slot]) -> None:
        """The replay has called `take`."""
        if self._outer.speculator is not None:
            self._outer.speculator.use(self._next_position)
        for slot in visited:
            slot.note_taken()

    async def admit(self, n: int) -> list[Slot]:
        """Read up to `n` outer elements, and return their slots. An exception waits for its turn."""
        run = await self._outer.pull_ahead(n)
        opener = self._opener
        first = self._next_position + len(self._upcoming)
        slots = [Slot(opener, position, element) for position, element in enumerate(run, first)]
        self._upcoming += slots
        return slots

    # Taking turns.

    def before_next_jump(self, position: int, n: int) -> int:
        """How many of `n` elements from `position` on can be taken without passing a logged jump."""
        jump = self._jumps.peek()
        return n if jump is None else min(n, max(1, jump[0] - position))

    def share_of_current(self, n: int) -> int:
        """How many of the next `n` elements the slot whose turn it is will give, if every input lasts."""
        this_turn = min(n, self._block_length - self._given)
        later_rounds = (n - this_turn) // (len(self._indexes) * self._block_length)
        return this_turn + later_rounds * self._block_length

    def take(
        self, position: int, n: int, *, may_open: bool = False, may_jump: bool = False
    ) -> tuple[AnyRun, set[Slot]]:
        """Up to `n` elements, as far as turns need no waiting, and the slots that gave some or left the cycle.

        `position` is the stage's. With `may_open`, it calls the user's function itself, for a time slice at most.
        """
        indexes = self._indexes
        active = self._active
        block_length = self._block_length
        unopened = SlotState.UNOPENED  # In this loop even the look-up of an enum's member shows.
        broken = SlotState.BROKEN
        blocks: list[AnyRun] = []
        in_hand = 0  # How many elements the blocks have.
        visited: set[Slot] = set()
        turns_until_bulk = 0
        deadline = perf_counter() + SLICE
        while indexes and in_hand < n:
            if not in_hand and (jump := self._jumps.peek()) is not None and jump[:2] == [position, self._changes]:
                self._jumps.advance()
                self._give_turn_to(jump[2])
                n = self.before_next_jump(position, n)
                continue

            slot = active.get(indexes[0])
            if slot is None:
                if self._upcoming:
                    self._activate_next()
                elif self._outer.ended and not in_hand:  # Those must come before the outer input's error.
                    if not self._pass_turn(position):
                        self._outer.finish()
                        indexes.popleft()
                elif self._outer.ended or not (may_jump and self._jump(position, in_hand, n)):
                    break
                continue

            if may_open and slot.state is unopened and perf_counter() < deadline:
                slot.open_now()
            wanted = min(block_length - self._given, n - in_hand)
            if block := slot.take(wanted):
                blocks.append(block)
                in_hand += len(block)
                self._given += len(block)
                visited.add(slot)

            if len(block) < wanted:  # It still has the turn, and its queue is empty.
                if slot.state not in ENDED_STATES:
                    if may_jump and self._jump(position, in_hand, n):
                        continue
                    break
                if slot.state is broken and in_hand:  # The elements in hand must come before its error.
                    break
                if slot.state is broken and self._pass_turn(position):
                    continue
                slot.leave_cycle()
                if self.on_leave is not None:
                    self.on_leave(position + in_hand, slot)
                del active[indexes[0]]
                visited.add(slot)
                self._changes += 1
                self._given = block_length

            if self._given == block_length:
                self._given = 0
                indexes.rotate(-1)
                # Trying for whole rounds visits every slot, so it is done once in a round at most.
                turns_until_bulk -= 1
                wants_rounds = turns_until_bulk < 0 and n - in_hand >= 2 * len(indexes) * block_length
                if wants_rounds and (in_hand or self._jumps.peek() is None):
                    turns_until_bulk = len(indexes)
                    if rounds := self._take_rounds(n - in_hand):
                        blocks.append(rounds)
                        in_hand += len(rounds)
                        visited.update(active.values())

        for slot in visited:
            slot.compact()
        return join_all(blocks), visited

    def _activate_next(self) -> None:
        slot = self._upcoming.popleft()
        self._active[self._indexes[0]] = slot
        self._next_position += 1
        self._changes += 1
        slot.enter_cycle(self._outer.at(slot.position))

    def _take_rounds(self, n: int) -> AnyRun:
        """As many whole rounds as are ready and fit in `n` elements. Slices make them far quicker than turns do."""
        if len(self._active) < len(self._indexes):
            return []
        slots = self.active_slots()
        block_length = self._block_length
        round_length = len(slots) * block_length
        # A first turn goes into the log of inner marks, so it is never taken in bulk.
        ready = min([slot.available if slot.has_had_turn else 0 for slot in slots])
        rounds = min(n // round_length, ready // block_length)
        if rounds <= block_length:  # A slot would need more slices than turns.
            return []
        return in_turns([slot.take(rounds * block_length) for slot in slots], block_length)

    def _jump(self, position: int, in_hand: int, wanted: int) -> bool:
        """Give the turn to the next slot that is ready, and say whether there was one."""
        if in_hand and wanted < _LONG_REQUEST:  # Give those elements first, since the slot may be ready by next time.
            return False
        upcoming = iter(self._upcoming)
        first_vacant = None
        for index in self._indexes:
            slot = self._active.get(index)
            target = index
            if slot is None:
                # Slots become active in their order, so the way to an upcoming one leads through the first vacancy.
                if first_vacant is None:
                    first_vacant = index
                slot = next(upcoming, None)
                target = first_vacant
            if slot is not None and slot.ready:
                self._jumps.write([position + in_hand, self._changes, target])
                self._give_turn_to(target)
                return True
        return False

    def _pass_turn(self, position: int) -> bool:
        """If a drain has stopped what has the turn, jump to the next index that may have more, and say if it did."""
        context = self._opener.context
        if not context.session.is_draining or context.is_cut_off or not self.may_jump_in_drain:
            return False
        current = self.current()
        if not (self._outer.is_drained if current is None else current.is_drained) or not may_regroup(context):
            return False
        for index in self._indexes:
            slot = self._active.get(index)
            if self._upcoming if slot is None else not slot.is_drained:
                self._jumps.write([position, self._changes, index])
                self._give_turn_to(index)
                return True
        return False

    def _give_turn_to(self, index: int) -> None:
        self._indexes.rotate(-self._indexes.index(index))
        self._given = 0

    # Checkpoints.

    def snapshot(self) -> tuple[Mark, tuple[Any, ...]]:
        """The outer input's mark at the oldest element that a restore needs again, and the turns."""
        slots = tuple((index, slot.position, slot.snapshot()) for index, slot in self._active.items())
        needed = [self._active[index] for index, _, saved in slots if saved != SAVED_FAILURE]
        if needed:
            outer_mark = min(needed, key=attrgetter("position")).outer_mark
            assert outer_mark is not None
        else:
            outer_mark = self._outer.at(self._next_position)
        turn = self._indexes[0] if self._indexes else 0
        return outer_mark, (self._next_position, turn, self._given, self._changes, slots)

    async def restore(self, turns: tuple[Any, ...]) -> None:
        """Go back to a snapshot's `turns`. Upcoming slots are not in it, and are admitted again."""
        self._next_position, turn, self._given, self._changes, slots = turns
        self._indexes.rotate(-turn)
        slots = sorted(slots, key=itemgetter(1))
        positions = [position for _, position, saved in slots if saved != SAVED_FAILURE]
        outer_marks = {position: self._outer.at(position) for position in positions}
        arguments = dict(zip(positions, await self._outer.refetch(positions, self._next_position), strict=True))
        for index, position, saved in slots:
            slot = Slot(self._opener, position, arguments.get(position))
            slot.restore(outer_marks.get(position), saved)
            self._active[index] = slot
