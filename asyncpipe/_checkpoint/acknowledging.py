"""How a source learns that a sink has committed its elements.

Only the state knows which elements are safe: a restore begins at the earliest mark of the source that it holds. So each
such mark reports its cursor when it is saved.
"""

from collections.abc import Callable
from typing import Any

from asyncpipe._checkpoint.marks import SaveOptions

Reached = tuple[int, Any]  # A position in a source, and the cursor of the element before it.


class Acknowledger:
    """Stands for one open source towards a sink. The source's stage sets `end` and `is_closed`, and the sink `told`."""

    def __init__(self, on_commit: Callable[[Any], object], start: Reached, is_early: Callable[[], bool]) -> None:
        """`start` is where the source was opened, which an earlier commit has made safe.

        While it `is_early`, it has been opened ahead of its turn, so a state has no mark of it and yet needs it all.
        """
        self.is_early = is_early
        self.on_commit = on_commit
        self.start = start
        self.told = 0  # The position that `on_commit` last heard of.
        # Set once the source has given all its elements, unless some may have been dropped unread. All are then safe as
        # soon as a state has no mark of the source.
        self.end: Reached | None = None
        self.is_closed = False

    def note_mark(self, saving: SaveOptions, reached: Reached) -> None:
        """A mark of the source is being saved. It works on any thread."""
        if self not in saving.cursors or reached[0] < saving.cursors[self][0]:
            saving.cursors[self] = reached


class Acknowledgers:
    """Those of one attempt at a pass. The sources' stages add themselves, and the sink removes them.

    Only a mark after the position `opened_at` is sure to come from these stages. An earlier one may need a source in
    full, and yet have no mark that reports to it.
    """

    def __init__(self, opened_at: int) -> None:
        self.opened_at = opened_at
        self.members: dict[Acknowledger, None] = {}  # An ordered set.
