"""Digests of values and functions that are equal in every process, and differ when the results might."""

import collections
import contextlib
import copyreg
import enum
import functools
import gc
import mmap
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from asyncpipe._codec import arrays, codec, scalars
from asyncpipe._fingerprint import bytecode, reach
from asyncpipe._fingerprint.stable_names import stable

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN = frozenset({list, tuple, dict})
# What these modules make is a handle on the running process, with no content that decides a result.
_RUNTIME = {
    *("asyncio", "concurrent", "contextvars", "io", "multiprocessing", "os", "queue", "random", "selectors"),
    *("socket", "sqlite3", "ssl", "subprocess", "tempfile", "thread", "threading", "tqdm", "unittest", "weakref"),
}
_HOLDERS = {"argparse", "builtins", "collections", "types"}  # their objects hold the user's data and none of their own
_CLASS_NOISE = re.compile(r"_abc_impl|_(value2member_map|member_map|hashable_values)_|__\w+__")
_MEMO = re.compile(r"cache$|^_ufunc$")  # what a library's object fills as it is used
_VIEWS: dict[type, Callable[[Any], Any]] = {  # what pickle's protocol does not open
    types.MappingProxyType: dict,
    memoryview: np.asarray,
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), list),
}
_CHUNK_BYTES = 1 << 22


class Fingerprint(NamedTuple):
    """The digest of a value, and digests of some of its pieces under names that a person would know."""

    digest: bytes
    details: dict[str, bytes]


def fingerprints(
    values: Iterable[Any], stand_in: Callable[[Any], Any] = lambda value: None, scratch: reach.Scratch | None = None
) -> list[Fingerprint]:
    """One for each value. Whatever a function among them changes when it is called is left out, and put in `scratch`.

    `stand_in` is asked about each object met, and may give a value that counts in its place.

    >>> log = []
    >>> def logged(x):
    ...     log.append(x)
    >>> before = fingerprints([logged])
    >>> logged(1)
    >>> fingerprints([logged]) == before
    True
    """
    values = list(values)
    scratch = scratch or reach.Scratch()
    for value in values:
        Walk(scratch, stand_in, surveying=True).start(value)
    return [Walk(scratch, stand_in, surveying=False).start(value) for value in values]


def _hash(kind: str, *pieces: bytes) -> bytes:
    return xxhash.xxh3_128_digest(b"".join([kind.encode(errors="surrogatepass"), b"\0", *pieces]))


def _name(thing: Any) -> str:
    if ours := stable(thing):
        return ours.name
    module = str(getattr(thing, "__module__", "")).replace("__mp_main__", "__main__")
    return f"{module}.{getattr(thing, '__qualname__', None) or getattr(thing, '__name__', '')}"


