"""`pack` with `method="concatenate"`: sequences joined end to end, and cut into rows.

It is a stage of its own and not a `Grouper`, so that a run of arrays takes no Python call for each of them.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable
from time import perf_counter
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark, RestoreFailed, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, Either, MarkOf, Schema, count
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.table import Table
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.calls import input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Flushes
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.node import Node
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import Port
from asyncpipe._engine.runs import AnyRun, ColumnUse
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.grouping.packed_rows import Columns, RowBuilder, rows_of
from asyncpipe._ops.grouping.sequences import (
    Layout,
    as_sequence,
    columns_of,
    exact_array,
    has_long_list,
    is_saved_keys,
    length_of,
)
from asyncpipe._util import threads

_FEW_ROWS = 4  # Up to so many are quicker to make one by one.
# So many rows take about a time slice, if they are cut from blocks or made one by one. The port bounds their bytes.
_MAX_ROWS = 512
_MAX_SINGLE_ROWS = 64
_READ_AHEAD = 2  # So many times the inputs that the wanted rows should take are read, so that few runs are short.


def joining_schema(input: Node) -> Schema:
    """The input's mark at the sequence in which the next row begins, and how far into that it does.

    Then come the failure log, whether the layout is settled, and its keys.
    """
    return MarkOf(input), count, POSITION_LOG, bool, Either(None, is_saved_keys)


class _Tape:
    """The sequences that are not yet wholly in rows, end to end. It copies none, and is used on the loop.

    A *place* counts the numbers from the start of the first sequence that it ever had.
    """

    def __init__(self) -> None:
        self.start = 0  # The place of the first number that is left.
        self._columns: Columns = {}
        self._positions: list[int] = []  # Of the sequences, in the input.
        self._bounds = [0]  # The place at which each sequence begins, and that at which the last ends.

    @property
    def size(self) -> int:
        """How many numbers are left."""
        return self._bounds[-1] - self.start

    def origin(self) -> tuple[int, int]:
        """The input position of the first sequence, and how much of it has gone."""
        return self._positions[0], self.start - self._bounds[0]

    def extend(self, position: int, columns: Columns) -> None:
        """Add consecutive sequences, the first of which is the input at `position`. Empty ones are left out."""
        sizes = list(map(len, next(iter(columns.values()))))
        has_empty = 0 in sizes

        def kept(values: Iterable[Any]) -> Iterable[Any]:
            return itertools.compress(values, sizes) if has_empty else values

        for key, arrays in columns.items():
            self._columns.setdefault(key, []).extend(kept(arrays))
        self._positions += kept(range(position, position + len(sizes)))
        self._bounds += itertools.accumulate(kept(sizes), initial=self._bounds.pop())

    def pieces(self, start: int, stop: int) -> Columns:
        """What lies between two places."""
        bounds = self._bounds
        first = bisect_right(bounds, start) - 1
        last = bisect_left(bounds, stop, first) - 1
        pieces = {key: arrays[first : last + 1] for key, arrays in self._columns.items()}
        for arrays in pieces.values():
            arrays[-1] = arrays[-1][: stop - bounds[last]]
            arrays[0] = arrays[0][start - bounds[first] :]
        return pieces

    def ends(self, stop: int) -> Any:
        """The running total of the lengths of `pieces(self.start, stop)`."""
        ends = [*self._bounds[1 : bisect_left(self._bounds, stop)], stop]
        return np.fromiter(ends, np.int64, len(ends)) - self.start

    def drop_before(self, place: int) -> None:
        used = bisect_right(self._bounds, place) - 1
        for values in self._bounds, self._positions, *self._columns.values():
            del values[:used]
        self.start = place


class JoiningStage(Stage):
    """Cuts rows from its input's sequences. It runs on the loop, and passes a failure on before the row that is open.

    A sequence joins the tape only while that has less than a row. So when a row has been cut, all the failures before
    its end have been given, and none after it. The place of that end is then the whole state, and a mark is the last
    such snapshot with the count of failures since.
    """

    def __init__(self, input: Node, length: int, padding_value: Any, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, _, cursor, is_settled, keys = state_of(mark, (None, 0, None, False, None))
        self._length = length
        self._padding_value = padding_value
        self._input = TrackedInput(Port(context, input, input_mark))
        self._failures = FailureLog(context, cursor)
        self._flushes = Flushes(context)
        self._layout = Layout(context.name)
        if is_settled:
            self._layout.restore(keys)
        self._builder = RowBuilder(length, padding_value)
        self._tape = _Tape()
        self._parts: deque[list[Any]] = deque()  # The rest of the last run: lists of sequences, and single failures.
        self._next_input = self._input.position  # The position of the first of those.
        self._read_timer = CallTimer()
        self._batch_size = 1  # With `_batch_start`, where the reader's batches end.
        self._batch_start = 0
        self._snapshot = self._take_snapshot(0) if mark is None else mark.at(mark.base)

    async def restore(self) -> None:
        _, offset, *_ = self._snapshot.state
        if not offset:
            return
        position = self._next_input
        run = await self._input.refetch([position], position + 1)
        sequences = await self._as_sequences(position, run)
        if type(sequences[0]) is Failure:
            raise RestoreFailed(sequences[0].release())
        if length_of(sequences[0]) <= offset:
            raise state_mismatch(self.context.name, "the sequence that it had begun is now shorter")
        self._add(sequences)
        self._tape.drop_before(offset)

    async def pull(self, n: int) -> AnyRun:
        if failure := await self._fill(n):
            return failure
        ready = self._rows_ready(min(n, _MAX_ROWS))
        if not ready:
            return []
        begun = (self.position + ready - self._batch_start) % self._batch_size
        if begun < ready:  # A batch is cheaper to make from one run than from two.
            ready -= begun
        rows = self._cut_blocks(ready) or self._cut_singly(min(ready, _MAX_SINGLE_ROWS))
        self._advance(len(rows))
        return rows

    def mark(self) -> Mark:
        return self._snapshot.at(self.position)

    async def skip(self, n: int) -> int:
        """It spares only the making of the rows, since their bounds depend on every sequence."""
        if failure := await self._fill(n):
            self.context.passed_over(failure)
            return 1
        skipped = self._rows_ready(n)
        if skipped:
            self._advance(skipped)
        return skipped

    def expect_batches(self, size: int, start: int) -> None:
        self._batch_size = size
        self._batch_start = start

    def close(self) -> None:
        self._tape = _Tape()
        self._parts.clear()

    # Reading.

    async def _fill(self, n: int) -> RunWithFailures | None:
        """Read until the tape has a row, the input ends, or a failure is next, which is returned as a run."""
        while self._tape.size < self._length:
            if not self._parts and not await self._read(n):
                if self._tape.size or not self._flushes.go_on(self._input.position):
                    break
                continue
            # A part is screened only now, so that a snapshot has the log's cursor of its own place.
            part = self._failures.screen(self._next_input, self._parts.popleft())
            if type(part[0]) is Failure:
                self._next_input += 1
                if not self._tape.size:
                    self._snapshot = self._take_snapshot(self.position + 1)
                return RunWithFailures(part)
            self._add(part)
        return None

    async def _read(self, n: int) -> bool:
        """Read a run for `n` rows, and say whether there was one."""
        self._input.forget_before(self._next_input)
        count = self._flushes.allow(self._input.position, self._inputs_for(n))
        run = await self._input.pull(count) if count else []
        if not run:
            return False
        started = perf_counter()
        sequences = await self._as_sequences(self._next_input, run)
        self._read_timer.learn(len(run), started)
        if type(sequences) is not RunWithFailures:
            self._parts.append(sequences)
            return True
        for failed, group in itertools.groupby(sequences, lambda sequence: type(sequence) is Failure):
            part = list(group)
            self._parts += [RunWithFailures([failure]) for failure in part] if failed else [part]
        return True

    def _inputs_for(self, n: int) -> int:
        """One input may complete all the rows, or settle the layout that the next must have."""
        if self.context.exact or not self._layout.is_settled:
            return 1
        wanted = _READ_AHEAD * n * (self._next_input + 1) // (self.position + 1) + 1  # Going by the rows so far.
        return min(wanted, self._read_timer.stride, self.context.session.max_run_length)

    async def _as_sequences(self, start: int, run: list[Any]) -> list[Any]:
        """A run with a sequence or a failure for each input of `run`, whose first position is `start`."""
        if self._layout.accepts_as_is(run):
            return run
        sequences = []
        for position, element in enumerate(run, start):
            try:
                if type(element) is Failure:
                    sequences.append(element)
                elif has_long_list(element):
                    sequences.append(await threads.run(self._as_sequence, element))
                else:
                    sequences.append(self._as_sequence(element))
            except Exception as error:
                sequences.append(Failure(error, element, input_location(self.context, self._input.port, position)))
        return as_run(sequences)

    def _as_sequence(self, element: Any) -> Any:
        return self._layout.checked(as_sequence(element, self._padding_value, exact_array))

    def _add(self, sequences: list[Any]) -> None:
        if not self._layout.is_settled:
            self._layout.settle(sequences[0])
        self._tape.extend(self._next_input, columns_of(sequences, self._layout.keys))
        self._next_input += len(sequences)

    # Cutting.

    def _rows_ready(self, n: int) -> int:
        """After `_fill`: how many of `n` rows can be cut. Less than a row is left only at the input's end."""
        return min(n, self._tape.size // self._length) or min(1, self._tape.size)

    def _stop_after(self, rows: int) -> int:
        return self._tape.start + min(rows * self._length, self._tape.size)

    def _cut_blocks(self, rows: int) -> AnyRun | None:
        """The next `rows`, if there are enough of them, and their sequences agree on the dtypes."""
        tape = self._tape
        if rows <= _FEW_ROWS:
            return None
        stop = self._stop_after(rows)
        blocks = self._builder.blocks(tape.pieces(tape.start, stop), tape.ends(stop))
        if blocks is None:
            return None
        return ColumnRun(Table(blocks)) if self.context.column_use is ColumnUse.STACKED else rows_of(blocks)

    def _cut_singly(self, rows: int) -> list[Any]:
        tape = self._tape
        stop = self._stop_after(rows)
        bounds = itertools.pairwise([*range(tape.start, stop, self._length), stop])
        return [self._builder.row(tape.pieces(*places)) for places in bounds]

    def _advance(self, rows: int) -> None:
        self._tape.drop_before(self._stop_after(rows))
        self._snapshot = self._take_snapshot(self.position + rows)

    def _take_snapshot(self, given: int) -> Mark:
        position, offset = self._tape.origin() if self._tape.size else (self._next_input, 0)
        layout = self._layout
        return Mark(given, (self._input.at(position), offset, self._failures.cursor, layout.is_settled, layout.saved))
