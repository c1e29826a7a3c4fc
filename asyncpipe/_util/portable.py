"""A name under which pickles can refer to our functions. Their real one would make a worker import asyncpipe."""

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

NAME = "_asyncpipe_portable"
_module = sys.modules.setdefault(NAME, types.ModuleType(NAME))


def portable(fn: F) -> F:
    fn.__module__ = NAME
    setattr(_module, fn.__name__, fn)
    return fn
