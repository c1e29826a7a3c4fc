"""The base of `zip`, `concatenate` and the mixtures."""

from dataclasses import dataclass

from asyncpipe._engine.node import Node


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
