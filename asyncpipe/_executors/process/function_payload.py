"""What a worker needs before its first call: the pickled function with its constants, and the parent's environment.

All of it is captured again for each pass, so a worker that was kept idle follows changes in the user's program.
"""

import contextlib
import dis
import functools
import hashlib
import itertools
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from asyncpipe._executors.process.worker.exceptions import summarize
from asyncpipe._executors.process.worker.function import Constant, default_torch_dtype
from asyncpipe._executors.process.worker.pickling import CACHED_FUNCTION_TYPE, WorkerPickler, process_uid
from asyncpipe._util.origins import Origin, is_installed
from asyncpipe.errors import WorkerError

# There is a worker for each core already, so numerical libraries get one thread each, unless the user has set a value.
_SINGLE_THREAD_VARIABLES = {
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA", "RAYON")},
    "OPENCV_FOR_THREADS_NUM": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}

# A constant that is larger than this is taken to be data that the worker's own import builds, and is not sent.
_MAX_CONSTANT_ITEMS = 10_000
_MAX_CONSTANT_BYTES = 1 << 20
_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_WRAPPER_TYPES = (staticmethod, classmethod, CACHED_FUNCTION_TYPE)
_CODE_HOLDER_TYPES = (types.FunctionType, types.ModuleType, type, *_WRAPPER_TYPES)

# The search for an unpicklable part pickles each candidate, so it is bounded in depth and in breadth.
_MAX_SEARCH_DEPTH = 12
_MAX_SEARCH_BREADTH = 1000
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which types written in C have

_serials: dict[int, int] = {}  # by the id of a living callable
_serial_counter = itertools.count(1)


@dataclass(frozen=True)
class ParentEnvironment:
    """A snapshot of the state of this process that a worker takes over at the start of a pass. Immutable."""

    folder: str | None  # the working folder, unless it has been deleted
    path: list[str]
    argv: list[str]
    variables: dict[str, str]
    module_specs: dict[str, Any]  # of the user's own modules, by name; reloading a module gives it a new spec
    torch_dtype: str  # the name of torch's default dtype

    @classmethod
    def capture(cls) -> "ParentEnvironment":
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        return cls(
            folder=folder,
            path=[entry for entry in sys.path if type(entry) is str],
            argv=list(map(str, sys.argv)),
            variables={**_SINGLE_THREAD_VARIABLES, **os.environ},
            module_specs=_own_module_specs(),
            torch_dtype=default_torch_dtype(),
        )

    def has_reloaded(self, earlier_specs: dict[str, Any]) -> bool:
        """Whether any of these modules has been reloaded since, so that a worker which imported it has old code."""
        return any(self.module_specs.get(name, spec) is not spec for name, spec in earlier_specs.items())

    def changes_since(self, earlier_variables: dict[str, str]) -> dict[str, str | None]:
        """The environment variables that differ, each with its value now, or None if it has been removed."""
        names = self.variables.keys() | earlier_variables.keys()
        return {
            name: self.variables.get(name) for name in names if self.variables.get(name) != earlier_variables.get(name)
        }


def _own_module_specs() -> dict[str, Any]:
    specs = {}
    for name, module in sys.modules.copy().items():
        try:
            spec = object.__getattribute__(module, "__spec__")  # a plain `getattr` would make a lazy module load
            if spec.has_location and not is_installed(spec.origin):
                specs[name] = spec
        except AttributeError:
            continue
    return specs


class FunctionPayload(NamedTuple):
    """A function pickled for other processes, which load it as a `LoadedFunction`. Immutable."""

    key: bytes  # stays the same for as long as it is the same function object and nothing in `data` has changed
    data: bytes
    is_kept: bool = True  # whether a worker that has loaded it under this key goes on with that copy


class _Deferred:
    """Pickles as `container(compute())`, and calls `compute` only once all that precedes it has been pickled.

    It lets one pickle hold a function and also values that depend on what pickling that function came across. They
    must be in one pickle in order to share objects. It is immutable.
    """

    def __init__(self, container: type, compute: Callable[[], Any]) -> None:
        self._container = container
        self._compute = compute

    def __reduce__(self) -> tuple[Any, ...]:
        return self._container, (self._compute(),)


