"""Ports: how a stage reads its input. A port wraps the input's stage, and adds all that no operator should repeat."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, ClassVar, Generic, Self, cast

from asyncpipe._checkpoint.marks import Mark, state_mismatch
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._elements.sizes import has_fixed_size, size_of
from asyncpipe._engine.context import Access, Context, Environment, ReadMode
from asyncpipe._engine.draining import Drained, ends_input, stop_if_due
from asyncpipe._engine.failures import Failure, RunWithFailures, not_the_end
from asyncpipe._engine.node import MAX_NESTING, Node, OneToOne, Unary
from asyncpipe._engine.orders import IndexView, Order, Schedule
from asyncpipe._engine.pacing import MAX_COLUMN_RUN_LENGTH, MAX_RUN_LENGTH
from asyncpipe._engine.relay import Relay
from asyncpipe._engine.runs import AnyRun, R, RunBuilder, join, pick, suits_columns
from asyncpipe._engine.stage import AGAIN, MaybeAgain, Stage

_SHORT_GAP = 256  # Reading through so many cheap elements is quicker than a call to skip them.
# A restore asks for so many elements at a time, from so long a stretch, so that no stage holds the loop with them.
_REFETCH_LENGTH = 8192
_REFETCH_SPAN = 32_768
_ALL = 1 << 62


class Port(Generic[R]):
    """An open operator, as its reader sees it: an async iterator of runs.

    `async for run in port` suits a reader that takes whatever comes, and `port.runs(n)` bounds the runs' length.
    `pull(n)` is the refinement for one that needs a count, and `skip` and `gather` for one that needs some elements.

    Around each call the port counts and times, keeps runs within a few megabytes, and gives the loop a turn when the
    time slice is used up. If it was opened at a mark, it restores the stage before the first call. It is used on the
    pipeline's loop, by one task at a time, and closes with its reader.

    Its runs are lists. If the stage gives columns, the port makes their rows.
    """

    takes_columns: ClassVar[bool] = False

    def __init__(
        self,
        reader: Context,
        node: Node,
        mark: Mark | None,
        role: int = 0,
        *,
        access: Access = Access.ON_DEMAND,
        env: Environment | None = None,
        log_usage: LogUsage | None = None,
    ) -> None:
        """Open `node` at `mark`, as input number `role` of `reader` or, with `INNER`, as an inner dataset.

        `log_usage` is set once any stage of `node` logs a decision.
        """
        while node.has_no_stage:
            node = node.inputs[0]
        group = reader.group.child((role, node.kind), node.info)
        group.parallel_inputs = node.parallel_inputs() or group.parallel_inputs
        self.context = Context(reader.session, node.name, group, env or reader.env, reader, access, log_usage)
        if self.takes_columns and suits_columns(reader.session.max_run_length):
            self.context.column_use = reader.column_use
        self.node = node
        self.role = role
        self.ended = False
        self._has_random_access = node.random_access
        self.doubts = 0  # How many calls were in doubt, as `speculation` describes.
        self._longest_run = reader.session.max_run_length  # For `async for`.
        self._rows_per_slice = _ALL  # How many it has time to make, if the stage gives columns.
        self.reader = reader
        self._shown_held = 0
        self._shown_dropped = 0
        self._relay = None if self.context.depth % MAX_NESTING else Relay(node, self.context, mark)
        self.stage = self._relay or node.open(self.context, mark)
        # A transparent stage has handed the mark to its input, whose port does the restoring.
        self._unrestored = None if node.transparent else mark
        if mark is not None:
            self.stage.position = mark.position if node.transparent else mark.base
        self.context.attach(self)
        group.metrics.open_stages += 1
        self._show_status()

    @property
    def position(self) -> int:
        """The position of the next element."""
        return self.stage.position if self._unrestored is None else self._unrestored.position

    @property
    def element_bytes(self) -> int:
        """The size of a recent element."""
        return self.context.group.sizer.element_bytes

    def mark(self) -> Mark:
        return self.stage.mark() if self._unrestored is None else self._unrestored

    def begin_read_ahead(self) -> None:
        """The reader starts to work ahead, so this input may now read more than is asked, even under a `take`."""
        self.context.access = Access.AHEAD

    def runs(self, longest: int) -> Self:
        """This port, which from now on gives `async for` runs of at most `longest` elements."""
        self._longest_run = longest
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        if run := await not_the_end(self.pull(self._longest_run)):
            return run
        raise StopAsyncIteration

    async def pull(self, n: int) -> R:
        """From 1 to `n` elements, or none at the end."""
        started = perf_counter()
        if self._unrestored is not None:
            await self._restore(self._unrestored)
        self.context.begin_call(self.reader.mode)
        run = await self._pull(min(n, self._rows_per_slice))
        if not isinstance(run, list):
            run = await self._for_reader(run)
        await self._end_call(started, run)
        return run  # type: ignore[return-value]

    async def skip(self, n: int) -> int:
        """Move past `n` elements, and say how many there were."""
        started = perf_counter()
        if self._unrestored is not None:
            await self._restore(self._unrestored)
        self.context.begin_call(self.reader.mode)
        skipped = await self._skip(n)
        await self._end_call(started, [])
        return skipped

    async def gather(self, positions: Sequence[int]) -> R:
        """The elements at the rising `positions`: all of them, unless the data ends. It then stands after the last."""
        started = perf_counter()
        if self._unrestored is not None:
            await self._restore(self._unrestored)
        self.context.begin_call(self.reader.mode)
        run: AnyRun | None = None
        if self.ended or not positions:
            run = []
        # Looking positions up would pass by what a log says of them, such as that a listing failed.
        elif not self._has_random_access or all(log.peek() is None for log in self.context.saved_logs):
            run = await self._gather(positions)
        if run is None:
            run = await self._gather_by_reading(positions)
        elif len(run) < len(positions):
            self.stage.position = max(self.stage.reached(), positions[len(run) - 1] + 1 if run else 0)
        elif run:
            self.stage.position = positions[-1] + 1
        run = await self._for_reader(run)
        await self._end_call(started, run)
        return cast("R", run)

    async def refetch(self, positions: Sequence[int], stop: int) -> R:
        """For `restore`: the elements at `positions`, which the reader held. It then stands at `stop`, as it did."""
        run: AnyRun = []
        while (first := len(run)) < len(positions):
            if positions[first] - self.position > _REFETCH_SPAN:
                await self.skip(positions[first] - self.position)
            last = bisect_left(positions, positions[first] + _REFETCH_SPAN, first)
            wanted = positions[first : min(last, first + _REFETCH_LENGTH)]
            run = join(run, await self.gather(wanted))
            if len(run) < first + len(wanted):
                raise self._too_short(stop)
        if stop > self.position:
            await self.skip(stop - self.position)
        if self.position != stop:
            raise self._too_short(stop)
        return cast("R", run)

    async def skip_rest(self) -> int:
        """Once `gather` has met the end: move there, and say how many elements there are in all."""
        await self.skip(_ALL)
        return self.position

    async def size(self) -> int:
        """The number of elements, if the node has random access."""
        if self._unrestored is not None:
            await self._restore(self._unrestored)
        return await self.stage.size()

    async def index_view(self) -> IndexView:
        """If the node is `indexed`: open the index, and say what it tells."""
        started = perf_counter()
        if self._unrestored is not None:
            await self._restore(self._unrestored)
        view: IndexView = await self.stage.index_view()
        await self._end_call(started, [])
        return view

    async def follow(self, order: Order | Schedule) -> None:
        """After `index_view`: from now on `pull` gives the elements at the positions of `order`, and then none."""
        self.ended = False
        await self.stage.follow(order)

    async def aclose(self) -> None:
        """Close the input before its reader closes."""
        await self.context.aclose()

    # For `fusion`, by which the reader does the stage's work itself.

    @property
    def may_bypass(self) -> bool:
        """Whether the stage needs no restoring, and an element has been measured, which `end_bypass` relies on."""
        is_open = not self.ended and not self.context.session.is_draining
        return is_open and self._unrestored is None and self.element_bytes > 0

    def begin_bypass(self, n: int) -> int:
        """Begin a call as `pull(n)` would, and say how many elements the run may have."""
        self.context.begin_call(self.reader.mode)
        return min(n, self.context.group.sizer.stride.length)

    def end_bypass(self, count: int, samples: Sequence[Any], started: float, ended: float) -> None:
        """Count `count` elements as `pull` would. `samples` holds the last of them, or nothing.

        The reader's function has had that one, and may have emptied it. Unless its size cannot have changed, the
        elements are taken to be as large as the earlier ones.
        """
        group = self.context.group
        size = size_of(samples[0]) if samples and has_fixed_size(samples[0]) else group.sizer.element_bytes
        self.stage.position += count
        group.metrics.elements += count
        group.metrics.bytes += count * size
        group.sizer.learn(count, size, self.context.session.max_run_length)
        self._show_status()
        self._add_time(started, ended, count)
        self.reader.group.metrics.wait_time += ended - started

    # For the context.

    async def confirm_stage(self) -> None:
        while await self.stage.confirm() is AGAIN:
            await self.context.session.slicer.maybe_yield()

    def close_stage(self) -> None:
        self.ended = True
        metrics = self.context.group.metrics
        metrics.open_stages -= 1
        self._show_status()
        if self._shown_held:
            metrics.add_buffered(-self._shown_held)
        self.stage.close()

    # Reading.

    async def _restore(self, mark: Mark) -> None:
        self.context.begin_call(ReadMode.REPLAY)
        while await self.stage.restore() is AGAIN:
            await self.context.session.slicer.maybe_yield()
        if await self._skip(mark.skip) < mark.skip and not self.context.closed:
            raise self._too_short(mark.position)
        if not self.reader.replaying:  # Otherwise the replay goes on, and a port further downstream confirms it.
            await self.context.confirm()
        self._unrestored = None

    def _too_short(self, expected: int) -> Exception:
        return state_mismatch(self.context.name, f"it had given {expected} elements, and now ends before that")

    async def _pull(self, n: int) -> AnyRun:
        if self.ended:
            return []
        context = self.context
        stage = self.stage
        if n < 0:  # A reader such as `take` asks for what it has left, so its mark must have been wrong.
            raise state_mismatch(self.reader.name, "it stands beyond this stage's end")
        if not stage.gives_any_length:
            n = min(n, context.group.sizer.stride.length)
        read = stage.replay if context.replaying else stage.pull
        try:
            if context.session.is_draining:
                self._stop_if_due()
            while (run := await read(n)) is AGAIN:
                await context.session.slicer.maybe_yield()
            if not run and context.is_cut_off:
                raise Drained
        except Drained:
            self._end_early()
            return []
        assert len(run) <= n, f"{context.name} gave {len(run)} elements when it was asked for {n} at most"
        stage.position += len(run)
        if not run:
            self.ended = True
            context.group.metrics.ended_stages += 1
        return run

    async def _gather(self, positions: Sequence[int]) -> AnyRun | None:
        try:
            self._stop_if_due()
            run = await self.stage.gather(positions)
        except Drained:
            self._end_early()
            return []
        if run is not None and len(run) < len(positions) and self.context.is_cut_off:
            self._end_early()
        return run

    async def _skip_some(self, n: int) -> int | MaybeAgain:
        try:
            self._stop_if_due()
            skipped = await self.stage.skip(n)
            if skipped == 0 and self.context.is_cut_off:
                raise Drained
        except Drained:
            self._end_early()
            return 0
        return skipped

    def _stop_if_due(self) -> None:
        if not self.node.stops_itself:
            stop_if_due(self.context)

    def _end_early(self) -> None:
        """The stage has been drained. That is the end if the reader takes it so, and otherwise it is raised."""
        if self.context.replaying or not ends_input(self.reader, self.stage.position):
            raise Drained from None
        self.ended = True

    async def _for_reader(self, run: AnyRun) -> AnyRun:
        """`run` in a form that the reader takes."""
        if isinstance(run, list) or self.takes_columns:
            return run
        step = self._rows_per_slice = run.rows_per_slice
        rows = run[:step].rows()
        while len(rows) < len(run):
            await self.context.session.slicer.maybe_yield()
            rows += run[len(rows) : len(rows) + step].rows()
        return rows

    async def _pull_uncounted(self, n: int) -> AnyRun:
        """A run that is not handed on as it is. It still teaches how long runs may be."""
        run = await self._pull(n)
        if run:
            sizer = self.context.group.sizer
            size = size_of(run[-1]) if isinstance(run, list) else sizer.mean_size(run)
            sizer.learn(len(run), size, self.context.session.max_run_length)
        return run

    async def _skip(self, n: int) -> int:
        left = n
        while left and not self.ended:
            skipped = await self._skip_some(left)
            if isinstance(skipped, list):  # It is `AGAIN`.
                skipped = 0
            elif skipped is None:
                run = await self._pull_uncounted(left)
                self.context.passed_over(run)
                skipped = len(run)
                del run  # Or two runs would be in memory at once.
            elif skipped:
                self.stage.position += skipped
            else:
                self.ended = True
            left -= skipped
            await self.context.session.slicer.maybe_yield()
        return n - left

    async def _gather_by_reading(self, positions: Sequence[int]) -> AnyRun:
        found = RunBuilder()
        while len(found) < len(positions) and not self.ended:
            index = len(found)
            start = self.stage.position
            lazy = self.stage.lazy
            gap = positions[index] - start
            if gap < 0:
                raise state_mismatch(self.reader.name, "it holds an element that this stage has gone past")
            if gap > (0 if lazy else _SHORT_GAP):
                await self._skip(gap)
                continue
            # A lazy stage is read only as far as the next gap.
            wanted = self._consecutive(positions, index) if lazy else positions[-1] + 1 - start
            run = await self._pull_uncounted(wanted)
            inside = positions[index : bisect_left(positions, start + len(run), index)]
            kept = pick(run, [position - start for position in inside])
            self.context.passed_over(run, kept)
            found.add(kept)
            await self.context.session.slicer.maybe_yield()
        return found.take()

    def _consecutive(self, positions: Sequence[int], index: int) -> int:
        """How many of `positions` follow each other from `index` on, up to the length of a run."""
        longest = min(len(positions) - index, self.context.group.sizer.stride.length)
        count = 1
        while count < longest and positions[index + count] == positions[index] + count:
            count += 1
        return count

    # Measuring and yielding.

    async def _end_call(self, started: float, run: AnyRun) -> None:
        context = self.context
        session = context.session
        if run:
            self._count(run)
        if not context.closed:
            if self._relay is not None:
                self._relay.remember()
            self._show_status()
        if context.in_doubt:
            self.doubts += 1
            self.reader.note_doubt()
            context.in_doubt = bool(context.unused_doubts)
        now = perf_counter()
        self._add_time(started, now, len(run))
        if now > session.slicer.deadline:
            await session.slicer.maybe_yield()
            now = perf_counter()
        self.reader.group.metrics.wait_time += now - started

    def _add_time(self, started: float, ended: float, count: int) -> None:
        context = self.context
        context.group.metrics.total_time += ended - started
        spans = context.session.timeline.spans
        if spans is not None:
            spans.append((context.group, started, ended, count))

    def _count(self, run: AnyRun) -> None:
        context = self.context
        group = context.group
        metrics = group.metrics
        metrics.elements += len(run)
        if type(run) is RunWithFailures:
            context.doubt_if_uncertain(run)
            good = [element for element in run if type(element) is not Failure]
            metrics.errors += len(run) - len(good)
            if not good:
                return
            run = good
        size = group.sizer.mean_size(run)
        longest = context.session.max_run_length
        if longest == MAX_RUN_LENGTH and not isinstance(run, list):
            longest = MAX_COLUMN_RUN_LENGTH
        group.sizer.learn(len(run), size, longest)
        metrics.bytes += size * len(run)

    def _show_status(self) -> None:
        """Carry what the stage says of itself over to its group's metrics."""
        stage = self.stage
        if stage.executor is not None:
            self.context.group.metrics.executor = stage.executor
        held = stage.held
        if held is not None:
            self.context.group.metrics.add_buffered(held - self._shown_held)
            self._shown_held = held
        if stage.dropped_failures != self._shown_dropped:
            self.context.group.metrics.errors += stage.dropped_failures - self._shown_dropped
            self._shown_dropped = stage.dropped_failures


