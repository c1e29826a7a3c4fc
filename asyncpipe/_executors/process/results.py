"""Turns the outcome of a call in another process back into a value or a failure."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncpipe._engine.failures import Failure
from asyncpipe._executors.process.worker import outcomes
from asyncpipe._executors.process.worker.exceptions import summary
from asyncpipe.errors import WorkerError


def decode_outcome(stage: str, outcome: Any, buffers: Sequence[Any] = ()) -> Any:
    if type(outcome) is not tuple:
        return outcome
    tag = outcome[0]
    if tag == outcomes.ARRAY:
        shape, dtype = outcome[1]
        return np.ndarray(shape, dtype, buffers[0])
    if tag == outcomes.PROBLEM:
        return problem(stage, outcome[1])
    if tag == outcomes.AWAITABLE:
        wrong = f"{stage}: the function returned a {outcome[1]} in another process; leave executor out to await it"
        return Failure(TypeError(wrong))
    try:
        value = pickle.loads(outcome[1], buffers=buffers)
    except Exception as error:
        what = "the result" if tag == outcomes.VALUE else f"the function raised {outcome[2]}, which"
        return problem(stage, f"{what} cannot be unpickled in this process ({summary(error)})", error)
    return value if tag == outcomes.VALUE else Failure(value)


def problem(stage: str, message: str, cause: BaseException | None = None) -> Failure:
    error = WorkerError(f"{stage}: {message}")
    error.__cause__ = cause
    return Failure(error)


def unsendable(stage: str, element: Any, error: Exception) -> Failure:
    return problem(
        stage,
        f"the element, of type {type(element).__name__}, cannot be sent to a worker process ({summary(error)}); "
        'pass plain data, or use executor="thread"',
    )
