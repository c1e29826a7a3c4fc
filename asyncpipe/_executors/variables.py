"""Keeps the context variables that a call sets to that call, though a worker makes one call after another."""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context, copy_context
from typing import Any

from asyncpipe._engine.calls import Discardable, discard


def _differ(current: Context, original: Context) -> bool:
    """Values are compared by identity, since equal ones may later be changed, and arrays cannot be compared.

    A copy can gain variables but lose none, so one of the same length has the same variables, in the same order.
    """
    return len(current) != len(original) or any(map(operator.is_not, current.values(), original.values()))


def is_spoilt(task: asyncio.Task[Any], original: Context) -> bool:
    """Whether the current `task`, which began with a copy of `original`, must leave the next call to a new one.

    Before Python 3.13, a `TaskGroup` that has failed leaves its task looking cancelled, so closing would not cancel it.
    """
    return _differ(copy_context(), original) or task.cancelling() > 0


def call_with(original: Context, fn: Callable[[Any], Any], argument: Any) -> Any:
    """On a thread: `fn(argument)` with a copy of `original`. An awaitable that it returns will see what it has set."""
    variables = original.copy()
    result = variables.run(fn, argument)
    if hasattr(type(result), "__await__") and variables and _differ(variables, original):
        return _WithVariables(result, variables)
    return result


class _WithVariables(Discardable):
    """An awaitable that first sets context variables in the task that awaits it. It is awaited or closed, once."""

    def __init__(self, awaitable: Awaitable[Any], variables: Context) -> None:
        self._awaitable = awaitable
        self._variables = variables

    def __await__(self) -> Generator[Any, Any, Any]:
        for variable, value in self._variables.items():
            variable.set(value)
        return self._awaitable.__await__()

    def close(self) -> None:
        discard(self._awaitable)
