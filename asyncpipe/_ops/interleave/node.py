"""The node of an interleave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import (
    SIGNED_MARK,
    Either,
    InnerMarkOf,
    Many,
    MarkOf,
    Schema,
    count,
    count_below,
    fits,
    log_of,
)
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.interleave.settings import Settings
from asyncpipe._ops.interleave.stage import InterleaveStage


@dataclass(eq=False, repr=False)
class Interleave(Unary):
    kind = "interleave"
    opens_datasets = True

    fn: Callable[[Any], Any]
    settings: Settings

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return InterleaveStage(context, self.input, self.fn, self.settings, mark)

    def arguments(self) -> dict[str, Any]:
        settings = self.settings
        return {"cycle_length": settings.cycle_length, "block_length": settings.block_length, "sloppy": settings.sloppy}

    def state_schema(self) -> Schema:
        settings = self.settings
        index = count_below(settings.cycle_length)
        given = count_below(settings.block_length) if settings.cycle_length > 1 else count
        slot = Either(None, "failed", (count, count), SIGNED_MARK)
        turns = count, index, given, count, Many(tuple, (index, count, slot))
        jumps = log_of(lambda jump: type(jump) is list and fits((count, count, index), tuple(jump)))
        return MarkOf(self.input), turns, log_of(InnerMarkOf(slot)), jumps

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def parallel_inputs(self) -> int:
        return 0 if self.settings.parallelism is None else self.settings.cycle_length

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None

    def nondeterminism_reason(self) -> str | None:
        return "it is sloppy, so its order depends on timing" if self.settings.sloppy else None


@dataclass(eq=False, repr=False)
class FlatMap(Interleave):
    kind = "flat_map"
