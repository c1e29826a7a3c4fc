"""Tickets: the states that a server hands to a client, and gets back when the client reconnects.

Stages believe their marks. An invented one could step past a `take`, name a file to a source's `load_state_dict`, or
have a shuffle allocate terabytes. So a state is decoded only if this service signed it. Of any other ticket only the
seeds are used, and the dataset is skipped from its start, which is no more than any reader may have.
"""

import hmac
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import msgpack
import xxhash

from asyncpipe._checkpoint.encoding import freeze
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.signature import signature
from asyncpipe._codec import codec
from asyncpipe._codec.wire import Ticket
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe._runtime import checkpoint
from asyncpipe._runtime.checkpoint import Checkpoint
from asyncpipe.errors import CheckpointError
from asyncpipe.service.key import VARIABLE
from asyncpipe.service.request import MAX_TICKET_BYTES, Asked

_MAC_BYTES = 32
_MAX_STATE_BYTES = 64 << 20  # inflated
_SHARE = 20  # at most one part in so many of the time goes to tickets that are not needed
# A stretch of decisions ends at whichever comes first. Its ticket is sent with every frame, and a client's state
# holds one for each stretch, so they should be neither long nor short.
_STRETCH_FRAMES, _STRETCH_BYTES, _STRETCH_SECONDS = 128, 2048, 10.0


class _Contents(NamedTuple):
    stream: list[object]
    pipeline: int  # a hash of its stages and their arguments
    seed: int
    drawn: list[int]
    steady: bool  # whether skipping from the start would come to the same place
    state: bytes


def redeem(key: bytes, root: Node, asked: Asked, ticket: bytes) -> tuple[Checkpoint, bool]:
    """Where the pass starts, and whether it has been steady so far. Raises `CheckpointError`."""
    mac, body = ticket[:_MAC_BYTES], ticket[_MAC_BYTES:]
    contents = _contents(body)
    for what, then, now in zip(("dataset", "shard", "epoch", "round"), contents.stream, asked.stream(), strict=True):
        if then != now:
            raise CheckpointError(f"the state is for another {what} than {now}")
    if hmac.compare_digest(mac, hmac.digest(key, body, "sha256")):
        start = checkpoint.load(root, contents.state, False, _MAX_STATE_BYTES)
        if start.mark is not None and asked.position < start.mark.position:
            raise CheckpointError(f"the state is from element {start.mark.position}, later than {asked.position}")
        return start, contents.steady
    if contents.pipeline != _hash(root) or len(contents.drawn) != len(drawn_seedings(root)):
        raise CheckpointError("the state does not fit this pipeline: its stages or their arguments have changed")
    if not contents.steady or _has_live_source(root):
        raise CheckpointError(
            "the state was not signed with this server's key, and the dataset does not give the same elements "
            f"each time; start all of its servers with the same {VARIABLE}"
        )
    return Checkpoint(asked.epoch, contents.seed, contents.drawn), True


class Issuer:
    """Makes the tickets of one connection. Each is for a stretch: the mark at its start, saved after its last element.

    Saved any earlier, it would lack what sloppy stages went on to decide. Its methods work on any thread.
    """

    def __init__(self, key: bytes, root: Node, asked: Asked, start: Checkpoint, steady: bool) -> None:
        self._key, self._root, self._stream, self._hash = key, root, asked.stream(), _hash(root)
        self._start = start._replace(mark=None)
        self.used = LogUsage(not steady)
        self.cost = 0.0  # seconds that the last call took
        self._stretch: _Stretch | None = None

    def renew(self, mark: Mark) -> Ticket | None:
        """The ticket to send with the elements that lead up to `mark`, unless the last one still covers them."""
        started = perf_counter()
        stretch = self._stretch = self._stretch or _Stretch(mark)
        ticket = stretch.renew(self._seal)
        if mark.position > stretch.mark.position and stretch.is_over(self.used.value, self.cost):
            self._stretch = _Stretch(mark)
        self.cost = perf_counter() - started
        return ticket

    def _seal(self, mark: Mark) -> bytes:
        state = checkpoint.dump(self._root, self._start._replace(mark=mark), SaveOptions())
        contents = _Contents(self._stream, self._hash, self._start.seed, self._start.drawn, not self.used.value, state)
        body: bytes = msgpack.packb(contents)
        if _MAC_BYTES + len(body) > MAX_TICKET_BYTES:
            raise CheckpointError(f"the dataset cannot be saved: its state has more than {MAX_TICKET_BYTES} bytes")
        return hmac.digest(self._key, body, "sha256") + body


class _Stretch:
    def __init__(self, mark: Mark) -> None:
        self.mark = mark
        self._seen = _frozen(mark)
        self._began = perf_counter()
        self._frames = self._first_size = self._size = 0
        self._decisive = False

    def renew(self, seal: Callable[[Mark], bytes]) -> Ticket | None:
        before, self._seen = self._seen, _frozen(self.mark)
        self._frames += 1
        if self._seen != before:
            self._decisive = True
        elif self._frames > 1:
            return None
        try:
            data = seal(self.mark)
        except CheckpointError as error:
            return Ticket(self.mark.position, None, str(error), self._decisive)
        self._first_size, self._size = self._first_size or len(data), len(data)
        return Ticket(self.mark.position, data, "", self._decisive)

    def is_over(self, deciding: bool, cost: float) -> bool:
        age = perf_counter() - self._began
        if not (deciding and self._decisive):
            return age > _SHARE * cost
        grown = self._size - self._first_size > max(_STRETCH_BYTES, self._first_size)
        return grown or self._frames >= _STRETCH_FRAMES or age > _STRETCH_SECONDS


def _frozen(mark: Mark) -> Any:
    try:
        return freeze(mark, SaveOptions())
    except CheckpointError as error:
        return str(error)


def _contents(body: bytes) -> _Contents:
    try:
        contents = _Contents(*msgpack.unpackb(body, max_array_len=256, max_map_len=0, max_ext_len=0))
        numbers = [contents.pipeline, contents.seed, *contents.drawn]
        kinds = type(contents.stream), type(contents.drawn), type(contents.state)
        if kinds == (list, list, bytes) and len(contents.stream) == 4 and all(type(n) is int for n in numbers):
            return contents
    except (ValueError, TypeError, msgpack.UnpackException):
        pass
    raise CheckpointError("the state is damaged, or is not one that an asyncpipe service sent")


def _hash(root: Node) -> int:
    return xxhash.xxh3_64_intdigest(codec.encode(signature(root)))


def _has_live_source(root: Node) -> bool:
    return not all(node.is_replayable() for node in root.walk())
