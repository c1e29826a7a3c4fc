"""A stage's context: its tasks, its replay logs, its settings, and how it is being read."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import enum
import sys
import warnings
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from asyncpipe._checkpoint.marks import RestoreFailed
from asyncpipe._checkpoint.replay_log import InnerMarkLog, LogCursor, LogUsage, ReplayLog
from asyncpipe._engine.failures import Failure, RunWithFailures, describe_location
from asyncpipe._engine.limits import DEFAULT_MAXIMUM, Autotune, Limit
from asyncpipe._engine.metrics import Probe
from asyncpipe._engine.pacing import TRUSTED_CALLS, CallTimer
from asyncpipe._engine.randomness import Scope, Seeding
from asyncpipe._engine.runs import AnyRun, ColumnUse
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import PARALLELISM, StageGroup, StageInfo, TotalsImporter
from asyncpipe._util import threads
from asyncpipe._util.tasks import is_aimed_at_task, mark_error_as_read, start_task, stop_task
from asyncpipe.errors import PipelineWarning

T = TypeVar("T")

_BLOCKING_SECONDS = 0.1  # The same threshold as in asyncio's debug mode.


class ReadMode(enum.Enum):
    """What the current call to a stage allows. A port works it out from its reader's mode, before every call."""

    FREE = enum.auto()  # The stage may read more than the call needs.
    EXACT = enum.auto()  # It must not, since a stage such as `take` may never ask for the rest.
    # The elements were consumed before the state was saved. The stage follows its logs, and reads no more than it needs
    # unless through a `Speculator`. Once it has had a call in another mode, it has no more in this one.
    REPLAY = enum.auto()


class Access(enum.Enum):
    """How a reader uses one of its inputs. It declares this when it opens the input, or starts to work ahead."""

    ON_DEMAND = enum.auto()  # It reads when it is read, so the input inherits its mode.
    BOUNDED = enum.auto()  # It may stop early, and wants nothing computed beyond that.
    AHEAD = enum.auto()  # It works ahead anyway, so the input may do so too.
    CONSUMER = enum.auto()  # It is the driver, which hands elements to the user one at a time.


class Environment(NamedTuple):
    """The immutable facts that a stage inherits from its reader, unless that opens it with others.

    Attributes:
        scope: The epoch, round and inner dataset, for random keys.
        seed: The seed of the random stages that were given none.
        stepwise: Whether a user's async code takes just one step for each call to its stage, so that none of it is
            under way between calls. An interleave needs this to limit how many inputs are being read.
        max_open: How many stages of this group may be open at once, going by the interleaves around it.
    """

    scope: Scope
    seed: int
    stepwise: bool = False
    max_open: int = 1

    def divided(self) -> Environment:
        """That of the input of a shard or a split."""
        return self if self.scope.common_path is None else self._replace(scope=self.scope.common())


class InputUser(Protocol):
    """What a context needs of the stages downstream of its own. `Stage` describes these. It is used on the loop."""

    position: int
    leaves_gaps: bool

    def input_needed(self, stop: int) -> int: ...

    def begin_drain(self) -> None: ...

    def needs_rest_of(self, input: Any) -> bool: ...


class StageOwner(Protocol):
    """What a context needs of the port that holds its stage. It is called on the loop, or after the loop has ended."""

    node: Any
    role: int

    @property
    def stage(self) -> InputUser: ...

    async def confirm_stage(self) -> None: ...

    def close_stage(self) -> None: ...


