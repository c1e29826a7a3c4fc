"""Checks for your own pipelines."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from asyncpipe import _checks as checks
from asyncpipe._elements.structure import fields_of, is_tensor
from asyncpipe._runtime.iterators import AsyncIterator
from asyncpipe.dataset import Dataset
from asyncpipe.errors import CheckpointError

__all__ = ["assert_resumable"]


async def assert_resumable(make_dataset: Callable[[], Dataset[Any]]) -> None:
    """Save at every position of a pass, restore each state into a new dataset, and check the rest.

    Raises `AssertionError` at the first position that resumes wrongly. Errors count as elements, by their type. After
    a sloppy stage or a timed batch, the rest may come in any order and grouping, but each value exactly once. So it
    cannot check a stage whose output depends on such an order, such as `take` or `unique(key)` after a sloppy map. The
    work grows with the square of the length, so keep the dataset short.

    >>> from asyncpipe.testing import assert_resumable
    >>> asyncio.run(assert_resumable(lambda: ap.range(20).shuffle(4).batch(3)))
    """
    if isinstance(make_dataset, Dataset):
        raise TypeError("make_dataset must be a function that builds the dataset, so that each restore gets a new one")
    dataset = checks.function("make_dataset", make_dataset)()
    if dataset._node.cardinality() == math.inf or dataset._node.endless():
        raise ValueError("assert_resumable cannot read an endless dataset; bound it with take")
    timed = any(node.depends_on_timing() for node in dataset._node.walk())
    compare = _miscounted if timed else _misplaced
    outcomes: list[Any] = []
    async with dataset.open(epoch=0) as iterator:
        states = [(0, iterator.save())]
        while True:
            await asyncio.sleep(0)  # This lets buffers fill.
            if not await _read(iterator, outcomes):
                break
            # After an error, a state stands before the element that failed.
            position = len(outcomes) - 1 if isinstance(outcomes[-1], _Error) else len(outcomes)
            states.append((position, iterator.save()))
        states.append((len(outcomes), iterator.save()))
    for position, state in states:
        rest: list[Any] = []
        async with make_dataset().open(state=state) as iterator:
            while len(rest) <= 2 * len(outcomes) + 1000 and await _read(iterator, rest):
                pass
        if problem := compare(outcomes[position:], rest):
            raise AssertionError(f"resumed after {position} of {len(outcomes)} elements, {problem}")


class _Error(str):
    """The name of an error's type, which stands for that error among the outcomes. It is immutable."""


async def _read(iterator: AsyncIterator[Any], outcomes: list[Any]) -> bool:
    try:
        outcomes.append(_comparable(await anext(iterator)))
    except StopAsyncIteration:
        return False
    except CheckpointError:
        raise
    except Exception as error:
        outcomes.append(_Error(f"<{type(error).__name__}>"))
    return True


def _comparable(value: Any) -> Hashable:
    """Nested tuples of plain values, with NaN equal to itself."""
    if is_tensor(value) or isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if (fields := fields_of(value)) is not None:
        return tuple(map(_comparable, fields.values()))
    if isinstance(value, (list, tuple)):
        return tuple(map(_comparable, value))
    if isinstance(value, (set, frozenset)):
        return frozenset(map(_comparable, value))
    if isinstance(value, (float, complex)) and value != value:
        return repr(value)
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        return _comparable(np.asarray(value))
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ or not isinstance(value, Hashable):
        with contextlib.suppress(TypeError):
            return _comparable(vars(value))
        return repr(value)
    return value


def _misplaced(expected: list[Any], found: list[Any]) -> str | None:
    for index, (right, given) in enumerate(zip(expected, found, strict=False)):
        if right != given:
            return f"element {index} of the rest is {given!r:.200} instead of {right!r:.200}"
    return None if len(found) == len(expected) else f"the rest has {len(found)} elements instead of {len(expected)}"


def _miscounted(expected: list[Any], found: list[Any]) -> str | None:
    right = _leaves(expected)
    given = _leaves(found)
    if lost := right - given:
        return f"the rest lacks {list(lost)!r:.200}"
    return f"the rest has {list(given - right)!r:.200} too often" if given != right else None


def _leaves(values: list[Any]) -> Counter[Any]:
    leaves = Counter[Any]()
    stack = list(values)
    while stack:
        if type(value := stack.pop()) is tuple:
            stack += value
        else:
            leaves[value] += 1
    return leaves
