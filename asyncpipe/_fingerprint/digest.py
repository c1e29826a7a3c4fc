"""Digests of values and functions that are equal in every process, and differ when the results might.

Every string that is passed to `_hash` or `_digest_all` here, and the order of the pieces, is part of the cache's stored
format.
"""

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
from asyncpipe._fingerprint.bytecode import StepKind, accesses_of, format_path
from asyncpipe._fingerprint.instructions import normalized_code
from asyncpipe._fingerprint.mutations import Mutations
from asyncpipe._fingerprint.resolve import (
    MISSING,
    Arguments,
    BoundFunction,
    cell_value,
    innermost_callable,
    is_iterator,
    is_user_code,
    unwrap,
)
from asyncpipe._fingerprint.stable_names import HasIdentityState, stable_name

# Given an object, it returns a value to hash instead, or None to hash the object itself.
Substitute = Callable[[Any], Any]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_CONTAINERS = frozenset({list, tuple, dict})
# Objects of these packages are *handles*: locks, files, connections and the like, whose state decides no result.
_HANDLE_PACKAGES = {
    *("asyncio", "concurrent", "contextvars", "io", "multiprocessing", "os", "queue", "random", "selectors"),
    *("socket", "sqlite3", "ssl", "subprocess", "tempfile", "thread", "threading", "tqdm", "unittest", "weakref"),
}
# Objects of these packages hold the user's data and none of their own, so a handle inside does not discredit the rest.
_CONTAINER_PACKAGES = {"argparse", "builtins", "collections", "types"}
_GENERATED_MEMBER = re.compile(r"_abc_impl|_(value2member_map|member_map|hashable_values)_|__\w+__")
_LIBRARY_CACHE_NAME = re.compile(r"cache$|^_ufunc$")  # A library's object fills such a dict as it is used.
# These cannot be pickled, so each is converted to something that can be hashed.
_VIEWS: dict[type, Callable[[Any], Any]] = {
    types.MappingProxyType: dict,
    memoryview: np.asarray,
    type({}.keys()): list,
    type({}.values()): list,
    type({}.items()): list,
}
# Large data is hashed in pieces, so that it is not copied whole and the GIL is not held for long.
_ARRAY_CHUNK_BYTES = 1 << 22
_CONTAINER_CHUNK_ITEMS = 256  # Each chunk is encoded with a header, so this number is part of the stored format.
_MAX_PLAIN_DEPTH = 16  # Deeper data may hold a cycle, and is hashed item by item. This is part of the format too.


class Fingerprint(NamedTuple):
    """The immutable digest of a value, with digests of its pieces, so that a warning can say which one changed."""

    digest: bytes
    details: dict[str, bytes]  # By labels such as "the code of decode" and "config.size in decode".


def fingerprints(
    values: Iterable[Any], substitute: Substitute = lambda value: None, mutations: Mutations | None = None
) -> list[Fingerprint]:
    """One fingerprint for each value. This blocks for as long as hashing the data takes.

    Whatever any function among the values changes when it runs is left out of them all, and is added to `mutations`.
    """
    values = list(values)
    if mutations is None:
        mutations = Mutations()
    for value in values:
        Hasher(mutations, substitute, Mode.SURVEY).fingerprint(value)
    return [Hasher(mutations, substitute, Mode.HASH).fingerprint(value) for value in values]


def _hash(tag: str, *pieces: bytes) -> bytes:
    return xxhash.xxh3_128_digest(b"".join([tag.encode(errors="surrogatepass"), b"\0", *pieces]))


_CYCLE_DIGEST = _hash("cycle")
_MUTATED_DIGEST = _hash("changing")


class Mode(enum.Enum):
    """Why a `Hasher` walks a value. Only HASH reads bulk data, so the digests of the other modes mean nothing."""

    SURVEY = enum.auto()  # To record in `Mutations` what the functions in the value change.
    SEARCH = enum.auto()  # To let a subclass see each object.
    HASH = enum.auto()


class _Visit:
    """What one `Hasher` knows of an object that it has met. While it is inside the object, the digest marks a cycle."""

    __slots__ = ("digest", "has_handle", "value")

    def __init__(self, value: Any) -> None:
        self.value = value  # Holding it keeps its id from being reused.
        self.digest = _CYCLE_DIGEST
        self.has_handle = False


