"""Resume tokens: the signed states that a server hands to a client, and gets back when that client reconnects.

Thanks to them a server keeps nothing between connections. A stream is divided into *intervals* of consecutive elements,
and an interval's token holds the pipeline's mark at the interval's start. A mark reaches the replay logs from there on,
but a saved one holds only the decisions that had been made by then. So whenever a stage has decided more, such as a
sloppy map's order, the token is made again and sent with the elements that depend on it.

Stages believe their marks. An invented one could step past a `take`, name a file to a source's `load_state_dict`, or
have a shuffle allocate terabytes. So a state is decoded only if this service signed it. Of any other token only the
seeds are used, and the dataset is skipped from its start, which gives no more than any client may read.
"""

import contextlib
import hashlib
import hmac
import logging
import os
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import msgpack
import xxhash

from asyncpipe._checkpoint.encoding import freeze
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.signature import signature
from asyncpipe._codec import codec
from asyncpipe._codec.wire import ResumeToken
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe._runtime import checkpoint
from asyncpipe._runtime.saved import Checkpoint
from asyncpipe._util.files import atomic_write
from asyncpipe.errors import CheckpointError
from asyncpipe.service.request import StreamRequest
from asyncpipe.service.settings import SETTINGS

KEY_VARIABLE = "ASYNCPIPE_SERVICE_KEY"

_KEY_BYTES = 32
_MAC_BYTES = 32
_MAX_STATE_BYTES = 64 << 20  # Once it is inflated.
_MAX_ARRAY_LENGTH = 256  # In a payload, which is parsed even if its signature is wrong.
_IDENTITY_PARTS = ("dataset", "shard", "epoch", "round")


class _Payload(NamedTuple):
    """The immutable contents of a token, whose bytes are an HMAC-SHA256 and then these fields as a msgpack array.

    Clients keep tokens in their saved states, so the order of the fields can never change.
    """

    identity: list[object]  # The values of `_IDENTITY_PARTS` for which the token is good.
    pipeline_hash: int  # Of its stages and their arguments.
    seed: int
    drawn: list[int]
    deterministic: bool  # No stage had logged a decision, so skipping from the start gives the same elements.
    state: bytes


class StartingPoint(NamedTuple):
    """Where the pass of a stream is opened. Like its checkpoint, it serves once."""

    checkpoint: Checkpoint
    deterministic: bool = True  # No stage has logged a decision before this point.


def redeem(key: bytes, root: Node, request: StreamRequest, token: bytes) -> StartingPoint:
    """Where to open `root` for a client that has sent `token`. Raises `CheckpointError` if the token is of no use."""
    mac = token[:_MAC_BYTES]
    body = token[_MAC_BYTES:]
    payload = _parse_payload(body)
    for part, saved, wanted in zip(_IDENTITY_PARTS, payload.identity, _identity(request), strict=True):
        if saved != wanted:
            raise CheckpointError(f"the state is for another {part} than {wanted}")
    if not hmac.compare_digest(mac, _sign(key, body)):
        return _redeem_unsigned(root, request, payload)
    start = checkpoint.load(root, payload.state, allow_pickle=False, max_bytes=_MAX_STATE_BYTES)
    if start.mark is not None and request.position < start.mark.position:
        raise CheckpointError(f"the state is from element {start.mark.position}, later than {request.position}")
    return StartingPoint(start, payload.deterministic)


def _redeem_unsigned(root: Node, request: StreamRequest, payload: _Payload) -> StartingPoint:
    """The start of the dataset with the token's seeds, if skipping from there leads to where the client is."""
    if payload.pipeline_hash != _pipeline_hash(root) or len(payload.drawn) != len(drawn_seedings(root)):
        raise CheckpointError("the state does not fit this pipeline: its stages or their arguments have changed")
    if not payload.deterministic or not all(node.is_replayable() for node in root.walk()):
        raise CheckpointError(
            "the state was not signed with this server's key, and the dataset does not give the same elements "
            f"each time; start all of its servers with the same {KEY_VARIABLE}"
        )
    return StartingPoint(Checkpoint(request.epoch, payload.seed, payload.drawn))


