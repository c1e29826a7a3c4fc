"""Pickles an exception with its class, attributes, causes and traceback.

Standard pickling drops the causes and the traceback, and rebuilds an exception by calling its class with its `args`,
which fails for any class whose `__init__` takes other parameters. Here the class's own `__init__` is never called.
"""

import contextlib
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from asyncpipe._util.origins import portable

_Frame = tuple[str, str, int]  # the file, the function and the line
# `__suppress_context__` is restored last, because setting `__cause__` also sets it.
_CAUSES = ("__cause__", "__context__", "__suppress_context__")


def summarize(error: BaseException) -> str:
    """The exception's type and message, as the end of a traceback shows them."""
    return "".join(traceback.format_exception_only(error)).strip()


def reduce_exception(error: BaseException, sanitize: Callable[[Any], Any] | None) -> tuple[Any, ...]:
    """A reduction of `error`, in the form of `__reduce__`.

    `sanitize`, if given, maps each argument and attribute to something that can be pickled. A `__reduce__` of the
    exception's class is then ignored, as it may be the reason why a first attempt failed.
    """
    cls = type(error)
    builtin_base = _builtin_base(cls)
    has_custom_reduce = (
        cls.__reduce__ is not builtin_base.__reduce__ or cls.__reduce_ex__ is not builtin_base.__reduce_ex__
    )
    if has_custom_reduce and sanitize is None:
        constructor, arguments, custom_state = _split_reduction(error.__reduce_ex__(5))
        attributes = {"__notes__": error.__notes__} if hasattr(error, "__notes__") else {}
    else:
        args, attributes = _args_and_attributes(error, builtin_base, sanitize)
        constructor = _new_exception
        arguments = (cls, builtin_base, args)
        custom_state = None
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    for name in _CAUSES:
        attributes[name] = getattr(error, name)
    return constructor, arguments, (custom_state, attributes, frames), None, None, _restore_exception


def copy_exception(error: BaseException) -> BaseException:
    """Another exception like `error`, with notes of its own. It shares the attributes, the causes and the traceback."""
    builtin_base = _builtin_base(type(error))
    args, attributes = _args_and_attributes(error, builtin_base, None)
    copy: BaseException = _new_exception(type(error), builtin_base, args)
    for name in _CAUSES:
        attributes[name] = getattr(error, name)
    if isinstance(notes := attributes.get("__notes__"), list):
        attributes["__notes__"] = list(notes)
    _restore_exception(copy, (None, attributes, []))
    return BaseException.with_traceback(copy, error.__traceback__)


def _builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException))


def _split_reduction(reduction: Any) -> tuple[Any, Any, Any]:
    """The constructor, its arguments, and the state or None."""
    constructor, arguments, *rest = reduction
    return constructor, arguments, rest[0] if rest else None


def _args_and_attributes(
    error: BaseException, builtin_base: Any, sanitize: Callable[[Any], Any] | None
) -> tuple[Any, dict[str, Any]]:
    """The arguments from which `builtin_base` rebuilds `error`, and the attributes to set afterwards."""
    _, args, state = _split_reduction(builtin_base.__reduce__(error))
    attributes = {**(state or {}), **dict(_slot_values(error))}
    if isinstance(error, AttributeError):
        attributes.pop("obj", None)  # it only serves spelling hints, and may be large or unpicklable
    if isinstance(error, BaseExceptionGroup):
        args = (error.message, list(error.exceptions))
    elif sanitize is not None:
        args = tuple(map(sanitize, args or ()))
    if sanitize is not None:
        attributes = {name: sanitize(value) for name, value in attributes.items()}
    return args, attributes


def _slot_values(error: BaseException) -> Iterator[tuple[str, Any]]:
    for cls in type(error).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, types.MemberDescriptorType) and hasattr(error, name):
                    yield name, getattr(error, name)


@portable
def _new_exception(cls: type, builtin_base: Any, args: tuple[Any, ...]) -> Any:
    error = builtin_base.__new__(cls, *args)
    try:
        builtin_base.__init__(error, *args)
    except TypeError:  # a subclass of, say, `UnicodeDecodeError` with arguments of its own
        object.__setattr__(error, "args", args)
    return error


@portable
def _restore_exception(error: BaseException, state: tuple[Any, dict[str, Any], list[_Frame]]) -> None:
    custom_state, attributes, frames = state
    if custom_state is not None:
        error.__setstate__(custom_state)
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):  # the attribute is read-only
            object.__setattr__(error, name, value)  # a frozen dataclass would refuse `setattr`
    BaseException.with_traceback(error, _build_traceback(frames))


def _frame_template() -> Iterator[None]:
    yield


def _build_traceback(frames: list[_Frame]) -> types.TracebackType | None:
    """A real traceback object, so that every tool can show it.

    Python cannot create a frame directly, so each is taken from an unstarted generator whose code has been renamed.
    Such a frame has no caller, and so keeps nothing alive.
    """
    head = None
    for file, function, line in reversed(frames):
        code = _frame_template.__code__.replace(
            co_filename=file, co_name=function, co_qualname=function, co_firstlineno=line
        )
        frame = types.FunctionType(code, {"__file__": file})().gi_frame
        head = types.TracebackType(head, frame, -1, line)
    return head
