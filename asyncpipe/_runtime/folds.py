"""`to_list` and `reduce`: passes that end in one value."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

from asyncpipe._engine.failures import Failure, describe_location
from asyncpipe._engine.node import Node
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import AsyncIterator
from asyncpipe._util.tasks import is_aimed_at_task

_ENDLESS = "to_list cannot read an endless dataset; bound it with take"


async def to_list(root: Node) -> list[Any]:
    if root.cardinality() == math.inf:
        raise ValueError(_ENDLESS)
    async with contextlib.aclosing(AsyncIterator[Any](Consumer(root, None, None))) as elements:
        if root.endless():  # It may still be empty, and then the list is.
            async for _ in elements:
                raise ValueError(_ENDLESS)
        return [element async for element in elements]


async def reduce(root: Node, state: Any, fn: Callable[[Any, Any], Any], name: str) -> Any:
    async with contextlib.aclosing(AsyncIterator[Any](Consumer(root, None, None))) as elements:
        position = 0
        async for element in elements:
            try:
                state = fn(state, element)
                if inspect.isawaitable(state):
                    state = await state
            except (Exception, asyncio.CancelledError) as error:
                if is_aimed_at_task(error):
                    raise
                raise Failure(error, element, describe_location(name, position)).release()  # noqa: B904
            position += 1
    return state