class Hasher:
    """One walk through a value and all that it refers to, on the thread that made it.

    It visits each object once, and calls none of the functions that it meets. It does use pickle's protocol to open
    objects. Subclasses may override the `digest` methods that have no underscore.
    """

    def __init__(self, mutations: Mutations, substitute: Substitute, mode: Mode) -> None:
        self._mutations = mutations
        self._substitute = substitute
        self._mode = mode
        self._changing_ids = mutations.changing_ids()
        self._visits: dict[Any, _Visit] = {}
        self._details: dict[str, bytes] = {}
        # Whether a handle was found in the object being hashed. It does not pass the user's functions or objects.
        self._found_handle = False
        self._inside_class = False
        # An iterator's position matters if the whole value is a source, and not if it is a counter in a function.
        self._root_is_iterator = False

    def fingerprint(self, value: Any) -> Fingerprint:
        self._root_is_iterator = is_iterator(value)
        target = innermost_callable(value)
        # Wrapped in a partial, a callable object counts for what its call reads, and not for all that it holds.
        digest = self.digest(value if target is value else functools.partial(value))
        if isinstance(target, types.FunctionType) and not is_user_code(target):
            digest = _hash("installed", digest, _module_digest(target))
        return Fingerprint(digest, self._details)

    def digest(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return _hash(type(value).__name__, _atom_bytes(value))
        if id(value) in self._mutations.containers:
            return _MUTATED_DIGEST
        # Each look-up of a method makes a new object, so a method is identified by its two parts.
        key = (id(value.__func__), id(value.__self__)) if type(value) is types.MethodType else id(value)
        visit = self._visits.get(key)
        if visit is None:
            visit = _Visit(value)
            self._visits[key] = visit
            found_before = self._found_handle
            self._found_handle = False
            try:
                visit.digest = self._digest_by_type(value)
                visit.has_handle = self._found_handle
            finally:
                self._found_handle = found_before
        self._found_handle |= visit.has_handle
        return visit.digest

    def digest_members(self, owner: Any, kind: StepKind, members: Mapping[Any, Any]) -> bytes:
        """The digest of the attributes or items of `owner`, without those that functions assign."""
        pairs = self._mutations.unassigned_members(owner, kind, members)
        return self._digest_all(kind, (piece for pair in pairs for piece in pair))

    def digest_function(self, function: types.FunctionType, arguments: Arguments) -> bytes:
        """The user's function is its code and what that reads. An installed one is its name and what it holds."""
        if sys.version_info >= (3, 14) and function.__code__.co_name == "__annotate__":
            return _hash("annotations")  # Its closure may hold a class's namespace, with the class's line number.
        if not is_user_code(function):
            # A library's decorator or factory may hold the user's function or settings. Its containers are caches.
            cells = map(cell_value, function.__closure__ or ())
            held = [cell for cell in cells if cell is not MISSING and type(cell) not in (list, dict, set)]
            wrapped = vars(function).get("__wrapped__")
            return self._digest_all(_qualified_name(function), [held, wrapped, dict(arguments)])
        bound = BoundFunction(function, arguments)
        self._mutations.add_function(bound)
        pieces = [self._digest_detail(f"the code of {bound.name}", function.__code__)]
        for path in accesses_of(function.__code__).reads:
            resolved = bound.resolve(path)
            if resolved.value is MISSING or self._mutations.affects(resolved) or self._mutations.will_create(resolved):
                continue
            reached = path[: len(path) - len(resolved.remaining)]
            pieces.append(self._digest_detail(f"{format_path(reached)} in {bound.name}", resolved.value))
        pieces.append(self.digest(sorted(map(str, arguments))))
        pieces.append(self._digest_detail(f"an argument of {bound.name}", bound.unnamed_arguments()))
        return _hash("function", *pieces)

    def digest_class(self, cls: type) -> bytes:
        """The user's class is its members, bases and fields. An installed one is its name."""
        if not is_user_code(cls):
            return _hash(_qualified_name(cls))
        dataclass_fields = vars(cls).get("__dataclass_fields__", {}).values()
        fields = [(field.name, field.default, field.default_factory) for field in dataclass_fields]
        # The pipeline calls few of a class's methods, so they are not surveyed, and what they assign still counts.
        was_inside = self._inside_class
        self._inside_class = True
        try:
            members = self.digest_members(cls, StepKind.ATTRIBUTE, _written_members(cls))
            layout = self.digest([cls.__bases__, fields, vars(cls).get("_fields")])
        finally:
            self._inside_class = was_inside
        self._found_handle = False
        return _hash(cls.__qualname__, members, layout)

    def _digest_all(self, tag: str, values: Iterable[Any]) -> bytes:
        return _hash(tag, *map(self.digest, values))

    def _digest_detail(self, label: str, value: Any) -> bytes:
        """The digest of `value`, also recorded under `label`. The user's functions record details of their own."""
        digest = self.digest(value)
        is_function = isinstance(value, types.FunctionType | types.MethodType)
        if not (is_function and is_user_code(innermost_callable(value))):
            self._details[label] = _hash("detail", self._details.get(label, b""), digest)
        return digest

    def _digest_by_type(self, value: Any) -> bytes:
        cls = type(value)
        if cls in _PLAIN_CONTAINERS:
            return self._digest_container(value)
        if isinstance(value, set | frozenset):
            return _hash(cls.__name__, *sorted(map(self.digest, value)))
        if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._digest_array(value)
        if cls in scalars.TYPES and not hasattr(value, "tzinfo"):  # The codec refuses some time zones.
            return _hash("scalar", codec.encode(value))
        if cls is types.CodeType:
            return self._digest_all("code", normalized_code(value))
        if cls is types.ModuleType:
            return _hash("module", value.__name__.encode())

        if self._mode is Mode.SURVEY and not self._inside_class:
            self._mutations.survey(value)
        if isinstance(value, type):
            return self.digest_class(value)
        if cls is types.GeneratorType:
            return self._digest_generator(value.gi_code, value.gi_frame)
        if cls is types.AsyncGeneratorType:
            return self._digest_generator(value.ag_code, value.ag_frame)
        if cls in (types.FunctionType, types.MethodType, functools.partial):
            target, arguments = unwrap(value, {})
            if isinstance(target, types.FunctionType):
                digest = self.digest_function(target, arguments)
                self._found_handle = False
                return digest
            if target is not value:
                return self._digest_all("call", [target, dict(arguments)])
        return self._digest_object(value)

    def _digest_container(self, container: Any) -> bytes:
        cls = type(container)
        if not self._is_plain_data(container):
            if cls is dict:
                return self.digest_members(container, StepKind.ITEM, container)
            return self._digest_all(cls.__name__, container)
        # The codec packs plain data in C, which is far quicker than a digest for each item.
        hasher = xxhash.xxh3_128(cls.__name__.encode())
        if self._mode is Mode.HASH:
            sequences = [list(container), list(container.values())] if cls is dict else [container]
            for items in sequences:
                for start in range(0, len(items), _CONTAINER_CHUNK_ITEMS):
                    hasher.update(codec.encode(items[start : start + _CONTAINER_CHUNK_ITEMS]))
        return hasher.digest()

    def _is_plain_data(self, container: Any) -> bool:
        """Whether it holds only atoms, lists, tuples and dicts, and no function changes any of them."""
        level = [container]
        for depth in range(_MAX_PLAIN_DEPTH):  # Going level by level keeps the loops in C.
            classes = set(map(type, level)) - _ATOMS
            if not classes:
                return True
            if classes - _PLAIN_CONTAINERS:
                return False
            if self._changing_ids and not self._changing_ids.isdisjoint(map(id, level)):
                return False
            if depth > 1:  # Without dropping duplicates, a cycle would multiply the size of each level.
                level = list(dict(zip(map(id, level), level, strict=True)).values())
            level = gc.get_referents(*level)
        return False

    def _digest_array(self, value: Any) -> bytes:
        array = np.asarray(value)
        tag = f"{isinstance(value, np.generic)} {array.dtype} {array.shape}"
        if array.dtype.names:  # The padding between fields holds arbitrary bytes, so go field by field.
            return self._digest_all(tag, [array[name] for name in array.dtype.names])
        if array.dtype.hasobject:
            return self._digest_all(tag, [array.ravel().tolist()])
        if self._mode is not Mode.HASH:
            return b""
        if (file_facts := _mapped_file_facts(value)) is not None:
            return self._digest_all(tag, file_facts)
        if array.dtype.char in "gG":  # A long double has padding too, so hash it as text.
            return self._digest_all(tag, [np.array2string(array, threshold=sys.maxsize, floatmode="unique")])
        hasher = xxhash.xxh3_128(tag.encode())
        rows = np.atleast_1d(array)
        chunk_rows = max(1, _ARRAY_CHUNK_BYTES * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), chunk_rows):
            hasher.update(arrays.raw_bytes(rows[start : start + chunk_rows]))
        return hasher.digest()

    def _digest_generator(self, code: types.CodeType, frame: types.FrameType | None) -> bytes:
        """A generator that is a source counts as its function, called with its current local variables."""
        if frame is None or not self._root_is_iterator:
            return self.digest(code)
        variables = dict(frame.f_locals)
        cells = tuple(types.CellType(variables.pop(name, None)) for name in code.co_freevars)
        function = types.FunctionType(code, frame.f_globals, closure=cells)
        return self.digest(functools.partial(function, **variables))

    def _digest_object(self, value: Any) -> bytes:
        cls = type(value)
        package = str(cls.__module__).partition(".")[0].lstrip("_")  # `_io` and `_thread` count as `io` and `thread`.
        if (substitute := self._substitute(value)) is not None:
            return self.digest(substitute)
        if isinstance(value, enum.Enum):
            return self._digest_all("member", [cls, value.value])
        if package == "logging":
            return _hash(_qualified_name(cls))
        if package == "numpy" and cls.__name__ == "Generator":  # Its state moves on with each draw; its seed does not.
            return self._digest_all("generator", [_chosen_seed(value)])
        if "torch.Tensor" in map(_qualified_name, cls.__mro__):
            with contextlib.suppress(TypeError, RuntimeError):  # A sparse or a meta tensor has no plain bytes.
                data = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
                return self._digest_all(f"tensor {value.dtype} {tuple(value.shape)}", [data])
        if cls in _VIEWS:
            return self._digest_all(cls.__name__, [_VIEWS[cls](value)])
        if isinstance(value, collections.defaultdict) and isinstance(value.default_factory, type):
            # Merely looking a key up adds it with an empty value, so empty values do not count.
            filled = {key: item for key, item in value.items() if type(item) is not value.default_factory or item}
            return self._digest_all("defaultdict", [value.default_factory, filled])

        if is_user_code(cls):
            digest = self._digest_pickled_state(value, is_user_class=True)
            assert digest is not None
            self._found_handle = False
            return digest
        if not self._is_handle(value, package):
            digest = self._digest_pickled_state(value, is_user_class=False)
            if digest is not None and (package in _CONTAINER_PACKAGES or not self._found_handle):
                return digest
        # It is a handle, or a library's object around one, such as a client. Only its public strings are steady.
        self._found_handle = True
        attributes = {} if package in _HANDLE_PACKAGES else getattr(value, "__dict__", {})
        strings = {name: text for name, text in attributes.items() if type(text) is str and not name.startswith("_")}
        return self._digest_all(_qualified_name(cls), [strings])

    def _is_handle(self, value: Any, package: str) -> bool:
        """Whether a library's object has a state that moves on as the program runs, and so must not be hashed."""
        if package in _HANDLE_PACKAGES or type(value).__name__ == "RandomState":
            return True
        return is_iterator(value) and not (self._root_is_iterator and package == "builtins")

    def _digest_pickled_state(self, value: Any, *, is_user_class: bool) -> bytes | None:
        """The digest of what pickle would store. None if the class is a library's, not the user's, and that fails."""
        cls = type(value)
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        if wrapped is not None and not is_user_class:  # It is a decorator's object, such as that of `lru_cache`.
            return self._digest_all(_qualified_name(cls), [wrapped])
        try:
            reducer = copyreg.dispatch_table.get(cls)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str):  # It is a global, which pickle stores by name.
                return _hash(f"{getattr(value, '__module__', '')}.{reduced}")
            constructor, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
            construction = [constructor, arguments, list(list_items or ()), list(dict_items or ())]
        except Exception:
            if not is_user_class:
                return None
            state = getattr(value, "__dict__", None)
            construction = []
        state = value._identity_state() if isinstance(value, HasIdentityState) else _with_slots_merged(state)
        try:
            if state is not None and type(state) is not dict:
                return self._digest_all("object", [cls, construction, state])
            attributes = _without_caches(cls, state or {}, is_user_class=is_user_class)
            return _hash(
                "object",
                self.digest(cls),
                self.digest(construction),
                self.digest_members(value, StepKind.ATTRIBUTE, attributes),
            )
        except RecursionError:
            if is_user_class:
                raise
            return None


