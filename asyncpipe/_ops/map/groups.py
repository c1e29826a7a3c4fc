"""The window of `map_batches`: elements go in and come out singly, and each call in between is for a *group* of them.

A group is made of `group_size` inputs, less those that have failed already. One of consecutive inputs ends at a
multiple of that size, so that after a restore a failing call takes the same neighbours with it. Otherwise a group is
cut short only where waiting for more would be useless or endless:

- The input has ended, or a `skip`, a gather or a restore wants no more.
- A `take` downstream is known to stop here. If the reader goes on after all, later groups are full.
- The input may be live, and the reader has had nothing else to wait for during `_PATIENCE`.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import Port
from asyncpipe._executors.process.worker.exceptions import copy_exception
from asyncpipe._executors.switch import Settings
from asyncpipe._ops.map.results import single_results
from asyncpipe._ops.map.scheduler import CallScheduler
from asyncpipe._ops.map.window import ResultWindow

_PATIENCE = 0.5  # In seconds.
_NO_STOP = sys.maxsize


class _Group(NamedTuple):
    """The elements of one call, and their positions in the input. It belongs to one window."""

    positions: list[int]
    elements: list[Any]


class GroupWindow(ResultWindow):
    """A `ResultWindow` whose scheduler has one call for each group, known by the group's first position.

    Its sizes and its positions are those of elements, so a stage's marks do not depend on the grouping. The newest
    inputs wait in the *open* group until that is submitted. It is used on the loop.
    """

    def __init__(
        self,
        context: Context,
        port: Port,
        source: Node,
        fn: Callable[[Any], Any],
        settings: Settings,
        depth: int,
        *,
        is_live: bool,
        is_stacked: bool,
    ) -> None:
        """`fn` takes a list of elements, and stacks them if `is_stacked`. A live input may pause for long."""
        super().__init__(context, port, source, fn, settings, depth)
        self._is_live = is_live
        self._is_stacked = is_stacked
        self._open = _Group([], [])
        self._open_span = 0  # The inputs of the open group, including the failed ones.
        self._pending: dict[int, _Group] = {}
        self._pending_elements = 0
        self._has_sought_stop = False
        self._inputs_before_stop = _NO_STOP
        self._timer: asyncio.TimerHandle | None = None

    def _new_scheduler(self, fn: Callable[[Any], Any], settings: Settings) -> CallScheduler:
        return CallScheduler(
            self._context,
            fn,
            settings,
            location=lambda position: "",  # Each element gets its own, before whatever the scheduler adds.
            on_outcomes=self._collect,
            on_switch=self.wake_reader,
            throttles=self._throttles,
            convert=self._take_apart,
        )

    @property
    def held(self) -> int:
        return len(self._open.positions) + self._pending_elements + len(self._recovering) + len(self._results)

    @property
    def has_open_group(self) -> bool:
        return self._open_span > 0

    def positions(self) -> Iterator[int]:
        pending = [group.positions for group in self._pending.values()]
        return chain(self._open.positions, *pending, self._recovering, self._results)

    def close(self) -> None:
        self._new_group()
        self._pending.clear()
        super().close()

    # Forming groups.

    def begin_read_ahead(self) -> None:
        super().begin_read_ahead()
        self.find_stop()

    def find_stop(self) -> None:
        """Before the first read that is not part of a replay, look for a `take` downstream."""
        context = self._context
        if self._has_sought_stop or context.replaying:
            return
        self._has_sought_stop = True
        if context.exact and (needed := context.needed_until() - self._port.position) > 0:
            self._inputs_before_stop = needed

    def room(self, size: int) -> int:
        return min(super().room(size), self._inputs_before_stop)

    def missing(self) -> int:
        """How many more inputs complete the open group."""
        return min(self._room_in_group(self._port.position), self._inputs_before_stop)

    def _room_in_group(self, position: int | None) -> int:
        """How many more inputs the open group takes. `position` is that of the next, if they are consecutive."""
        return self._group_size - max(self._open_span, (position or 0) % self._group_size)

    def submit(self, positions: Iterable[int], run: list[Any], size: int, outcomes: Sequence[Any] = ()) -> None:
        if not self._open.positions:
            self.wake_reader()  # It decides for how long a group may stay open.
        self._inputs_before_stop -= len(run)
        remaining = iter(positions)
        start = 0
        while start < len(run):
            room = self._room_in_group(positions.start + start if isinstance(positions, range) else None)
            elements = run[start : start + room]
            room -= len(elements)
            start += len(elements)
            self._open_span += len(elements)
            places = list(islice(remaining, len(elements)))
            if type(run) is RunWithFailures:
                inputs = self._pass_failures_on(list(zip(places, elements, strict=True)))
                places = [position for position, _ in inputs]
                elements = [element for _, element in inputs]
            self._open.positions.extend(places)
            self._open.elements.extend(elements)
            if not room:
                self._submit_open_group()
        if self._inputs_before_stop <= 0:
            self._submit_open_group()

    def end_input(self) -> None:
        self._submit_open_group()
        super().end_input()

    def begin_computing(self, positions: Sequence[int], run: list[Any]) -> None:
        super().begin_computing(positions, run)
        self._submit_open_group()

    async def wait_for_results(self) -> None:
        if not self._pending:
            self._prevent_stall()
        await super().wait_for_results()

    def _prevent_stall(self) -> None:
        """The reader is about to wait, and no call is under way that would end that."""
        if self._inputs_before_stop <= 0:
            self._inputs_before_stop = _NO_STOP
            self.wake_read_ahead()
        if not self._open.positions:
            return
        if self._context.replaying:  # A `Speculator` may allow no further read until these results have been used.
            self._submit_open_group()
        elif self._is_live and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE, self._submit_open_group)

    def _submit_open_group(self) -> None:
        group = self._open
        self._new_group()
        if group.positions:
            self._submit_group(group)

    def _new_group(self) -> None:
        self._open = _Group([], [])
        self._open_span = 0
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _submit_group(self, group: _Group) -> None:
        self._pending[group.positions[0]] = group
        self._pending_elements += len(group.positions)
        self.scheduler.submit([(group.positions[0], group.elements)], self._window_in_calls())

    def _window_in_calls(self) -> int:
        return max(self._wanted_size // self._group_size, len(self._pending))

    # Taking groups apart.

    def _take_apart(self, first: int, result: Any) -> list[Any] | Failure:
        try:
            return single_results(result, len(self._pending[first].positions), is_stacked=self._is_stacked)
        except BaseException as error:  # Reading the result may run the user's code.
            return self._context.as_failure(error)

    def _add_outcomes(self) -> None:
        outcomes: dict[int, Any] = {}
        self.scheduler.collect(outcomes, self._window_in_calls())
        for first, outcome in outcomes.items():
            group = self._pending.pop(first)
            self._pending_elements -= len(group.positions)
            if type(outcome) is not Failure:
                self._results.update(zip(group.positions, outcome, strict=True))
            elif self._context.replaying and len(group.positions) > 1:
                self._submit_halves(group)
            else:
                self._fail_each(group, outcome)

    def _submit_halves(self, group: _Group) -> None:
        """A replay groups elements anew, and one that succeeded before the save must not fail for a new neighbour."""
        middle = len(group.positions) // 2
        for half in slice(middle), slice(middle, None):
            self._submit_group(_Group(group.positions[half], group.elements[half]))

    def _fail_each(self, group: _Group, failure: Failure) -> None:
        assert failure.error is not None
        count = len(group.positions)
        remark = f"{failure.location}, in one call for {count} elements" if count > 1 else failure.location
        for position, element in zip(*group, strict=True):
            error = failure.error
            if position != group.positions[0]:
                with contextlib.suppress(Exception):  # A class of exception may defeat the copying.
                    error = copy_exception(error)
            self._results[position] = Failure(error, element, self._location(position) + remark)
            self._results[position].is_misuse = failure.is_misuse
        # The traceback may hold this failure, a cycle that would keep the whole group in memory.
        failure.error = None
        failure.argument = None
