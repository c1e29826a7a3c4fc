"""The interleave as an operator: its arguments, its node, and the stage that puts the other parts together."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from time import thread_time
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.replay_log import InnerMarkLog, LogCursor
from asyncpipe._checkpoint.schemas import InnerMarkOf, MarkOf, Schema, log_of
from asyncpipe._engine.context import Access, Context
from asyncpipe._engine.limits import AUTOTUNE, Autotune
from asyncpipe._engine.node import Cardinality, Unary, shard_salt
from asyncpipe._engine.port import Port
from asyncpipe._engine.runs import AnyRun, ColumnUse, cut, suits_columns
from asyncpipe._engine.stage import AGAIN, MaybeAgain, Stage
from asyncpipe._engine.stage_group import INNER
from asyncpipe._ops.interleave.cycle import Cycle, jump_schema, turns_schema
from asyncpipe._ops.interleave.fillers import ParallelFiller, ParallelLimits, SequentialFiller
from asyncpipe._ops.interleave.slot import SLOT_SCHEMA, InputPlan, Opener

# A replay that skips stays sequential until it has waited so long, and so many times as long as it has computed.
_MAX_SKIPPING_WAIT = 0.02
_MAX_WAIT_RATIO = 4
_MAX_COLUMN_CYCLE = 32  # A longer cycle gives long runs only if it is parallel.


@dataclass(frozen=True)
class Settings:
    """The immutable arguments of an interleave. The defaults are those of `flat_map`."""

    cycle_length: int = 1
    block_length: int = 1
    sloppy: bool = False
    # How many inputs are read at once. With None, which is never sloppy, they are read one at a time and on demand.
    parallelism: int | Autotune | None = None
    buffer_size: int | Autotune | None = None  # Of each slot's queue.
    inputs_ahead: int | Autotune | None = None
    executor: str | Executor | None = None
    processes: int | None = None  # For `executor="process"`. With None, there is one for each core.

    def suit_columns(self) -> bool:
        """False if a run would have only a few rows of each input, so that joining columns costs more than rows do."""
        if isinstance(self.buffer_size, int) and not suits_columns(self.buffer_size):
            return False
        return (
            self.cycle_length <= _MAX_COLUMN_CYCLE or self.parallelism is not None or suits_columns(self.block_length)
        )


def checked_settings(
    cycle_length: Any,
    block_length: Any,
    num_parallel_calls: Any,
    sloppy: Any,
    buffer_output_elements: Any,
    prefetch_input_elements: Any,
    every_slot: bool = False,
    executor: Any = None,
) -> Settings:
    """The settings for a user's arguments. `every_slot` has all the inputs of the cycle read at once."""
    cycle_length = checks.integer("cycle_length", cycle_length, 1)
    block_length = checks.integer("block_length", block_length, 1)
    sloppy = checks.flag("sloppy", sloppy)
    parallelism = checks.tunable("num_parallel_calls", num_parallel_calls, 1)
    buffer_size = checks.tunable("buffer_output_elements", buffer_output_elements, 1)
    inputs_ahead = checks.tunable("prefetch_input_elements", prefetch_input_elements, 0)
    executor = checks.executor(executor)

    processes = None
    if isinstance(parallelism, int):
        if parallelism > cycle_length:
            raise ValueError(f"num_parallel_calls must be at most cycle_length ({cycle_length}), not {parallelism}")
        processes = parallelism
        if inputs_ahead is None:  # The user has said how many inputs may be busy, so no more are opened.
            inputs_ahead = 0
    elif every_slot or sloppy:  # A slot that is not being read could never be the first that is ready.
        parallelism = cycle_length
    elif executor not in (None, "inline"):
        parallelism = AUTOTUNE
    return Settings(cycle_length, block_length, sloppy, parallelism, buffer_size, inputs_ahead, executor, processes)


