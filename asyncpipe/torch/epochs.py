"""Counts a loader's passes, and knows where the next one starts."""

import enum
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from asyncpipe._engine.node import Node
from asyncpipe._fingerprint.stable_names import HasIdentityState
from asyncpipe._runtime.consumer import Consumer, Place
from asyncpipe.torch.requests import NO_COPIES, CopyStates
from asyncpipe.torch.worker import Reply

_HISTORY = 2  # Batches that can be gone back over: one that a trainer has read ahead, and one whose step has failed.


class Start(NamedTuple):
    """Where a pass starts. It is immutable, and its fields are part of the identity of a cache over a loader."""

    epoch: int
    position: bytes | None = None  # A saved state within the epoch.
    after_end: bool = False  # It was saved when the epoch before had been read to its end.


class Bookmark(NamedTuple):
    """Where a loader has stood. It is immutable, and costs little to take."""

    start: Start
    copies: CopyStates
    place: Place | None = None  # Within the epoch of `start`, in place of its position.

    def saved_start(self) -> Start:
        """Raises `CheckpointError` if the pass cannot be saved."""
        return self.start if self.place is None else Start(self.start.epoch, self.place.save(caches=False))


@dataclass(frozen=True, eq=False)
class Pass:
    """An immutable record of one pass: its consumer, its start, and the start that it gave to the next pass."""

    consumer: Consumer
    start: Start
    following: Start


class _Choice(enum.Enum):
    """What `set_epoch` has chosen since the latest pass began."""

    NOTHING = enum.auto()
    AN_EPOCH = enum.auto()
    THE_ENDED_EPOCH = enum.auto()  # The one that had ended when the state was saved, so the next pass is empty.


class _Deliveries:
    """What is known of the latest batches that were delivered. It is used on the training thread.

    Consumers refer to it, so it refers to none of them, and a dropped pass is freed at once.
    """

    def __init__(self, copies: CopyStates) -> None:
        self.copies = copies
        self.history: deque[Bookmark] = deque(maxlen=_HISTORY)  # From just before each.

    def hand_over(self, consumer: weakref.ref[Consumer], start: Start, finish: Callable[[Any], Any], batch: Any) -> Any:
        reader = consumer()
        assert reader is not None
        reply = batch if type(batch) is Reply else None
        batch = finish(batch if reply is None else reply.batch)
        self.history.append(Bookmark(start, self.copies, reader.place()))
        if reply is not None:
            self.copies = self.copies.after(reply)
        return batch


class Epochs(HasIdentityState):
    """A loader's position over its passes, which loses and repeats no epoch. It is used on the training thread.

    It holds a pass's consumer and never its iterator, so a `break` closes the pipeline and leaves the position.
    """

    def __init__(self, start: Start, copies: CopyStates = NO_COPIES) -> None:
        self._next = start
        self._choice = _Choice.NOTHING
        self._deliveries = _Deliveries(copies)
        self.latest: Pass | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows the next pass, and nothing of the latest."""
        choice = self._choice if self.is_next_empty else _Choice.NOTHING
        return {"_next": self._next, "_choice": choice, "_deliveries": _Deliveries(self.copies), "latest": None}

    def _identity_state(self) -> dict[str, Any]:
        return {"_next": self._next, "_latest": None, "_chosen": False, "_spent": self.is_next_empty}

    @property
    def open(self) -> Pass | None:
        """The pass under way."""
        return None if self.latest is None or self.latest.consumer.ended else self.latest

    @property
    def current(self) -> int:
        """The epoch of the pass under way, or else of the next one."""
        return self._next.epoch if self.open is None else self.open.start.epoch

    @property
    def upcoming(self) -> Start:
        return self._next

    @property
    def is_untouched(self) -> bool:
        """Whether nothing has been read or chosen."""
        return self._next == Start(0) and self._choice is _Choice.NOTHING and self.latest is None

    @property
    def is_next_empty(self) -> bool:
        return self._choice is _Choice.THE_ENDED_EPOCH

    @property
    def copies(self) -> CopyStates:
        """The states of the workers' copies of the dataset, after the last batch."""
        return self._deliveries.copies

    def choose(self, epoch: int) -> None:
        """A loop that names its epochs may name the one that a loaded state is from. That must not restart it."""
        if self._next.after_end and epoch == self._next.epoch - 1:
            self._choice = _Choice.THE_ENDED_EPOCH
            return
        self._choice = _Choice.AN_EPOCH
        # A new object in either case, since `drop` tells by identity that the next start has been chosen.
        self._next = self._next._replace() if epoch == self._next.epoch else Start(epoch)

    def begin(self, root: Node, copies: CopyStates, finish: Callable[[Any], Any]) -> Pass:
        """The workers start from `copies`, and each batch goes through `finish` as it is delivered."""
        start = self._next
        if self.is_next_empty:
            consumer = Consumer(root, None, start.epoch - 1)
            consumer.close()
            self.latest = None
            self._choice = _Choice.NOTHING
            return Pass(consumer, start, start)
        consumer = Consumer(root, start.position, start.epoch)
        consumer.hand_over = partial(self._deliveries.hand_over, weakref.ref(consumer), start, finish)
        self._deliveries.copies = copies
        self.latest = Pass(consumer, start, Start(start.epoch + 1))
        self._next = self.latest.following
        self._choice = _Choice.NOTHING
        return self.latest

    def drop(self, dropped: Pass) -> None:
        """The pass's iterator is gone. Frameworks call `iter` just to see that they can, and that costs no epoch."""
        dropped.consumer.close()
        if not dropped.consumer.begun and self._next is dropped.following:
            self._next = dropped.start
            self.latest = None

    def bookmark(self, back: int = 0, *, sees_end: bool = True) -> Bookmark:
        """Where a restarted loader must start, if the last `back` batches that were delivered count as unread.

        Without `sees_end`, a pass that has been read to its end counts as still under way.
        """
        latest = self.latest
        history = self._deliveries.history
        if back := min(back, len(history)):
            return history[-back]
        if latest is None or (latest.consumer.ended and self._choice is not _Choice.NOTHING):
            return self.next_pass()
        if latest.consumer.done and sees_end:
            return Bookmark(self._next._replace(after_end=True), self.copies)
        if not latest.consumer.begun:
            return Bookmark(latest.start, self.copies)
        place = latest.consumer.place()
        last = history[-1].place if history else None
        if last is not None and last.session is place.session and last.mark.position == place.mark.position:
            return history[-1]  # An interrupt has come between handing a batch over and taking it.
        return Bookmark(latest.start, self.copies, place)

    def next_pass(self) -> Bookmark:
        return Bookmark(self._next, self.copies)
