"""`choose_from_datasets`: a dataset of indexes says where each element comes from."""

import math
import operator
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.context import Context, ReadMode
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, join_runs
from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.port import Port
from asyncpipe._ops.answers import Answers, itself
from asyncpipe._ops.mixing.base import FAILED_PICK, Mixture, Picker, is_in_memory

_MAX_JOINED_RUNS = 64  # If each run names each dataset once, as a round of `repeat` may, so many are worth a read.


@dataclass(eq=False, repr=False)
class Choose(Mixture):
    """The immutable node of `choose_from_datasets`. A failed or invalid choice gives a failed element."""

    kind = "choose_from_datasets"

    choices: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*self.parts, self.choices)

    def picker(self, context: Context, state: Any) -> Picker:
        return _ChoicePicker(self, context, state)

    def picker_schema(self) -> Schema:
        """The mark of the choices at the next one, and their failure log."""
        return MarkOf(self.choices), POSITION_LOG

    def cardinality(self) -> Cardinality:
        choices = self.choices.cardinality()
        return choices if choices == 0 or all(part.cardinality() == math.inf for part in self.parts) else None


class _ChoicePicker(Picker):
    """Reads the picks from the dataset of choices, a run at a time. It is used on the loop.

    A failed choice takes no element from any dataset, which shifts all that follows, so those failures are logged.
    """

    def __init__(self, node: Choose, context: Context, state: Any) -> None:
        choices_mark, cursor = state or (None, None)
        datasets = len(node.parts)
        port = Port(context, node.choices, choices_mark, role=datasets)
        self._choices = Answers(context, port, itself, lambda choice: as_choice(choice, datasets))
        self._failures = FailureLog(context, cursor)
        self._context = context
        self._in_memory = is_in_memory(node.choices)
        self._joined_runs = 1  # It doubles, so that the first element comes soon.
        self._run: list[Any] = []  # The last run of choices.
        self._run_mark = port.mark()  # At its start.
        self._picks = np.empty(0, np.int32)  # The same run as an array, with 0 for each failure.
        self._failed: list[int] = []  # The offsets of those.
        self._used = 0

    @property
    def is_live(self) -> bool:
        return self._choices.tracked.port.context.is_live

    async def peek(self, position: int, n: int, exhausted: Collection[int]) -> Any:
        if not self._run:
            await self._read_choices(n)
        used = self._used
        # The picks stop before a failure, whether it is logged or new. It is screened only when its turn has come.
        stop = used + n
        if (logged := self._failures.upcoming()) is not None:
            stop = min(stop, logged - self._run_mark.position)
        if (following := bisect_left(self._failed, used)) < len(self._failed):
            stop = min(stop, self._failed[following])
        return self._picks[used:stop] if stop > used or not self._run else FAILED_PICK

    def take_failure(self) -> list[Any]:
        used = self._used
        run = self._failures.screen(self._run_mark.position + used, RunWithFailures([self._run[used]]))
        self.advance(1)
        return run

    def advance(self, count: int) -> None:
        self._used += count
        if self._used == len(self._run):  # A failure holds its error's frames, so it must not stay here.
            self._run = []
            self._used = 0

    def state(self) -> Any:
        choices_mark = self._run_mark.at(self._run_mark.position + self._used) if self._run else self._choices.mark()
        return choices_mark, self._failures.cursor

    def close(self) -> None:
        self._run = []
        self._choices.close()

    async def _read_choices(self, n: int) -> None:
        self._run_mark = self._choices.mark()
        _, self._run = await self._choices.next(n)
        if self._in_memory and self._context.mode is ReadMode.EXACT:
            await self._read_more_choices(n)
        picks = self._run
        self._failed = []
        if type(picks) is RunWithFailures:
            self._failed = [offset for offset, pick in enumerate(picks) if type(pick) is Failure]
            picks = [0 if type(pick) is Failure else pick for pick in picks]
        self._picks = np.array(picks, np.int32)

    async def _read_more_choices(self, n: int) -> None:
        """Under a `take` the datasets are read only as far as the picks at hand reach, so it joins short runs."""
        for _ in range(self._joined_runs - 1):
            if not 0 < len(self._run) < n:
                break
            _, more = await self._choices.next(n - len(self._run))
            self._run = join_runs(self._run, more)
        self._joined_runs = min(2 * self._joined_runs, _MAX_JOINED_RUNS)


def as_choice(choice: Any, count: int) -> int:
    """`choice` as the index of one of `count` datasets. It raises if it is none."""
    try:
        index = operator.index(choice)
    except TypeError:
        raise TypeError(f"choices must be integers, not {type(choice).__name__} ({choice!r:.60})") from None
    if not 0 <= index < count:
        raise ValueError(f"choices must be from 0 to {count - 1}, since there are {count} datasets, not {index}")
    return index