@dataclass(eq=False, repr=False)
class Interleave(Unary):
    """The immutable node of `interleave`. A failed outer element, or a failed call, is an input of that one error."""

    kind = "interleave"
    opens_datasets = True

    fn: Callable[[Any], Any]
    settings: Settings

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return InterleaveStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        settings = self.settings
        return {"cycle_length": settings.cycle_length, "block_length": settings.block_length, "sloppy": settings.sloppy}

    def state_schema(self) -> Schema:
        settings = self.settings
        turns = turns_schema(settings.cycle_length, settings.block_length)
        return MarkOf(self.input), turns, log_of(InnerMarkOf(SLOT_SCHEMA)), log_of(jump_schema(settings.cycle_length))

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def needs_same_input(self, role: int) -> bool:
        return role == INNER  # After a restore it may run in a worker, which knows no cuts.

    def depends_on_timing(self) -> bool:
        return self.settings.sloppy

    def nondeterminism_reason(self) -> str | None:
        return "it is sloppy, so its order depends on timing" if self.settings.sloppy else None

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None

    def parallel_inputs(self) -> int:
        return 0 if self.settings.parallelism is None else self.settings.cycle_length


@dataclass(eq=False, repr=False)
class FlatMap(Interleave):
    """The immutable node of `flat_map`."""

    kind = "flat_map"


