"""The base of `zip`, `concatenate` and the mixtures."""

from dataclasses import dataclass

from asyncpipe._engine.node import Node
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


def outlasts_live_input(input: Port) -> bool:
    """Whether, in a drain, this input may go on giving partners to a live one. Not if that could wait without end."""
    return not input.context.is_live and not any(node.stops_itself for node in input.node.walk())
