"""The consumer's side of a pass: which element is next, and so what a saved state says."""

import enum
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from operator import length_hint
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._checkpoint.signature import damaged_state
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.metrics import StageStats
from asyncpipe._engine.node import Node, drawn_seedings, options_of
from asyncpipe._engine.pacing import Stride, fitting_slice
from asyncpipe._engine.pipeline import ReadRequest, Run
from asyncpipe._engine.randomness import fresh_seed
from asyncpipe._engine.session import Cuts, Session
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.report import Report
from asyncpipe._runtime import checkpoint
from asyncpipe._runtime.driver import Delivery, Driver, PassSetup
from asyncpipe._runtime.saved import Checkpoint
from asyncpipe._util.tasks import loop_time
from asyncpipe.errors import CheckpointError

_NOTHING: Iterator[Any] = iter(())
_FOR_ELEMENTS = PassSetup()
_SLOW_STEP = 0.01  # Seconds between two deliveries that were not waited for.

# For each dataset, how many passes were read to their end without the user naming an epoch.
_default_passes: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()


class Status(enum.Enum):
    """What the consumer finds when it looks for its next element."""

    READY = enum.auto()
    WAIT = enum.auto()  # For the driver.
    END = enum.auto()


class _Position(NamedTuple):
    """Where the consumer stands: at the mark after `delivery`, less the elements that are left in its run.

    The tuple is replaced in one assignment, and the run only shrinks from its end, so any thread may read it.
    """

    delivery: Delivery
    done: bool = False  # The end of the data was seen.

    def mark(self) -> Mark:
        delivery = self.delivery
        left = len(delivery.run)
        return delivery.before.at(delivery.mark.position - left) if left else delivery.mark


class Place(NamedTuple):
    """Where a consumer has stood. It is immutable, costs little to take, and can be saved later, on any thread."""

    root: Node
    session: Session
    mark: Mark
    done: bool
    cuts: Cuts

    def save(self, caches: bool) -> bytes:
        return self.dump(SaveOptions(caches, self.session.options.allow_pickle))

    def dump(self, saving: SaveOptions) -> bytes:
        session = self.session
        drawn = [session.drawn.get(seeding, 0) for seeding in drawn_seedings(self.root)]
        now = Checkpoint(session.epoch, session.seed, drawn, self.done, self.mark, self.cuts)
        return checkpoint.dump(self.root, now, saving)


def first_checkpoint(root: Node, epoch: int) -> Checkpoint:
    """The start of a new pass."""
    return Checkpoint(epoch, fresh_seed(), [seeding.drawn or 0 for seeding in drawn_seedings(root)])


