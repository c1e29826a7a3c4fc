"""Calls a user's function, plain or async, on one element after another."""

import inspect
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine import fusion
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run, same_run_type
from asyncpipe._engine.loops import loop
from asyncpipe._engine.pace import INLINE_REMEDY, CallTimer, warn_if_blocking
from asyncpipe._engine.port import Port
from asyncpipe._engine.producer import Producer
from asyncpipe._engine.session import SLICE
from asyncpipe._engine.trail import TrackedInput


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def discard(awaitable: Any) -> None:
    """Drop an awaitable that will never be awaited, without Python's warning."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()


class Caller:
    """Turns arguments into results. A failed argument is its own result, and a failed call gives a `Failure`."""

    def __init__(
        self, context: Context, fn: Callable[[Any], Any], place: Callable[[int], str], ours: bool = False
    ) -> None:
        """`place` gives the note for the argument at a position. Nobody is warned of a function that is `ours`."""
        self._context = context
        self._ours = ours
        self.fn = fn
        self._place = place
        self.pace = CallTimer.of(context)
        self._producer = Producer(context, self._await_calls) if is_async(fn) else None
        self._queue: deque[Any] = deque()  # arguments for the producer
        self._queued = 0  # of those handed to the producer, how many have not come back
        self._begun: list[Any] = []  # the awaitable by which a plain function turned out to be async
        self._failed: list[Any] = []  # the failure at which a fused loop stopped

    async def apply(self, start: int, arguments: list[Any]) -> list[Any]:
        """The results for as many of the first `arguments` as one run has time for: at least one.

        The next call must begin with the arguments that were left over.
        """
        started = perf_counter()
        if self._failed:
            results = as_run([self._failed.pop()])
        else:
            results = [] if self._producer else self._call(arguments, started)
        if not results:
            assert self._producer is not None
            self._queue.extend(arguments[self._queued :])
            results = as_run(await self._producer.take(len(arguments)))
            self._queued = max(self._queued, len(arguments)) - len(results)
        self.pace.learn(len(results), started)
        if type(results) is RunWithFailures:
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
        return ([*outcomes, *begun], False) if begun or type(outcomes) is RunWithFailures else (outcomes, True)

    def resume_with(self, outcome: Any) -> None:
        """The next argument's call has been made elsewhere, and came to a failure or an awaitable."""
        if type(outcome) is Failure:
            self._failed.append(outcome)
        else:
            self._begun.append(outcome)
            self._producer = Producer(self._context, self._await_calls)

    @property
    def plain(self) -> bool:
        """Whether the next argument's call is still to be made, and needs no awaiting as far as is known."""
        return self._producer is None and not self._failed

    @property
    def awaits(self) -> bool:
        return self._producer is not None

    def close(self) -> None:
        self._queue.clear()
        self._failed.clear()
        while self._begun:
            discard(self._begun.pop())

    def _call(self, arguments: list[Any], now: float) -> list[Any]:
        flawed = type(arguments) is RunWithFailures
        fn, call_in_turn = self._call_unless_failed if flawed else self.fn, loop(1)
        results: list[Any] = []
        deadline = now + SLICE
        while True:
            _, last_step, _, odd = call_in_turn(
                arguments, len(results), self.pace.step, now, deadline, results, self._context.caught, fn
            )
            if not self._ours:
                warn_if_blocking([self._context], last_step, INLINE_REMEDY)
            if odd is None:
                break
            if type(odd[1]) is not Failure:
                self.resume_with(odd[1])
                break
            results.append(odd[1])
            flawed, now = True, perf_counter()
        return RunWithFailures(results) if flawed else results

    def _call_unless_failed(self, argument: Any) -> Any:
        return argument if type(argument) is Failure else self.fn(argument)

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
        self.context = context
        self.tracked = TrackedInput(port)
        self.position = port.position  # of the next input whose result has not been given
        self.held: list[Any] = []
        self.caller = Caller(context, fn, lambda position: place_of(context, port, position, depth))

    async def next(self, n: int) -> tuple[list[Any], list[Any]]:
        """From 1 to `n` inputs and their results, or none at the end."""
        if not (held := await self.in_hand(n)):
            return [], []
        results = await self.caller.apply(self.position, held if len(held) <= n else same_run_type(held, held[:n]))
        count = len(results)
        self.position += count
        if count == len(held):
            self.held = []
            return held, results
        self.held = same_run_type(held, held[count:])
        return same_run_type(held, held[:count]), results

    async def fused(self, n: int, *, sifts: bool = False) -> tuple[int, list[Any]]:
        """A short cut for cheap calls: how many of up to `n` inputs it has used, and their results.

        With `sifts` the results are the inputs that the function accepts. Where it has used none, call `next`.
        """
        chain = fusion.chain_to(self)
        return await fusion.run(chain, n, sifts=sifts) if len(chain) > (not sifts) else (0, [])

    async def in_hand(self, n: int) -> list[Any]:
        self.tracked.at(self.position)
        return self.held or await self.tracked.pull(min(n, self.caller.pace.stride))

    async def skip(self, n: int) -> int | None:
        """Pass over inputs without calling the function; None if the next one may have been called."""
        if not self.held:
            skipped = await self.tracked.skip(n)
        elif not self.caller.plain:
            return None
        else:
            skipped = min(n, len(self.held))
            self.held = same_run_type(self.held, self.held[skipped:])
        self.position += skipped
        return skipped

    def mark(self) -> Mark:
        return self.tracked.at(self.position)

    def close(self) -> None:
        self.held = []
        self.caller.close()


def place_of(context: Context, port: Port, position: int, depth: int = 0) -> str:
    """The note for a failure on the input at `position`, which has come through `depth` moved selections."""
    return context.place(port.stage.origins([position], depth)[0], port.stage.locate(position))
