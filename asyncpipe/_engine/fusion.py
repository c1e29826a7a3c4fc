"""Takes each element through a chain of cheap inline maps, and a filter after them, in one loop.

Apart, each stage would build a list of thousands of results for the next. That costs a sixth of a chain of trivial
functions, and far more if the results are small containers, which then live long enough to wake the garbage collector.

Only plain calls are fused. At a failure or an awaitable the loop stops, every stage is left as if it had worked alone,
and the stage concerned is handed that outcome. So fusion changes no element, error, count or mark.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import length_hint
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe._engine.calls import INLINE_REMEDY, MappedInput
from asyncpipe._engine.failures import RunWithFailures
from asyncpipe._engine.pacing import SLICE, fitting_run
from asyncpipe._engine.stage import Stage

_MAX_CHAIN = 8


class FusibleMap(Stage):
    """A stage that only gives the results of `mapped`, so that its reader may make those calls for it, on the loop."""

    mapped: MappedInput


class FusibleSource(Stage):
    """A source whose position is all its state, so that its reader may take elements from it directly, on the loop."""

    def upcoming(self, n: int) -> Sequence[Any]:
        """The next `n` elements or all that are left, without moving past them. This is of use if it builds no list."""
        raise NotImplementedError


async def fused_results(last: MappedInput, n: int) -> list[Any]:
    """For a map: up to `n` of its results. If there are none, the next input needs `MappedInput.next`."""
    chain = _chain_ending_in(last)
    if not chain or (len(chain) == 1 and not isinstance(_bypassable_input(last), FusibleSource)):
        return []
    _, results = await _run(chain, n, filters=False)
    return results


async def fused_accepted(last: MappedInput, n: int) -> tuple[int, list[Any]]:
    """For a predicate: how many of up to `n` inputs it has judged, and those that it accepts.

    If it has judged none, the next input needs `MappedInput.next`.
    """
    chain = _chain_ending_in(last)
    return await _run(chain, n, filters=True) if chain else (0, [])


def _chain_ending_in(link: MappedInput) -> list[MappedInput]:
    """The stages whose functions can now be called in one loop, in order. Only the first may hold inputs."""
    chain: list[MappedInput] = []
    while len(chain) < _MAX_CHAIN and link.caller.is_idle and link.caller.timer.may_fuse():
        chain.insert(0, link)
        upstream = _bypassable_input(link)
        if not isinstance(upstream, FusibleMap):
            break
        link = upstream.mapped
    return chain


def _bypassable_input(link: MappedInput) -> FusibleMap | FusibleSource | None:
    """The stage that `link` reads, if its next elements can be had without a call to its port."""
    port = link.tracked.port
    if isinstance(port.stage, (FusibleMap, FusibleSource)) and not link.held and port.may_bypass:
        return port.stage
    return None


class _Stop(NamedTuple):
    """An immutable record of the call at which the loop stopped."""

    link: int  # The index of its function in the chain.
    argument: Any
    outcome: Any  # A `Failure` or an awaitable.


async def _run(chain: list[MappedInput], n: int, *, filters: bool) -> tuple[int, list[Any]]:
    """For how many of up to `n` inputs all the calls went plainly, and what came of those."""
    first = chain[0]
    context = first.context
    await context.session.slicer.maybe_yield()  # No port may be called, and a filter may reject elements for ever.
    timers = [link.caller.timer for link in chain]
    seconds_each = sum(timer.seconds_each for timer in timers)
    asked = perf_counter()
    source = _bypassable_input(first)
    bypassing = chain if isinstance(source, FusibleSource) else chain[1:]  # Those that do not call their ports.
    n = min(n, fitting_run(seconds_each))
    for link in reversed(bypassing):
        link.tracked.forget_before(link.position)
        n = link.tracked.port.begin_bypass(n)
    arguments = source.upcoming(n) if isinstance(source, FusibleSource) else await first.peek(n)

    results: list[Any] = []
    samples: list[Any] = []
    blocking_since = context.session.stopwatch()
    started = perf_counter()
    done, stop = _call_in_turn(chain, arguments, results, samples, filters=filters)
    seconds = perf_counter() - started
    context.warn_if_blocking(blocking_since, INLINE_REMEDY, [link.context for link in chain[1:]])

    # Each stage is credited with the share of the time that it took when it last ran alone.
    ended = started
    stopped_at = -1 if stop is None else stop.link
    for index, (link, timer) in enumerate(zip(chain, timers, strict=True)):
        # The element of the stop has come as far as the stage of the stop, which now holds it.
        if link in bypassing:
            link.tracked.end_bypass(done + 1 if index <= stopped_at else done, samples[index : index + 1], asked, ended)
        link.advance(done + 1 if index < stopped_at else done)
        share = timer.seconds_each / seconds_each
        ended += share * seconds
        timer.learn_fused(done, seconds, share)
    if stop is not None:
        chain[stop.link].resume_with(stop.argument, stop.outcome)
    return done, results


def _call_in_turn(
    chain: list[MappedInput], arguments: Sequence[Any], results: list[Any], samples: list[Any], *, filters: bool
) -> tuple[int, _Stop | None]:
    """Append to `results` for a time slice at most. Returns how many arguments went through all the functions.

    Unless the loop stops at a call, `samples` gets each function's last argument.
    """
    if not arguments or type(arguments) is RunWithFailures:
        return 0, None
    functions = [link.caller.fn for link in chain]
    step = min(link.caller.timer.untimed_calls for link in chain)
    loop = _loop(len(chain), filters=filters)
    first, rest, stop = loop(arguments, step, results, samples, chain[0].context.as_failure, *functions)
    begun = min(first + step, len(arguments)) - length_hint(rest)
    return (begun, None) if stop is None else (begun - 1, _Stop(*stop))


# An inner loop over a list of functions would cost as much as cheap functions do, so the loop is written out for each
# length from these templates. Function number i is called with x{i}. The type of its last result is plain{i}, so a
# result is examined only when the type changes. The clock is read after every `step` arguments.

_LOOP = """
def loop(arguments, step, results, samples, as_failure, {functions}, type=type):
    {plain_types} = None
    deadline = perf_counter() + SLICE
    for first in range(0, len(arguments), step):
        rest = iter(arguments[first : first + step])
        for x0 in rest:{calls}
        if perf_counter() >= deadline:
            break
    samples += [{last_arguments}]
    return first, rest, None
