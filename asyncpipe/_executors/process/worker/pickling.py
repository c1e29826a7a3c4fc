"""The pickler for all of the user's functions and values that cross between processes.

It extends cloudpickle in these ways:

- Code is pickled by value whenever the receiver could not import it, and not only when it is in `__main__`.
- A class that is pickled by value keeps its identity: an instance that comes back is of the sender's own class.
- Large arrays are copied into shared memory, and the pickle only refers to them.
- A function's mapped files and shared tensors stay shared (see `mappings`).
- Exceptions keep their attributes, causes and tracebacks (see `exceptions`).
- Annotations never keep a function or a class from being pickled (see `type_hints`).
"""

import contextlib
import copy
import enum
import functools
import io
import itertools
import marshal
import mmap
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

from asyncpipe._executors.process.worker import type_hints
from asyncpipe._executors.process.worker.exceptions import reduce_exception
from asyncpipe._executors.process.worker.ipc import Span
from asyncpipe._executors.process.worker.mappings import SharedMappings
from asyncpipe._util.origins import Origin, origin_of, portable

LARGE_ARRAY_BYTES = 32 * 1024  # below this, keeping track of shared memory costs more than a copy through the socket
CACHED_FUNCTION_TYPE = type(functools.cache(len))

# Given a number of bytes, finds room for them in shared memory. Returns the memory and an offset, or None if full.
Allocator = Callable[[int], tuple[mmap.mmap, int] | None]

_ALIGNMENT = 64  # of arrays in shared memory: a cache line, and enough for any vector instruction
# By class name, the module and attribute of each global random generator. `from random import random` makes a function
# refer to one, and a copy of it would draw the same values in every worker.
_GLOBAL_GENERATORS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}
_IMPORT_ATTRIBUTES = {"__builtins__", "__loader__", "__spec__"}
# Takes the place of a shared array's data. It is pickled out of band, so the reader supplies the data as a buffer.
_SHARED_DATA = pickle.PickleBuffer(bytearray(1))


class _Hints(enum.Enum):
    """What a pickler does with type hints. Checking them is slow, so it is left to a second attempt."""

    UNSEEN = enum.auto()  # it has met none yet
    KEPT = enum.auto()
    CHECKED = enum.auto()  # one that cannot be pickled is replaced
    DROPPED = enum.auto()  # all are replaced, while it checks a hint for another pickler


