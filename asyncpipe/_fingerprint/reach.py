"""From the paths in a function's bytecode to the live objects they stand for, without running the user's code."""

import functools
import inspect
import os
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from asyncpipe._fingerprint import bytecode
from asyncpipe._fingerprint.bytecode import Path, Step

MISSING: Any = object()
Given = Mapping[int | str, Any]  # arguments that are known before the call, by position or by name

_CONTAINERS = (list, dict, set, deque, bytearray)
_MUTATORS = {*bytecode.WRITERS, "setdefault", "pop", "popleft", "popitem"}
_BIRTH = ("__init__", "__post_init__")
_PROTOCOLS = (
    *("__getitem__", "__len__", "__iter__", "__next__", "__aiter__", "__anext__"),
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "forward"),  # torch calls `forward`
)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.path.dirname(__file__))]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_own(thing: Any) -> bool:
    """Whether a function, class or module is the user's work in progress, and not installed."""
    if isinstance(thing, types.FunctionType):
        space = thing.__globals__
    else:
        module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(str(thing.__module__))
        space = {} if module is None else object.__getattribute__(module, "__dict__")
        if isinstance(thing, type) and thing.__flags__ & 1 << 8:  # an immutable type is written in C
            return False
    file = space.get("__file__")
    if space.get("__name__") == "__main__":
        return True
    if isinstance(file, str):
        return not file.startswith(_library_folders())
    return str(space.get("__name__")).partition(".")[0] not in sys.stdlib_module_names


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") or hasattr(type(value), "__anext__")


class Place(NamedTuple):
    """Where a path ended."""

    value: Any
    slots: list[tuple[int, Step]]  # each step taken, with the id of what it was taken from
    rest: Path  # the steps that could not be taken without running code


def bind(function: types.FunctionType, given: Given) -> dict[str, Any]:
    """The parameters of `function` whose values are known: its defaults, and what is `given`."""
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[: code.co_argcount]
    known = dict(zip(reversed(names), reversed(defaults), strict=False)) | (function.__kwdefaults__ or {})
    for key, value in given.items():
        if isinstance(key, str) or key < len(names):
            known[key if isinstance(key, str) else names[key]] = value
    return known


def unnamed(function: types.FunctionType, given: Given) -> dict[int | str, Any]:
    """The arguments that `super()`, `*args` and `**kwargs` take without naming them."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    named = () if "__class__" in code.co_freevars else {*names, *range(code.co_argcount)}
    return {key: value for key, value in given.items() if key not in named}


def title(function: types.FunctionType) -> str:
    """The function's name, for a message."""
    return function.__qualname__.rpartition("<locals>.")[2]


def follow(function: types.FunctionType, known: dict[str, Any], path: Path) -> Place:
    """Go along `path` as far as plain attributes and items lead. The value is MISSING if even the start is unknown."""
    (scope, name), *_ = path
    free = function.__code__.co_freevars
    if scope == "global":
        value, slots = function.__globals__.get(name, MISSING), [(id(function.__globals__), ("attr", name))]
    elif name in free and function.__closure__:
        cell = function.__closure__[free.index(name)]
        slots = [(id(cell), ("attr", ""))]
        try:
            value = cell.cell_contents
        except ValueError:
            value = MISSING
    else:
        value, slots = known.get(name, MISSING), []
    for taken, step in enumerate(path[1:], 1):
        inner = MISSING if value is MISSING else _step(value, step)
        if inner is MISSING:
            return Place(value, slots, path[taken:])
        slots.append(slot(value, step))
        if isinstance(inner, _Getter):
            return Place(inner.method, slots, path[taken:])
        value = inner
    return Place(value, slots, ())


def slot(owner: Any, step: Step) -> tuple[int, Step]:
    """The key of one attribute or item of `owner`. A module's attribute is the same slot as its global variable."""
    return id(vars(owner) if isinstance(owner, types.ModuleType) else owner), step


class _Getter(NamedTuple):
    method: types.MethodType  # stands for the property's value, which only running it would give


def _step(owner: Any, step: Step) -> Any:
    kind, key = step
    if kind == "item" and type(owner) in (dict, list, tuple):
        try:
            return owner[key]
        except (LookupError, TypeError):
            return MISSING
    if kind != "attr":
        return MISSING
    if isinstance(owner, types.ModuleType):
        return vars(owner).get(key, MISSING) if is_own(owner) else MISSING
    cls = owner if isinstance(owner, type) else type(owner)
    if isinstance(owner, type) and not is_own(owner):
        return MISSING
    member = inspect.getattr_static(cls, key, MISSING)
    if isinstance(member, property | functools.cached_property):
        getter: Any = member.fget if isinstance(member, property) else member.func
        return _Getter(types.MethodType(getter, owner)) if is_own_function(getter) and owner is not cls else MISSING
    found = inspect.getattr_static(owner, key, MISSING)
    if found is not member or not hasattr(type(member), "__get__"):
        return found
    if isinstance(member, staticmethod | classmethod):
        return member.__get__(None, cls) if is_own_function(member.__func__) else MISSING
    if is_own_function(member):
        return member if owner is cls else types.MethodType(member, owner)
    if isinstance(member, types.MemberDescriptorType) and owner is not cls:
        return getattr(owner, key, MISSING)
    return MISSING


