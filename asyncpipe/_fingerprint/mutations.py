"""What the user's functions change as they run: logs, counters, memos, and models that are loaded on first use.

Such values must be left out of a fingerprint, or running a pipeline would invalidate its own cache.
"""

import inspect
import types
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from asyncpipe._fingerprint.bytecode import ANY_ITEM, WRITE_ONLY_METHODS, Path, Step, StepKind, accesses_of
from asyncpipe._fingerprint.resolve import (
    MISSING,
    Arguments,
    BoundFunction,
    Location,
    Resolved,
    is_user_function,
    location_of,
    owner_id,
    unwrap,
)

_CONTAINERS = (list, dict, set, deque, bytearray)
_MUTATING_METHODS = {*WRITE_ONLY_METHODS, "setdefault", "pop", "popleft", "popitem"}
_CONSTRUCTORS = ("__init__", "__post_init__")
# Methods that run although no code names them. torch calls `forward`.
_IMPLICIT_METHODS = (
    *("__getitem__", "__len__", "__iter__", "__next__", "__aiter__", "__anext__"),
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "forward"),
)
# Resolving a method makes a new object each time, so a recursion that passes methods on would never repeat a call.
_MAX_CALL_DEPTH = 50


def mutating_method(method: Resolved) -> str | None:
    """The method's name, if the path ends in one that changes a container: `log.append`, or `groups[key].append`."""
    container = method.value
    if not method.remaining or not isinstance(container, _CONTAINERS):
        return None
    *between, last = method.remaining
    if last.kind is not StepKind.ATTRIBUTE or last.key not in _MUTATING_METHODS:
        return None
    if not between:
        return str(last.key)
    items = container.values() if isinstance(container, dict) else container
    if between == [ANY_ITEM] and all(isinstance(item, _CONTAINERS) for item in items):
        return str(last.key)
    return None


def resolve_builtin_method(method: types.BuiltinMethodType | types.MethodWrapperType) -> Resolved:
    """A bound method such as `log.append`, as the path `log.append` would have resolved."""
    return Resolved(method.__self__, [], (Step(StepKind.ATTRIBUTE, method.__name__),))


class Mutations:
    """The containers and locations that some functions may change. It only grows, and one thread uses it at a time.

    It identifies objects by their ids, so it is valid only while the values that were surveyed are alive.
    """

    def __init__(self) -> None:
        self.containers: dict[int, Any] = {}  # By id. These change as a whole, as by `append` or `table[key] = ...`.
        self.assigned: set[Location] = set()  # Single variables, attributes and items. Their neighbours still count.
        self.timestamps: set[Location] = set()  # Those of `assigned` that are set from a clock.
        self.functions: dict[Hashable, BoundFunction] = {}  # Each of the user's functions that was met, in order.
        self._surveyed: set[Hashable] = set()  # Keys of `functions`.
        self._implicit_methods: dict[int, list[Any]] = {}  # By the id of a class.

    def affects(self, resolved: Resolved) -> bool:
        """Whether the value that was reached is assigned, or lies within something that changes."""
        return any(each in self.assigned or each.owner_id in self.containers for each in resolved.locations)

    def will_create(self, resolved: Resolved) -> bool:
        """Whether the path stopped at an attribute or an item that a function assigns, and has not assigned yet."""
        return bool(resolved.remaining) and location_of(resolved.value, resolved.remaining[0]) in self.assigned

    def changing_ids(self) -> set[int]:
        """The ids of the objects that change, as a whole or in one of their members."""
        return {*self.containers, *(location.owner_id for location in self.assigned)}

    def unassigned_members(self, owner: Any, kind: StepKind, members: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        """The keys and values of those attributes or items of `owner` that no function assigns."""
        identity = owner_id(owner)
        # A plain tuple equals a `Location`, and is much quicker to make for each key of a large dict.
        return [(key, value) for key, value in members.items() if (identity, kind, key) not in self.assigned]

    def add_function(self, bound: BoundFunction) -> Hashable:
        """Add to `functions`, and return the key. The entry keeps the arguments alive, so their ids are not reused."""
        key = id(bound.function), *((name, id(value)) for name, value in bound.arguments.items())
        self.functions.setdefault(key, bound)
        return key

    def survey(self, value: Any) -> None:
        """Record what calling `value` changes, or indexing it, iterating over it or entering it."""
        if callable(value):
            self._survey_call(value, {})
        cls = type(value)
        if id(cls) not in self._implicit_methods:
            methods = (inspect.getattr_static(cls, name, None) for name in _IMPLICIT_METHODS)
            self._implicit_methods[id(cls)] = list(filter(is_user_function, methods))
        for method in self._implicit_methods[id(cls)]:
            self._survey_call(method, {0: value})

    def _survey_call(self, target: Any, arguments: Arguments, depth: int = 0, caller_names: Sequence[str] = ()) -> None:
        """Record what a call changes, through all that it calls. `caller_names` are those in the caller's code."""
        target, arguments = unwrap(target, arguments)
        if isinstance(target, type):
            self._survey_class(target, depth, caller_names)
            return
        if isinstance(target, types.BuiltinMethodType | types.MethodWrapperType):
            self._add_method_call(resolve_builtin_method(target))
        if not is_user_function(target) or depth > _MAX_CALL_DEPTH:
            return
        bound = BoundFunction(target, arguments)
        key = self.add_function(bound)
        if key in self._surveyed:
            return
        self._surveyed.add(key)

        accesses = accesses_of(target.__code__)
        for path in accesses.writes:
            self._add_write(bound, path)
        for path in accesses.clock_writes:
            resolved = bound.resolve(path)
            if not resolved.remaining:
                self.timestamps.update(resolved.locations[-1:])
        for path in [*(call.callee for call in accesses.calls), *accesses.reads]:
            self._add_method_call(bound.resolve(path))
        for callee, callee_arguments in bound.callees():
            self._survey_call(callee, callee_arguments, depth + 1, target.__code__.co_names)

    def _survey_class(self, cls: type, depth: int, caller_names: Sequence[str]) -> None:
        """Record what a new instance may change.

        The instance does not exist yet, so calls of its methods cannot be resolved. A method is taken to run if it is
        a special one, or if its name appears in the caller or in another method that runs.
        """
        names = [*_CONSTRUCTORS, "__call__", *_IMPLICIT_METHODS, *caller_names]
        for name in names:  # The list grows as the loop runs.
            method: Any = inspect.getattr_static(cls, name, None)
            if is_user_function(method):
                names += [inner for inner in method.__code__.co_names if inner not in names]
                self._survey_call(method, {}, depth + 1)

    def _add_method_call(self, method: Resolved) -> None:
        if mutating_method(method):
            self.containers[id(method.value)] = method.value

    def _add_write(self, bound: BoundFunction, path: Path) -> None:
        if len(path) == 1:  # A variable.
            self.assigned.update(bound.resolve(path).locations)
            return
        owner, _, remaining = bound.resolve(path[:-1])
        last = path[-1]
        if owner is MISSING:
            return
        if remaining:  # The write is somewhere inside `owner`, as in `rows[index].seen = True`.
            if isinstance(owner, _CONTAINERS):
                self.containers[id(owner)] = owner
        elif last.kind is StepKind.ATTRIBUTE or (last.kind is StepKind.ITEM and type(owner) is dict):
            self.assigned.add(location_of(owner, last))
        else:
            self.containers[id(owner)] = owner