class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by name what the receiver can import, and the rest by value. Reusable, by one thread at a time.

    Args:
        peer: The `process_uid` of the process that is being answered. Classes that came from it go back by reference.
        trust_hooks: Whether code from a module that an import hook loaded goes by name. That is right for an answer,
            since the receiver has the module already.
        definitions: A list to which each function, class and module that is pickled will be appended.
        same_machine: Whether the receiver can map the files and the shared memory that this process has mapped.
    """

    def __init__(
        self,
        *,
        peer: bytes | None = None,
        trust_hooks: bool = False,
        definitions: list[Any] | None = None,
        same_machine: bool = False,
    ) -> None:
        self._file = io.BytesIO()
        self._output: Any = self._file
        super().__init__(self._file, protocol=5, buffer_callback=is_in_band)
        self._peer = peer
        self._trust_hooks = trust_hooks
        self._definitions = definitions
        self._mappings = SharedMappings() if same_machine else None
        self._row_major = False
        self._origins: dict[str, Origin] = {}  # a cache, by module name
        self._pickled_by_name: dict[int, Any] = {}  # a cache, by id; holding each object keeps its id unique

        # The arguments of the current call of `dumps`.
        self._allocate: Allocator | None = None
        self._lossy_exceptions = False
        self._hints = _Hints.UNSEEN

        # What the last call of `dumps` found.
        self.shared_spans: list[Span] = []  # of the arrays put in shared memory, in the order that `loads` needs them
        self.large_array_sizes: list[int] = []  # of all large arrays, shared or not

    def dumps(self, value: Any, allocate: Allocator | None = None, *, lossy_exceptions: bool = False) -> bytes:
        """Pickle `value`, putting its large arrays in shared memory as far as `allocate` finds room.

        With `lossy_exceptions`, the parts of an exception that cannot be pickled are replaced by their `repr`.
        """
        self._hints = _Hints.UNSEEN
        try:
            return self._dumps(value, allocate, lossy_exceptions)
        except Exception:
            if self._hints is _Hints.UNSEEN:
                raise
        self._hints = _Hints.CHECKED
        if self._definitions is not None:
            self._definitions.clear()
        return self._dumps(value, allocate, lossy_exceptions)

    def _dumps(self, value: Any, allocate: Allocator | None, lossy_exceptions: bool) -> bytes:
        self.shared_spans = []
        self.large_array_sizes = []
        self._allocate = allocate
        self._lossy_exceptions = lossy_exceptions
        try:
            self.dump(value)
            return self._file.getvalue()
        finally:
            self._allocate = None
            self._file.seek(0)
            self._file.truncate()
            self._write_to(self._output)
            _forget_function_globals(self)

    def _write_to(self, output: Any) -> None:
        """This also empties the memo. `clear_memo` and assigning it free objects that the collector can still reach."""
        self._output = output
        pickle.Pickler.__init__(self, output, protocol=5, buffer_callback=is_in_band)

    def force_row_major(self, *, enabled: bool) -> None:
        """Set whether column-major arrays become row-major in shared memory, as the rows of a batch must be."""
        self._row_major = enabled

    def origin(self, module_name: Any) -> Origin:
        """Like `origin_of`, but cached, and with `Origin.HOOKED` resolved according to `trust_hooks`."""
        if not isinstance(module_name, str):
            return Origin.INSTALLED  # the module is unknown, and this answer leaves the decision to cloudpickle
        if module_name not in self._origins:
            origin = origin_of(module_name)
            if origin is Origin.HOOKED:
                origin = Origin.LOCAL if self._trust_hooks else Origin.UNREACHABLE
            self._origins[module_name] = origin
        return self._origins[module_name]

    def reducer_override(self, obj: Any) -> Any:
        """Called by `pickle` for each object but the basic types. `NotImplemented` asks for the standard handling."""
        if id(obj) in self._pickled_by_name:
            return NotImplemented
        if self._mappings is not None and (by_reference := self._mappings.reduce(obj)):
            return by_reference
        # Arrays and tensors are recognised by name, so that their libraries need not be imported.
        cls = type(obj)
        name = cls.__name__
        if name == "ndarray" and cls.__module__ == "numpy":
            return self._reduce_array(obj) if _is_raw_data(obj) else NotImplemented
        if name == "Tensor" and cls.__module__ == "torch":
            return _reduce_tensor(obj)
        if cls is types.CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (_marshal_code(obj),)
        if issubclass(cls, BaseException):
            return reduce_exception(obj, self._picklable_or_repr if self._lossy_exceptions else None)
        if cls is types.FunctionType or cls is CACHED_FUNCTION_TYPE or issubclass(cls, (type, types.ModuleType)):
            if self._definitions is not None:
                self._definitions.append(obj)
            return self._reduce_module(obj) if isinstance(obj, types.ModuleType) else self._reduce_definition(obj)
        if name in type_hints.CLASS_NAMES:
            return type_hints.reduce_hint(obj, self._is_importable, self._screen_hint)
        if name == "Field" and cls.__module__ == "dataclasses":
            field = copy.copy(obj)
            field.type = self._screen_hint(obj.type)
            return field.__reduce_ex__(5)
        if name in _GLOBAL_GENERATORS:
            module, attribute = _GLOBAL_GENERATORS[name]
            if obj is getattr(sys.modules.get(module), attribute, None):
                return getattr, (sys.modules[module], attribute)
        return NotImplemented

    def _is_importable(self, module_name: str) -> bool:
        return self.origin(module_name) is not Origin.UNREACHABLE

    def _reduce_module(self, module: types.ModuleType) -> Any:
        if self.origin(module.__name__) is Origin.UNREACHABLE and module is not sys.modules.get("__main__"):
            state = {name: value for name, value in vars(module).items() if name not in _IMPORT_ATTRIBUTES}
            return _new_module, (module.__name__,), state
        # `pickle` consults this table by exact type, and so would miss the subclasses that lazy modules use.
        return self.dispatch_table[types.ModuleType](module)

    def _reduce_definition(self, obj: Any) -> Any:
        """Reduce a function, a function wrapped by `functools.lru_cache`, or a class."""
        unreachable = self.origin(getattr(obj, "__module__", None)) is Origin.UNREACHABLE
        if type(obj) is CACHED_FUNCTION_TYPE:
            if unreachable or "<locals>" in getattr(obj, "__qualname__", ""):
                return _new_cached_function, (obj.__wrapped__, obj.cache_parameters())
            return NotImplemented
        if isinstance(obj, type):
            token = _class_tokens.get(obj)
            if token is not None and token[0] == self._peer:
                return _class_by_token, (token,)
            # If the class's module is not imported at all, cloudpickle's own decision is right.
            if unreachable and obj.__module__ in sys.modules:
                reduction = _reduce_class_by_value(obj)
            else:
                reduction = super().reducer_override(obj)
            if reduction is not NotImplemented and len(reduction) == _BY_VALUE_REDUCTION_LENGTH:
                return _add_class_token(obj, _with_annotations(reduction, self._annotations(obj)))
        elif unreachable:
            reduction = self._dynamic_function_reduce(obj)
        else:
            reduction = super().reducer_override(obj)
        if reduction is NotImplemented:
            self._pickled_by_name[id(obj)] = obj
        return reduction

    def _dynamic_function_reduce(self, fn: Any) -> Any:
        """Reduce a function by value. This overrides a private method, which cloudpickle also calls itself."""
        if type_hints.is_annotate_function(fn):
            return type_hints.reduce_annotate_function(fn, self._screen_hint)
        reduction = super()._dynamic_function_reduce(type_hints.without_annotations(fn))
        _, slots = reduction[2]
        slots["__annotations__"] = self._annotations(fn)
        if parameters := getattr(fn, "__type_params__", ()):
            slots["__type_params__"] = parameters
        return reduction

    def _annotations(self, owner: Any) -> dict[str, Any]:
        return {name: self._screen_hint(hint) for name, hint in type_hints.annotations_of(owner).items()}

    def _screen_hint(self, hint: Any) -> Any:
        """`hint`, or a forward reference that cannot be resolved, so that only code which needs the hint fails."""
        if self._hints in (_Hints.UNSEEN, _Hints.KEPT):
            self._hints = _Hints.KEPT
            return hint
        if self._hints is _Hints.CHECKED:
            checker = WorkerPickler(peer=self._peer, trust_hooks=self._trust_hooks)
            checker._hints = _Hints.DROPPED
            with contextlib.suppress(Exception):
                checker.dump(hint)
                return hint
        return "a_type_hint_that_could_not_be_pickled"

    def _reduce_array(self, array: Any) -> Any:
        if array.nbytes >= LARGE_ARRAY_BYTES:
            self.large_array_sizes.append(array.nbytes)
            if self._allocate is not None and (location := self._allocate(array.nbytes)):
                memory, offset = location
                order = "F" if not self._row_major and array.flags.fnc else "C"
                ndarray = type(array)  # its parameters are shape, dtype, buffer, offset, strides and order
                ndarray(array.shape, array.dtype, memory, offset, None, order)[...] = array
                self.shared_spans.append((offset, array.nbytes))
                return ndarray, (array.shape, _compact_dtype(array.dtype), _SHARED_DATA, 0, None, order)
        return _reduce_array_in_band(array)

    def _picklable_or_repr(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return value  # its own parts are replaced when it is pickled in its turn
        try:
            pickle.loads(WorkerPickler(peer=self._peer, trust_hooks=self._trust_hooks).dumps(value))
        except Exception:
            if isinstance(value, Mapping) and all(isinstance(each, str) for pair in value.items() for each in pair):
                return {str(key): str(item) for key, item in value.items()}  # aiohttp's headers, with a Retry-After
            return repr(value)
        return value


def _marshal_code(code: types.CodeType) -> bytes:
    # From version 3 on, the bytes vary with reference counts, so an unchanged function would get a new key.
    try:
        return marshal.dumps(code, 2)
    except ValueError:  # from Python 3.14 on, a slice can be a constant, and version 2 has no slices
        return marshal.dumps(code)


@portable
def _new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


@portable
def _new_cached_function(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


# cloudpickle's private interface
#
# Every use of it is in this section or in `_dynamic_function_reduce`, and `test_pickling.py` checks each one. The only
# public way to force pickling by value is `register_pickle_by_value`. That changes a setting of the whole process, so
# it would also affect the pickles that the user's own code, or Dask on another thread, makes at the same time.

# A class pickled by value reduces to (constructor, arguments, (attributes, slots), None, None, set_state).
_BY_VALUE_REDUCTION_LENGTH = 6


def _reduce_class_by_value(cls: type) -> Any:
    return cloudpickle.cloudpickle._dynamic_class_reduce(cls)


def _with_annotations(reduction: tuple[Any, ...], annotations: dict[str, Any]) -> tuple[Any, ...]:
    """Put `annotations` in a class's reduction by value. From Python 3.14 on, cloudpickle would lose them."""
    constructor, arguments, state, *rest = reduction
    attributes = state[0]
    attributes.pop("__annotations_cache__", None)
    if annotations:
        attributes["__annotations__"] = annotations
    metaclass, name, bases, *other_arguments = arguments
    if bases == (dict,) and metaclass.__name__ == "_TypedDictMeta":  # Python 3.11 gives it a base that it then refuses
        arguments = (metaclass, name, (), *other_arguments)
    return constructor, arguments, state, *rest