class TokenIssuer:
    """Makes the resume tokens of one stream, and chooses where its intervals end.

    `token_for` may run on any thread, one call at a time, even while the pipeline goes on.
    """

    def __init__(self, key: bytes, root: Node, request: StreamRequest, start: StartingPoint) -> None:
        self.log_usage = LogUsage(not start.deterministic)  # For the pass, which sets it at its first decision.
        self.cost = 0.0  # The seconds that the last call of `token_for` took.
        self._key = key
        self._root = root
        self._identity = _identity(request)
        self._pipeline_hash = _pipeline_hash(root)
        self._seeds = start.checkpoint._replace(mark=None)  # The mark would keep all later log entries alive.
        self._interval: _Interval | None = None

    def token_for(self, mark: Mark) -> ResumeToken | None:
        """The token to send with the elements that lead up to `mark`, or None if the last one covers them too.

        The first call must be for the stream's first position, where its first interval starts.
        """
        started = perf_counter()
        if self._interval is None:
            self._interval = _Interval(mark)
        interval = self._interval
        token = self._make_token(interval) if interval.add_frame() else None
        if mark.position > interval.start.position and self._should_end(interval):
            self._interval = _Interval(mark)
        self.cost = perf_counter() - started
        return token

    def _should_end(self, interval: "_Interval") -> bool:
        if self.log_usage.value and interval.has_decisions:
            return interval.is_full()
        return interval.age() > SETTINGS.interval_cost_ratio * self.cost

    def _make_token(self, interval: "_Interval") -> ResumeToken:
        start = interval.start
        try:
            data = self._seal(start)
        except CheckpointError as error:  # The stream goes on, and the client learns why it could not be resumed.
            return ResumeToken(start.position, None, str(error), interval.has_decisions)
        interval.note_token_size(len(data))
        return ResumeToken(start.position, data, "", interval.has_decisions)

    def _seal(self, mark: Mark) -> bytes:
        seeds = self._seeds
        state = checkpoint.dump(self._root, seeds._replace(mark=mark), SaveOptions())
        deterministic = not self.log_usage.value  # Read after the dump, so that it covers every decision in there.
        payload = _Payload(self._identity, self._pipeline_hash, seeds.seed, seeds.drawn, deterministic, state)
        body: bytes = msgpack.packb(payload)
        limit = SETTINGS.max_resume_token_bytes
        if _MAC_BYTES + len(body) > limit:
            raise CheckpointError(f"the dataset cannot be saved: its state has more than {limit} bytes")
        return _sign(self._key, body) + body


class _Interval:
    """The interval that a stream is in. It belongs to its `TokenIssuer`, and is used on that one's thread."""

    def __init__(self, start: Mark) -> None:
        self.start = start
        self.has_decisions = False  # What saving `start` gives has changed since the interval began.
        self._saved = _saved_form(start)
        self._began = perf_counter()
        self._frames = 0
        self._first_token_size = 0
        self._token_size = 0

    def add_frame(self) -> bool:
        """Count a frame, and say whether it needs a token: if it is the first, or the last token lacks a decision."""
        self._frames += 1
        saved = _saved_form(self.start)
        changed = saved != self._saved
        self._saved = saved
        if changed:
            self.has_decisions = True
        return changed or self._frames == 1

    def note_token_size(self, size: int) -> None:
        self._first_token_size = self._first_token_size or size
        self._token_size = size

    def age(self) -> float:
        return perf_counter() - self._began

    def is_full(self) -> bool:
        """Whether it is as long as an interval with decisions may be."""
        growth = self._token_size - self._first_token_size
        return (
            growth > max(SETTINGS.interval_growth_bytes, self._first_token_size)
            or self._frames >= SETTINGS.interval_frames
            or self.age() > SETTINGS.interval_seconds
        )


def _saved_form(mark: Mark) -> Any:
    """What saving `mark` would give now, for comparing: plain data, or the reason why it cannot be saved."""
    try:
        return freeze(mark, SaveOptions())
    except CheckpointError as error:
        return str(error)


def _identity(request: StreamRequest) -> list[object]:
    """The values of `_IDENTITY_PARTS`, in the form in which they come back from msgpack."""
    shard = None if request.shard is None else list(request.shard)
    return [request.name, shard, request.epoch, request.round]


def _pipeline_hash(root: Node) -> int:
    return xxhash.xxh3_64_intdigest(codec.encode(signature(root)))


def _parse_payload(body: bytes) -> _Payload:
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        payload = _Payload(*msgpack.unpackb(body, max_array_len=_MAX_ARRAY_LENGTH, max_map_len=0, max_ext_len=0))
        if (
            type(payload.identity) is list
            and len(payload.identity) == len(_IDENTITY_PARTS)
            and type(payload.drawn) is list
            and all(type(number) is int for number in (payload.pipeline_hash, payload.seed, *payload.drawn))
            and type(payload.state) is bytes
        ):
            return payload
    raise CheckpointError("the state is damaged, or is not one that an asyncpipe service sent")


def _sign(key: bytes, body: bytes) -> bytes:
    return hmac.digest(key, body, "sha256")


def signing_key() -> bytes:
    """The key for signing tokens. If at all possible it outlives the process, so that they hold after a restart."""
    if given := os.environ.get(KEY_VARIABLE):
        return hashlib.sha256(os.fsencode(given)).digest()
    try:
        state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        return _stored_key(state_home / "asyncpipe" / "service.key")
    except (OSError, RuntimeError) as error:  # `Path.home` raises the second if there is no home folder.
        logging.getLogger("asyncpipe.service").warning(
            "cannot keep a key (%s); set %s, so that clients resume quickly after a restart", error, KEY_VARIABLE
        )
        return os.urandom(_KEY_BYTES)


def _stored_key(path: Path) -> bytes:
    """The key in `path`, which is made on first use. Servers that start together all get that of the first to write."""
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(path, overwrite=False, permissions=0o600) as file:
            file.write(os.urandom(_KEY_BYTES))
    key = path.read_bytes()
    if len(key) != _KEY_BYTES:
        raise OSError(f"{path} is damaged; delete it")
    return key