def pickle_function(stage: str, fn: Callable[[Any], Any], *, same_machine: bool = False) -> FunctionPayload:
    """Pickle `fn`, or raise a `WorkerError` that names the part of it which cannot be pickled."""
    definitions: list[Any] = []
    pickler = WorkerPickler(definitions=definitions, same_machine=same_machine)
    from_main = _Deferred(dict, lambda: [(item.__name__, item) for item in definitions if _is_global_of_main(item)])
    constants = _Deferred(list, lambda: _ConstantFinder(pickler.origin).find(definitions))
    try:
        data = pickler.dumps((fn, process_uid(), from_main, constants))
    except Exception as error:
        path, part = _find_unpicklable_part(fn)
        reason = f"it uses {path}, of type {type(part).__name__}" if path else f"it is a {type(fn).__name__}"
        raise WorkerError(
            f"{stage}: the function cannot be sent to a worker process: {reason} ({summarize(error)}); "
            'create that inside the function, on first use, or use executor="thread"'
        ) from error
    key = hashlib.blake2b(data, digest_size=16, salt=_serial_number(fn).to_bytes(8)).digest()
    return FunctionPayload(key, data)


def _is_global_of_main(item: Any) -> bool:
    return getattr(item, "__module__", None) == "__main__" and getattr(item, "__qualname__", "").isidentifier()


def _serial_number(fn: Any) -> int:
    """A number that tells equal callables apart, so that one never finds the state that another built up in a worker.

    Methods and partials are often made anew for each pass, so they count as the object that they wrap.
    """
    while isinstance(fn, (types.MethodType, functools.partial)):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__self__
    if id(fn) not in _serials:
        try:
            weakref.finalize(fn, _serials.pop, id(fn), None)  # a later object may get the same id
        except TypeError:  # it does not support weak references
            return id(fn)
        _serials[id(fn)] = next(_serial_counter)
    return _serials[id(fn)]


# The constants that a function reads


class _ConstantFinder:
    """Finds the plain values in the user's modules and classes that a function may read. For one use, on one thread.

    A function from an importable module is pickled by name, and the worker imports that module afresh. Unless these
    values are sent along, a setting that the program has changed since the import would silently have its old value.

    The search goes by names alone: it follows every name that the code mentions into every namespace that it reaches.
    """

    def __init__(self, origin: Callable[[Any], Origin]) -> None:
        self._origin = origin
        # The namespaces that a worker builds for itself by importing, by module and by class name or "".
        self._namespaces: dict[tuple[str, str], Any] = {}
        self._names_read: dict[str, None] = {}  # an ordered set, since the payload's key depends on the order
        # A name that the code assigns is its own state, such as a model that it loads on first use, and is not sent.
        self._names_written: set[str] = set()

    def find(self, definitions: list[Any]) -> list[Constant]:
        """Search from the functions, classes and modules that pickling came across."""
        seen = set()
        stack = list(definitions)
        while stack:
            while stack:
                item = stack.pop()
                if id(item) not in seen:
                    seen.add(id(item))
                    stack += self._visit(item)
            # The names and namespaces found so far may lead to more code.
            stack = [value for *_, value in self._values_read() if _holds_code(value) and id(value) not in seen]

        constants = []
        for module, class_name, name, value in self._values_read():
            if name in self._names_written or name.startswith("__") or not _is_plain_data(value):
                continue
            data = pickle.dumps(value, 5)
            if len(data) <= _MAX_CONSTANT_BYTES:
                constants.append((module, class_name, name, data))
        return constants

    def _visit(self, item: Any) -> list[Any]:
        """Record the namespace and the names of `item`, and return the code that it leads to directly."""
        if isinstance(item, _WRAPPER_TYPES):
            return [item.__wrapped__]
        if isinstance(item, types.ModuleType) and self._origin(item.__name__) is Origin.LOCAL:
            self._namespaces[item.__name__, ""] = vars(item)
        elif isinstance(item, type) and self._origin(item.__module__) is Origin.LOCAL:
            if "." not in item.__qualname__:  # a worker can look up only a class at the top of its module
                self._namespaces[item.__module__, item.__qualname__] = vars(item)
            return [*item.__bases__, *filter(_holds_code, vars(item).values())]
        elif isinstance(item, types.FunctionType):
            self._visit_function(item)
            wrapped = vars(item).get("__wrapped__")
            return [wrapped] if _holds_code(wrapped) else []
        return []

    def _visit_function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        origin = self._origin(module)
        if origin is Origin.INSTALLED:
            return
        read, written = _names_in(function.__code__)
        self._names_read.update(dict.fromkeys(read))
        self._names_written.update(written)
        if origin is Origin.LOCAL:  # any other function is pickled by value, with the globals that it uses
            self._namespaces[str(module), ""] = function.__globals__

    def _values_read(self) -> Iterator[tuple[str, str, str, Any]]:
        """The module, class name, name and value of all that the names found so far may refer to."""
        for (module, class_name), namespace in self._namespaces.items():
            for name in self._names_read:
                if name in namespace:
                    yield module, class_name, name, namespace[name]


