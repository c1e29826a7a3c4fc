"""The pickler for everything that crosses between processes."""

import functools
import io
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _dynamic_class_reduce

from asyncpipe._executors.process.worker import arrays, classes, exceptions
from asyncpipe._executors.process.worker.classes import process_uid as process_uid
from asyncpipe._executors.process.worker.memory import Span
from asyncpipe._util.origins import Origin, origin_of
from asyncpipe._util.portable import portable

_CACHED = type(functools.cache(len))
# A copy of one of these, which `from random import random` brings along, would draw the same values in every worker.
_GLOBAL_GENERATORS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}
_IMPORT_MACHINERY = {"__builtins__", "__loader__", "__spec__"}
# Stands in the pickle for an array's data, which the reader supplies.
_ELSEWHERE = pickle.PickleBuffer(bytearray(1))


class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by name what the receiver can import, and the rest by value. For one thread at a time.

    `peer` is the process that is being answered. With `trust_hooks`, modules that an import hook loaded go by name.
    """

    def __init__(self, *, peer: bytes | None = None, trust_hooks: bool = False) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5, lambda buffer: buffer is not _ELSEWHERE)
        self.peer = peer
        self.trust_hooks = trust_hooks
        self.salvage = False  # whether to replace the parts of an exception that cannot be sent
        self.keep_order = True  # whether a column-major array stays so
        self.met: list[Any] | None = None  # if a list, it collects the functions, classes and modules pickled
        self.spans: list[Span] = []  # where the last pickle's shared arrays lie
        self.sizes: list[int] = []  # of all its large arrays, shared or not
        self._place: arrays.Place | None = None
        self._origins: dict[str, Origin] = {}
        self._named: dict[int, Any] = {}  # by id; known to go by name

    def pack(self, value: Any, place: arrays.Place | None = None) -> bytes:
        self.spans, self.sizes, self._place = [], [], place
        try:
            self.dump(value)
            return self._file.getvalue()
        finally:
            self._place = None
            self._file.seek(0)
            self._file.truncate()
            self.memo: dict[int, Any] = {}  # `clear_memo` costs as much as the largest value so far
            self.globals_ref.clear()

    def origin(self, module: Any) -> Origin:
        if not isinstance(module, str):
            return Origin.INSTALLED  # no telling, so leave it to cloudpickle
        if module not in self._origins:
            origin = origin_of(module)
            if origin is Origin.HOOKED:
                origin = Origin.LOCAL if self.trust_hooks else Origin.UNREACHABLE
            self._origins[module] = origin
        return self._origins[module]

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._named:
            return NotImplemented
        cls = type(obj)
        name = cls.__name__
        if name == "ndarray" and cls.__module__ == "numpy":
            return self._reduce_array(obj) if arrays.is_plain(obj) else NotImplemented
        if name == "Tensor" and cls.__module__ == "torch":
            return arrays.reduce_tensor(obj)
        if cls is types.CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (_marshalled(obj),)
        if issubclass(cls, BaseException):
            return exceptions.reduce(obj, self._salvaged if self.salvage else None)
        if cls is types.FunctionType or cls is _CACHED or issubclass(cls, (type, types.ModuleType)):
            if self.met is not None:
                self.met.append(obj)
            return self._reduce_definition(obj)
        if name in _GLOBAL_GENERATORS:
            module, attribute = _GLOBAL_GENERATORS[name]
            if obj is getattr(sys.modules.get(module), attribute, None):
                return getattr, (sys.modules[module], attribute)
        return NotImplemented

    def _reduce_definition(self, obj: Any) -> Any:
        if isinstance(obj, types.ModuleType):
            if self.origin(obj.__name__) is Origin.UNREACHABLE and obj is not sys.modules.get("__main__"):
                state = {name: value for name, value in vars(obj).items() if name not in _IMPORT_MACHINERY}
                return _new_module, (obj.__name__,), state
            return cloudpickle.cloudpickle._module_reduce(obj)
        by_value = self.origin(getattr(obj, "__module__", None)) is Origin.UNREACHABLE
        if type(obj) is _CACHED:
            if by_value or "<locals>" in getattr(obj, "__qualname__", ""):
                return _cached, (obj.__wrapped__, obj.cache_parameters())
            return NotImplemented
        if isinstance(obj, type):
            if reference := classes.reference(obj, self.peer):
                return reference
            by_value = by_value and obj.__module__ in sys.modules  # else cloudpickle can tell
            reduction = _dynamic_class_reduce(obj) if by_value else super().reducer_override(obj)
            if reduction is not NotImplemented and len(reduction) == 6:
                return classes.tracked(obj, reduction)
        else:
            reduction = self._dynamic_function_reduce(obj) if by_value else super().reducer_override(obj)
        if reduction is NotImplemented:
            self._named[id(obj)] = obj
        return reduction

    def _reduce_array(self, array: Any) -> Any:
        if array.nbytes >= arrays.LARGE:
            self.sizes.append(array.nbytes)
            if self._place is not None and (room := self._place(array.nbytes)):
                order = "F" if self.keep_order and array.flags.fnc else "C"
                type(array)(array.shape, array.dtype, *room, None, order)[...] = array
                self.spans.append((room[1], array.nbytes))
                return type(array), (array.shape, arrays.brief(array.dtype), _ELSEWHERE, 0, None, order)
        return arrays.reduce_inline(array)

    def _salvaged(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return value
        try:
            pickle.loads(WorkerPickler(peer=self.peer, trust_hooks=self.trust_hooks).pack(value))
        except Exception:
            return repr(value)
        return value


def _marshalled(code: types.CodeType) -> bytes:
    try:
        return marshal.dumps(code, 2)  # later versions vary with reference counts, so a worker may not know it again
    except ValueError:  # from Python 3.14 on, a slice can be a constant
        return marshal.dumps(code)


@portable
def _new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


@portable
def _cached(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)
