"""Pickles an exception as itself: with its attributes, causes and traceback, and without calling its `__init__`."""

import contextlib
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from asyncpipe._util.portable import portable

_Frame = tuple[str, str, int]  # file, function, line


def reduce(error: BaseException, salvage: Callable[[Any], Any] | None) -> tuple[Any, ...]:
    """`salvage`, if given, replaces the parts that cannot be sent; the class's own `__reduce__` is then passed over."""
    cls = type(error)
    base: Any = next(c for c in cls.__mro__ if c.__module__ == "builtins" and issubclass(c, BaseException))
    own_state = None
    if salvage is None and (cls.__reduce__ is not base.__reduce__ or cls.__reduce_ex__ is not base.__reduce_ex__):
        make, arguments, own_state = (*error.__reduce_ex__(5), None)[:3]
        attributes = {"__notes__": error.__notes__} if hasattr(error, "__notes__") else {}
    else:
        _, values, state = (*base.__reduce__(error), None)[:3]
        attributes = {**(state or {}), **dict(_slots(error))}
        attributes.pop("obj" if isinstance(error, AttributeError) else "", None)  # only there for spelling hints
        if isinstance(error, BaseExceptionGroup):
            values = (error.message, list(error.exceptions))
        elif salvage is not None:
            values = tuple(map(salvage, values or ()))
        if salvage is not None:
            attributes = {name: salvage(value) for name, value in attributes.items()}
        make, arguments = _make_error, (cls, base, values)
    frames = [(f.f_code.co_filename, f.f_code.co_name, line or 0) for f, line in traceback.walk_tb(error.__traceback__)]
    # In this order, because setting the cause also sets the last.
    for name in ("__cause__", "__context__", "__suppress_context__"):
        attributes[name] = getattr(error, name)
    return make, arguments, (own_state, attributes, frames), None, None, _restore_error


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _slots(error: BaseException) -> Iterator[tuple[str, Any]]:
    for cls in type(error).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, types.MemberDescriptorType) and hasattr(error, name):
                    yield name, getattr(error, name)


@portable
def _make_error(cls: type, base: Any, values: tuple[Any, ...]) -> Any:
    error = base.__new__(cls, *values)
    try:
        base.__init__(error, *values)
    except TypeError:  # a subclass of, say, `UnicodeDecodeError` with arguments of its own
        object.__setattr__(error, "args", values)
    return error


@portable
def _restore_error(error: BaseException, state: tuple[Any, dict[str, Any], list[_Frame]]) -> None:
    own_state, attributes, frames = state
    if own_state is not None:
        error.__setstate__(own_state)
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):  # read-only
            object.__setattr__(error, name, value)  # a frozen dataclass refuses `setattr`
    BaseException.with_traceback(error, _traceback(frames))


def _stand_in() -> Iterator[None]:
    yield


def _traceback(frames: list[_Frame]) -> types.TracebackType | None:
    """A real traceback, so that every tool shows it. An unstarted generator has a frame that holds no caller."""
    head = None
    for file, function, line in reversed(frames):
        code = _stand_in.__code__.replace(co_filename=file, co_name=function, co_qualname=function, co_firstlineno=line)
        frame = types.FunctionType(code, {"__file__": file})().gi_frame
        head = types.TracebackType(head, frame, -1, line)
    return head