def _forget_function_globals(pickler: WorkerPickler) -> None:
    """Clear the table by which the functions in one pickle share their globals. It is keyed by ids, which go stale."""
    pickler.globals_ref.clear()


def _add_class_token(cls: type, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """Extend cloudpickle's reduction of `cls` by value, so that it tells the receiver where the class came from."""
    constructor, arguments, state, _, _, set_state = reduction
    attributes = state[0]
    attributes.pop("__slotnames__", None)  # pickling fills this cache, so an unchanged class would look changed
    token = _class_tokens.setdefault(cls, (_process_uid, next(_class_serials)))
    _classes_by_token[token] = cls
    return constructor, arguments, (token, set_state, state), None, None, _receive_class


# The identity of classes
#
# When an instance comes back from a worker, cloudpickle alone would send its class back too, and overwrite the original
# class's methods with copies that no longer see their module's globals. So each class that is pickled by value gets a
# token, and goes back to the process that defined it as that token only.

_ClassToken = tuple[bytes, int]  # the `process_uid` of the process that defined the class, and a serial number

_process_uid = os.urandom(8)
_class_serials = itertools.count()
_class_tokens: weakref.WeakKeyDictionary[type, _ClassToken] = weakref.WeakKeyDictionary()
_classes_by_token: weakref.WeakValueDictionary[_ClassToken, type] = weakref.WeakValueDictionary()
# The received classes that are up to date in this pass. A copy of one that comes with an element is ignored.
_current_classes: weakref.WeakSet[type] = weakref.WeakSet()
_recording = threading.local()  # has the attribute `definitions` inside `record_class_definitions`


class ClassDefinition(NamedTuple):
    """One received version of a class's attributes. Immutable."""

    cls: type
    set_state: Callable[[type, Any], object]
    state: Any

    def apply(self) -> None:
        self.set_state(self.cls, self.state)


def process_uid() -> bytes:
    """Random bytes that identify this process. Unlike a process id, they are unique across machines and over time."""
    return _process_uid


def _renew_process_uid() -> None:
    global _process_uid
    _process_uid = os.urandom(8)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_process_uid)


