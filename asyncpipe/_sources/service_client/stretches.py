"""What a client keeps in order to have elements sent again."""

from typing import Any

from asyncpipe._checkpoint.marks import Deferred, SaveOptions
from asyncpipe._codec.wire import Ticket
from asyncpipe.errors import CheckpointError


class Reach:
    """The position up to which one connection has brought elements."""

    __slots__ = ("position",)

    def __init__(self, position: int) -> None:
        self.position = position


class Stretch(Deferred):
    """The elements that one ticket gives again: from its start up to `reach`, or to the next decisive ticket.

    A state holds a sloppy stage's decisions only as far as they had been made. So the server renews a ticket while its
    stretch grows, and every mark taken in the stretch sees the newest.
    """

    __slots__ = ("reach", "stage", "taped", "ticket")

    def __init__(self, stage: str, ticket: Ticket, reach: Reach) -> None:
        self.stage, self.ticket, self.reach = stage, ticket, reach
        self.taped = False

    @classmethod
    def of(cls, stage: str, saved: Any) -> "Stretch":
        if isinstance(saved, cls):
            return saved
        start, data, reach = saved
        if (type(start), type(data), type(reach)) != (int, bytes, int):
            raise ValueError("a ticket has the wrong type")
        return cls(stage, Ticket(start, data), Reach(reach))

    def freeze(self, saving: SaveOptions) -> tuple[int, bytes, int]:
        reach, ticket = self.reach.position, self.ticket  # in this order: a ticket is renewed before the reach grows
        if ticket.data is None:
            raise CheckpointError(f"{self.stage}: on the server, {ticket.reason}")
        return ticket.start, ticket.data, reach