def _holds_code(value: Any) -> bool:
    return issubclass(type(value), _CODE_HOLDER_TYPES)  # `isinstance` would ask a lazy proxy for its `__class__`


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals and attributes that `code` mentions, and those that it assigns."""
    mentioned: list[str] = []
    assigned = []
    for part in _with_nested_code(code):
        mentioned += part.co_names
        for instruction in dis.get_instructions(part):
            if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                assigned.append(instruction.argval)
    return mentioned, assigned


def _with_nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested_code(constant)


def _is_plain_data(value: Any) -> bool:
    """Whether `value` is made only of scalars, paths and built-in containers, and not of too many."""
    parts = [value]
    for part in parts:  # the list grows as containers are opened
        cls = type(part)
        if cls in (tuple, list, set, frozenset, dict):
            if len(parts) + len(part) > _MAX_CONSTANT_ITEMS:
                return False
            parts += part
            if cls is dict:
                parts += part.values()
        elif cls not in _SCALAR_TYPES and not issubclass(cls, PurePath):
            return False
    return True


# Explaining why a function cannot be pickled


def _find_unpicklable_part(fn: Any) -> tuple[str, Any]:
    """The innermost part of `fn` that cannot be pickled, after an expression for it such as `settings['lock']`."""
    path = ""
    value = fn
    seen = {id(fn)}
    for _ in range(_MAX_SEARCH_DEPTH):
        for step, part in itertools.islice(_parts(value), _MAX_SEARCH_BREADTH):
            if id(part) not in seen and not _can_be_pickled(part):
                seen.add(id(part))
                # A function's parts are its variables, whose names the user knows without the path to the function.
                path = step if isinstance(value, types.FunctionType) else path + step
                value = part
                break
        else:
            break
    if path.startswith((".", "[")):
        path = f"fn{path}"
    return path, value


def _can_be_pickled(value: Any) -> bool:
    try:
        WorkerPickler().dumps(value)
    except Exception:
        return False
    return True


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """The objects that pickling `value` would include, each after the text that leads from `value` to it."""
    if isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif isinstance(value, functools.partial):
        yield "", value.func
        yield ".args", value.args
        yield ".keywords", value.keywords
    elif isinstance(value, types.MethodType):
        yield "", value.__self__
        yield "", value.__func__
    elif isinstance(value, dict):
        for key, part in value.items():
            yield f"[{key!r}]", part
    elif isinstance(value, (list, tuple)):
        for position, part in enumerate(value):
            yield f"[{position}]", part
    else:
        for name, part in getattr(value, "__dict__", {}).items():
            if name not in ("__dict__", "__weakref__"):
                yield f".{name}", part
        if not type(value).__flags__ & _IMMUTABLE_TYPE_FLAG:
            yield "", type(value)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The names and values of the function's closure, of the globals that it uses, and of its default arguments."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents
    for name in code.co_names:
        if name in function.__globals__:
            yield name, function.__globals__[name]
    parameters = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