class InterleaveStage(Stage):
    """Chooses the filler for each call, and takes the marks. It runs on the loop.

    A parallel interleave starts its tasks at the first `pull`. Until then it reads like a sequential one, so whatever
    is skipped is not computed. A replay starts them as soon as they would gain more than skipping does.
    """

    def __init__(self, node: Interleave, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        settings = node.settings
        outer_mark, saved_turns, inner_cursor, jump_cursor = state_of(mark, (None, None, None, None))
        if not settings.suit_columns():
            context.column_use = ColumnUse.NONE
        self._saved_turns = saved_turns
        self._sloppy = settings.sloppy
        self._inner_marks = self._open_inner_marks(inner_cursor)
        self._jumps = context.replay_log(jump_cursor)
        self._opener = self._make_opener(node)
        self.executor = self._opener.executor_name
        self._outer = Port(context, node.input, outer_mark)
        self._cycle = Cycle(self._outer, self._opener, self._jumps, settings.cycle_length, settings.block_length)
        self._sequential = SequentialFiller(context, self._cycle)
        self._parallel: ParallelFiller | None = None
        self._limits: ParallelLimits | None = None
        if settings.parallelism is not None:
            asked = settings.parallelism, settings.buffer_size, settings.inputs_ahead
            self._limits = ParallelLimits(context, settings.cycle_length, settings.block_length, *asked)
        self._spare_wait = _MAX_SKIPPING_WAIT  # How much longer a sequential replay may wait.
        self._snapshot: Mark | None = None
        self._surplus: AnyRun = []  # Elements that have left the cycle, but have not been given yet.

    async def pull(self, n: int) -> AnyRun:
        if self._limits is None:
            return await self._sequential.read(self.position, n)
        if self._parallel is None:
            self._parallel = ParallelFiller(self.context, self._cycle, self._limits, sloppy=self._sloppy)
        run = self._surplus
        if not run:
            # While there is a surplus, the cycle is ahead of the stage, and only an earlier snapshot can give a mark.
            wanted = n if self._snapshot is None else max(n, self._parallel.efficient_length())
            run = await self._parallel.read(self.position, wanted)
            if len(run) > n and not isinstance(run, list):
                run = run.merged()  # Or each of the runs that are cut from it would have to visit every input's table.
        self._surplus = cut(run, n) or []
        return cut(run, 0, n) if self._surplus else run

    def mark(self) -> Mark:
        """A snapshot visits every slot, so one is taken only after as many elements as there are slots."""
        snapshot = self._snapshot
        if snapshot is None or (self.position - snapshot.base >= self._cycle.active_count and not self._surplus):
            snapshot = Mark(self.position, self._snapshot_state())
            self._snapshot = snapshot
        return snapshot.at(self.position)

    def close(self) -> None:
        self._surplus = []
        self._opener.close()
        if self._parallel is not None:
            self._parallel.close()
        for slot in self._cycle.slots():
            slot.close()

    def needs_rest_of(self, input: Port) -> bool:
        """An outer element that cannot be read again has been dealt with only at the end of its inner dataset."""
        return input.role == INNER and self._outer.context.is_live and not input.node.endless()

    async def restore(self) -> None:
        await self._cycle.restore(self._saved_turns)
        self._saved_turns = None

    async def replay(self, n: int) -> AnyRun:
        if self._replays_in_parallel():
            return await self.pull(n)
        return await self._replay_sequentially(n, skipping=False)

    async def skip(self, n: int) -> int | MaybeAgain:
        # Only reading can tell a sloppy order that is not in the log.
        if self._parallel is not None or (self._sloppy and not self.context.replaying):
            return None
        n = min(n, self.context.session.max_run_length)
        if not self.context.replaying:
            run = await self._sequential.read(self.position, n, skipping=True)
        elif self._replays_in_parallel():
            return None
        else:
            run = await self._replay_sequentially(n, skipping=True)
        if run is AGAIN:
            return AGAIN
        self.context.passed_over(run)
        return len(run)

    @property
    def lazy(self) -> bool:
        return self._parallel is None and self._opener.inputs_may_be_lazy

    # `from_partitions` overrides these three.

    def _open_inner_marks(self, cursor: LogCursor | None) -> InnerMarkLog:
        return self.context.inner_mark_log(cursor)

    def _make_opener(self, node: Interleave) -> Opener:
        return make_opener(node, self.context, self._inner_marks, plan_inputs(node, self.context))

    def _snapshot_state(self) -> Any:
        outer_mark, turns = self._cycle.snapshot()
        return outer_mark, turns, self._inner_marks.cursor, self._jumps.cursor

    # Replaying.

    def _replays_in_parallel(self) -> bool:
        if self._limits is None or not self.context.may_speculate:
            return False
        return not self.lazy or self._spare_wait < 0 or self._opener.calls_wait

    async def _replay_sequentially(self, n: int, *, skipping: bool) -> AnyRun:
        if self._limits is None:
            return await self._sequential.read(self.position, n, skipping=skipping)
        clock = self.context.session.clock
        started, cpu_started = clock(), thread_time()
        run = await self._sequential.read(self.position, n, skipping=skipping)
        self._spare_wait += (1 + _MAX_WAIT_RATIO) * (thread_time() - cpu_started) - (clock() - started)
        return run


def plan_inputs(node: Interleave, context: Context) -> InputPlan:
    settings = node.settings
    is_parallel = settings.parallelism is not None
    is_limited = isinstance(settings.parallelism, int) and settings.parallelism < settings.cycle_length
    env = context.env
    # The ranks of a job, and interleaves in a row, open different inputs at equal positions.
    interleaves_upstream = sum(1 for upstream in node.input.walk() if upstream.opens_datasets)
    return InputPlan(
        env=env._replace(stepwise=env.stepwise or is_limited, max_open=env.max_open * settings.cycle_length),
        salt=(interleaves_upstream, *shard_salt(node.input)),
        access=Access.AHEAD if is_parallel else Access.ON_DEMAND,
        use_threads=is_parallel and settings.executor != "inline",
    )


def make_opener(node: Interleave, context: Context, inner_marks: InnerMarkLog, plan: InputPlan) -> Opener:
    settings = node.settings
    if settings.executor is None or settings.executor in ("inline", "auto"):
        return Opener(context, node.fn, inner_marks, plan)

    from asyncpipe._ops.interleave.workers.proxy import WorkerOpener  # Imported late, because it is slow to import.

    return WorkerOpener(context, node.fn, inner_marks, plan, settings.executor, settings.processes)