def _atom_bytes(value: Any) -> bytes:
    if type(value) is bytes:
        return value
    text = hex(value) if type(value) is int else str(value)  # `str` refuses an int of over 4,300 digits.
    return text.encode(errors="surrogatepass")


def _qualified_name(thing: Any) -> str:
    """The name of a function or class with its module, the same in the main process and in a spawned one."""
    if ours := stable_name(thing):
        return ours.name
    module = str(getattr(thing, "__module__", "")).replace("__mp_main__", "__main__")
    name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", "")
    return f"{module}.{name}"


def _module_digest(function: types.FunctionType) -> bytes:
    """The digest of an installed function's file. Its module's variables would not do: they are full of caches."""
    if ours := stable_name(function):
        return ours.module_digest
    try:
        with open(function.__globals__["__file__"], "rb") as file:
            return xxhash.xxh3_128_digest(file.read())
    except (KeyError, OSError, TypeError):
        return b""


def _written_members(cls: type) -> dict[str, Any]:
    """The methods and constants in a class's source, without what Python, `enum` or `dataclass` has generated."""
    members = {}
    for name, member in vars(cls).items():
        if name == "__annotate_func__":  # From Python 3.14 on, this evaluates the annotations, which do not count.
            continue
        if isinstance(member, staticmethod | classmethod | property | functools.cached_property):
            member = getattr(member, "__func__", None) or getattr(member, "fget", None) or vars(member).get("func")
        has_generated_name = _GENERATED_MEMBER.fullmatch(name)
        if isinstance(member, types.FunctionType):
            if not (has_generated_name and member.__code__.co_filename.startswith("<string>")):
                members[name] = member
        elif not has_generated_name and not hasattr(type(member), "__get__"):
            members[name] = member
    return members