class Consumer:
    """Opens a pass, and hands out the elements of its driver's deliveries. It runs on the thread that reads.

    `save` is right at any instant: on another thread, in a signal handler, and after an exception such as
    `KeyboardInterrupt` has cut any method short. That holds because the position moves in one way only, when an element
    is taken off the current run, and a new delivery is taken in one assignment. Every other step may be left out or
    done twice.

    An iterator delivers with `for element in consumer.ready: return element`. Python runs signal handlers and switches
    threads after a call, and this statement makes none, so nothing comes between taking an element and returning it.
    """

    def __init__(
        self, root: Node, state: bytes | Checkpoint | None, epoch: int | None, setup: PassSetup = _FOR_ELEMENTS
    ) -> None:
        """Open `root` at `state`, or else at the start of `epoch`. Nothing is read until `ask` is called."""
        options = options_of(root)
        if setup.hides_elements:
            options = replace(options, hides_elements=True)
        if state is None:
            start = first_checkpoint(root, epoch or 0)
        elif isinstance(state, Checkpoint):
            start = state
        else:
            start = checkpoint.load(root, state, options.allow_pickle)
        if epoch is not None and epoch != start.epoch:
            raise CheckpointError(f"the state is from epoch {start.epoch}, not epoch={epoch}; pass only one of the two")
        self.root = root
        drawn = dict(zip(drawn_seedings(root), start.drawn, strict=True))
        self.session = Session(options, start.epoch, start.seed, drawn)
        self.session.cuts = start.cuts
        try:
            self.driver = Driver(root, self.session, start.mark, setup)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            if start.mark is None:
                raise
            raise damaged_state(error) from error
        self.ready: Iterator[Any] = _NOTHING  # Each step takes an element off the current run.
        self.hand_over: Callable[[Any], Any] | None = None  # Applied to each element just before it is delivered.
        # Called now and then during a wait, with the `perf_counter` time of its start. What it raises ends that wait.
        self.check_wait: Callable[[float], None] | None = None
        self.begun = False  # An element has been asked for.
        self.close_wait_is_over = False  # Closing has been waited for as long as it may be.
        self._ready_count: Iterator[list[Any]] = _NOTHING  # Its `length_hint` is how many steps `ready` has left.
        self._position = _Position(Delivery(0, [], self.driver.mark, self.driver.mark), start.done)
        self._closed = False
        self._has_default_epoch = state is None and epoch is None
        self._stride = Stride(self.driver.first_run_length)
        self._last_length = 0
        self._taken_at = 0.0
        self._asked_at = 0.0
        if start.done:
            self.close()

    @property
    def ended(self) -> bool:
        """Whether no further element can come."""
        return self._closed or self._position.delivery.last

    @property
    def done(self) -> bool:
        """Whether the end of the data was seen."""
        return self._position.done

    @property
    def last_stage(self) -> StageGroup:
        (group,) = self.driver.group.children.values()
        return group

    @property
    def must_wait(self) -> bool:
        """Whether only a delivery that is yet to be made can bring anything."""
        delivery = self._position.delivery
        if self.driver.posted > delivery.number or delivery.last or self._closed or length_hint(self._ready_count):
            return False
        return not delivery.run or (len(delivery.run) == 1 and _was_raised(delivery.run[0]))

    def advance(self) -> Status:
        """Refill `ready` if it has run out, or raise the error whose turn it is. One thread at a time may call it."""
        self.begun = True
        self.session.issue_warnings()
        while not self._closed:
            _, run, _, _, failure, last = self._position.delivery
            if failure is not None and failure.error is not None:
                raise failure.release()
            if length_hint(self._ready_count):
                return Status.READY
            if len(run) > 1 and _was_raised(run[-1]):  # Only now, so that until this read a state stood before it.
                run.pop()
            elif run and not _was_raised(run[-1]):
                self._make_ready(run)
            elif last:
                break
            elif not self._take_delivery():
                return Status.WAIT
        self._clear_ready()  # A signal handler may have closed the pass during `_make_ready`.
        return Status.END

    def take_run(self) -> Run | Status:
        """In place of `advance`, for a reader of whole runs: the next one, with its failures as values."""
        self.session.issue_warnings()
        if self.ended:
            return Status.END
        if not self._take_delivery():
            return Status.WAIT
        position = self._position
        _, run, _, mark, failure, last = position.delivery
        if failure is not None:
            raise failure.release()
        if last:
            return Status.END
        self._position = _Position(position.delivery._replace(run=[]))
        if isinstance(run, list):
            run.reverse()
        return Run(run, mark)

    def ask(self, request: ReadRequest | None = None, *, own_thread: bool) -> None:
        """Have the driver make the next delivery. By default it holds what the consumer uses in a time slice."""
        self.begun = True
        metrics = self.session.consumer
        if metrics.waiting_since is None:
            metrics.waiting_since = loop_time()
            self._asked_at = perf_counter()
            self._adapt_stride(self._asked_at)
        self.driver.ask(
            self._position.delivery.number,
            request or ReadRequest(self._stride.length),
            own_thread=own_thread or self.session.options.background,
        )

    def close(self) -> None:
        """Drop what was not delivered, and start closing the pass. `save` keeps working."""
        self._closed = True
        self._clear_ready()
        position = self._position
        mark = position.mark()
        self._position = _Position(Delivery(position.delivery.number, [], mark, mark), position.done)
        self.driver.stop()
        self.driver.mailbox = deque()  # Not `clear`, which would empty it under an interrupted `_take_delivery`.

    def save(self, caches: bool) -> bytes:
        return self.place().save(caches)

    def place(self) -> Place:
        position = self._position
        return Place(self.root, self.session, position.mark(), position.done, self.session.cuts)

    def place_in_run(self, left: int) -> Place:
        """After `take_run`: the place before the last `left` elements of that run."""
        delivery = self._position.delivery
        return self.place()._replace(mark=delivery.before.at(delivery.mark.position - left)) if left else self.place()

    def ask_ahead(self, request: ReadRequest) -> None:
        """After `take_run`: have the next run made while the reader works on that one."""
        self.driver.ask(self._position.delivery.number, request, own_thread=self.session.options.background)

    def stats(self) -> list[StageStats]:
        last = self.last_stage
        stats = {group: group.stats() for group in last.walk() if not group.info.hidden}
        early = self.driver.fetched_early
        if early and last in stats:  # They still count as buffered, so they must not count as given too.
            own = stats[last]
            early_bytes = early * last.sizer.element_bytes
            stats[last] = replace(own, elements=own.elements - early, bytes=own.bytes - early_bytes)
        return list(stats.values())

    def explain(self) -> Report:
        from asyncpipe._report.explain import explain  # Slow to import.

        return explain(self.root, self.driver.group, self.session)

    def _make_ready(self, run: list[Any]) -> None:
        """Make the elements up to the next failure ready, or raise that failure, which stays in the run."""
        if self.hand_over is not None and type(run[-1]) is not Failure:
            try:
                run[-1] = self.hand_over(run[-1])
            except Exception as error:
                run[-1] = Failure(error)
        if type(run[-1]) is Failure:
            if run[-1].is_gap:
                run[-1].error = None
                return
            raise run[-1].release()
        count = len(run) if self.hand_over is None else 1
        if type(run) is RunWithFailures:
            count = next((index for index in range(count) if type(run[-1 - index]) is Failure), count)
        steps = repeat(run, count)
        self.ready = map(list.pop, steps)
        self._ready_count = steps

    def _clear_ready(self) -> None:
        self.ready = _NOTHING
        self._ready_count = _NOTHING

    def _adapt_stride(self, now: float) -> None:
        if not self._last_length:
            return
        fits = fitting_slice(self._last_length, now - self._taken_at)
        self._stride.adapt(self._last_length, min(fits, self.session.max_run_length))

    def _take_delivery(self) -> bool:
        """Move on to the next delivery, and say whether there was one."""
        position = self._position
        mailbox = self.driver.mailbox
        while mailbox and mailbox[0].number <= position.delivery.number:  # An interrupt has left it there.
            mailbox.popleft()
        if not mailbox or self._closed:  # Closing has dropped what was left of the current run.
            return False
        delivery = mailbox[0]
        if delivery.failure is not None:  # The pass stands where it stood, which may be before an element's error.
            current = position.delivery
            self._position = position._replace(delivery=delivery._replace(run=current.run, before=current.before))
        else:
            self._position = _Position(delivery, delivery.last and self.driver.reached_end)
        mailbox.popleft()
        is_slow = self.session.consumer.waiting_since is None and perf_counter() - self._taken_at > _SLOW_STEP
        self._count(delivery)
        if delivery.run:
            self.driver.fetch_early(delivery.number, self._stride.length, is_slow=is_slow)
        elif self.done and self._has_default_epoch:
            self._warn_of_repeated_order()
        return True

    def _count(self, delivery: Delivery) -> None:
        metrics = self.session.consumer
        spans = self.session.timeline.spans
        now = perf_counter()
        if metrics.waiting_since is None:
            self._adapt_stride(now)
        else:
            metrics.waited += loop_time() - metrics.waiting_since
            if spans is not None and not delivery.last:
                spans.append((None, self._asked_at, now, len(delivery.run)))
        metrics.waiting_since = None
        metrics.delivered += len(delivery.run)
        metrics.given_at = self.session.clock()
        self._last_length = len(delivery.run)
        self._taken_at = now

    def _warn_of_repeated_order(self) -> None:
        """A user who loops over a dataset twice probably expects a shuffle to give two orders."""
        passes = _default_passes.get(self.root, 0) + 1
        _default_passes[self.root] = passes
        if passes != 2:
            return
        nodes = [self.root]
        for node in nodes:
            if message := node.repeated_order_warning():
                self.session.warn(message)
                return
            if not node.stores_elements:  # Upstream of a cache, the order is meant to repeat.
                nodes += node.inputs


def _was_raised(element: Any) -> bool:
    return type(element) is Failure and element.error is None
