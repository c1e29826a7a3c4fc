"""`enumerate`: each element with its number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import OneToOne
from asyncpipe._engine.port import PairWithPosition
from asyncpipe._engine.stage import Stage


@dataclass(eq=False, repr=False)
class Enumerate(OneToOne):
    """The immutable node of `enumerate`. A failed element uses up its number."""

    kind = "enumerate"

    start: int

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _EnumerateStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"start": self.start}


class _EnumerateStage(PairWithPosition):
    """Numbers each element by its position, so it needs no counter and can skip. It runs on the loop."""

    def __init__(self, node: Enumerate, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._start = node.start

    def pair(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        return list(zip(map(self._start.__add__, positions), run, strict=True))
