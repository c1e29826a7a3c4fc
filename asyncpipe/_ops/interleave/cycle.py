"""Whose turn it is. Given the same inputs and the same jumps, the order is always the same."""

from collections import deque
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.replay_log import ReplayLog
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._engine.pacing import SLICE
from asyncpipe._ops.interleave.opener import Opener
from asyncpipe._ops.interleave.settings import Settings
from asyncpipe._ops.interleave.slot import Slot

_LONG_RUN = 32


class Cycle:
    """Sloppy order is the ordinary order plus *jumps* past slots that had nothing ready.

    A jump goes on the tape as the position, the count of slots seated and vacated so far, and where it went.
    """

    def __init__(
        self, context: Context, settings: Settings, outer: TrackedInput, opener: Opener, jumps: ReplayLog
    ) -> None:
        self._context, self._opener, self._sloppy = context, opener, settings.sloppy
        self.outer, self.jumps = outer, jumps
        self.block = settings.block_length if settings.cycle_length > 1 else 1 << 62
        self.ring = deque(range(settings.cycle_length))  # places, from the one whose turn it is
        self.seated: dict[int, Slot] = {}
        self.upcoming: deque[Slot] = deque()
        self.next_input = 0  # the outer position of the next slot to be seated
        self.given = 0  # in this turn
        self.events = 0
        self.touched: set[Slot] = set()
        self.opens_inline = True

    def open_slots(self) -> list[Slot]:
        return [*(self.seated[place] for place in self.ring if place in self.seated), *self.upcoming]

    def admit(self, run: list[Any]) -> list[Slot]:
        slots = [Slot(position, element) for position, element in enumerate(run, self.next_input + len(self.upcoming))]
        self.upcoming += slots
        return slots

    def bound(self, position: int, n: int) -> int:
        """How many elements can be given without passing a jump on the tape."""
        jump = self.jumps.peek()
        return n if jump is None else min(n, max(1, jump[0] - position))

    def need(self, n: int) -> int:
        """How many of the next `n` elements the slot whose turn it is will give, if it lasts."""
        now = min(n, self.block - self.given)
        return now + (n - now) // (len(self.ring) * self.block) * self.block

    def take(self, position: int, n: int) -> list[Any]:
        """Up to `n` elements, as far as turns can be taken without waiting."""
        ring, seated, block, touched = self.ring, self.seated, self.block, self.touched
        out: list[Any] = []
        flawed, until_rounds, deadline = False, 0, perf_counter() + SLICE
        while ring and len(out) < n:
            if not out and (jump := self.jumps.peek()) is not None and jump[:2] == [position, self.events]:
                self.jumps.advance()
                self._turn_to(jump[2])
                return self.take(position, self.bound(position, n))
            slot = seated.get(ring[0])
            if slot is None:
                if self.upcoming:
                    self._seat()
                elif self.outer.ended:
                    if out:
                        break
                    self.outer.finish()
                    ring.popleft()
                elif not self._jump(position, out, n):
                    break
                continue
            head = slot.head
            available = len(slot.queue) - head
            if not available and not slot.ended:
                may_open = self.opens_inline and not slot.opened and perf_counter() < deadline
                if (may_open and self._opener.open_now(slot)) or self._jump(position, out, n):
                    continue
                break
            if slot.error is not None and not available:
                if out:
                    break
                error, slot.error = slot.error, None
                raise error
            if not slot.enrolled:
                self._opener.enrol(slot)
            if not available:
                del seated[ring[0]]
                self.events += 1
                self.given = block
            else:
                count = min(available, block - self.given, n - len(out))
                out += slot.queue[head : head + count]
                slot.head = head + count
                self.given += count
                flawed = flawed or slot.flawed
                touched.add(slot)
            if self.given == block:
                self.given = 0
                ring.rotate(-1)
                until_rounds -= 1
                if until_rounds < 0 and n - len(out) >= 2 * len(ring) * block and (out or self.jumps.peek() is None):
                    until_rounds = len(ring)
                    flawed = self._take_rounds(out, n) or flawed
        return as_run(out) if flawed else out

    def _seat(self) -> None:
        slot = self.seated[self.ring[0]] = self.upcoming.popleft()
        slot.origin = self.outer.at(slot.position)
        self.next_input += 1
        self.events += 1
        if type(slot.argument) is Failure:  # given at once, so that nothing overtakes it
            self._opener.open_now(slot)

    def _take_rounds(self, out: list[Any], n: int) -> bool:
        """Whole rounds at once, by slices. Says whether they may hold a failure."""
        if len(self.seated) < len(self.ring):
            return False
        slots, block = [self.seated[place] for place in self.ring], self.block
        width = len(slots) * block
        rounds = min((n - len(out)) // width, *[slot.available // block if slot.enrolled else 0 for slot in slots])
        if rounds <= block:
            return False
        merged: list[Any] = [None] * (rounds * width)
        for index, slot in enumerate(slots):
            stop = slot.head + rounds * block
            for offset in range(block):
                merged[index * block + offset :: width] = slot.queue[slot.head + offset : stop : block]
            slot.head = stop
        out += merged
        self.touched.update(slots)
        return any(slot.flawed for slot in slots)

    def _jump(self, position: int, out: list[Any], n: int) -> bool:
        # With a few elements in hand, deliver them instead: the slot may be ready by the next call.
        if not self._sloppy or self._context.replaying or (out and n < _LONG_RUN):
            return False
        upcoming, vacant = iter(self.upcoming), None
        for place in self.ring:
            if (slot := self.seated.get(place)) is None:
                slot, vacant = next(upcoming, None), place if vacant is None else vacant
                place = vacant  # inputs are seated in their order, so those before the ready one go first
            if slot is not None and slot.ready:
                self.jumps.write([position + len(out), self.events, place])
                self._turn_to(place)
                return True
        return False

    def _turn_to(self, place: int) -> None:
        self.ring.rotate(-self.ring.index(place))
        self.given = 0
