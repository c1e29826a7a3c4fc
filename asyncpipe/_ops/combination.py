"""The base of `zip`, `concatenate` and the mixtures."""

import math
from dataclasses import dataclass
from typing import Any

from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.port import Port


@dataclass(eq=False, repr=False)
class Combination(Node):
    """An immutable node that gives the elements of several datasets, singly or in tuples, without changing them."""

    parts: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.parts

    def rows(self) -> int | None:
        counts = {part.rows() for part in self.parts}
        return counts.pop() if len(counts) == 1 else None


@dataclass(eq=False, repr=False)
class Total(Combination):
    """The base of the immutable nodes that give every element of every part, once."""

    skips_by_count = True
    reads_to_end = True

    def arguments(self) -> dict[str, Any]:
        return {"the number of inputs": len(self.parts)}

    def cardinality(self) -> Cardinality:
        counts = [part.cardinality() for part in self.parts]
        if math.inf in counts:
            return math.inf
        known = [count for count in counts if count is not None]
        return sum(known) if len(known) == len(counts) else None

    def endless(self) -> bool:
        return self.cardinality() == math.inf or all(part.endless() for part in self.parts)


def outlasts_live_input(input: Port) -> bool:
    """Whether, in a drain, this input may go on giving partners to a live one. Not if that could wait without end."""
    return not input.context.is_live and not any(node.stops_itself for node in input.node.walk())
