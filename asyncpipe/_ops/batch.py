"""`batch`: consecutive elements, collated.

A *group* is a run of elements, and *collating* it makes one batch. The other operators that make batches differ only
in how they form their groups, so they use the `Collator` that is defined here.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema, count, log_of, optional
from asyncpipe._elements.collate import claim_shared_batch, collate, stack_simple_batches
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.calls import Caller
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Flushes
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures, join_runs, same_run_type
from asyncpipe._engine.node import Cardinality, Node, Unary
from asyncpipe._engine.pacing import Stride, fitting_slice
from asyncpipe._engine.port import ColumnPort, Port
from asyncpipe._engine.runs import AnyRun, ColumnUse, RunBuilder, as_rows, cut, failure_in
from asyncpipe._engine.stage import Stage
from asyncpipe._util import threads

_OFF_LOOP_BYTES = 8 << 20  # Copying a larger group would hold the loop for too long, so a thread does it.
_GATHERED_INPUTS = 1024  # Asked for at once: enough to keep parallel calls busy, and little to hold beside the batches.
_COLUMN_SLICES = 3  # A run of batches from columns may take so many time slices, which lets one block make one run.
_FAILED_REMAINDER = True  # The only entry that the log of a `batch` can have. It is part of the state format.


@dataclass(frozen=True)
class Collation:
    """An immutable description of how a group becomes a batch.

    Attributes:
        fn: Makes the batch from the list of elements.
        builtin: Whether `fn` is a plain function of ours. It may then run on a thread, and its `ValueError`s get the
            stage's name. Any other function is called on the loop, and may be async.
    """

    fn: Callable[[list[Any]], Any]
    builtin: bool

    @staticmethod
    def from_argument(fn: Callable[[list[Any]], Any] | None) -> "Collation":
        """The collation that an argument `collate=fn` asks for."""
        return Collation(collate, builtin=True) if fn is None else Collation(fn, builtin=False)

    @property
    def stacks_plainly(self) -> bool:
        """Whether it is the default, which has shortcuts. Tests turn those off here, and compare the results."""
        return self.builtin and self.fn is collate


@dataclass(eq=False, repr=False)
class Batching(Unary):
    """The base of the immutable nodes that collate up to `batch_size` consecutive elements."""

    batch_size: int
    drop_remainder: bool
    collate: Callable[[list[Any]], Any] | None

    def collation(self) -> Collation:
        return Collation.from_argument(self.collate)

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "drop_remainder": self.drop_remainder}

    def functions(self) -> dict[str, Any]:
        return {"collate": self.collate}


@dataclass(eq=False, repr=False)
class Batch(Batching):
    """The immutable node of `batch`. Its boundaries follow from arithmetic, and a failed element fails its batch."""

    kind = "batch"
    flushes = True
    skips_by_count = True

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _BatchStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's mark at the next batch, how many elements a short last batch lacked, and the log.

        Resharding reads and builds such states. It needs the shortfall to count whole steps, and gives no log.
        """
        return MarkOf(self.input), count, optional(log_of(_FAILED_REMAINDER))

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        if available is None or available == math.inf:
            return available
        whole, remainder = divmod(available, self.batch_size)
        return whole + 1 if remainder and not self.drop_remainder else whole

    def rows(self) -> int | None:
        return self.batch_size if self.drop_remainder and self.collate in (None, list) else None


def open_batched_input(context: Context, node: Node, mark: Mark | None, collation: Collation) -> Port[AnyRun]:
    """The input of a stage that collates it. Only the default collation takes columns."""
    context.column_use = ColumnUse.STACKED
    return (ColumnPort if collation.stacks_plainly else Port[AnyRun])(context, node, mark)


