"""`map(sloppy=True)`: a map that gives its results in order of completion, and logs that order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, takewhile
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import Many, MarkOf, Schema, count, log_of
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import as_run
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.pacing import MAX_RUN_LENGTH
from asyncpipe._engine.port import Port
from asyncpipe._engine.speculation import AheadInput
from asyncpipe._engine.stage import Stage
from asyncpipe._executors.switch import Settings
from asyncpipe._ops.map.ordered import ReadAhead
from asyncpipe._ops.map.window import ResultWindow

# A state reaches back to the oldest unfinished call, so one straggler may not be overtaken without bound.
_MAX_OVERTAKING = 100_000
# A replay holds all the inputs that an element overtook. No real window is this large, so a state that says so is bad.
_MAX_OFFSET = 1 << 26


@dataclass(eq=False, repr=False)
class SloppyMap(Unary):
    """The immutable node of `map(sloppy=True)`.

    The state in its marks has four parts:

    - the input's mark at the oldest input whose result has not been given;
    - the *horizon*, which is the position after the furthest input whose result has been given;
    - the positions of the *overtaken* inputs, which lie before the horizon but have not been given, each as its
      distance from the one before;
    - the cursor of its log. An entry has an *offset* for each element of a run: its input's position, less its own.

    So after it has given the results of inputs 1, 4 and 0, the horizon is 5, inputs 2 and 3 are overtaken, and the
    offsets 1, 3 and -2 have been logged.
    """

    kind = "map(sloppy=True)"
    maps = True
    skips_by_count = True

    fn: Callable[[Any], Any]
    settings: Settings

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _SloppyStage(self, context, mark)

    def new_window(self, context: Context, port: Port) -> ResultWindow:
        return ResultWindow(context, port, self.input, self.fn, self.settings, depth=0)

    def state_schema(self) -> Schema:
        return MarkOf(self.input), count, Many(list, count), log_of(_are_offsets)

    def state_is_consistent(self, mark: Mark) -> bool:
        """Each input before the horizon was given or overtaken, and the log gives no input a second time."""
        _, horizon, gaps, cursor = mark.state
        overtaken = set(accumulate(gaps))
        if horizon != mark.base + len(overtaken) or sum(gaps) > horizon:
            return False
        order = _input_positions(list(chain.from_iterable(cursor)), mark.base)
        if len(set(order)) < len(order):
            return False
        return overtaken.issuperset(filter(horizon.__gt__, order))

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn, **self.settings.functions()}

    def depends_on_timing(self) -> bool:
        return True

    def nondeterminism_reason(self) -> str:
        return "it is sloppy, so its order depends on timing"

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


def _are_offsets(entry: Any) -> bool:
    """A log may hold millions, so these loops are left to C."""
    return type(entry) is list and set(map(type, entry)) <= {int} and max(entry) < _MAX_OFFSET


def _input_positions(offsets: list[int], start: int) -> list[int]:
    """The positions of the inputs for the elements from `start` on, which were logged with `offsets`."""
    return [position + offset for position, offset in enumerate(offsets, start)]


class _SloppyStage(Stage):
    """Has its calls made through a `ResultWindow`, and takes out whichever results are ready. It runs on the loop.

    A replay gives the elements in the logged order, whatever the parallelism now is. Until it reads ahead, it computes
    only those that are asked for. Without a parallelism the stage makes one call at a time, and so keeps the order of
    its inputs.
    """

    def __init__(self, node: SloppyMap, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, horizon, gaps, cursor = state_of(mark, (None, 0, [], None))
        port = Port(context, node.input, input_mark)
        self._tracked = AheadInput(port)
        self._window = node.new_window(context, port)
        self._read_ahead: ReadAhead | None = None
        if node.settings.parallelism is not None:
            self._read_ahead = ReadAhead(context, self._tracked, self._window, node.settings, self._may_read_ahead)
        self._log = context.replay_log(cursor)
        self._horizon: int = horizon
        # The overtaken inputs that a restore or a replay has read, and that are not in the window, by position.
        self._unsubmitted: dict[int, Any] = dict.fromkeys(accumulate(gaps))
        self._oldest_bound = 0  # No input that it holds lies before this position.
        self._snapshot: Mark | None = None

    @property
    def lazy(self) -> bool:
        return self.context.replaying and (self._read_ahead is None or not self._read_ahead.started)

    async def pull(self, n: int) -> list[Any]:
        read_ahead = self._read_ahead
        window = self._window
        if read_ahead is None:
            return await self._compute_oldest()
        if not read_ahead.started:
            self._start(read_ahead)
        while not (order := window.finished_first(n)):
            if self._tracked.ended and not window.held:
                return self._tracked.finish()
            await window.wait_for_results()
        self._write_order(order)
        return window.take(order)

    def mark(self) -> Mark:
        # A snapshot costs time for each held input, so one is taken only after as many elements have been given.
        # In between, the last one serves with a count to skip, for which the log has the order.
        held = self._window.held + len(self._unsubmitted)
        if self._snapshot is None or self.position - self._snapshot.base >= held:
            overtaken = sorted(position for position in self._held_positions() if position < self._horizon)
            gaps = [after - before for before, after in pairwise([0, *overtaken])]
            input_mark = self._tracked.at(overtaken[0] if overtaken else self._horizon)
            self._snapshot = Mark(self.position, (input_mark, self._horizon, gaps, self._log.cursor))
        return self._snapshot.at(self.position)

    async def restore(self) -> None:
        await self._refetch(list(self._unsubmitted), self._horizon)

    async def replay(self, n: int) -> list[Any]:
        if self._read_ahead is not None and self.context.may_speculate:
            return await self._replay_ahead(self._read_ahead, n)
        if self._log.peek() is None:
            return await self._compute_oldest()
        order = self._read_order(n)
        return await self._compute_logged(order, wanted=order)

    # Only the log says which inputs lie at given positions, and it has entries to follow only in a replay.

    async def skip(self, n: int) -> int | None:
        if not self.lazy or self._log.peek() is None:
            return None
        order = self._read_order(min(n, MAX_RUN_LENGTH))
        await self._compute_logged(order, wanted=[])
        return len(order)

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        needed = positions[-1] + 1 - self.position
        if not self.lazy or (self._read_ahead is not None and not self._read_ahead.should_gather(needed)):
            return None
        if not any(logged >= needed for logged in accumulate(map(len, self._log.cursor))):
            return None
        order = self._read_order(needed)
        return await self._compute_logged(order, wanted=[order[position - self.position] for position in positions])

    def close(self) -> None:
        self._unsubmitted = {}
        self._window.close()
        if self._read_ahead is not None:
            self._read_ahead.close()

    def _start(self, read_ahead: ReadAhead) -> None:
        self._window.submit(self._unsubmitted, as_run(list(self._unsubmitted.values())), read_ahead.window_size())
        self._unsubmitted = {}
        read_ahead.start()

    async def _replay_ahead(self, read_ahead: ReadAhead, n: int) -> list[Any]:
        """`replay`, while the inputs are read ahead as in a run."""
        window = self._window
        speculator = self._tracked.speculate(self._horizon)
        if not read_ahead.started:
            self._start(read_ahead)
        if self._log.peek() is None:
            speculator.need(self.position + 1)
            run = await self.pull(n)
        else:
            offsets: list[int] = self._log.peek()[:n]
            first = self.position + offsets[0]
            speculator.need(first + 1)
            read_ahead.reach(first + 1)
            while not window.has_result(first):
                if self._tracked.ended and first >= self._tracked.position:
                    self._tracked.finish()
                    raise state_mismatch(self.context.name, f"its input now ends before element {first}")
                await window.wait_for_results()
            order = list(takewhile(window.has_result, _input_positions(offsets, self.position)))
            self._log.take(len(order))
            self._horizon = max(self._horizon, max(order) + 1)
            run = window.take(order)
        speculator.use(self._horizon)
        return run

    def _held_positions(self) -> chain[int]:
        return chain(self._unsubmitted, self._window.positions())

    def _may_read_ahead(self) -> bool:
        """Whether the oldest input that it holds may be overtaken further."""
        assert self._read_ahead is not None
        earliest = self._tracked.position - _MAX_OVERTAKING - self._read_ahead.window_size()
        if self._oldest_bound < earliest:  # The search is slow, so it is made only when the bound does not suffice.
            self._oldest_bound = min(self._held_positions(), default=self._tracked.position)
        return self._oldest_bound >= earliest

    def _write_order(self, order: list[int]) -> None:
        """Log that the next elements are the results of the inputs at `order`."""
        self._log.write([source - position for position, source in enumerate(order, self.position)])
        self._horizon = max(self._horizon, max(order) + 1)

    def _read_order(self, n: int) -> list[int]:
        """Follow the log for up to `n` elements, and return the positions of their inputs."""
        offsets: list[int] = []
        while len(offsets) < n and self._log.peek() is not None:
            offsets += self._log.take(n - len(offsets))
        return _input_positions(offsets, self.position)

    async def _compute_logged(self, order: list[int], wanted: list[int]) -> list[Any]:
        """Move past the inputs at `order`, and return the results of those that are `wanted`."""
        if not order:
            raise state_mismatch(self.context.name, "it has given more elements than the state holds an order for")
        unwanted = set(order).difference(wanted)
        horizon = max(self._horizon, max(order) + 1)
        unread = [position for position in range(self._horizon, horizon) if position not in unwanted]
        await self._refetch(unread, horizon)
        self._horizon = horizon
        for position in unwanted:
            self._unsubmitted.pop(position, None)
        return await self._compute(wanted)

    async def _compute_oldest(self) -> list[Any]:
        """The result of the oldest input that has not been given, without reading any further."""
        if not self._unsubmitted:
            run = await self._tracked.pull(1)
            if not run:
                return run
            self._unsubmitted[self._horizon] = run[0]
        order = [min(self._unsubmitted)]
        self._write_order(order)
        return await self._compute(order)

    async def _refetch(self, positions: list[int], stop: int) -> None:
        inputs = await self._tracked.refetch(positions, stop)
        self._unsubmitted.update(zip(positions, inputs, strict=True))

    async def _compute(self, positions: list[int]) -> list[Any]:
        inputs = as_run([self._unsubmitted.pop(position) for position in positions])
        return await self._window.compute(positions, inputs)