def _mapped_file_facts(array: Any) -> list[Any] | None:
    """What identifies a view of a read-only mapped file, which may be too large to read. None for any other array."""
    if not (isinstance(array, np.memmap) and array.mode == "r" and array.filename):
        return None
    whole: Any = array
    while not isinstance(whole.base, mmap.mmap | None):
        whole = whole.base
    try:
        status = os.stat(array.filename)
    except OSError:
        return None
    start = array.offset + array.ctypes.data - whole.ctypes.data
    return [str(array.filename), status.st_size, status.st_mtime_ns, start, array.strides]


def _chosen_seed(generator: Any) -> Any:
    """A NumPy generator's seed, or None if it had none: NumPy then draws 128 bits, and people choose fewer than 64."""
    seed = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return None if isinstance(seed, int) and seed >> 64 else seed


def _with_slots_merged(state: Any) -> Any:
    """Pickle's state of an object with `__slots__` is a pair of its `__dict__` and its slots. Make that one dict."""
    if type(state) is tuple and len(state) == 2:
        attributes, slots = state
        if type(slots) is dict and (attributes is None or type(attributes) is dict):
            return {**(attributes or {}), **slots}
    return state


def _without_caches(cls: type, attributes: dict[Any, Any], *, is_user_class: bool) -> dict[Any, Any]:
    """The attributes without cached properties and, in a library's object, without dicts that are named like caches."""
    kept = {}
    for name, value in attributes.items():
        if isinstance(getattr(cls, str(name), None), functools.cached_property):
            continue
        if not is_user_class and isinstance(value, dict) and _LIBRARY_CACHE_NAME.search(str(name)):
            continue
        kept[name] = value
    return kept