class ColumnPort(Port[AnyRun]):
    """A `Port` for a reader that never looks at an element, or stacks them. Columns reach that reader as they are."""

    takes_columns = True


class Succession(Stage):
    """The base for a stage that gives one input after another, each to its end. It runs on the loop."""

    input: ColumnPort  # The one that is being read.

    async def move_to_next_input(self) -> bool:
        """The input has ended. Replace it with the next, and say whether there is one."""
        raise NotImplementedError

    @property
    def lazy(self) -> bool:
        return self.input.stage.lazy

    async def pull(self, n: int) -> AnyRun:
        while True:
            run = await self.input.pull(n)
            if run or not await self.move_to_next_input():
                return run

    async def skip(self, n: int) -> int:
        while True:
            skipped = await self.input.skip(n)
            if skipped or not await self.move_to_next_input():
                return skipped

    async def gather(self, positions: Sequence[int]) -> AnyRun | None:
        """Outside a replay, skipping and pulling is quicker, since a parallel input then works ahead."""
        if not self.context.replaying:
            return None
        run: AnyRun = []
        start = self.position - self.input.position
        most = len(positions)
        while (first := len(run)) < len(positions):
            wanted = [position - start for position in positions[first : first + most]]
            run = join(run, await self.input.gather(wanted))
            if len(run) == first + len(wanted):
                most *= 2
                continue
            length = await self.input.skip_rest()
            most = length + 1  # Or each of many short inputs would be asked for all the positions.
            start += length
            self.position = start
            if not await self.move_to_next_input():
                break
        return run

    def locate(self, position: int) -> str | None:
        start = self.position - self.input.position
        return self.input.stage.locate(position - start) if position >= start else None  # Earlier inputs are closed.


