"""What the stages of an ordered map share."""

from collections.abc import Sequence

from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage


class MapStage(Stage):
    def __init__(self, context: Context, port: Port) -> None:
        super().__init__(context)
        self.input = port

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        return self.input.stage.origins(positions, depth)

    def locate(self, position: int) -> str | None:
        return self.input.stage.locate(position)


def unkey(failure: Failure) -> None:
    """`on_error` gets the user's element, not the pair that `random_map` made of it."""
    failure.argument = failure.argument[0]
