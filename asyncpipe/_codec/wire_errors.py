"""Exceptions on the wire: the names of their classes and their text, never a traceback or a pickle."""

import builtins
import contextlib
import sys
from typing import Any

from asyncpipe.errors import PipelineError

_MAX_TEXT = 4096
_TRACEBACK = "Traceback (most recent call last)"


def text_of(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = type(error).__name__
    return text.partition(_TRACEBACK)[0][:_MAX_TEXT]


def describe(error: BaseException) -> dict[str, Any]:
    """`error` as plain values: its class and that one's bases, its text, and its arguments if they are plain."""
    arguments = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        arguments.append(error.filename)
    bases = [cls for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    return {
        "classes": [[str(cls.__module__), cls.__qualname__] for cls in bases],
        "text": text_of(error),
        "arguments": arguments if all(map(_is_plain, arguments)) else None,
    }


def rebuild(description: dict[str, Any]) -> Exception:
    """An exception of the first described class that is imported here and can be made to give the same text.

    >>> rebuild(describe(KeyError("label")))
    KeyError('label')
    """
    classes, text, arguments = description["classes"], description["text"], description["arguments"]
    if type(text) is not str or not (arguments is None or type(arguments) is list):
        raise ValueError("an error's text or arguments have the wrong type")
    for module, name in classes:
        if (cls := _imported(module, name)) is not None:
            for given in ([text],) if arguments is None else (arguments, [text]):
                if (error := _instance(cls, given, text)) is not None:
                    return error
        text, arguments = f"{classes[0][1]}: {description['text']}", None
    return PipelineError(text)


def _is_plain(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) <= _MAX_TEXT and _TRACEBACK not in repr(value)
    return value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() < 64)


def _imported(module: str, name: str) -> type[Exception] | None:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        try:  # not `getattr`: a lazy module would import what the data names
            found = (vars(found) if isinstance(found, type) else object.__getattribute__(found, "__dict__")).get(part)
        except AttributeError:
            return None
    if isinstance(found, type) and issubclass(found, Exception) and found is not Exception:
        return None if hasattr(found, "__del__") else found
    return None


def _instance(cls: type[Exception], arguments: list[Any], text: str) -> Exception | None:
    """Only a built-in constructor runs, since the data chooses the class and the arguments."""
    base: Any = next(base for base in cls.__mro__ if vars(builtins).get(base.__name__) is base)
    with contextlib.suppress(Exception):
        error: Exception = base.__new__(cls, *arguments)
        base.__init__(error, *arguments)
        if isinstance(error, Exception) and text_of(error) == text:
            return error
    return None
