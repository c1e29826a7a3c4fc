"""What passes between an interleave and the worker that runs one of its inputs."""

import enum
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import RestoreFailed
from asyncpipe._checkpoint.signature import Signature
from asyncpipe._engine.context import Environment
from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._engine.pipeline import ReadRequest
from asyncpipe._engine.session import Options
from asyncpipe._engine.stage_group import GroupTotals
from asyncpipe._executors.process.results import decode_outcome
from asyncpipe._executors.process.worker.outcomes import encode_error, encode_result
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from asyncpipe._ops.interleave.workers.mark_sync import MarkUpdate


class InputId(NamedTuple):
    """The immutable name of one opening of one input. An input that is opened again gets a new one."""

    group: bytes  # Of its `WorkerGroup`.
    serial: int


class WorkerId(NamedTuple):
    """The immutable name of a worker."""

    process: bytes  # Its `process_uid`.
    name: str | None = None  # On a cluster, the name by which a task can be sent to it.


@dataclass(frozen=True)
class OpenRequest:
    """An immutable order to call the function, with all that an inner dataset inherits from its pipeline."""

    stage: str
    argument: Any
    options: Options
    epoch: int
    env: Environment
    use_threads: bool  # Whether a plain iterable is read on a thread of its own.
    folder: str | None  # Where relative paths start. It is None on a cluster, where each machine has its own.
    # If the dataset is to go on from a mark: the signature that it must have, and that mark.
    signature: Signature | None = None
    start: MarkUpdate | None = None


class Command(enum.Enum):
    """What a request may ask for, apart from opening and reading."""

    WAIT = enum.auto()  # Wait some more for the opening.
    CONFIRM = enum.auto()  # A replay is over. See `Stage.confirm`.


class Drain(enum.Enum):
    """What a drain of the interleave's pass stops in one input."""

    SOURCES = enum.auto()
    QUEUES = enum.auto()  # Its outer element is live, so it is read to its end, which a queue may never reach.


Action = OpenRequest | ReadRequest | Command


@dataclass(frozen=True)
class Request:
    """An immutable request about one input. If the last action is still under way, it only waits for that one."""

    input: InputId
    action: Action
    # The token of the last reply. An executor may repeat a task, and by this the worker knows to repeat its reply.
    previous_token: bytes | None
    seconds: float  # How long to work before replying.
    worker_name: str | None = None  # On a cluster, the worker that has the input.
    drain: Drain | None = None
    # If the reply could not be sent: the `process_uid` of the interleave, for `Reply.pickled_separately`.
    pickle_separately_for: bytes | None = None


@dataclass(frozen=True)
class CloseInputs:
    """An immutable order to close all the inputs of one `WorkerGroup`."""

    group: bytes


class Status(enum.Enum):
    """Where an input stands after a reply."""

    IDLE = enum.auto()  # It waits for the next request.
    BUSY = enum.auto()  # The last action is still under way.
    ENDED = enum.auto()  # It has no more elements. If the function returned a list, the reply's elements are that list.
    CALL_FAILED = enum.auto()  # The reply's one element is the function's failure.


@dataclass
class Reply:
    """What has happened to an input since the last reply. The worker fills it in, and the interleave then owns it."""

    sender: WorkerId
    token: bytes | None = None  # It is None if this worker does not have the input.
    status: Status = Status.IDLE
    # Once, when the function has returned a dataset: its signature, whether any of its nodes `reads_iterable`, and
    # whether it is `endless`.
    signature: Signature | None = None
    reads_iterable: bool = False
    is_endless: bool = False
    elements: list[Any] = field(default_factory=list)
    skipped: int = 0
    update: MarkUpdate | None = None  # The mark after those elements.
    error: BaseException | None = None  # It ends the pass, after those elements.
    restore_failed: bool = False  # Whether that error came in a `RestoreFailed`.
    lazy: bool = False
    is_live: bool = False  # Whether the dataset has, or had, a source that cannot be read again.
    has_logged: bool = False  # Whether the dataset has logged a decision.
    in_doubt: bool = False  # Whether a replay has done what would be wrong beyond its end.
    warnings: list[str] = field(default_factory=list)
    totals: list[GroupTotals] = field(default_factory=list)

    @property
    def is_last(self) -> bool:
        return self.status in (Status.ENDED, Status.CALL_FAILED) or self.error is not None

    def take_elements(self) -> list[Any]:
        """Give up the elements. A worker in this process keeps its last reply, and must not keep those alive."""
        elements = self.elements
        self.elements = []
        return elements

    def raise_error(self) -> None:
        """Raise the error, if there is one."""
        if self.error is not None:
            raise RestoreFailed(self.error) if self.restore_failed else self.error

    def pickled_separately(self, peer: bytes) -> "Reply":
        """A copy with each element pickled by itself for the process `peer`, so that a bad one fails alone."""
        pickler = WorkerPickler(peer=peer, trust_hooks=True)

        def encode(element: Any) -> tuple[Any, ...]:
            if type(element) is not Failure:
                return (encode_result(pickler, element),)
            assert element.error is not None
            return encode_error(pickler, element.error), encode_result(pickler, element.argument), element.details

        error: Any = None if self.error is None else encode_error(pickler, self.error)
        return replace(self, elements=list(map(encode, self.elements)), error=error)

    def unpickled(self, stage: str) -> "Reply":
        """The inverse of `pickled_separately`."""

        def decode(entry: tuple[Any, ...]) -> Any:
            if len(entry) == 1:
                return decode_outcome(stage, entry[0])
            error, argument, details = entry
            failure = decode_outcome(stage, error)
            argument = decode_outcome(stage, argument)
            failure.argument = None if type(argument) is Failure else argument
            failure.details = details
            return failure

        encoded_error: Any = self.error
        error = None if encoded_error is None else decode_outcome(stage, encoded_error).error
        return replace(self, elements=as_run(list(map(decode, self.elements))), error=error)
