"""Turns what happened to a call in another process into a result: a value or a `Failure`."""

import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from asyncpipe._engine.failures import Failure
from asyncpipe._executors.process.large_pickles import loads_in_steps
from asyncpipe._executors.process.worker import outcomes
from asyncpipe._executors.process.worker.exceptions import summarize
from asyncpipe._executors.process.worker.ipc import LARGE_BYTES
from asyncpipe._executors.work_queue import Call, Chunker
from asyncpipe.errors import WorkerError


def decode_outcome(stage: str, outcome: Any, array_data: Sequence[Any] = ()) -> Any:
    """The result that `outcome` encodes. `array_data` has a buffer for each of its arrays in shared memory.

    The caller must have dealt with the tags NOT_CALLED and TIMED_OUT. For a large outcome it should be on a thread.
    """
    if type(outcome) is not tuple:
        return outcome
    tag = outcome[0]
    body = outcome[1]
    if tag == outcomes.ARRAY:
        shape, dtype = body
        return np.ndarray(shape, dtype, array_data[0])
    if tag == outcomes.WORKER_ERROR:
        return worker_failure(stage, body)
    if tag == outcomes.AWAITABLE:
        message = f"{stage}: the function returned a {body} in another process; leave executor out to await it"
        return Failure(TypeError(message))
    try:
        value = loads_in_steps(body, array_data) if len(body) > LARGE_BYTES else pickle.loads(body, buffers=array_data)
    except Exception as error:
        subject = "the result" if tag == outcomes.VALUE else f"the function raised {outcome[2]}, which"
        return worker_failure(stage, f"{subject} cannot be unpickled in this process ({summarize(error)})", error)
    return value if tag == outcomes.VALUE else Failure(value)


def post_decoded(stage: str, chunker: Chunker, index: int, decoding: Future[Any]) -> None:
    """Post the result that a thread has decoded, or a failure if it could not, as when memory is short."""
    if error := decoding.exception():
        chunker.post(index, worker_failure(stage, f"the result cannot be received ({summarize(error)})", error))
    else:
        chunker.post(index, decoding.result())


def worker_failure(stage: str, message: str, cause: BaseException | None = None) -> Failure:
    """A `WorkerError` as the result of one call."""
    error = WorkerError(f"{stage}: {message}")
    error.__cause__ = cause
    return Failure(error)


def load_error(stage: str, traceback_text: str) -> WorkerError:
    """The error that ends a pass whose function cannot be loaded."""
    return WorkerError(f"{stage}: the function cannot be loaded in a worker process:\n{traceback_text}")


def reject_unpicklable(stage: str, chunker: Chunker, calls: list[Call], error: Exception) -> None:
    """Deal with a chunk whose arguments could not be pickled: fail a lone call, or else isolate the calls."""
    if len(calls) > 1:
        chunker.put_back(calls, isolate=True)
        return
    index, element = calls[0]
    message = (
        f"the element, of type {type(element).__name__}, cannot be sent to a worker process ({summarize(error)}); "
        'pass plain data, or use executor="thread"'
    )
    chunker.post(index, worker_failure(stage, message))
