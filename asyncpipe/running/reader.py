"""The consumer's side of a pass: which element is next, and so what a saved state says."""

import os
import sys
import warnings
import weakref
from dataclasses import replace
from time import perf_counter
from types import FrameType
from typing import Any

from asyncpipe.engine.failure import Failure, Flawed
from asyncpipe.engine.mark import Mark, Saving
from asyncpipe.engine.meter import StageStats
from asyncpipe.engine.node import Node
from asyncpipe.engine.options import options_of
from asyncpipe.engine.seeding import drawn_seedings
from asyncpipe.engine.session import SLICE, Session
from asyncpipe.engine.session import now as loop_time
from asyncpipe.errors import CheckpointError, PipelineWarning
from asyncpipe.report.report import Report
from asyncpipe.running import checkpoint
from asyncpipe.running.driver import Driver

END: Any = object()
WAIT: Any = object()

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_passes: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()  # complete ones without an epoch


class Reader:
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
        # The rest of the current run, in reverse. An iterator may pop from `plain` by itself.
        self.plain: list[Any] = []
        self._flawed: list[Any] = []
        self._before = self._after = self.driver.mark  # the current run
        self._fixed: Mark | None = None  # before the error that the last read raised, or where it was closed
        self._done = start.done
        self._first_epoch = state is None and epoch is None
        self._stride, self._length, self._taken_at = 1, 0, 0.0
        self._asked_at = 0.0
        self.ended = False
        self.outwaited = False  # closing has been waited for as long as it may be
        if start.done:
            self.close()

    def has_elements(self) -> bool:
        return bool(self.plain or self._flawed)

    def step(self) -> Any:
        """The next element, `END`, or `WAIT` for the driver. Raises a failed element's error."""
        self.issue_warnings()
        if not self.has_elements():
            if self.ended:
                return END
            if not self.driver.mailbox:
                return WAIT
            if not self._collect():
                return self.step()
        try:
            element = (self.plain or self._flawed).pop()
        except IndexError:  # another thread that shares the iterator has taken the last
            return WAIT
        self._fixed = None
        if type(element) is Failure:
            self._fixed = self._before.at(self._position() - 1)
            raise element.release()
        return element

    def ask(self, own_thread: bool) -> None:
        if self.session.waiting_since is None:
            self.session.waiting_since, self._asked_at = loop_time(), perf_counter()
            self._learn(self._asked_at)
        self.driver.ask(self._stride, own_thread or self.session.options.background)

    def close(self) -> None:
        self._fixed, self.ended = self._mark(), True
        self.plain, self._flawed = [], []
        self.driver.stop()
        self.driver.mailbox.clear()

    def save(self, caches: bool) -> bytes:
        session = self.session
        drawn = [session.drawn.get(seeding, 0) for seeding in drawn_seedings(self.root)]
        now = checkpoint.Checkpoint(session.epoch, session.seed, drawn, self._done, self._mark())
        return checkpoint.dump(self.root, now, Saving(caches, session.options.allow_pickle))

    def stats(self) -> list[StageStats]:
        (last,) = self.driver.meter.children.values()
        stats = {meter: meter.stats() for meter in last.walk() if not meter.hidden}
        if last in stats and (lent := self.driver.lent):  # they still count as buffered
            own = stats[last]
            stats[last] = replace(own, elements=own.elements - lent, bytes=own.bytes - lent * last.element_bytes)
        return list(stats.values())

    def explain(self) -> Report:
        from asyncpipe.report.explain import explain

        return explain(self.root, self.driver.meter, self.session)

    def issue_warnings(self) -> None:
        while self.session.warnings:
            frame: FrameType | None = sys._getframe()
            level = 1
            while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
                frame, level = frame.f_back, level + 1
            warnings.warn(self.session.warnings.popleft(), PipelineWarning, stacklevel=level)

    def _position(self) -> int:
        return self._after.position - len(self.plain) - len(self._flawed)

    def _mark(self) -> Mark:
        if self._fixed is not None:
            return self._fixed
        return self._before.at(self._position()) if self.has_elements() else self._after

    def _learn(self, now: float) -> None:
        """Ask for as many elements as the consumer gets through in a time slice."""
        fit = int(self._length * SLICE / max(now - self._taken_at, 1e-9))
        self._stride = max(1, min(fit, self._stride + 3 * self._length, self.session.max_run_length))

    def _collect(self) -> bool:
        """Take the next delivery, and say whether it has elements."""
        run, mark, failure, last = self.driver.mailbox.popleft()
        session, now = self.session, perf_counter()
        if session.waiting_since is None:
            self._learn(now)
        else:
            session.waited += loop_time() - session.waiting_since
            if session.journal.spans is not None and not last:
                session.journal.spans.append((None, self._asked_at, now, len(run)))
        session.waiting_since, self._length, self._taken_at = None, len(run), now
        self.ended = last
        if failure is not None:
            raise failure.release()
        self._before, self._after = self._after, mark
        if last:
            self._fixed, self._done = None, True
            self._count_pass()
            return False
        session.delivered += len(run)
        self._fixed = None
        self.driver.taken(len(run), self._stride)
        run.reverse()
        if type(run) is Flawed:
            self._flawed = run
        else:
            self.plain = run
        return True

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