def is_own_function(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and is_own(thing)


def unwrap(target: Any, given: Given) -> tuple[Any, Given]:
    """What calling `target` calls in the end, through partials, bound methods and callable objects, and with what."""
    while True:
        if isinstance(target, functools.partial):
            target, leading, given = target.func, target.args, {**target.keywords, **given}
        elif isinstance(target, types.MethodType):
            target, leading = target.__func__, (target.__self__,)
        elif is_own_function(call := inspect.getattr_static(type(target), "__call__", None)):
            target, leading = call, (target,)
        else:
            return target, given
        shifted = {key if isinstance(key, str) else key + len(leading): value for key, value in given.items()}
        given = {**shifted, **dict(enumerate(leading))}


def callees(function: types.FunctionType, known: dict[str, Any]) -> Iterator[tuple[Any, Given]]:
    """What `function` may call, each with the arguments that are known."""
    uses = bytecode.uses(function.__code__)
    # Whatever is read may be called, by `map` or in a thread, say.
    for path, paths in [*uses.calls, *((path, {}) for path in uses.reads)]:
        callee = follow(function, known, path)
        places = {key: follow(function, known, argument) for key, argument in paths.items()}
        if callable(callee.value) and (not callee.rest or isinstance(callee.value, types.MethodType)):
            yield callee.value, {key: place.value for key, place in places.items() if not place.rest}


def mutator(method: Place) -> str | None:
    """The name of the method, if it changes the container where the path ended, or a container within that."""
    owner, _, rest = method
    if not rest or rest[-1][0] != "attr" or rest[-1][1] not in _MUTATORS or not isinstance(owner, _CONTAINERS):
        return None
    items = owner.values() if isinstance(owner, dict) else owner
    of_item = rest[:-1] == (bytecode.ANY,) and all(isinstance(item, _CONTAINERS) for item in items)
    return rest[-1][1] if len(rest) == 1 or of_item else None


class Scratch:
    """The values that functions change as they run: logs, counters, memos, models loaded on first use."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}  # containers that are changed as a whole
        self.slots: set[tuple[int, Step]] = set()
        self.stamps: set[tuple[int, Step]] = set()  # those of the slots that get a clock's reading
        self.calls: dict[Any, tuple[types.FunctionType, Given]] = {}  # of the user's functions that were met
        self._seen: set[Any] = set()
        self._protocols: dict[int, list[Any]] = {}

    def holds(self, place: Place) -> bool:
        """Whether the value at `place` is one of them, or lies within one."""
        return any(step in self.slots or step[0] in self.objects for step in place.slots)

    def meet(self, function: types.FunctionType, given: Given) -> Any:
        """Add to `calls`, and give the key. That keeps the arguments alive, so their ids stay theirs."""
        key = id(function), *((name, id(value)) for name, value in given.items())
        self.calls.setdefault(key, (function, given))
        return key

    def add_use(self, value: Any) -> None:
        """Note what calling `value` changes, or indexing it, iterating over it or entering it."""
        if callable(value):
            self._add_call(value, {})
        cls = type(value)
        if id(cls) not in self._protocols:
            methods = (inspect.getattr_static(cls, name, None) for name in _PROTOCOLS)
            self._protocols[id(cls)] = list(filter(is_own_function, methods))
        for method in self._protocols[id(cls)]:
            self._add_call(method, {0: value})

    def _add_class(self, cls: type, named: Sequence[str], depth: int) -> None:
        """Note what a new instance changes: in its special methods, those `named`, and those that these name."""
        names = [*_BIRTH, "__call__", *_PROTOCOLS, *named]
        for name in names:
            if is_own_function(method := inspect.getattr_static(cls, name, None)):
                names += [inner for inner in method.__code__.co_names if inner not in names]
                self._add_call(method, {}, depth + 1)

    def _add_call(self, target: Any, given: Given, depth: int = 0, named: Sequence[str] = ()) -> None:
        target, given = unwrap(target, given)
        if isinstance(target, type):
            return self._add_class(target, named, depth)
        if isinstance(target, types.BuiltinMethodType | types.MethodWrapperType):
            self._add_method(Place(target.__self__, [], (("attr", target.__name__),)))
        if not is_own_function(target) or depth > 50 or (key := self.meet(target, given)) in self._seen:
            return
        self._seen.add(key)
        known = bind(target, given)
        uses = bytecode.uses(target.__code__)
        for path in uses.writes:
            self._add_write(follow(target, known, path[:-1] or path), path[-1] if len(path) > 1 else None)
        for path in uses.stamps:
            place = follow(target, known, path)
            self.stamps.update(() if place.rest else place.slots[-1:])
        for path in [*(path for path, _ in uses.calls), *uses.reads]:
            self._add_method(follow(target, known, path))
        for callee, arguments in callees(target, known):
            self._add_call(callee, arguments, depth + 1, target.__code__.co_names)

    def _add_method(self, method: Place) -> None:
        if mutator(method):
            self.objects[id(method.value)] = method.value

    def _add_write(self, place: Place, last: Step | None) -> None:
        if last is None:
            self.slots.update(place.slots)
        elif place.value is MISSING or (place.rest and not isinstance(place.value, _CONTAINERS)):
            return
        elif not place.rest and (last[0] == "attr" or (last[0] == "item" and type(place.value) is dict)):
            self.slots.add(slot(place.value, last))
        else:
            self.objects[id(place.value)] = place.value
