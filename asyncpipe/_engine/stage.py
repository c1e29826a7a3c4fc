"""The stage protocol: the running half of an operator."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.runs import AnyRun

# What `pull`, `skip`, `restore` or `confirm` returns when it has made progress but is not done. The port gives the loop
# a turn if one is due, and calls it again. A stage needs this only if it can work for long without reading a port.
AGAIN: Final[list[Any]] = []
MaybeAgain = list[Any] | None  # `AGAIN`, or None when the work is done.


class Stage:
    """An operator's logic and state during one pass. It gives runs: short lists of consecutive elements.

    Only `pull` and `mark` must be written. Only its `Port` reads a stage, and the port adds counting, timing, yielding
    to the loop, lazy restoring and `async for`. Readers reach the hints and the locations through `port.stage`.

    Every method runs on the pipeline's loop, one call at a time, and `mark` is asked between calls. A call is cancelled
    only by closing. An exception that leaves a call ends the whole pass, so the error of one element is a `Failure` in
    the run instead.
    """

    position = 0  # How many elements it has given or skipped. The port keeps this up to date.

    # What the port shows in the statistics. It reads these after every call.
    executor: str | None = None  # Where the stage runs user code.
    held: int | None = None  # How many elements it holds, if it has a buffer that no `Capacity` counts.
    dropped_failures = 0

    gives_any_length = False  # Whether its elements are in memory anyway, so that runs need no bound on their bytes.
    leaves_gaps = False  # Whether it keeps passing over inputs that it does not want computed, as a shard does.

    def __init__(self, context: Context) -> None:
        self.context = context

    async def pull(self, n: int) -> AnyRun:
        """From 1 to `n` elements, or none at the end. Give what is ready; the list then belongs to the caller.

        An empty run ends the data, so a stage that drops elements must read on until it has one to give. Any run
        may be a `ColumnRun` instead of a list, and `context.column_use` says whether that is worth it.
        """
        raise NotImplementedError

    def mark(self) -> Mark:
        """Where it stands. Until `restore` has run, the port answers with the mark that it was built from."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of elements, files and workers. Its tasks are cancelled already. It must not block or need a loop."""

    # For restoring.

    async def restore(self) -> MaybeAgain:
        """Refill what it held. This is called before anything else, if it was built from a mark."""
        return None

    async def replay(self, n: int) -> AnyRun:
        """`pull`, for elements that were consumed before the save. Override it if `pull` works ahead or waits.

        It must read just what it needs, unless through a `Speculator`.
        """
        return await self.pull(n)

    async def confirm(self) -> MaybeAgain:
        """A replay is over, and none of it has been handed on. Raise if the source no longer gives what it gave."""
        return None

    # For `draining.py`.

    def begin_drain(self) -> None:
        """The pass is now being drained. A source that is waiting in a call must stop that. It must not block."""

    def needs_rest_of(self, input: Any) -> bool:
        """Whether the sources behind the port `input` must go on, or else a live element would be lost."""
        return False

    # For not computing elements that nobody wants.

    async def skip(self, n: int) -> int | MaybeAgain:
        """Move past 1 to `n` elements without computing them, and say how many: 0 at the end.

        If it returns None, the port pulls elements and discards them.
        """
        return None

    async def gather(self, positions: Sequence[int]) -> AnyRun | None:
        """The elements at the rising `positions`: all of them, unless the data ends.

        If it returns None, the port skips and pulls.
        """
        return None

    def reached(self) -> int:
        """Its position, after `gather` has met the end. Looking for that end may have taken its input further."""
        return self.position

    @property
    def lazy(self) -> bool:
        """Whether skipping even a few elements is worth it, because that spares calls of a user's function."""
        return False

    async def size(self) -> int:
        """The number of elements, if its node has random access."""
        raise NotImplementedError

    def input_needed(self, stop: int) -> int:
        """A position up to which it must read its input, if it is itself read up to `stop`. 0 promises nothing.

        Under a `take`, this lets a stage upstream work ahead and still compute only what is needed.
        """
        return 0

    # For a node that is `indexed`. `orders.py` has the types, and the base class that gives these two.

    async def index_view(self) -> Any:
        """Open the index, and return the stage's `IndexView`."""
        raise NotImplementedError

    async def follow(self, order: Any) -> None:
        """From now on `pull` gives the elements at the positions of `order`, and then none."""
        raise NotImplementedError

    # For saying where a failed element came from.

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        """Where `positions` were before the nearest `depth` shards and permutations."""
        return positions

    def locate(self, position: int) -> str | None:
        """The file that a recent element came from, if that is known."""
        return None

    # Hints from the reader, which change only speed.

    def expect_batches(self, size: int, start: int) -> None:
        """From position `start` on, its elements will be stacked `size` at a time."""

    def expect_gathers(self, positions: Sequence[int]) -> None:
        """In a replay, the next calls will gather just these positions, a piece at a time."""

    def lend(self) -> Callable[[int], None] | None:
        """For a buffer at the end of a pipeline, so that the driver can fetch a run before the consumer asks for it.

        From now on, elements that are pulled keep their room in the buffer until the returned function is told how
        many the consumer has taken.
        """
        return None


def existing_positions(length: float, positions: Sequence[int]) -> Sequence[int]:
    """For `gather`: the positions that exist, which are usually all."""
    if not positions or max(positions) < length:
        return positions
    return [position for position in positions if position < length]
