"""The hot loop of every inline function. Each operation in it shows in the time of a cheap chain.

A loop over a list of functions would cost as much as cheap functions do, so one is written out for each length.
"""

import functools
from collections.abc import Callable
from operator import length_hint  # noqa: F401
from time import perf_counter  # noqa: F401
from typing import Any

# How many arguments have gone through in all; the seconds that the last step took; the last argument of each function;
# and, if one gave a failure or an awaitable for the next argument, its index and that outcome.
Lap = tuple[int, float, tuple[Any, ...], tuple[int, Any] | None]

_LOOP = """
def call_in_turn(arguments, done, step, now, deadline, results, caught, {functions}, type=type):
    {unset} = None
    before, count = now, len(arguments)
    for done in range(done, count, step):
        if now >= deadline:
            break
        for x0 in (rest := iter(arguments[done : done + step])):{calls}
        else:
            before, now = now, perf_counter()
            continue
        return min(done + step, count) - length_hint(rest) - 1, perf_counter() - now, ({inputs},), odd
    else:
        done = count
    return done, now - before, ({inputs},), None
"""
_MAP = """
            try:
                x{next} = fn{at}(x{at})
                if type(x{next}) is not plain{at} and hasattr(plain{at} := type(x{next}), "__await__"):
                    odd = {at}, x{next}
                    break
            except BaseException as error:
                odd = {at}, caught(error, x{at})
                break"""
_KEEP = """
            results.append(x{next})"""
_PREDICATE = """
            try:
                if (answer := fn{at}(x{at})) is True:
                    results.append(x{at})
                elif answer is not False:
                    if type(answer) is not plain{at} and hasattr(plain{at} := type(answer), "__await__"):
                        odd = {at}, answer
                        break
                    if answer:
                        results.append(x{at})
            except BaseException as error:
                odd = {at}, caught(error, x{at})
                break"""


@functools.cache
def loop(length: int, *, sifts: bool = False) -> Callable[..., Lap]:
    """Takes `arguments[done:]` through so many functions into `results`, and reads the clock after every `step`.

    With `sifts`, the last function is a predicate, and its argument is the result if it says so.
    """
    places = range(length)
    calls = [_MAP] * (length - 1) + [_PREDICATE if sifts else _MAP + _KEEP]
    source = _LOOP.format(
        functions=", ".join(f"fn{at}" for at in places),
        inputs=", ".join(f"x{at}" for at in places),
        unset=" = ".join(f"x{at} = plain{at}" for at in places),
        calls="".join(call.format(at=at, next=at + 1) for at, call in enumerate(calls)),
    )
    names: dict[str, Any] = {}
    exec(compile(source, __file__ + ", generated", "exec"), globals(), names)
    function: Callable[..., Lap] = names["call_in_turn"]
    return function