@contextlib.contextmanager
def record_class_definitions() -> Iterator[list[ClassDefinition]]:
    """Collect the classes that this thread unpickles by value, and let them replace any earlier versions."""
    _recording.definitions = []
    try:
        yield _recording.definitions
    finally:
        del _recording.definitions


def reset_current_classes(definitions: list[ClassDefinition]) -> None:
    """Start a pass in which only these classes are known to be up to date. Any other is updated from its next copy."""
    _current_classes.clear()
    _current_classes.update(definition.cls for definition in definitions)


@portable
def _class_by_token(token: _ClassToken) -> type:
    return _classes_by_token[token]


@portable
def _receive_class(cls: type, packed: tuple[_ClassToken, Callable[[type, Any], object], Any]) -> None:
    """Give an unpickled class its attributes, unless it is this process's own or is up to date."""
    token, set_state, state = packed
    defining_process, _ = _class_tokens.setdefault(cls, token)
    if defining_process == _process_uid:
        return
    _class_tokens[cls] = token
    _classes_by_token[token] = cls
    definitions = getattr(_recording, "definitions", None)
    if definitions is not None:
        definitions.append(ClassDefinition(cls, set_state, state))
    elif cls in _current_classes:
        return
    set_state(cls, state)
    _current_classes.add(cls)


