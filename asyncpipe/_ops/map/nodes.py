"""The nodes of a map, and which stage each opens into."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import Many, MarkOf, Schema, count, log_of
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, OneToOne, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.map.inline import InlineMap
from asyncpipe._ops.map.ordered import OrderedMap
from asyncpipe._ops.map.settings import Settings
from asyncpipe._ops.map.sloppy import SloppyMap


@dataclass(eq=False, repr=False)
class Map(OneToOne):
    kind = "map"
    maps = True

    fn: Callable[[Any], Any]
    settings: Settings

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def open(self, context: Context, mark: Mark | None) -> Stage:
        stage = InlineMap if self.settings.simple else OrderedMap
        return stage(context, Port(context, self.input, mark), self.fn, self.settings, self.moved_selections)


@dataclass(eq=False, repr=False)
class Sloppy(Unary):
    kind = "map(sloppy=True)"
    maps = True

    fn: Callable[[Any], Any]
    settings: Settings

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return SloppyMap(context, self.input, self.fn, self.settings, mark)

    def state_schema(self) -> Schema:
        offsets = Many(list, lambda value: type(value) is int and value < 1 << 26)
        return MarkOf(self.input), count, Many(list, count), log_of(offsets)

    def state_is_consistent(self, mark: Mark) -> bool:
        _, horizon, gaps, tape = mark.state
        held = set(accumulate(gaps))
        order = [position + offset for position, offset in enumerate(chain.from_iterable(tape), mark.base)]
        waiting = all(position >= horizon or position in held for position in order)
        return horizon == mark.base + len(held) and sum(gaps) <= horizon and waiting and len(set(order)) == len(order)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def nondeterminism_reason(self) -> str:
        return "it is sloppy, so its order depends on timing"