class PassThrough(Stage, Generic[R]):
    """The base for the stage of a transparent node, which runs on the loop like any other.

    By default it hands on just what its input gives, and it has no state of its own. It gets columns, and so is
    a `PassThrough[AnyRun]`, just if the node `ignores_values`.
    """

    def __init__(self, node: Unary, context: Context, mark: Mark | None, access: Access = Access.ON_DEMAND) -> None:
        super().__init__(context)
        port_class: Any = ColumnPort if node.ignores_values else Port
        self.input: Port[R] = port_class(context, node.input, mark, access=access)

    async def pull(self, n: int) -> R:
        return await self.input.pull(n)

    def mark(self) -> Mark:
        return self.input.mark()

    async def skip(self, n: int) -> int | None:
        return await self.input.skip(n)

    async def gather(self, positions: Sequence[int]) -> R | None:
        return await self.input.gather(positions)

    @property
    def lazy(self) -> bool:
        return self.input.stage.lazy

    def reached(self) -> int:
        return self.input.position

    def input_needed(self, stop: int) -> int:
        return stop

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        return self.input.stage.origins(positions, depth) if depth else positions

    def locate(self, position: int) -> str | None:
        return self.input.stage.locate(position)

    def expect_gathers(self, positions: Sequence[int]) -> None:
        self.input.stage.expect_gathers(positions)

    def lend(self) -> Callable[[int], None] | None:
        return self.input.stage.lend()


class PairWithPosition(PassThrough):
    """The base for a stage that pairs each element with something made from its position. It runs on the loop.

    That is the position where the user wrote the stage, even if shards or permutations were moved upstream of it.
    """

    def __init__(self, node: OneToOne, context: Context, mark: Mark | None, further_depth: int = 0) -> None:
        super().__init__(node, context, mark)
        self._depth = node.moved_selections + further_depth

    def pair(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        raise NotImplementedError

    async def pull(self, n: int) -> list[Any]:
        run = await self.input.pull(n)
        return self._paired(range(self.position, self.position + len(run)), run)

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        run = await self.input.gather(positions)
        return self._paired(positions[: len(run)], run)

    def _paired(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        if not run:
            return run
        pairs = self.pair(self.origins(positions, self._depth), run)
        if type(run) is RunWithFailures:
            return RunWithFailures(old if type(old) is Failure else new for old, new in zip(run, pairs, strict=True))
        return pairs