class _BatchStage(Stage):
    """Cuts its input into groups and collates them. It runs on the loop, and reads no further than it is asked to.

    With the default collation it takes columns. Each batch is then cut from those, and the single rows are never made.

    A remainder that holds a failure is given even with `drop_remainder`, since that failure may be why the input ended.
    This adds a position that the same input might not have another time, so it is logged.
    """

    lazy = True

    def __init__(self, node: Batch, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, shortfall, cursor = state_of(mark, (None, 0, None))
        collation = node.collation()
        port = open_batched_input(context, node.input, input_mark, collation)
        self._node = node
        self._size = node.batch_size
        self._input = TrackedInput(port)
        self._collator = Collator(context, collation)
        self._log = context.replay_log(cursor)
        self._flushes = Flushes(context)
        self._shortfall: int = shortfall
        self._next_start = port.position  # The input position at which the next batch begins.
        self._groups: list[Any] = []  # A run of groups that are complete, but not yet collated.
        self._partial = RunBuilder()  # The elements after those, which are fewer than a batch.
        if collation.stacks_plainly:
            port.stage.expect_batches(self._size, self._next_start)

    async def pull(self, n: int) -> list[Any]:
        self._input.forget_before(self._next_start)
        n = min(n, self._collator.stride)
        while not self._groups:
            wanted = self._flushes.allow(self._input.position, n * self._size - len(self._partial))
            if wanted and (run := await self._input.pull(wanted)):
                self._add(run)
            elif not self._group_remainder() and not self._flushes.go_on(self._input.position):
                return []
        return await self._collate(n)

    def mark(self) -> Mark:
        return Mark(self.position, (self._input.at(self._next_start), self._shortfall, self._log.cursor))

    def input_needed(self, stop: int) -> int:
        return self._next_start + (stop - self.position) * self._size

    async def skip(self, n: int) -> int | None:
        if not self._is_regular():
            return None
        if self._node.drop_remainder and not self.context.replaying and (total := self._node.cardinality()) is not None:
            # Only reading the remainder shows whether it holds a failure, so the skip stops before it.
            if self.position >= total:
                return None
            n = int(min(n, total - self.position))
        return self._pass_over(await self._input.skip(n * self._size))

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        """Asks only for the wanted batches' elements, so that a parallel map does not run ahead into the others."""
        if not self._is_regular():
            return None
        size = self._size
        step = max(1, _GATHERED_INPUTS // size)
        offset = self._next_start - self.position * size
        batches: list[Any] = []
        for first in range(0, len(positions), step):
            wanted = positions[first : first + step]
            starts = [offset + position * size for position in wanted]
            run = await self._input.gather([start + index for start in starts for index in range(size)])
            for index, position in enumerate(wanted):
                self._add(cut(run, index * size, (index + 1) * size))
                if not self._groups and not self._group_remainder():
                    self.position += self._pass_over(await self._input.port.skip_rest() - self._next_start)
                    return batches
                self._next_start = starts[index]
                self.position = position
                batches = join_runs(batches, await self._collate(1))
                self.position += 1
        return batches

    def close(self) -> None:
        self._groups = []
        self._partial = RunBuilder()
        self._collator.close()

    def _is_regular(self) -> bool:
        """Whether it holds nothing, and the bounds of the batches to come follow from arithmetic."""
        return not (self._groups or self._partial or self._flushes.has_cut_ahead(self._input.position))

    def _pass_over(self, inputs: int) -> int:
        """So many inputs have been skipped, up to the end of a batch or of the input. Returns how many batches."""
        batches, remainder = divmod(inputs, self._size)
        if remainder and self._node.drop_remainder:
            self.context.note_doubt()
        if remainder and (not self._node.drop_remainder or self._log.follow(_FAILED_REMAINDER)):
            batches += 1
        self._advance(batches)
        return batches

    def _add(self, run: AnyRun) -> None:
        """Take a run of inputs, while no group is complete. A group that holds a failure becomes that failure."""
        size = self._size
        missing = size - len(self._partial)
        if len(run) < missing:
            self._partial.add(run)
            return
        if not isinstance(run, list) and len(run) > size and type(run.index) is not range:
            run = run.merged()  # Its tables take turns, so otherwise every group would have to be merged.
        self._partial.add(cut(run, 0, missing))
        first = self._partial.take()
        stop = len(run) - (len(run) - missing) % size
        self._groups = [first] + [run[start : start + size] for start in range(missing, stop, size)]
        if type(first) is RunWithFailures:
            self._groups = RunWithFailures(failure_in(group) or group[:] for group in self._groups)
        self._partial.add(cut(run, stop))

    def _group_remainder(self) -> bool:
        """The input has ended. Make a last group of what is left, and say whether there is one."""
        remainder = self._partial.take()[:]
        failure = failure_in(remainder)
        if self._node.drop_remainder and not self._flushes.is_early(self._input.position):
            if failure is not None:
                self.context.note_doubt()
            if not self._log.decide(_FAILED_REMAINDER, happens=failure is not None):
                return False
            if failure is None or self.context.replaying:
                failure = earlier_failure()
            failure.uncertain = True
        if failure is not None:
            self._groups = RunWithFailures([failure])
        elif remainder:
            self._groups = [remainder]
        return bool(self._groups)

    async def _collate(self, n: int) -> list[Any]:
        groups = self._groups
        group_bytes = self._size * self._input.port.element_bytes
        batches = await self._collator.apply(self.position, same_run_type(groups, groups[:n]), group_bytes)
        self._groups = same_run_type(groups, groups[len(batches) :])
        self._advance(len(batches))
        return batches

    def _advance(self, batches: int) -> None:
        """So many batches have been given or skipped, of which the last may have been short."""
        nominal_start = self._next_start + batches * self._size
        self._next_start = min(nominal_start, self._input.position)
        if nominal_start > self._next_start and not self._flushes.is_early(self._next_start):
            self._shortfall += nominal_start - self._next_start


class Collator:
    """Turns groups into batches, in order and a time slice at a time. A group that cannot be collated fails as a whole.

    It is used on the loop, by the stage that owns it, which must close it. Large groups are copied on a thread.
    """

    def __init__(self, context: Context, collation: Collation) -> None:
        self._context = context
        self._collation = collation
        self._has_shortcuts = collation.stacks_plainly
        fn = self._call_builtin if collation.builtin else collation.fn
        self._caller = Caller(context, fn, context.location, builtin=collation.builtin)
        self._column_stride: Stride | None = None  # It is set while the groups are columns.

    @property
    def stride(self) -> int:
        """How many groups fit in a time slice."""
        return self._caller.timer.stride if self._column_stride is None else self._column_stride.length

    async def apply(self, start: int, groups: list[Any], group_bytes: int) -> list[Any]:
        """The batches of as many of the first `groups` as one run has time for: at least one.

        `groups` is a run, in which a group that held a failure has been replaced by it. `start` is the position of the
        first batch, and `group_bytes` a group's estimated size. The next call must begin with the groups left over.
        """
        if self._has_shortcuts and group_bytes <= _OFF_LOOP_BYTES and (cut_batches := self._cut_from_columns(groups)):
            return cut_batches
        if self._has_shortcuts and len(groups) > 1 and set(map(type, groups)) == {list}:
            started = perf_counter()
            if (batches := stack_simple_batches(groups)) is not None:
                self._caller.timer.learn(len(batches), started)
                return batches
        if self._collation.builtin and group_bytes > _OFF_LOOP_BYTES and type(groups[0]) is not Failure:
            batches = await self._apply_off_loop(start, groups[0])
        else:
            batches = await self._caller.apply(start, groups)
        if type(batches) is RunWithFailures:
            self._describe_failures(groups, batches)
        return batches

    def close(self) -> None:
        self._caller.close()

    def _cut_from_columns(self, groups: list[Any]) -> list[Any]:
        """The batches of the first groups, as far as those are columns that can be stacked.

        NumPy lets go of the GIL for each copy. So it goes by this thread's own time, or a reading thread would make
        every run short.
        """
        stride = self._column_stride or Stride()
        started = thread_time()
        batches = []
        for group in groups[: stride.length]:
            if isinstance(group, (list, Failure)):
                break
            try:
                batches.append(group.stack())
            except Exception:  # The usual way makes the failure.
                break
        if batches:
            stride.adapt(len(batches), _COLUMN_SLICES * fitting_slice(len(batches), thread_time() - started))
        self._column_stride = stride if batches else None
        return batches

    async def _apply_off_loop(self, position: int, group: AnyRun) -> list[Any]:
        try:
            # Worker processes may have written the rows side by side, and then there is nothing to copy.
            batch = claim_shared_batch(group) if self._has_shortcuts and isinstance(group, list) else None
            if batch is None:
                batch = await threads.run(self._call_builtin, group)
        except Exception as error:
            return RunWithFailures([Failure(error, group, self._context.location(position))])
        return [batch]

    def _call_builtin(self, group: AnyRun) -> Any:
        try:
            return self._collation.fn(group) if isinstance(group, list) else group.stack()
        except ValueError as error:
            raise ValueError(f"{self._context.name}: {error}") from None

    def _describe_failures(self, groups: list[Any], batches: list[Any]) -> None:
        """Have each failure of the collation itself say which elements are lost with it."""
        for group, batch in zip(groups, batches, strict=False):
            if type(batch) is Failure and batch is not group:
                batch.covers = len(group)
                batch.argument = as_rows(group)
