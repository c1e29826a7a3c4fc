"""`choose_from_datasets`: a dataset of indexes says where each element comes from."""

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.port import Port
from asyncpipe._ops.answers import Answers, itself
from asyncpipe._ops.mixing.base import Mixture, Picker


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
        self._unused: list[Any] = []  # What is left of the last run of choices.
        self._mark_before_unused = port.mark()

    async def peek(self, position: int, n: int, exhausted: Collection[int]) -> list[Any]:
        if not self._unused:
            self._mark_before_unused = self._choices.mark()
            _, self._unused = await self._choices.next(n)
        start = self._choices.position - len(self._unused)
        # The picks stop before a failure, whether it is logged or new. It is screened only when its turn has come.
        logged = self._failures.upcoming()
        picks = self._unused[: n if logged is None else min(n, logged - start)]
        if type(self._unused) is RunWithFailures and Failure in (types := list(map(type, picks))):
            del picks[types.index(Failure) :]
        if picks or not self._unused:
            return picks
        return self._failures.screen(start, RunWithFailures(self._unused[:1]))

    def advance(self, count: int) -> None:
        self._unused = same_run_type(self._unused, self._unused[count:])

    def state(self) -> Any:
        if self._unused:
            choices_mark = self._mark_before_unused.at(self._choices.position - len(self._unused))
        else:
            choices_mark = self._choices.mark()
        return choices_mark, self._failures.cursor

    def close(self) -> None:
        self._choices.close()


def as_choice(choice: Any, count: int) -> int:
    """`choice` as the index of one of `count` datasets. It raises if it is none."""
    try:
        index = operator.index(choice)
    except TypeError:
        raise TypeError(f"choices must be integers, not {type(choice).__name__} ({choice!r:.60})") from None
    if not 0 <= index < count:
        raise ValueError(f"choices must be from 0 to {count - 1}, since there are {count} datasets, not {index}")
    return index