class Walk:
    """One visit to a value and all that it refers to. It calls none of the functions that it meets."""

    def __init__(self, scratch: reach.Scratch, stand_in: Callable[[Any], Any], surveying: bool) -> None:
        self._scratch = scratch
        self._stand_in = stand_in
        self._surveying = surveying  # only looking for functions, so bulk data is passed over
        self._changing = {*scratch.objects, *(owner for owner, _ in scratch.slots)}
        self._memo: dict[Any, tuple[bytes, bool, Any]] = {}  # holds each value, so that its id is not reused
        self._details: dict[str, bytes] = {}
        self._met_handle = False
        self._in_class = False
        self._reads_iterators = False  # where an iterator stands matters for a source, and not for a counter

    def start(self, value: Any) -> Fingerprint:
        self._reads_iterators = reach.is_iterator(value)
        target = reach.unwrap(value, {})[0]
        # As a partial, a callable object counts for what its call reads, and not for all that it holds.
        digest = self._digest(functools.partial(value) if target is not value else value)
        if isinstance(target, types.FunctionType) and not reach.is_own(target):
            digest = _hash("installed", digest, _module_digest(target))
        return Fingerprint(digest, self._details)

    def _digest(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return _hash(type(value).__name__, _atom(value))
        if id(value) in self._scratch.objects:
            return _hash("changing")
        key = (id(value.__func__), id(value.__self__)) if type(value) is types.MethodType else id(value)
        if key not in self._memo:
            self._memo[key] = _hash("cycle"), False, value
            outer, self._met_handle = self._met_handle, False
            try:
                self._memo[key] = self._compute(value), self._met_handle, value
            finally:
                self._met_handle = outer
        digest, met_handle, _ = self._memo[key]
        self._met_handle |= met_handle
        return digest

    def _all(self, kind: str, values: Iterable[Any]) -> bytes:
        return _hash(kind, *map(self._digest, values))

    def _compute(self, value: Any) -> bytes:
        cls = type(value)
        if cls in _PLAIN:
            return self._container(value)
        if isinstance(value, set | frozenset):
            return _hash(cls.__name__, *sorted(map(self._digest, value)))
        if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._array(value)
        if cls in scalars.TYPES and not hasattr(value, "tzinfo"):
            return _hash("scalar", codec.encode(value))
        if cls is types.CodeType:
            return self._all("code", bytecode.logic(value))
        if cls is types.ModuleType:
            return _hash("module", value.__name__.encode())
        if self._surveying and not self._in_class:
            self._scratch.add_use(value)
        if isinstance(value, type):
            return self._class(value)
        if cls is types.GeneratorType or cls is types.AsyncGeneratorType:
            return self._generator(value)
        if cls in (types.FunctionType, types.MethodType, functools.partial):
            target, given = reach.unwrap(value, {})
            if isinstance(target, types.FunctionType):
                digest = self._function(target, given)
                self._met_handle = False
                return digest
            if target is not value:
                return self._all("call", [target, dict(given)])
        return self._object(value)

    def _container(self, value: Any) -> bytes:
        if self._is_plain(value):
            digest = xxhash.xxh3_128(type(value).__name__.encode())
            if not self._surveying:
                for items in (list(value), list(value.values())) if type(value) is dict else (value,):
                    for start in range(0, len(items), 256):
                        digest.update(codec.encode(items[start : start + 256]))
            return digest.digest()
        if type(value) is dict:
            return self._members(value, "item", value)
        return self._all(type(value).__name__, value)

    def _is_plain(self, value: Any) -> bool:
        level = [value]
        for depth in range(16):
            kinds = set(map(type, level)) - _ATOMS
            if not kinds or kinds - _PLAIN or not self._changing.isdisjoint(map(id, level) if self._changing else ()):
                return not kinds
            if depth > 1:  # a cycle must not multiply
                level = list(dict(zip(map(id, level), level, strict=True)).values())
            level = gc.get_referents(*level)
        return False

    def _members(self, owner: Any, kind: str, members: Mapping[Any, Any]) -> bytes:
        kept = [pair for pair in members.items() if reach.slot(owner, (kind, pair[0])) not in self._scratch.slots]
        return self._all(kind, (piece for pair in kept for piece in pair))

    def _array(self, value: Any) -> bytes:
        array = np.asarray(value)
        head = f"{isinstance(value, np.generic)} {array.dtype} {array.shape}"
        if array.dtype.names:  # field by field, because the padding between them is arbitrary
            return self._all(head, [array[name] for name in array.dtype.names])
        if array.dtype.hasobject:
            return self._all(head, [array.ravel().tolist()])
        if self._surveying:
            return b""
        if isinstance(value, np.memmap) and value.mode == "r" and value.filename:
            whole: Any = value
            while not isinstance(whole.base, mmap.mmap | None):
                whole = whole.base
            with contextlib.suppress(OSError):
                status = os.stat(value.filename)
                start = value.offset + value.ctypes.data - whole.ctypes.data
                return self._all(head, [str(value.filename), status.st_size, status.st_mtime_ns, start, value.strides])
        if array.dtype.char in "gG":  # an extended float has arbitrary padding too
            return self._all(head, [np.array2string(array, threshold=sys.maxsize, floatmode="unique")])
        digest = xxhash.xxh3_128(head.encode())
        rows = np.atleast_1d(array)
        step = max(1, _CHUNK_BYTES * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), step):
            digest.update(arrays.raw(rows[start : start + step]))
        return digest.digest()

    def _function(self, function: types.FunctionType, given: reach.Given) -> bytes:
        if not reach.is_own(function):
            # A decorator or a factory of a library may hold the user's function or settings.
            code = function.__code__
            cells = [reach.follow(function, {}, (("local", name),)).value for name in code.co_freevars]
            held = [cell for cell in cells if cell is not reach.MISSING and type(cell) not in (list, dict, set)]
            return self._all(_name(function), [held, vars(function).get("__wrapped__"), dict(given)])
        self._scratch.meet(function, given)
        title = reach.title(function)
        pieces = [self._detail(f"the code of {title}", function.__code__)]
        known = reach.bind(function, given)
        uses = bytecode.uses(function.__code__)
        for path in uses.reads:
            place = reach.follow(function, known, path)
            if self._scratch.holds(place) or self._ends_in_scratch(place):
                continue
            if place.value is not reach.MISSING:
                pieces.append(
                    self._detail(f"{bytecode.spelled(path[: len(path) - len(place.rest)])} in {title}", place.value)
                )
        pieces.append(self._digest(sorted(map(str, given))))
        pieces.append(self._detail(f"an argument of {title}", reach.unnamed(function, given)))
        return _hash("function", *pieces)

    def _generator(self, value: Any) -> bytes:
        prefix = "gi" if type(value) is types.GeneratorType else "ag"
        code, frame = getattr(value, f"{prefix}_code"), getattr(value, f"{prefix}_frame")
        if frame is None or not self._reads_iterators:
            return self._digest(code)
        variables = dict(frame.f_locals)
        cells = tuple(types.CellType(variables.pop(name, None)) for name in code.co_freevars)
        return self._digest(functools.partial(types.FunctionType(code, frame.f_globals, closure=cells), **variables))

    def _ends_in_scratch(self, place: reach.Place) -> bool:
        # An attribute or item that the function will make, and has not made yet.
        return bool(place.rest) and reach.slot(place.value, place.rest[0]) in self._scratch.slots

    def _detail(self, label: str, value: Any) -> bytes:
        digest = self._digest(value)
        if not (isinstance(value, types.FunctionType | types.MethodType) and reach.is_own(reach.unwrap(value, {})[0])):
            self._details[label] = _hash("detail", self._details.get(label, b""), digest)
        return digest

    def _class(self, cls: type) -> bytes:
        if not reach.is_own(cls):
            return _hash(_name(cls))
        members = {}
        for name, member in vars(cls).items():
            if isinstance(member, staticmethod | classmethod | property | functools.cached_property):
                member = getattr(member, "__func__", None) or getattr(member, "fget", None) or vars(member).get("func")
            if isinstance(member, types.FunctionType):
                if not member.__code__.co_filename.startswith("<string>") or not _CLASS_NOISE.fullmatch(name):
                    members[name] = member
            elif not _CLASS_NOISE.fullmatch(name) and not hasattr(type(member), "__get__"):
                members[name] = member
        fields = [(field.name, field.default, field.default_factory) for field in _dataclass_fields(cls)]
        # Few of a class's methods are ever called by the pipeline, so what they assign still counts.
        outer, self._in_class = self._in_class, True
        try:
            pieces = (
                self._members(cls, "attr", members),
                self._digest([cls.__bases__, fields, vars(cls).get("_fields")]),
            )
        finally:
            self._in_class = outer
        self._met_handle = False
        return _hash(cls.__qualname__, *pieces)

    def _object(self, value: Any) -> bytes:
        cls = type(value)
        own, package = reach.is_own(cls), str(cls.__module__).partition(".")[0].lstrip("_")
        if (other := self._stand_in(value)) is not None:
            return self._digest(other)
        if isinstance(value, enum.Enum):
            return self._all("member", [cls, value.value])
        if package == "logging":
            return _hash(_name(cls))
        if package == "numpy" and cls.__name__ == "Generator":  # its state moves on; a seed that someone chose does not
            seed = getattr(value.bit_generator.seed_seq, "entropy", None)
            return self._all("generator", [None if isinstance(seed, int) and seed >> 64 else seed])
        if "torch.Tensor" in map(_name, cls.__mro__):
            with contextlib.suppress(TypeError, RuntimeError):
                data = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
                return self._all(f"tensor {value.dtype} {tuple(value.shape)}", [data])
        if cls in _VIEWS:
            return self._all(cls.__name__, [_VIEWS[cls](value)])
        if isinstance(value, collections.defaultdict) and isinstance(value.default_factory, type):
            # Looking a key up adds it, with an empty value.
            filled = {k: v for k, v in value.items() if type(v) is not value.default_factory or v}
            return self._all("defaultdict", [value.default_factory, filled])
        moving = reach.is_iterator(value) and not (self._reads_iterators and package == "builtins")
        if own or not (package in _RUNTIME or moving or cls.__name__ == "RandomState"):
            digest = self._state(value, own)
            if digest is not None and (own or package in _HOLDERS or not self._met_handle):
                self._met_handle &= not own
                return digest
        # A library's object around a lock or a connection, such as a client: only its public text is steady.
        self._met_handle = True
        public = {} if package in _RUNTIME else getattr(value, "__dict__", {})
        return self._all(_name(cls), [{k: v for k, v in public.items() if type(v) is str and not k.startswith("_")}])

    def _state(self, value: Any, own: bool) -> bytes | None:
        cls = type(value)
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        if wrapped is not None and not own:  # `lru_cache` and the like
            return self._all(_name(cls), [wrapped])
        try:
            reducer = copyreg.dispatch_table.get(cls)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return _hash(f"{getattr(value, '__module__', '')}.{reduced}")
            make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
            rest = [make, arguments, list(items or ()), list(pairs or ())]
        except Exception:
            if not own:
                return None
            state, rest = getattr(value, "__dict__", None), []
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict and type(state[0]) in (dict, type(None)):
            state = {**(state[0] or {}), **state[1]}  # attributes and slots
        try:
            if type(state) is not dict and state is not None:
                return self._all("object", [cls, rest, state])
            lazy = functools.cached_property
            members = {k: v for k, v in (state or {}).items() if not isinstance(getattr(cls, str(k), None), lazy)}
            if not own:
                members = {k: v for k, v in members.items() if not (isinstance(v, dict) and _MEMO.search(str(k)))}
            return _hash("object", self._digest(cls), self._digest(rest), self._members(value, "attr", members))
        except RecursionError:
            if own:
                raise
            return None


def _dataclass_fields(cls: type) -> Iterable[Any]:
    fields: dict[str, Any] = vars(cls).get("__dataclass_fields__", {})
    return fields.values()


def _atom(value: Any) -> bytes:
    if type(value) is bytes:
        return value
    return (hex(value) if type(value) is int else str(value)).encode(errors="surrogatepass")


def _module_digest(function: types.FunctionType) -> bytes:
    """An installed module's variables are full of registries and caches, so its file speaks for them."""
    if ours := stable(function):
        return ours.module_digest
    try:
        with open(function.__globals__["__file__"], "rb") as file:
            return xxhash.xxh3_128_digest(file.read())
    except (KeyError, OSError, TypeError):
        return b""
