"""Keeps a class that travels by value one class: an instance that comes back is of the sender's own.

Left alone, cloudpickle would send the class back too, and overwrite the original's methods with copies that no longer
see its module's globals.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from asyncpipe._util.portable import portable

Token = tuple[bytes, int]  # the process that defined the class, and a serial number
Definition = tuple[type, Callable[[type, Any], object], Any]  # a class, and how to give it its attributes

_process = os.urandom(8)
_serial = itertools.count()
_tokens: weakref.WeakKeyDictionary[type, Token] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[Token, type] = weakref.WeakValueDictionary()
_defined: weakref.WeakSet[type] = weakref.WeakSet()  # up to date, so a copy that comes with an element is ignored
_loading = threading.local()


def _become_another_process() -> None:
    global _process
    _process = os.urandom(8)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_another_process)


def process_uid() -> bytes:
    return _process


def reference(cls: type, peer: bytes | None) -> tuple[Any, ...] | None:
    """A reduction that only names `cls`, if it came from the process `peer`."""
    token = _tokens.get(cls)
    return (_own_class, (token,)) if token is not None and token[0] == peer else None


def tracked(cls: type, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle's reduction of `cls`, made to tell the receiver where the class came from."""
    make, arguments, state, _, _, define = reduction
    state[0].pop("__slotnames__", None)  # pickling fills this cache, and an unchanged class would look changed
    token = _tokens.setdefault(cls, (_process, next(_serial)))
    _classes[token] = cls
    return make, arguments, (token, define, state), None, None, _adopt_class


@contextlib.contextmanager
def recording() -> Iterator[list[Definition]]:
    """Collect the classes that this thread unpickles, and let them replace earlier definitions."""
    _loading.definitions = []
    try:
        yield _loading.definitions
    finally:
        del _loading.definitions


def start_pass(current: list[Definition]) -> None:
    """Any other class may have changed since the last pass, so take its next copy."""
    _defined.clear()
    _defined.update(cls for cls, _, _ in current)


@portable
def _own_class(token: Token) -> type:
    return _classes[token]


@portable
def _adopt_class(cls: type, packed: tuple[Token, Callable[[type, Any], object], Any]) -> None:
    token, define, state = packed
    if _tokens.setdefault(cls, token)[0] == _process:
        return
    _tokens[cls], _classes[token] = token, cls
    definitions = getattr(_loading, "definitions", None)
    if definitions is not None:
        definitions.append((cls, define, state))
    elif cls in _defined:
        return
    define(cls, state)
    _defined.add(cls)
