"""`choose_from_datasets`: a dataset of indexes says where each element comes from."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.answers import Answers, itself
from asyncpipe._ops.mixing.stage import MixingStage, Mixture


@dataclass(eq=False, repr=False)
class Choose(Mixture):
    kind = "choose_from_datasets"

    choices: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*self.parts, self.choices)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ChooseStage(self, context, mark)

    def state_schema(self) -> Schema:
        return self.shared_schema(), (MarkOf(self.choices), POSITION_LOG)

    def cardinality(self) -> Cardinality:
        count = self.choices.cardinality()
        return count if count == 0 or all(part.cardinality() == math.inf for part in self.parts) else None


def as_choice(choice: Any, count: int) -> int:
    try:
        index = operator.index(choice)
    except TypeError:
        raise TypeError(f"choices must be integers, not {type(choice).__name__} ({choice!r:.60})") from None
    if not 0 <= index < count:
        raise ValueError(f"choices must be from 0 to {count - 1}, since there are {count} datasets, not {index}")
    return index


class _ChooseStage(MixingStage):
    def __init__(self, node: Choose, context: Context, mark: Mark | None) -> None:
        shared, (choices_mark, cursor) = state_of(mark, (None, (None, None)))
        super().__init__(node, context, shared)
        count = len(node.parts)
        port = Port(context, node.choices, choices_mark, count)
        self._choices = Answers(context, port, itself, lambda choice: as_choice(choice, count))
        self._verdicts = FailureLog(context, cursor)
        self._waiting: list[Any] = []
        self._before = port.mark()  # from before the choices that wait

    async def picks(self, position: int, n: int) -> list[Any]:
        if not self._waiting:
            self._before = self._choices.mark()
            _, self._waiting = await self._choices.next(n)
        start, upcoming = self._choices.position - len(self._waiting), self._verdicts.upcoming()
        picks = self._waiting[: n if upcoming is None else min(n, upcoming - start)]
        if type(self._waiting) is RunWithFailures and Failure in (kinds := list(map(type, picks))):
            del picks[kinds.index(Failure) :]
        if picks or not self._waiting:
            return picks
        return self._verdicts.screen(start, RunWithFailures(self._waiting[:1]))

    def use(self, count: int) -> None:
        self._waiting = same_run_type(self._waiting, self._waiting[count:])

    def state(self) -> Any:
        waiting = len(self._waiting)
        choices_mark = self._before.at(self._choices.position - waiting) if waiting else self._choices.mark()
        return choices_mark, self._verdicts.cursor

    def close(self) -> None:
        super().close()
        self._choices.close()
