"""A function, pickled for other processes."""

import contextlib
import functools
import hashlib
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from asyncpipe._executors.process.constants import constants_of
from asyncpipe._executors.process.worker.classes import process_uid
from asyncpipe._executors.process.worker.exceptions import summary
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from asyncpipe.errors import WorkerError

_serials: dict[int, int] = {}  # by the id of a living function
_next_serial = itertools.count(1).__next__
_BUILT_IN = 1 << 8  # the flag of a type that cannot be changed


class FunctionPayload(NamedTuple):
    key: bytes  # the same for as long as it is the same function and nothing that it carries has changed
    data: bytes


class _Afterwards:
    """Pickles as a container of what `items` gives, once all that comes before it has been pickled."""

    def __init__(self, container: type, items: Callable[[], Any]) -> None:
        self._container, self._items = container, items

    def __reduce__(self) -> tuple[Any, ...]:
        return self._container, (self._items(),)


def ship(stage: str, fn: Callable[[Any], Any]) -> FunctionPayload:
    packer = WorkerPickler()
    met: list[Any] = []
    packer.met = met
    main = _Afterwards(dict, lambda: [(item.__name__, item) for item in met if _is_top_of_main(item)])
    constants = _Afterwards(list, lambda: constants_of(met, packer.origin))
    try:
        data = packer.pack((fn, process_uid(), main, constants))
    except Exception as error:
        path, culprit = _culprit(fn)
        what = f"it uses {path}, of type {type(culprit).__name__}" if path else f"it is a {type(fn).__name__}"
        raise WorkerError(
            f"{stage}: the function cannot be sent to a worker process: {what} ({summary(error)}); "
            'create that inside the function, on first use, or use executor="thread"'
        ) from error
    return FunctionPayload(hashlib.blake2b(data, digest_size=16, salt=_serial(fn).to_bytes(8)).digest(), data)


def _is_top_of_main(item: Any) -> bool:
    return getattr(item, "__module__", None) == "__main__" and getattr(item, "__qualname__", "").isidentifier()


def _serial(fn: Any) -> int:
    """Tells equal objects apart, so that one never finds the state that another has built up in a worker."""
    while isinstance(fn, (types.MethodType, functools.partial)):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__self__
    if id(fn) not in _serials:
        try:
            weakref.finalize(fn, _serials.pop, id(fn), None)
        except TypeError:
            return id(fn)
        _serials[id(fn)] = _next_serial()
    return _serials[id(fn)]


def _culprit(value: Any) -> tuple[str, Any]:
    """The innermost part of `value` that cannot be pickled, and the way to it."""
    path, seen = "", {id(value)}
    for _ in range(12):
        for step, part in itertools.islice(_parts(value), 1000):
            if id(part) not in seen and not _can_be_sent(part):
                seen.add(id(part))
                path, value = step if isinstance(value, types.FunctionType) else path + step, part
                break
        else:
            break
    return f"fn{path}" if path.startswith((".", "[")) else path, value


def _can_be_sent(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(WorkerPickler().pack(value))
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield name, cell.cell_contents
        yield from ((name, value.__globals__[name]) for name in code.co_names if name in value.__globals__)
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, functools.partial):
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, types.MethodType):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, (list, tuple)):
        yield from ((f"[{number}]", part) for number, part in enumerate(value))
    else:
        members = getattr(value, "__dict__", {}).items()
        yield from ((f".{name}", part) for name, part in members if name not in ("__dict__", "__weakref__"))
        if not type(value).__flags__ & _BUILT_IN:
            yield "", type(value)
