"""Encodes what a call returned or raised as an *outcome*, which can always be pickled and unpickled.

An outcome is either the result itself, if it is short and its type is one of `ATOM_TYPES`, or a plain tuple that starts
with a tag. Any other result is pickled by itself, so one that cannot be sent fails alone and not with its whole chunk.
The parent decodes outcomes in `process.results`.
"""

import pickle
import traceback
from typing import Any

from asyncpipe._executors.process.worker.exceptions import summarize
from asyncpipe._executors.process.worker.ipc import LARGE_BYTES
from asyncpipe._executors.process.worker.pickling import Allocator, WorkerPickler, copy_simple_array

# (VALUE, pickle, spans, sizes): a result, the spans of its arrays in shared memory, and the sizes of all its large
# arrays, shared or not.
VALUE = 0
# (RAISED, pickle, summary): an exception, and its summary in case the parent cannot unpickle it.
RAISED = 1
# (WORKER_ERROR, message): something could not cross between the processes, or the function called `sys.exit`.
WORKER_ERROR = 2
# (AWAITABLE, type_name): the function returned something to await, and a worker has no event loop.
AWAITABLE = 3
# (NOT_CALLED,): some argument in the chunk could not be unpickled, and it is not known which.
NOT_CALLED = 4
# (TIMED_OUT,): the call was abandoned, in an external executor's process, which cannot be killed.
TIMED_OUT = 5
# (ARRAY, (shape, dtype), spans, sizes): like VALUE, for a result that is one array in shared memory. It saves pickling.
ARRAY = 6

# These are immutable and always picklable, so they can wait to be pickled with the rest of their chunk.
ATOM_TYPES = frozenset({int, float, bool, str, bytes, type(None)})


def is_large(outcome: Any) -> bool:
    """Whether the outcome holds a pickle that is too long to be read on an event loop."""
    return type(outcome) is tuple and outcome[0] in (VALUE, RAISED) and len(outcome[1]) > LARGE_BYTES


def encode_result(pickler: WorkerPickler, value: Any, allocate: Allocator | None = None) -> Any:
    """The outcome of a call that returned `value`. It is pickled at once, since the next call may modify it."""
    cls = type(value)
    if cls in ATOM_TYPES and not (cls in (str, bytes) and len(value) > LARGE_BYTES):
        return value
    if allocate is not None and (span := copy_simple_array(value, allocate)):
        return ARRAY, (value.shape, value.dtype.str), [span], [span[1]]
    if hasattr(cls, "__await__"):
        if cls.__name__ == "coroutine":
            value.close()  # or Python would warn that it was never awaited
        return AWAITABLE, cls.__name__
    try:
        data = pickler.dumps(value, allocate)
    except BaseException as error:
        return WORKER_ERROR, (
            f"the result, of type {cls.__name__}, cannot be sent back from the worker process ({summarize(error)}); "
            'return plain data, or use executor="thread"'
        )
    return VALUE, data, pickler.shared_spans, pickler.large_array_sizes


def encode_error(pickler: WorkerPickler, error: BaseException) -> tuple[Any, ...]:
    """The outcome of a call that raised `error`, which the frame that made the call has caught.

    The exception is sent intact if it survives a trial round trip, else with its unpicklable parts replaced by their
    `repr`, and else as text.
    """
    if isinstance(error, SystemExit):
        message = f"the function called sys.exit({error.code!r}) in a worker process; raise an exception instead"
        return WORKER_ERROR, message
    if error.__traceback__ is not None:
        BaseException.with_traceback(error, error.__traceback__.tb_next)  # the first frame is ours, not the user's
    for lossy in (False, True):
        try:
            data = pickler.dumps(error, lossy_exceptions=lossy)
            copy = pickle.loads(data)
            if type(copy) is type(error) and (lossy or len(copy.args) == len(error.args)):
                return RAISED, data, summarize(error)
        except BaseException:
            continue
    text = "".join(traceback.format_exception(error))
    return WORKER_ERROR, f"the function raised an exception that cannot be sent back from the worker process:\n{text}"


def encode_unreadable(error: BaseException, chunk_length: int) -> tuple[Any, ...]:
    """The outcome of each call in a chunk whose arguments could not be unpickled."""
    if chunk_length != 1:
        return (NOT_CALLED,)  # the parent will send each call alone, to find the one at fault
    return WORKER_ERROR, (
        f"the element cannot be unpickled in the worker process ({summarize(error)}); "
        'pass plain data, or use executor="thread"'
    )
