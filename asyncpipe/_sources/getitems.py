"""`__getitems__`, by which PyTorch's and Hugging Face's datasets give a list of elements in one call.

It is only a short cut. `__getitem__` says what the elements are, so wherever the two may differ, that one is used.
"""

import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from asyncpipe._elements.structure import is_tensor
from asyncpipe._engine.calls import Caller, discard
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures
from asyncpipe._engine.pacing import SLICE, Stride
from asyncpipe._util.tasks import is_async

_TIME_PER_FIXED_COST = 4  # A call may last so many times its fixed cost, even if that is more than a time slice.
_LEAST_RUN_LENGTH = 2  # Only calls for more than one element show what part of their time is fixed.


def fetches_runs(sequence: Any) -> bool:
    """Whether `sequence` has a `__getitems__` that can be trusted to give what its `__getitem__` gives."""
    cls = type(sequence)
    # A subclass that overrides only `__getitem__` would be bypassed by the `__getitems__` that it inherits.
    owner = next((base for base in cls.__mro__ if {"__getitem__", "__getitems__"} & vars(base).keys()), object)
    if "__getitems__" not in vars(owner) or not callable(cls.__getitems__) or is_async(cls.__getitem__):
        return False
    # PyTorch's wrappers hand the call on to the datasets in them.
    if _is_instance(sequence, "torch.utils.data", "Subset"):
        return fetches_runs(sequence.dataset)
    if _is_instance(sequence, "torch.utils.data", "StackDataset"):
        parts = sequence.datasets.values() if isinstance(sequence.datasets, dict) else sequence.datasets
        return all(fetches_runs(part) for part in parts if hasattr(part, "__getitems__"))
    # A format or a transform sees the whole run: one null makes its neighbours floats, and padding fits the longest.
    return not _is_instance(sequence, "datasets", "Dataset") or sequence.format["type"] is None


def _is_instance(value: Any, module: str, name: str) -> bool:
    """This imports nothing: if an instance exists, its module is imported already."""
    cls = getattr(sys.modules.get(module), name, None)
    return isinstance(cls, type) and isinstance(value, cls)


class RunLength:
    """Learns how many elements to fetch in one call. It belongs to one thread.

    A call should take a time slice. If its fixed cost alone is near that, shorter runs would not shorten it, so it
    gets as many elements as make that cost a small part.
    """

    def __init__(self) -> None:
        self._stride = Stride()
        self._least_seconds = float("inf")  # Of any call, which stands for a call for one element.

    @property
    def value(self) -> int:
        return self._stride.length

    def learn(self, count: int, seconds: float) -> None:
        """A call for `count` elements has taken `seconds`."""
        self._least_seconds = min(self._least_seconds, seconds)
        fits = _LEAST_RUN_LENGTH
        if count > 1:
            fixed_cost = self._least_seconds - (seconds - self._least_seconds) / (count - 1)
            fits = int(count * max(SLICE, _TIME_PER_FIXED_COST * fixed_cost) / max(seconds, 1e-9))
        self._stride.adapt(count, max(fits, _LEAST_RUN_LENGTH))


class _Verdict:
    """What the stages of a group have found out about `__getitems__`, on the loop.

    Only a call for one element is sure to expose a list of columns, and later stages start with longer runs.
    """

    is_usable = True


class RunFetcher:
    """Calls one sequence's `__getitems__` on the loop, and says when the answer is of no use. Its stage closes it."""

    def __init__(self, context: Context, sequence: Any) -> None:
        self._verdict = context.shared(_Verdict)
        self._sequence = sequence
        self._length = context.shared(RunLength)
        self._caller = Caller(context, self._call, context.location)

    @property
    def is_usable(self) -> bool:
        """False once the method has proved to give something other than a list of the elements."""
        return self._verdict.is_usable

    @property
    def run_length(self) -> int:
        """The most positions that the next call should have."""
        return self._length.value

    async def fetch(self, positions: Sequence[int]) -> list[Any] | None:
        """The elements at `positions`, or None if each must be looked up by itself."""
        outcome = await self._caller.apply(0, [list(positions)])
        return None if type(outcome) is RunWithFailures else outcome[0]

    def close(self) -> None:
        self._caller.close()

    def _call(self, positions: list[int]) -> list[Any] | None:
        count = len(positions)
        started = perf_counter()
        try:
            answer = self._sequence.__getitems__(positions)
        except Exception:
            return None
        self._length.learn(count, perf_counter() - started)
        # A dict, a tuple or a longer list is a batch of columns, which could pass for elements at another count.
        is_sequence = isinstance(answer, (list, np.ndarray)) or is_tensor(answer)
        elements = list(answer) if is_sequence else [answer]
        needs_awaiting = any(hasattr(cls, "__await__") for cls in set(map(type, elements)))
        if not is_sequence or len(elements) > count or needs_awaiting:
            self._verdict.is_usable = False
            for element in elements:
                discard(element)
            return None
        return elements if len(elements) == count else None