"""
_MAP = """
            try:
                x{next} = fn{i}(x{i})
            except BaseException:
                return first, rest, ({i}, x{i}, as_failure(exception(), x{i}))
            if type(x{next}) is not plain{i} and hasattr(plain{i} := type(x{next}), "__await__"):
                return first, rest, ({i}, x{i}, x{next})"""
_KEEP_RESULT = """
            results.append(x{next})"""
_FILTER = """
            try:
                answer = fn{i}(x{i})
                if answer is True:
                    results.append(x{i})
                elif answer is not False:
                    if type(answer) is not plain{i} and hasattr(plain{i} := type(answer), "__await__"):
                        return first, rest, ({i}, x{i}, answer)
                    if answer:
                        results.append(x{i})
            except BaseException:
                return first, rest, ({i}, x{i}, as_failure(exception(), x{i}))"""


@functools.cache
def _loop(length: int, *, filters: bool) -> Callable[..., tuple[int, Iterator[Any], tuple[int, Any, Any] | None]]:
    """The loop for so many functions, of which the last is a predicate if it `filters`. It needs an argument at least.

    It returns the index at which its last step began, an iterator of what is left of that step, and a `_Stop`'s fields.
    """
    templates = [_MAP] * (length - 1) + [_FILTER if filters else _MAP + _KEEP_RESULT]
    source = _LOOP.format(
        functions=", ".join(f"fn{i}" for i in range(length)),
        last_arguments=", ".join(f"x{i}" for i in range(length)),
        plain_types=" = ".join(f"plain{i}" for i in range(length)),
        calls="".join(template.format(i=i, next=i + 1) for i, template in enumerate(templates)),
    )
    names: dict[str, Any] = {"SLICE": SLICE, "exception": sys.exception, "perf_counter": perf_counter}
    exec(compile(source, f"{__file__}, generated", "exec"), names)
    return names["loop"]  # type: ignore[no-any-return]
