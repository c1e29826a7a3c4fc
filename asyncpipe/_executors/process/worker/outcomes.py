"""What a call came to, in a form that can always be sent: a bare atom, or a tuple that starts with a tag."""

import pickle
import traceback
from typing import Any

from asyncpipe._executors.process.worker import arrays
from asyncpipe._executors.process.worker.exceptions import summary
from asyncpipe._executors.process.worker.pickling import WorkerPickler

VALUE = 0  # the pickle, the spans of its shared arrays, the sizes of all its large arrays
RAISED = 1  # the pickled exception, and its summary in case that cannot be loaded
PROBLEM = 2  # the message for a `WorkerError`
AWAITABLE = 3  # the type's name
UNREAD = 4  # not called, because some argument in the chunk could not be loaded
OVERDUE = 5  # given up on, in a process that is not ours to kill
ARRAY = 6  # as VALUE, with the shape and dtype of a lone shared array in the place of a pickle

# Immutable, so they can wait to be pickled with the rest of their chunk.
ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def encode_result(packer: WorkerPickler, value: Any, place: arrays.Place | None = None) -> Any:
    """Pickles at once: the next call may change the value, and a value that cannot be sent must fail alone."""
    cls = type(value)
    if cls in ATOMS:
        return value
    if place is not None and (span := arrays.laid_bare(value, place)):
        return ARRAY, (value.shape, value.dtype.str), [span], [span[1]]
    if hasattr(cls, "__await__"):
        if cls.__name__ == "coroutine":
            value.close()
        return AWAITABLE, cls.__name__
    try:
        return VALUE, packer.pack(value, place), packer.spans, packer.sizes
    except BaseException as error:
        return PROBLEM, (
            f"the result, of type {cls.__name__}, cannot be sent back from the worker process ({summary(error)}); "
            'return plain data, or use executor="thread"'
        )


def encode_error(packer: WorkerPickler, error: BaseException) -> tuple[Any, ...]:
    if isinstance(error, SystemExit):
        return PROBLEM, f"the function called sys.exit({error.code!r}) in a worker process; raise an exception instead"
    if error.__traceback__ is not None:
        BaseException.with_traceback(error, error.__traceback__.tb_next)  # the first frame is ours
    for packer.salvage in (False, True):
        try:
            data = packer.pack(error)
            if _loads_as(data, error, packer):
                return RAISED, data, summary(error)
        except BaseException:
            continue
        finally:
            packer.salvage = False
    text = "".join(traceback.format_exception(error))
    return PROBLEM, f"the function raised an exception that cannot be sent back from the worker process:\n{text}"


def unreadable(error: BaseException) -> tuple[Any, ...]:
    return PROBLEM, (
        f"the element cannot be unpickled in the worker process ({summary(error)}); "
        'pass plain data, or use executor="thread"'
    )


def _loads_as(data: bytes, error: BaseException, packer: WorkerPickler) -> bool:
    copy = pickle.loads(data)
    return type(copy) is type(error) and (packer.salvage or len(copy.args) == len(error.args))
