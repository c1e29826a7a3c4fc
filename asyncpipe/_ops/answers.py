"""For stages that ask a user's function about each element (its key, its size) and act on the answer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import RestoreFailed
from asyncpipe._elements.structure import is_tensor
from asyncpipe._engine.calls import MappedInput, input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.port import Port


class Answers(MappedInput):
    """Each result also goes through `vet`, which returns it in plain form, or raises and so fails that element."""

    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], vet: Callable[[Any], Any]) -> None:
        super().__init__(context, port, fn)
        self._context = context
        self._vet = vet

    async def next(self, n: int) -> tuple[list[Any], list[Any]]:
        start = self.position
        inputs, results = await super().next(n)
        return inputs, self._vetted(start, inputs, results)

    async def recall(self, positions: list[int], stop: int) -> tuple[list[Any], list[Any]]:
        """For `restore`: the inputs that were held, and their answers. All of them had succeeded before."""
        inputs = await self.tracked.refetch(positions, stop)
        self.position = stop
        answers: list[Any] = []
        while (done := len(answers)) < len(inputs):
            part = type(inputs)(inputs[done : done + self.caller.timer.stride])
            for answer in self._vetted(positions[done], part, await self.caller.apply(positions[done], part)):
                if type(answer) is Failure:
                    if len(answers) > done and answer is not inputs[len(answers)]:  # the part may have gaps
                        answer.location = self._place(positions[len(answers)])
                    raise RestoreFailed(answer.release())
                answers.append(answer)
            await self._context.session.slicer.maybe_yield()
        return inputs, answers

    def _vetted(self, start: int, inputs: list[Any], results: list[Any]) -> list[Any]:
        vet = self._vet
        if type(results) is not RunWithFailures:
            try:
                return [vet(result) for result in results]
            except Exception:
                pass
        answers = RunWithFailures()
        for offset, result in enumerate(results):
            try:
                answers.append(result if type(result) is Failure else vet(result))
            except Exception as error:
                answers.append(Failure(error, inputs[offset], self._place(start + offset)))
        return answers

    def _place(self, position: int) -> str:
        return input_location(self._context, self.tracked.port, position)


def itself(element: Any) -> Any:
    return element


def as_key(value: Any) -> Any:
    """`value` as the key of a dict. A tensor hashes by identity, so equal ones would pass for different."""
    if type(value) in (int, str, bytes):
        return value
    if type(value) is tuple:
        return tuple(map(as_key, value))
    try:
        if isinstance(value, np.ndarray) or is_tensor(value):
            if value.ndim:
                raise TypeError
            value = value.item()
        hash(value)
    except TypeError:
        raise TypeError(
            f"a key must be hashable, and this {type(value).__name__} is not; "
            "pass a key= function that returns a number, a string, bytes or a tuple"
        ) from None
    return value