# Arrays and tensors


def is_in_band(buffer: pickle.PickleBuffer) -> bool:
    """A pickler's `buffer_callback`, by which only the arrays in shared memory stay out of the pickle."""
    return buffer is not _SHARED_DATA


def aligned_size(size: int) -> int:
    """The bytes that an array of `size` bytes takes up in shared memory."""
    return size + -size % _ALIGNMENT


def region_allocator(memory: mmap.mmap, regions: Sequence[Span]) -> Allocator:
    """An allocator that puts each array in the first of `regions` that still has room for it."""
    free = list(regions)

    def allocate(size: int) -> tuple[mmap.mmap, int] | None:
        for position, (offset, available) in enumerate(free):
            if size <= available:
                used = aligned_size(size)
                free[position] = (offset + used, available - used)
                return memory, offset
        return None

    return allocate


def copy_simple_array(value: Any, allocate: Allocator) -> Span | None:
    """Copy `value` to shared memory if it is a large, row-major array of numbers and there is room. Returns where."""
    ndarray = type(value)
    if ndarray is not getattr(sys.modules.get("numpy"), "ndarray", None) or not value.flags.c_contiguous:
        return None
    size = value.nbytes
    if size < LARGE_ARRAY_BYTES or type(_compact_dtype(value.dtype)) is not str:
        return None
    location = allocate(size)
    if location is None:
        return None
    memory, offset = location
    ndarray(value.shape, value.dtype, memory, offset)[...] = value
    return offset, size


def _is_raw_data(array: Any) -> bool:
    """Whether the array's bytes are its whole content, which is not so if they point to objects or strings."""
    return array.dtype.kind in "biufcmMSUV" and not array.dtype.hasobject


def _compact_dtype(dtype: Any) -> Any:
    """The dtype's string if it is a plain numeric type, and else the dtype, which is much slower to pickle."""
    return dtype.str if dtype.kind in "biufc" and dtype.metadata is None else dtype


def _reduce_array_in_band(array: Any) -> Any:
    """A reduction that holds the array's data, and that gives a writable array."""
    if array.nbytes < LARGE_ARRAY_BYTES and array.flags.c_contiguous:
        dtype = _compact_dtype(array.dtype)
        if type(dtype) is str:
            return type(array), (array.shape, dtype, bytearray(array.data))
    order = "F" if array.flags.fnc else "C"
    if not array.flags.writeable or not array.flags.forc:
        array = array.copy(order)
    if array.nbytes < LARGE_ARRAY_BYTES:
        return array.__reduce_ex__(5)
    # For some dtypes NumPy's own reduction would copy the data, on each side, without letting go of the GIL.
    data = pickle.PickleBuffer(array.reshape(-1, order=order).view("u1"))
    return type(array), (array.shape, _compact_dtype(array.dtype), data, 0, None, order)


def _reduce_tensor(tensor: Any) -> Any:
    """Reduce a tensor to a NumPy array, since torch pickles slowly, and pickles the whole storage of a view."""
    if vars(tensor):
        return NotImplemented  # an array would lose the attributes that the user has set
    try:
        return _tensor_from_array, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # it is on a device, is sparse, has a gradient, or has a type that NumPy lacks
        return NotImplemented


@portable
def _tensor_from_array(array: Any) -> Any:
    torch = sys.modules.get("torch") or __import__("torch")
    return torch.from_numpy(array)
