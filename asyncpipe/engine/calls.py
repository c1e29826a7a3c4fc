"""Calls a user's function, plain or async, on one element after another."""

import inspect
from collections import deque
from collections.abc import Callable
from operator import length_hint
from time import perf_counter
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.failure import Failure, Flawed, flagged
from asyncpipe.engine.mark import Mark
from asyncpipe.engine.pace import Pace, warn_if_blocking
from asyncpipe.engine.port import Port
from asyncpipe.engine.producer import Producer
from asyncpipe.engine.session import SLICE
from asyncpipe.engine.trail import Trail

_REMEDY = "do the slow part in a map with num_parallel_calls= or executor=, or make the function async"


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def discard(awaitable: Any) -> None:
    """Drop an awaitable that will never be awaited, without Python's warning."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()


class _NotBoolean(Exception):
    pass


class Caller:
    """Turns arguments into results. A failed argument is its own result, and a failed call gives a `Failure`."""

    def __init__(self, context: Context, fn: Callable[[Any], Any], place: Callable[[int], str]) -> None:
        """`place` gives the note for the argument at a position."""
        self._context = context
        self._fn = fn
        self._place = place
        self.pace = Pace.of(context)
        self._plain: type | None = None  # the type of the last result, known not to be awaitable
        self._producer = Producer(context, self._await_calls) if is_async(fn) else None
        self._queue: deque[Any] = deque()  # arguments for the producer
        self._queued = 0  # of those handed to the producer, how many have not come back
        self._begun: list[Any] = []  # the awaitable by which a plain function turned out to be async
        self._unsifted: list[Any] = []  # the outcome at which `sift` stopped
        self._boolean = True  # it has returned nothing but True and False

    async def apply(self, start: int, arguments: list[Any]) -> list[Any]:
        """The results for as many of the first `arguments` as one run has time for: at least one.

        The next call must begin with the arguments that were left over.
        """
        started = perf_counter()
        if self._unsifted:
            results = flagged([self._unsifted.pop()])
        else:
            results = [] if self._producer else self._call(arguments, started)
        if not results:
            assert self._producer is not None
            self._queue.extend(arguments[self._queued :])
            results = flagged(await self._producer.take(len(arguments)))
            self._queued = max(self._queued, len(arguments)) - len(results)
        self.pace.learn(len(results), started)
        if type(results) is Flawed:
            for offset, result in enumerate(results):
                if type(result) is Failure and not result.place:
                    result.place = self._place(start + offset)
        return results

    def attempt(self, arguments: list[Any]) -> tuple[list[Any], bool]:
        """Outcomes as they come, failures and a last awaitable included, and whether all are plain results."""
        started = perf_counter()
        outcomes = self._call(arguments, started)
        self.pace.learn(len(outcomes), started)
        begun, self._begun, self._producer = self._begun, [], None
        return ([*outcomes, *begun], False) if begun or type(outcomes) is Flawed else (outcomes, True)

    def sift(self, arguments: list[Any]) -> tuple[int, list[Any]]:
        """A predicate's short cut: how many of the first `arguments` got True or False, and those that got True.

        Where it has none to show, the next call must be to `apply`.
        """
        if self._producer or self._unsifted or not self._boolean or type(arguments) is Flawed:
            return 0, []
        fn, step = self._fn, self.pace.step
        kept: list[Any] = []
        done, started = 0, perf_counter()
        now = before = started
        deadline, count = started + SLICE, len(arguments)
        try:
            while now < deadline and done < count:
                for argument in (rest := iter(arguments[done : done + step])):
                    if (answer := fn(argument)) is True:
                        kept.append(argument)
                    elif answer is not False:
                        raise _NotBoolean
                done += step
                before, now = now, perf_counter()
        except BaseException as error:
            if type(error) is not _NotBoolean:
                self._unsifted.append(self._context.caught(error, argument))
            elif hasattr(type(answer), "__await__"):
                self._turn_async(answer)
            else:
                self._boolean = False
                self._unsifted.append(answer)
            done = min(done + step, count) - length_hint(rest) - 1
            before, now = now, perf_counter()
        warn_if_blocking(self._context, now - before, _REMEDY)
        self.pace.learn(done := min(done, count), started)
        return done, kept

    @property
    def awaits(self) -> bool:
        return self._producer is not None

    def close(self) -> None:
        self._queue.clear()
        self._unsifted.clear()
        while self._begun:
            discard(self._begun.pop())

    def _call(self, arguments: list[Any], now: float) -> list[Any]:
        """The hot loop of every inline function: each operation in it shows in the time of a cheap chain."""
        fn, plain, step = self._fn, self._plain, self.pace.step
        flawed = type(arguments) is Flawed
        if flawed:
            fn = self._call_unless_failed
        results: list[Any] = []
        deadline, before = now + SLICE, now
        while now < deadline and (done := len(results)) < len(arguments):
            try:
                for argument in arguments[done : done + step]:
                    if type(result := fn(argument)) is not plain:
                        if hasattr(type(result), "__await__"):
                            self._turn_async(result)
                            deadline = 0.0
                            break
                        plain = type(result)
                    results.append(result)
            except BaseException as error:
                results.append(self._context.caught(error, arguments[len(results)]))
                flawed = True
            before, now = now, perf_counter()
        warn_if_blocking(self._context, now - before, _REMEDY)
        self._plain = plain
        return Flawed(results) if flawed else results

    def _turn_async(self, awaitable: Any) -> None:
        self._begun.append(awaitable)
        self._producer = Producer(self._context, self._await_calls)

    def _call_unless_failed(self, argument: Any) -> Any:
        return argument if type(argument) is Failure else self._fn(argument)

    async def _await_calls(self) -> None:
        producer = self._producer
        assert producer is not None
        going = False
        while True:
            if not going:
                await producer.demanded()
            argument = self._queue.popleft()
            try:
                result = self._begun.pop() if self._begun else self._call_unless_failed(argument)
                if hasattr(type(result), "__await__"):
                    result = await result
            except BaseException as error:
                result = self._context.caught(error, argument)
            going = producer.put(result)


class Calls:
    """An input, with a function applied to it."""

    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], depth: int = 0) -> None:
        self.trail = Trail(port)
        self.position = port.position  # of the next input whose result has not been given
        self.held: list[Any] = []
        self.caller = Caller(context, fn, lambda position: place_of(context, port, position, depth))

    async def next(self, n: int) -> tuple[list[Any], list[Any]]:
        """From 1 to `n` inputs and their results, or none at the end."""
        if not (held := await self._in_hand(n)):
            return [], []
        results = await self.caller.apply(self.position, held if len(held) <= n else type(held)(held[:n]))
        count = len(results)
        self.position += count
        if count == len(held):
            self.held = []
            return held, results
        self.held = type(held)(held[count:])
        return type(held)(held[:count]), results

    async def sift(self, n: int) -> tuple[int, list[Any]]:
        """As `Caller.sift`, for up to `n` inputs. Where it has none to show, call `next`."""
        held = await self._in_hand(n)
        count, kept = self.caller.sift(held if len(held) <= n else type(held)(held[:n]))
        self.position += count
        self.held = held[count:] if count else held
        return count, kept

    async def _in_hand(self, n: int) -> list[Any]:
        self.trail.at(self.position)
        return self.held or await self.trail.pull(min(n, self.caller.pace.stride))

    async def skip(self, n: int) -> int | None:
        """Pass over inputs without calling the function; None while a call may be under way."""
        if not self.held:
            skipped = await self.trail.skip(n)
        elif self.caller.awaits:
            return None
        else:
            skipped = min(n, len(self.held))
            self.held = type(self.held)(self.held[skipped:])
        self.position += skipped
        return skipped

    def mark(self) -> Mark:
        return self.trail.at(self.position)

    def close(self) -> None:
        self.held = []
        self.caller.close()


def place_of(context: Context, port: Port, position: int, depth: int = 0) -> str:
    """The note for a failure on the input at `position`, which has come through `depth` moved selections."""
    return context.place(port.stage.origins([position], depth)[0], port.stage.locate(position))
