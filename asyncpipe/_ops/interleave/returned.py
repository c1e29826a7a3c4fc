"""What an interleave's function returned, in one of the three forms that a slot can hold."""

from typing import Any

from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import DatasetBase, Node
from asyncpipe._sources.iterable import Returned, is_iterable

_LISTED = 4096


def classify(result: Any, argument: Any, stage: str, on_thread: bool) -> list[Any] | Node | Failure:
    """`on_thread` gives an iterable that may block a thread of its own."""
    if type(result) is tuple or (type(result) is range and not result[_LISTED:]):
        return list(result)
    if type(result) is list or type(result) is Failure:
        return result
    if isinstance(result, DatasetBase):
        return result._node
    if is_iterable(result):
        blocking = on_thread and not hasattr(type(result), "__aiter__") and type(result) is not range
        return Returned(result, True, "thread" if blocking else None, name=stage)
    return Failure(
        TypeError(f"{stage}: fn must return a dataset or an iterable, not {type(result).__name__}"), argument
    )
