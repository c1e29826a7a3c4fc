"""The node of an interleave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.interleave.settings import Settings
from asyncpipe._ops.interleave.stage import InterleaveStage


@dataclass(eq=False, repr=False)
class Interleave(Unary):
    kind = "interleave"

    fn: Callable[[Any], Any]
    settings: Settings

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return InterleaveStage(context, self.input, self.fn, self.settings, mark)

    def arguments(self) -> dict[str, Any]:
        settings = self.settings
        return {"cycle_length": settings.cycle_length, "block_length": settings.block_length, "sloppy": settings.sloppy}

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None

    def nondeterminism_reason(self) -> str | None:
        return "it is sloppy, so its order depends on timing" if self.settings.sloppy else None


@dataclass(eq=False, repr=False)
class FlatMap(Interleave):
    kind = "flat_map"
