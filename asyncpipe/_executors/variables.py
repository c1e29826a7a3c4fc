"""Keeps the context variables that a call sets to that call, though a worker makes one call after another."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from asyncpipe._engine.calls import Discardable, discard

_UNSET = object()


def _differ(current: contextvars.Context, original: contextvars.Context) -> bool:
    """Values are compared by identity, since equal ones may later be changed, and arrays cannot be compared."""
    if len(current) != len(original):
        return True
    return bool(original) and any(current.get(variable, _UNSET) is not value for variable, value in original.items())


def is_spoilt(task: asyncio.Task[Any] | None, original: contextvars.Context) -> bool:
    """Whether the current `task`, which began with a copy of `original`, must leave the next call to a new one.

    Before Python 3.13, a `TaskGroup` that has failed leaves its task looking cancelled, so closing would not cancel it.
    """
    return _differ(contextvars.copy_context(), original) or (task is not None and task.cancelling() > 0)


def call_with(original: contextvars.Context, fn: Callable[[Any], Any], argument: Any) -> Any:
    """On a thread: `fn(argument)` with a copy of `original`. An awaitable that it returns will see what it has set."""
    variables = original.copy()
    result = variables.run(fn, argument)
    if hasattr(type(result), "__await__") and _differ(variables, original):
        return _WithVariables(result, variables)
    return result


class _WithVariables(Discardable):
    """An awaitable that first sets context variables in the task that awaits it. It is awaited or closed, once."""

    def __init__(self, awaitable: Awaitable[Any], variables: contextvars.Context) -> None:
        self._awaitable = awaitable
        self._variables = variables

    def __await__(self) -> Generator[Any, Any, Any]:
        for variable, value in self._variables.items():
            variable.set(value)
        return self._awaitable.__await__()

    def close(self) -> None:
        discard(self._awaitable)
