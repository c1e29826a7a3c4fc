"""The plain module-level values that a function reads.

A function from an importable module travels by name, and a worker imports that module afresh. Without these, a setting
that the program has changed since the import would silently have its old value there.
"""

import dis
import functools
import pickle
import types
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from asyncpipe._util.origins import Origin

Constant = tuple[str, str, str, bytes]  # the module, the class in it or "", the name, and the pickled value

_MOST_PARTS = 10_000
_LONGEST = 1 << 20
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CACHED = type(functools.cache(len))


def constants_of(met: list[Any], origin: Callable[[Any], Origin]) -> list[Constant]:
    """`met` holds the functions, classes and modules that pickling came across."""
    queue, seen = list(met), set()
    owners: dict[tuple[str, str], Any] = {}  # the namespaces that a worker makes for itself
    read: dict[str, None] = {}
    written: set[str] = set()  # the function's own variables, such as a model that it loads on first use
    while queue:
        while queue:
            if id(item := queue.pop()) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, (staticmethod, classmethod, _CACHED)):
                queue.append(item.__wrapped__)
            elif isinstance(item, types.ModuleType) and origin(item.__name__) is Origin.LOCAL:
                owners[item.__name__, ""] = vars(item)
            elif isinstance(item, type) and origin(item.__module__) is Origin.LOCAL:
                if "." not in item.__qualname__:
                    owners[item.__module__, item.__qualname__] = vars(item)
                queue += [*item.__bases__, *filter(_has_code, vars(item).values())]
            elif isinstance(item, types.FunctionType):
                queue += filter(_has_code, [vars(item).get("__wrapped__")])
                if (place := origin(module := item.__globals__.get("__name__"))) is not Origin.INSTALLED:
                    names, stored = _names(item.__code__)
                    read.update(dict.fromkeys(names))
                    written.update(stored)
                    if place is Origin.LOCAL:
                        owners[str(module), ""] = item.__globals__
        values = [namespace[name] for namespace in owners.values() for name in read if name in namespace]
        queue = [value for value in values if _has_code(value) and id(value) not in seen]
    return [
        (module, cls, name, data)
        for (module, cls), namespace in owners.items()
        for name in read
        if name in namespace and name not in written and not name.startswith("__") and _is_plain(namespace[name])
        if len(data := pickle.dumps(namespace[name], 5)) <= _LONGEST
    ]


def _has_code(value: Any) -> bool:
    return issubclass(type(value), (types.FunctionType, types.ModuleType, type, staticmethod, classmethod, _CACHED))


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals and attributes that `code` mentions, and those that it assigns."""
    codes = list(_nested(code))
    steps = [step for part in codes for step in dis.get_instructions(part)]
    stored = [step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")]
    return [name for part in codes for name in part.co_names], stored


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _is_plain(value: Any) -> bool:
    parts = [value]
    for part in parts:
        kind = type(part)
        if kind in (tuple, list, set, frozenset, dict):
            if len(parts) + len(part) > _MOST_PARTS:
                return False
            parts += [*part, *part.values()] if kind is dict else part
        elif kind not in _SCALARS and not issubclass(kind, PurePath):
            return False
    return True
