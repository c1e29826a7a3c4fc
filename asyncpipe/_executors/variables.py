"""Keeps the context variables that a call sets to that call, though a worker makes one call after another."""

import asyncio
import operator
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

from asyncpipe._engine.calls import WithVariables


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
        return WithVariables(result, variables)
    return result
