"""The nodes of a map, and which stage each opens into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, OneToOne, Unary
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.map.inline import InlineMap
from asyncpipe._ops.map.ordered import OrderedMap
from asyncpipe._ops.map.settings import Settings
from asyncpipe._ops.map.sloppy import SloppyMap


@dataclass(eq=False, repr=False)
class Map(OneToOne):
    kind = "map"

    fn: Callable[[Any], Any]
    settings: Settings

    def open(self, context: Context, mark: Mark | None) -> Stage:
        stage = InlineMap if self.settings.simple else OrderedMap
        return stage(context, context.open(self.input, mark), self.fn, self.settings, self.beneath)


@dataclass(eq=False, repr=False)
class Sloppy(Unary):
    kind = "map(sloppy=True)"

    fn: Callable[[Any], Any]
    settings: Settings

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return SloppyMap(context, self.input, self.fn, self.settings, mark)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def nondeterminism_reason(self) -> str:
        return "it is sloppy, so its order depends on timing"
