"""What a stage may do with a run whose elements it never looks at, and which may therefore be a `ColumnRun`.

Any stage may give one in place of a list. It holds only row numbers, so cutting, joining and reordering it copies no
data, and it never holds a failure. An ordinary `Port` turns it into rows. A stage that reads through a `ColumnPort`
gets it as it is, and must handle its runs only with the functions here.

`Context.column_use` travels upstream through those ports. Parquet and typed CSV give columns for any use.
`from_slices`, `unbatch` and a concatenating `pack` give them only if they will be stacked. Runs are rows where they are
short, where a list meets columns, as at a failure or a null, and where tables differ in their columns or dtypes. So are
those in a cache's files, a service's replies and a worker's messages.

A few rows must not keep many blocks in memory. So `pick` copies the rows that it keeps, and a `shuffle` copies what it
holds into a `RowPool`. tests/test_columns.py forces rows and columns in turn on random pipelines.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from asyncpipe._engine.failures import Failure, RunWithFailures, group_failure, join_runs, same_run_type

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from asyncpipe._elements.columns import ColumnRun

    AnyRun: TypeAlias = list[Any] | ColumnRun
    R = TypeVar("R", bound=AnyRun, default=list[Any])  # The runs that a port gives.
else:  # Only a pipeline that has columns imports their module.
    from typing import TypeVar

    AnyRun = Any
    R = TypeVar("R")


SHORTEST_COLUMN_RUN = 16  # Shorter runs cost less time and room as rows.


class ColumnUse(enum.IntEnum):
    """What the stages downstream would gain if a source gave its runs as columns."""

    NONE = 0  # Every element will be needed as a row.
    SELECTED = 1  # Some elements will be dropped, and need never become rows.
    STACKED = 2  # Batches will be cut from the columns.


def suits_columns(run_length: int) -> bool:
    return run_length >= SHORTEST_COLUMN_RUN


def as_rows(run: AnyRun) -> list[Any]:
    return run if isinstance(run, list) else run.rows()


def failure_in(group: AnyRun) -> Failure | None:
    """`group_failure` of any run."""
    return group_failure(group) if isinstance(group, list) else None


def cut(run: R, start: int, stop: int | None = None) -> R:
    """A slice of `run`, which may hold failures if that may."""
    part: Any = run[start:stop]
    return cast("R", RunWithFailures(part) if type(run) is RunWithFailures else part)


def pick(run: AnyRun, places: Sequence[int]) -> AnyRun:
    """The elements at the rising `places`. They do not keep the others in memory."""
    if not isinstance(run, list):
        return run.take(places).detached()
    if isinstance(places, range):
        return same_run_type(run, run[places.start : places.stop : places.step])
    return same_run_type(run, [run[place] for place in places])


def join(head: AnyRun, tail: AnyRun) -> AnyRun:
    """Both runs as one, which is a list unless both are columns. `head` may be extended in place."""
    if not head or not tail:
        return tail or head
    if isinstance(head, list) or isinstance(tail, list):
        return join_runs(as_rows(head), as_rows(tail))
    return head.concatenate([head, tail])


def join_all(runs: Sequence[Any]) -> AnyRun:
    """Runs that are not empty, as one. The longest may be extended in place, which spares copying it."""
    if len(runs) <= 1:
        return cast("AnyRun", runs[0]) if runs else []
    classes = set(map(type, runs))
    if classes.isdisjoint((list, RunWithFailures)):
        return cast("AnyRun", runs[0].concatenate(runs))
    if classes != {list}:
        rows = itertools.chain.from_iterable(map(as_rows, runs))
        return RunWithFailures(rows) if RunWithFailures in classes else list(rows)
    lengths = list(map(len, runs))
    longest = lengths.index(max(lengths))
    run: list[Any] = runs[longest]
    run[:0] = itertools.chain.from_iterable(runs[:longest])
    run += itertools.chain.from_iterable(runs[longest + 1 :])
    return run


def in_turns(runs: list[AnyRun], block_length: int = 1) -> AnyRun:
    """The runs as one, which has a block of each in turn. They are equally long, but the last few may lack a block."""
    lengths = list(map(len, runs))
    length = sum(lengths)
    if not any(isinstance(run, list) for run in runs):
        joined: Any = join_all(runs)
        firsts = np.array([0, *itertools.accumulate(lengths[:-1])])
        order = np.arange(lengths[0]).reshape(-1, 1, block_length) + firsts[:, None]  # By round, run and offset.
        return cast("AnyRun", joined.take(order.ravel()[:length]))
    round_length = len(runs) * block_length
    merged: list[Any] = [None] * length
    for index, rows in enumerate(map(as_rows, runs)):
        for offset in range(block_length):
            taken = rows if block_length == 1 else rows[offset::block_length]
            merged[index * block_length + offset :: round_length] = taken
    return RunWithFailures(merged) if RunWithFailures in map(type, runs) else merged


class RunBuilder:
    """Collects runs and joins them once, since joining columns one by one would take quadratic time."""

    def __init__(self) -> None:
        self._runs: list[AnyRun] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, run: AnyRun) -> None:
        if run:
            self._runs.append(run)
            self._count += len(run)

    def take(self) -> AnyRun:
        """All that it has, as one run. It is then empty."""
        run = join_all(self._runs)
        self._runs = []
        self._count = 0
        return run