class Context:
    """All that one stage gets from the engine, apart from its inputs. It is used on the pipeline's loop.

    Contexts form a tree like that of the stages. Closing one closes its stage, its tasks and all that is upstream.
    Each task is cancelled once and then awaited, so that a user's `finally` block may await until `close_timeout`.
    No library's task group allows that: an anyio cancel scope aborts such an `await`, and so does `asyncio.TaskGroup`
    when `asyncio.run` ends, since it cancels twice.
    """

    # The defaults of what few stages use are on the class, since a pass makes many contexts.
    is_live = False  # Whether a source that cannot be read again is, or was, in its subtree.
    awaits_turn = False  # Whether it is an inner dataset that was opened ahead, and that no mark can reach yet.
    is_cut_off = False  # Whether a drain has ended one of its inputs.
    _outlasting: tuple[asyncio.Task[None], ...] = ()

    def __init__(
        self,
        session: Session,
        name: str,
        group: StageGroup,
        env: Environment,
        parent: Context | None = None,
        access: Access = Access.ON_DEMAND,
        log_usage: LogUsage | None = None,
    ) -> None:
        self.session = session
        self.name = name
        self.group = group  # For the engine and the executors. Operators use the methods below.
        self.env = env
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.access = access
        self.log_usage = log_usage
        # That of its reader, if that takes columns. A stage that has a use of its own says so before it opens inputs.
        self.column_use = ColumnUse.NONE
        self.closed = False
        self.at_replay_end: set[Callable[[], None]] = set()  # Each is called once, at the first call in another mode.
        self.saved_logs: tuple[ReplayLog, ...] = ()  # Those that came with entries.
        self.is_confirmed = False  # Whether `confirm` has come this way.
        # These three are for `speculation`.
        self.in_doubt = False  # Whether the stage's current or next run is in doubt.
        self.unused_doubts: set[object] = set()  # The speculators that hold elements in doubt.
        self.is_speculative = False  # Whether its reader is making a speculative read.
        self._mode = ReadMode.FREE
        self.owner: StageOwner | None = None
        self._children: dict[Context, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # Clean-ups that run off the loop, and whether each stops itself after `close_timeout`.
        self._cleanups: dict[concurrent.futures.Future[Any], bool] = {}
        self._listeners: list[tuple[Limit, Callable[[], None]]] = []
        if parent is not None:
            parent._children[self] = None

    # How the stage is being read.

    @property
    def mode(self) -> ReadMode:
        return self._mode

    @property
    def replaying(self) -> bool:
        return self._mode is ReadMode.REPLAY

    @property
    def exact(self) -> bool:
        """Whether the stage must read no more than the current call needs."""
        return self._mode is not ReadMode.FREE

    def needed_until(self) -> int:
        """In an exact read, a position before which the stages downstream want every element, unless the pass stops."""
        stop = sys.maxsize
        for reader in reversed(list(self.ancestors())):
            if reader.owner is None:
                continue
            stage = reader.owner.stage
            if stage.leaves_gaps:
                return 0
            if not reader.exact:  # What a free reader is asked for sets no bound.
                stop = sys.maxsize
            stop = stage.input_needed(stop) if stop > stage.position else 0
        return stop

    def begin_call(self, reader_mode: ReadMode) -> None:
        """For the port: the stage is about to be called by a reader that is in `reader_mode`."""
        if reader_mode is ReadMode.REPLAY:
            self._mode = reader_mode
            return
        if self.access is Access.BOUNDED:
            self._mode = ReadMode.EXACT
        elif self.access is Access.AHEAD:
            self._mode = ReadMode.FREE
        else:
            self._mode = reader_mode
        while self.at_replay_end:
            self.at_replay_end.pop()()

    @property
    def may_speculate(self) -> bool:
        """Whether it is in a replay, and may read ahead through a `Speculator`."""
        return self._mode is ReadMode.REPLAY and self.session.attempts.left > 0

    @property
    def may_be_overrun(self) -> bool:
        """Whether the current call may be part of a speculative read, and so lie beyond the replay's end."""
        return self.replaying and (self.is_speculative or any(reader.is_speculative for reader in self.ancestors()))

    def note_doubt(self) -> None:
        """If this is a replay, the stage is doing something that would be wrong beyond the replay's end."""
        if self.replaying:
            self.in_doubt = True

    def ancestors(self) -> Iterator[Context]:
        """The contexts of its reader, of that one's reader, and so on up to the consumer's."""
        context = self.parent
        while context is not None:
            yield context
            context = context.parent

    def subtree(self) -> Iterator[Context]:
        """This context and all those upstream of it, each before its inputs."""
        contexts = [self]
        for context in contexts:
            yield context
            contexts += context._children

    def declare_live(self) -> None:
        """The stage is a source that cannot be read again. It works on any thread."""
        for context in self, *self.ancestors():
            context.is_live = True

    def begin_drain(self) -> None:
        """Tell this stage and all those upstream."""
        for context in list(self.subtree()):
            if context.owner is not None and not context.closed:
                context.owner.stage.begin_drain()

    # Replay logs and randomness.

    def replay_log(self, cursor: LogCursor | None, *, keep_ahead: bool = False) -> ReplayLog:
        """A new log, or a saved one. With `keep_ahead`, decisions made ahead of the consumer outlast a restore."""
        log = ReplayLog(cursor, self)
        if cursor is not None and cursor.link is not None:
            self.saved_logs += (log,)
        if cursor is not None and not keep_ahead:
            self.at_replay_end.add(log.cut)
        return log

    def inner_mark_log(self, cursor: LogCursor | None, cls: type[InnerMarkLog] = InnerMarkLog) -> InnerMarkLog:
        log = cls(cursor, self)
        if cursor is not None:
            self.at_replay_end.add(log.cut)
        return log

    def note_decision(self) -> None:
        """The stage has decided something that could come out differently, so a state must cover its dataset."""
        context: Context | None = self
        while context is not None:
            if context.log_usage is not None:
                context.log_usage.value = True
            context = context.parent

    def random_key(self, seeding: Seeding) -> int:
        """The key of a random stage, for this epoch, round and inner dataset."""
        return seeding.key(self.session.drawn.get(seeding, self.env.seed), self.env.scope)

    # What the stages of one group share.

    @property
    def info(self) -> StageInfo:
        return self.group.info

    @property
    def element_bytes(self) -> int:
        """The size of a recent element that the group has given."""
        return self.group.sizer.element_bytes

    @property
    def elements_given(self) -> int:
        """How many elements the group has given so far."""
        return self.group.metrics.elements

    @property
    def open_stages(self) -> int:
        """How many stages of the group are open now."""
        return self.group.metrics.open_stages

    def allow_first_run(self, length: int) -> None:
        """The stage's elements are in memory anyway, so a run may have `length` of them before their size is known."""
        sizer = self.group.sizer
        if not sizer.element_bytes and not sizer.precise:
            sizer.stride.length = min(length, self.session.max_run_length)

    def shared(self, cls: type[T]) -> T:
        """The group's one instance of `cls`, in which a stage leaves what it has learnt for the next ones."""
        return self.group.shared(cls)

    def limit(self, name: str, asked: int | Autotune | None, default: int, maximum: int = DEFAULT_MAXIMUM) -> Limit:
        """Declare a parallelism or a buffer size. Unless the user `asked` for a number, the tuner sets it."""
        return self.group.settings.limit(name, asked, default, maximum)

    def listen(self, limit: Limit, listener: Callable[[], None]) -> None:
        """Call `listener` whenever `limit` changes, until the stage closes."""
        limit.listeners.add(listener)
        self._listeners.append((limit, listener))

    def probe(self, activity: str = "work") -> Probe:
        """For a stage that starts to work ahead. The stage must close it."""
        return Probe(self.group.metrics, self.session, activity)

    def add_busy_time(self, seconds: float) -> None:
        """For a stage without a probe: it has worked so long while nobody was calling it."""
        self.group.metrics.add_busy_time(seconds)

    def add_buffered(self, change: int) -> None:
        """For a stage without a `Capacity`, whose elements also arrive while nobody is calling it."""
        self.group.metrics.add_buffered(change)

    def totals_importer(self) -> TotalsImporter:
        """For a stage whose inputs run in a worker."""
        return TotalsImporter(self.group)

    # Failures and warnings.

    def location(self, position: int, file: str | None = None) -> str:
        """The note for an element that failed in this stage."""
        return describe_location(self.name, position, file)

    def as_failure(self, error: BaseException, argument: Any = None, location: str = "") -> Failure:
        """The failure for what user code raised on the loop. An error meant to stop our task is raised again."""
        if (self.closed and not isinstance(error, Exception)) or is_aimed_at_task(error):
            try:
                raise error
            finally:
                del error, argument  # The traceback holds this frame.
        return Failure(error, argument, location)

    def fail_if_replaying(self, failure: Failure) -> None:
        """For a failure that would shift later positions and is not in the log: in a replay, give the restore up."""
        if self.replaying:
            raise RestoreFailed(failure.release())

    def warn(self, message: str, topic: str) -> None:
        """Warn the user, at most once for each group and `topic`."""
        self.session.warn(message, (self.group, topic))

    def passed_over(self, run: AnyRun, kept: AnyRun | None = None) -> None:
        """Of `run`, only `kept` goes on. Warn if that drops a failure which stands for the rest of a source."""
        if type(run) is not RunWithFailures:
            return
        if self.replaying:
            self.doubt_if_uncertain(run)
            return
        survivors = kept if isinstance(kept, list) else []
        for element in run:
            source = type(element) is Failure and (element.truncation or element.masked_truncation)
            if source and not any(element is other for other in survivors):
                self.warn(
                    f"{source} was cut short by {element.error!r:.300}, and a skip, shard or split passed over that "
                    "error, so elements are missing, and ranks may disagree on their shares",
                    "passed over",
                )

    def doubt_if_uncertain(self, run: Sequence[Any]) -> None:
        """In a replay, an uncertain failure comes from a log. Beyond the replay's end it would be tried again."""
        if self.replaying and any(type(element) is Failure and element.uncertain for element in run):
            self.in_doubt = True

    def warn_if_blocking(self, started: float, remedy: str, others: Sequence[Context] = ()) -> None:
        """User code has run on the loop since `started`, by `session.stopwatch`. Warn if that was too long.

        `others` are the stages whose code ran in between, and may be to blame instead.
        """
        seconds = self.session.stopwatch() - started
        if seconds <= _BLOCKING_SECONDS or not self.session.shares_loop:
            return
        # Beside a library as large as PyTorch, a full collection stops whichever call it falls in for that long. So
        # code that has proved quick is not blamed for one. The metrics leave out calls for skipped elements.
        proven_calls = max(self.elements_given, self.shared(CallTimer).calls)
        if proven_calls <= TRUSTED_CALLS or not self.session.slicer.collector_has_run():
            suspects = [self, *others]
            names = " or ".join(suspect.name for suspect in suspects)
            message = f"{names} held the event loop for {seconds * 1e3:.0f} ms; {remedy}"
            self.session.warn(message, *[(suspect.group, "blocking") for suspect in suspects])

    def closing_failed(self, error: Exception) -> None:
        self.session.warn(f"{self.name}: closing it raised {error!r}")

    # Tasks and closing.

    def spawn(
        self, work: Coroutine[Any, Any, None], variables: contextvars.Context | None = None
    ) -> asyncio.Task[None]:
        """Start a task that is cancelled and awaited when the stage closes. If it raises, the pass ends.

        It gets a copy of `variables`, or else of the caller's context variables.
        """
        task = start_task(work, self.name, variables)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        if self.closed:
            task.cancel()
        return task

    def spawn_outlasting(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Like `spawn`, for a task that the stage ends itself. It gets a further `close_timeout` for that."""
        task = start_task(work, self.name)
        self._outlasting += (task,)
        task.add_done_callback(self._on_task_done)
        self.session.closing_rounds = 2
        return task

    def start(self, read: Callable[..., Awaitable[T]], *arguments: Any) -> asyncio.Future[T]:
        """Have a task of the stage await `read(*arguments)`. The future gets the result or the exception."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        outcome.add_done_callback(mark_error_as_read)

        async def finish() -> None:
            try:
                result = await read(*arguments)
            except Exception as error:
                if not outcome.done():
                    outcome.set_exception(error)
            else:
                if not outcome.done():
                    outcome.set_result(result)

        self.spawn(finish())
        return outcome

    def note_resumed(self) -> None:
        """The calling task has just waited, so the port need not give the loop another turn straight away."""
        self.session.slicer.note_resumed()

    def part(self) -> Context:
        """A context for some of the stage's tasks, which can be closed before the stage is."""
        return Context(self.session, self.name, self.group, self.env, self)

    async def together(self, reads: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
        """The results of reads from different inputs, each made in a task of its own. The first error is raised."""
        results: dict[int, T] = {}
        errors: list[Exception] = []

        async def finish(index: int, read: Callable[[], Awaitable[T]]) -> None:
            try:
                results[index] = await read()
            except Exception as error:
                errors.append(error)

        if tasks := [self.spawn(finish(index, read)) for index, read in enumerate(reads)]:
            await asyncio.wait(tasks)
        if self.closed:
            raise asyncio.CancelledError
        if errors:
            raise errors.pop(0)
        return [results[index] for index in sorted(results)]

    def widest_parallelism(self) -> int:
        """The most calls that this stage, or any one upstream, may now make at once. It is 0 if none is parallel."""
        limits = [context.group.settings.limits.get(PARALLELISM) for context in self.subtree()]
        return max((limit.value for limit in limits if limit is not None), default=0)

    def wait_at_close(self, cleanup: concurrent.futures.Future[Any], *, cut: bool = False) -> None:
        """Have closing wait until `cleanup` is done, for `close_timeout` at most.

        With `cut`, the clean-up stops itself after that time, which warns. Its result is the seconds that it took.
        """
        self._cleanups = {future: cuts for future, cuts in self._cleanups.items() if cuts or not future.done()}
        self._cleanups[cleanup] = cut

    def attach(self, owner: StageOwner) -> None:
        """For the port: its stage has been built, and must be closed with this context."""
        self.owner = owner

    async def confirm(self) -> None:
        """A replay is over. Have this stage and all those upstream check what they gave for it."""
        contexts = list(self.subtree())
        for context in contexts:
            context.is_confirmed = True
        for context in contexts:
            if context.owner is not None and not context.closed:
                await context.owner.confirm_stage()

    def close(self) -> None:
        """Stop this stage and all those upstream, without waiting. It also works after the loop has closed."""
        contexts = [context for context in self.subtree() if not context.closed]
        for context in contexts:  # First, so that no stage's `close` can set another to work.
            context.closed = True
        for context in contexts:
            context._stop()

    async def aclose(self) -> None:
        """Close, and wait for the tasks and clean-ups of the whole subtree, for `close_timeout` at most."""
        self.close()
        contexts = list(self.subtree())
        tasks = {task: context.name for context in contexts for task in context._tasks if not task.done()}
        if tasks or any(context._cleanups for context in contexts):
            await self._wait_for_cleanup(contexts, tasks)
        if outlasting := {task: context.name for context in contexts for task in context._outlasting}:
            await self._wait_for_cleanup([], outlasting)
        # Only now do we leave the parent. Had the wait been cancelled, whoever closes the parent would take it over.
        if self.parent is not None:
            self.parent._children.pop(self, None)
        for context in contexts:  # Break the reference cycles, so that buffers are freed at once.
            context.owner = None
            context._outlasting = ()
            context._children.clear()
            context._listeners.clear()
            context.at_replay_end.clear()
            context.unused_doubts.clear()

    def _stop(self) -> None:
        for limit, listener in self._listeners:
            limit.listeners.discard(listener)
        for task in list(self._tasks):
            stop_task(task)
        if self.owner is not None:
            try:
                self.owner.close_stage()
            except Exception as error:
                self.closing_failed(error)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        try:
            error = task.exception()
        except asyncio.CancelledError:  # Taken from the task, or its traceback would hold the stage in a cycle.
            error = None
        if self.closed:
            return
        if task.cancelled() and task not in self._outlasting:  # The stage may have ended that one itself.
            error = RuntimeError(f"{self.name}: one of the stage's tasks was cancelled from outside")
        if error is not None:  # Whoever depends on the task would wait for ever.
            self.session.abort(error)

    async def _wait_for_cleanup(self, contexts: list[Context], tasks: dict[asyncio.Task[None], str]) -> None:
        cut_short = []
        try:
            async with asyncio.timeout(self.session.options.close_timeout):
                if tasks:
                    await asyncio.wait(tasks)
                for future in [future for context in contexts for future in context._cleanups]:
                    await threads.finished(future)
        except TimeoutError:
            cut_short = [name for task, name in tasks.items() if task.cancel()]
        cut_short += [context.name for context in contexts if context._has_cut_cleanup()]
        if cut_short:
            self.warn_cut_short(dict.fromkeys(cut_short))

    def _has_cut_cleanup(self) -> bool:
        """A clean-up off the loop has a timer of its own, so it may be cut short and done before ours has fired."""
        timeout = self.session.options.close_timeout
        return any(
            not future.done() or (future.exception() is None and future.result() >= timeout)
            for future, cuts in self._cleanups.items()
            if cuts
        )

    def warn_cut_short(self, names: Collection[str]) -> None:
        message = (
            f"closing cut the clean-up of {', '.join(names)} short after {self.session.options.close_timeout:g} "
            "seconds; to wait longer for `finally` blocks, use with_options(close_timeout=...)"
        )
        if self.session.abandoned:  # Issued from a callback, so that a filter that raises does not stop the closing.
            asyncio.get_running_loop().call_soon(warnings.warn, message, PipelineWarning)
        else:
            self.session.warn(message)
