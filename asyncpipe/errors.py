"""The errors and the warning that asyncpipe itself raises. A user function's exceptions are never wrapped."""


class PipelineError(Exception):
    """The base of asyncpipe's own errors.

    >>> issubclass(ap.DataError, ap.PipelineError)
    True
    """


class DataError(PipelineError):
    """A file or a stored element is damaged, or cannot be read as asked. The message names the file and the place.

    >>> path = folder / "latin.txt"
    >>> _ = path.write_bytes(b"caf\\xe9 au lait\\n")
    >>> try:
    ...     list(ap.read_text(path))
    ... except ap.DataError as error:
    ...     print("line 1" in str(error))
    True
    """


class CheckpointError(PipelineError):
    """A state cannot be saved, or does not fit the pipeline that it was given to.

    >>> try:
    ...     ap.range(3).open(state=b"not a state")
    ... except ap.CheckpointError:
    ...     print("refused")
    refused
    """


class WorkerError(PipelineError):
    """A worker process died while it ran an element, or the element or its result could not be sent.

    >>> import os
    >>> try:
    ...     list(ap.from_items([3]).map(os._exit, executor="process"))
    ... except ap.WorkerError:
    ...     print("died")
    died
    """


class PipelineWarning(UserWarning):
    """A pipeline works, but probably not as meant. The message names the stage and the remedy.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", ap.PipelineWarning)
    """
