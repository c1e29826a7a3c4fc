"""The consumer's side of a pass: which element is next, and so what a saved state says."""

import enum
import os
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from operator import length_hint
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.metrics import StageStats
from asyncpipe._engine.node import Node
from asyncpipe._engine.options import options_of
from asyncpipe._engine.seeding import drawn_seedings
from asyncpipe._engine.session import SLICE, Session
from asyncpipe._engine.session import now as loop_time
from asyncpipe._report.report import Report
from asyncpipe._runtime import checkpoint
from asyncpipe._runtime.driver import Delivery, Driver
from asyncpipe.errors import CheckpointError, PipelineWarning

_NOTHING: Iterator[Any] = iter(())
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_passes: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()  # complete ones without an epoch


class Status(enum.Enum):
    """What `Reader.advance` has found."""

    READY = enum.auto()
    WAIT = enum.auto()  # for the driver
    END = enum.auto()


class _Current(NamedTuple):
    """The delivery that is being read. The position is its mark's, less the elements that are left in its run."""

    before: Mark
    delivery: Delivery
    done: bool = False  # the end of the data was seen

    def mark(self) -> Mark:
        left = len(self.delivery.run)
        return self.before.at(self.delivery.mark.position - left) if left else self.delivery.mark


class Reader:
    """Hands out the elements of the driver's deliveries, on the consumer's thread.

    `save` is right at any instant: on another thread, in a signal handler, and after an exception such as
    `KeyboardInterrupt` has cut any method short. For the position moves in one way only, when an element is taken off
    the current run, and a new delivery is taken by one assignment. Everything else may be left out or done twice.

    An iterator delivers with `for element in reader.ready: return element`. Python runs signal handlers and switches
    threads after a call, and this statement makes none, so nothing comes between taking an element and returning it.
    """

    def __init__(self, root: Node, state: bytes | None, epoch: int | None, max_state_bytes: int | None = None) -> None:
        self.root = root
        options = options_of(root)
        if state is None:
            start = checkpoint.fresh(root, epoch or 0)
        else:
            start = checkpoint.load(root, state, options.allow_pickle, max_state_bytes)
        if epoch is not None and epoch != start.epoch:
            raise CheckpointError(f"the state is from epoch {start.epoch}, not epoch={epoch}; pass only one of the two")
        self.session = Session(options, start.epoch, start.seed, dict(zip(drawn_seedings(root), start.drawn)))  # noqa: B905
        try:
            self.driver = Driver(root, self.session, start.mark)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            if state is None:
                raise
            raise checkpoint.malformed(error) from error
        self.ready: Iterator[Any] = _NOTHING  # takes elements off the current run
        self.hand_over: Callable[[Any], Any] | None = None  # applied to each element, just before it is delivered
        self.begun = False  # an element has been asked for
        self.outwaited = False  # closing has been waited for as long as it may be
        self._offered: Iterator[list[Any]] = _NOTHING  # runs out when `ready` does
        self._current = _Current(self.driver.mark, Delivery(0, [], self.driver.mark), start.done)
        self._closed = False
        self._first_epoch = state is None and epoch is None
        self._stride, self._length, self._taken_at = 1, 0, 0.0
        self._asked_at = 0.0
        if start.done:
            self.close()

    @property
    def ended(self) -> bool:
        return self._closed or self._current.delivery.last

    @property
    def done(self) -> bool:
        """Whether the end of the data was seen."""
        return self._current.done

    @property
    def must_wait(self) -> bool:
        """Whether only a delivery that is yet to be made can bring anything."""
        delivery = self._current.delivery
        if self.driver.posted > delivery.number or delivery.last or self._closed or length_hint(self._offered):
            return False
        return not delivery.run or (len(delivery.run) == 1 and _was_raised(delivery.run[0]))

    def advance(self) -> Status:
        """Refill `ready` if it has run out, or raise the error whose turn it is. One thread at a time may call it."""
        self.begun = True
        self.issue_warnings()
        while not self._closed:
            _, run, _, failure, last = self._current.delivery
            if failure is not None and failure.error is not None:
                raise failure.release()
            if length_hint(self._offered):
                return Status.READY
            if len(run) > 1 and _was_raised(run[-1]):  # only now, so that until this read a state stood before it
                run.pop()
            elif run and not _was_raised(run[-1]):
                self._offer(run)
            elif last:
                break
            elif not self._collect():
                return Status.WAIT
        self.ready = self._offered = _NOTHING  # a signal handler may have closed it during `_offer`
        return Status.END

    def ask(self, own_thread: bool) -> None:
        self.begun = True
        if self.session.waiting_since is None:
            self.session.waiting_since, self._asked_at = loop_time(), perf_counter()
            self._learn(self._asked_at)
        self.driver.ask(self._current.delivery.number, self._stride, own_thread or self.session.options.background)

    def close(self) -> None:
        self._closed, self.ready, self._offered = True, _NOTHING, _NOTHING
        current = self._current
        mark = current.mark()
        self._current = _Current(mark, Delivery(current.delivery.number, [], mark), current.done)
        self.driver.stop()
        self.driver.mailbox = deque()  # not `clear`, which would pull the mail from under an interrupted `_collect`

    def save(self, caches: bool) -> bytes:
        session, current = self.session, self._current
        mark = current.mark()
        drawn = [session.drawn.get(seeding, 0) for seeding in drawn_seedings(self.root)]
        now = checkpoint.Checkpoint(session.epoch, session.seed, drawn, current.done, mark)
        return checkpoint.dump(self.root, now, SaveOptions(caches, session.options.allow_pickle))

    def stats(self) -> list[StageStats]:
        (last,) = self.driver.metrics.children.values()
        stats = {metrics: metrics.stats() for metrics in last.walk() if not metrics.hidden}
        if last in stats and (lent := self.driver.lent):  # they still count as buffered
            own = stats[last]
            stats[last] = replace(own, elements=own.elements - lent, bytes=own.bytes - lent * last.element_bytes)
        return list(stats.values())

    def explain(self) -> Report:
        from asyncpipe._report.explain import explain

        return explain(self.root, self.driver.metrics, self.session)

    def issue_warnings(self) -> None:
        while self.session.warnings:
            frame: FrameType | None = sys._getframe()
            level = 1
            while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
                frame, level = frame.f_back, level + 1
            warnings.warn(self.session.warnings.popleft(), PipelineWarning, stacklevel=level)

    def _offer(self, run: list[Any]) -> None:
        """Make the elements up to the next failure ready, or raise that one. It stays in the run."""
        if self.hand_over is not None and type(run[-1]) is not Failure:
            try:
                run[-1] = self.hand_over(run[-1])
            except Exception as error:
                run[-1] = Failure(error)
        if type(run[-1]) is Failure:
            raise run[-1].release()
        count = len(run) if self.hand_over is None else 1
        if type(run) is RunWithFailures:
            count = next((at for at in range(count) if type(run[-1 - at]) is Failure), count)
        offered = repeat(run, count)
        self.ready = map(list.pop, offered)
        self._offered = offered

    def _learn(self, now: float) -> None:
        """Ask for as many elements as the consumer gets through in a time slice."""
        fit = int(self._length * SLICE / max(now - self._taken_at, 1e-9))
        self._stride = max(1, min(fit, self._stride + 3 * self._length, self.session.max_run_length))

    def _collect(self) -> bool:
        """Take the next delivery, and say whether there was one."""
        current, mailbox = self._current, self.driver.mailbox
        while mailbox and mailbox[0].number <= current.delivery.number:  # an interrupt has left it there
            mailbox.popleft()
        if not mailbox or self._closed:  # closing has dropped what was left of `current`
            return False
        delivery = mailbox[0]
        if delivery.failure is not None:  # the pass stands where it stood, before an element's error too
            self._current = current._replace(delivery=delivery._replace(run=current.delivery.run))
        else:
            self._current = _Current(current.delivery.mark, delivery, delivery.last and self.driver.complete)
        mailbox.popleft()
        self._account_for(delivery)
        return True

    def _account_for(self, delivery: Delivery) -> None:
        session, now, length = self.session, perf_counter(), len(delivery.run)
        if session.waiting_since is None:
            self._learn(now)
        else:
            session.waited += loop_time() - session.waiting_since
            if session.journal.spans is not None and not delivery.last:
                session.journal.spans.append((None, self._asked_at, now, length))
        session.waiting_since, self._length, self._taken_at = None, length, now
        session.delivered += length
        if length:
            self.driver.taken(delivery.number, self._stride)
        elif self.done:
            self._count_pass()

    def _count_pass(self) -> None:
        if not self._first_epoch:
            return
        _passes[self.root] = passes = _passes.get(self.root, 0) + 1
        nodes = [self.root] if passes == 2 else []
        for node in nodes:
            arguments = node.arguments() if node.kind == "shuffle" else {}
            if arguments.get("seed") is not None and arguments["reshuffle_each_iteration"]:
                return self.session.warn(
                    f"{node.name} repeated the order of the pass before, since it has a seed and both were epoch 0; "
                    "use open(epoch=n) or repeat() for a new order, or pass reshuffle_each_iteration=False to keep it"
                )
            if node.kind != "cache":
                nodes += node.inputs


def _was_raised(element: Any) -> bool:
    return type(element) is Failure and element.error is None
