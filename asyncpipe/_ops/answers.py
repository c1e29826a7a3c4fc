"""For stages that ask a user's function about each element, such as for its key or its size, and act on the answer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import RestoreFailed
from asyncpipe._elements.structure import is_tensor
from asyncpipe._engine.calls import MappedInput, input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.port import Port


class Answers(MappedInput):
    """A `MappedInput` whose results are validated, so that each is a `Failure` or safe for the stage to act on.

    Without that, an unhashable key or a negative size would raise inside the stage and end the whole pass. It is used
    on the loop, by the stage that owns it, which must close it.
    """

    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], validate: Callable[[Any], Any]) -> None:
        """`validate` returns a result in plain form, or raises and so fails that element. It may get a result twice."""
        super().__init__(context, port, fn, builtin=fn is itself)
        self._validate = validate

    async def next(self, n: int) -> tuple[list[Any], list[Any]]:
        start = self.position
        inputs, results = await super().next(n)
        return inputs, self._validated(start, inputs, results)

    async def refetch(self, positions: list[int], stop: int) -> tuple[list[Any], list[Any]]:
        """For `restore`: the inputs that the stage held, and their answers. It then stands at `stop`, as it did.

        All of them had succeeded before the save, so a failure gives the restore up.
        """
        inputs = await self.tracked.refetch(positions, stop)
        self.position = stop
        answers: list[Any] = []
        while len(answers) < len(inputs):
            first = len(answers)
            run = same_run_type(inputs, inputs[first : first + self.caller.timer.stride])
            results = await self.caller.apply(positions[first], run)
            for index, answer in enumerate(self._validated(positions[first], run, results), first):
                if type(answer) is Failure:
                    if answer is not inputs[index]:  # Its note assumes consecutive positions, but these have gaps.
                        answer.location = self._location(positions[index])
                    raise RestoreFailed(answer.release())
                answers.append(answer)
        return inputs, answers

    def _validated(self, start: int, inputs: list[Any], results: list[Any]) -> list[Any]:
        validate = self._validate
        if type(results) is not RunWithFailures:
            try:
                return [validate(result) for result in results]
            except Exception:
                pass  # The loop below finds out which ones are invalid.
        answers = RunWithFailures()
        for offset, result in enumerate(results):
            try:
                answers.append(result if type(result) is Failure else validate(result))
            except Exception as error:
                answers.append(Failure(error, inputs[offset], self._location(start + offset)))
        return answers

    def _location(self, position: int) -> str:
        return input_location(self.context, self.tracked.port, position)


def itself(element: Any) -> Any:
    """The function of a stage whose elements are their own answers."""
    return element


def as_key(value: Any) -> Any:
    """`value` as the key of a dict. A tensor hashes by identity, so equal ones would pass for different keys."""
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
