"""`concatenate`: one input after another."""

from dataclasses import dataclass

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema, count_below, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import ColumnPort, Succession
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.combination import Total

_MAX_NESTING = 16  # It decides the shape of a long chain's tree, so changing it breaks saved states.


@dataclass(eq=False, repr=False)
class Concatenate(Total):
    """The immutable node of `concatenate`."""

    kind = "concatenate"

    @classmethod
    def of(cls, first: Node, others: list[Node]) -> "Concatenate":
        """A chain that is built in a loop stops nesting at some depth, or a long one would overflow the stack."""
        depth = 0
        node = first
        while isinstance(node, cls):
            depth += 1
            node = node.parts[0]
        leading = first.inputs if depth >= _MAX_NESTING else (first,)
        return cls((*leading, *others), name="concatenate")

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ConcatenateStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The index of the input that is being read, and each input's mark, which is None once it has been left."""
        return count_below(len(self.parts)), tuple(optional(MarkOf(part)) for part in self.parts)


class _ConcatenateStage(Succession):
    """Reads each input to its end, and closes it before it starts on the next. It runs on the loop.

    All the inputs are opened at once, which does no I/O. An early mark thus holds the first marks of the later inputs,
    and a state reaches their replay logs through those.
    """

    def __init__(self, node: Concatenate, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        current, marks = state_of(mark, (0, [None] * len(node.parts)))
        self._current: int = current
        self._inputs = [ColumnPort(context, part, marks[role], role) for role, part in enumerate(node.parts)]
        self._marks: list[Mark | None] = [port.mark() for port in self._inputs]
        self.input = self._inputs[current]

    def mark(self) -> Mark:
        self._marks[self._current] = self.input.mark()
        return Mark(self.position, (self._current, tuple(self._marks)))

    async def move_to_next_input(self) -> bool:
        if self._current + 1 == len(self._inputs):
            return False
        await self.input.aclose()
        self._marks[self._current] = None
        self._current += 1
        self.input = self._inputs[self._current]
        return True
