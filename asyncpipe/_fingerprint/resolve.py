"""From the paths in a function's bytecode to the live objects that they name, without running the user's code."""

import functools
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from asyncpipe._fingerprint.bytecode import Call, Path, Step, StepKind, accesses_of

MISSING: Any = object()  # Marks a value that does not exist, or that only running code would give.
Arguments = Mapping[int | str, Any]  # Those that are known before a call, by position or by keyword.

_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which only a type written in C can have.


def is_user_code(thing: Any) -> bool:
    """Whether a function, class or module is the user's own, which may be edited, and not an installed one."""
    if isinstance(thing, types.FunctionType):
        return _is_user_module(thing.__globals__)
    if isinstance(thing, type) and thing.__flags__ & _IMMUTABLE_TYPE_FLAG:
        return False
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(str(thing.__module__))
    # `vars` would make a lazy module import itself.
    return _is_user_module({} if module is None else object.__getattribute__(module, "__dict__"))


def is_user_function(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and is_user_code(thing)


def _is_user_module(variables: Mapping[str, Any]) -> bool:
    """Whether the module with these global variables is the user's own. Every digest of a function depends on this."""
    name = variables.get("__name__")
    file = variables.get("__file__")
    if name == "__main__":
        return True
    if isinstance(file, str):
        return not file.startswith(_installed_folders())
    return str(name).partition(".")[0] not in sys.stdlib_module_names


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    our_package = os.path.dirname(os.path.dirname(__file__))
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), our_package]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_iterator(value: Any) -> bool:
    """Whether `value` is a plain or an async iterator."""
    return hasattr(type(value), "__next__") or hasattr(type(value), "__anext__")


class Location(NamedTuple):
    """The immutable address of one variable, attribute or item. It is valid only while its owner is alive."""

    owner_id: int
    kind: StepKind  # ATTRIBUTE or ITEM. A variable is an attribute of its module or of its closure's cell.
    key: Any


def location_of(owner: Any, step: Step) -> Location:
    return Location(owner_id(owner), step.kind, step.key)


def owner_id(owner: Any) -> int:
    """A module is identified by its dict, so that its attribute and its global variable are one location."""
    return id(vars(owner) if isinstance(owner, types.ModuleType) else owner)


class Resolved(NamedTuple):
    """The immutable result of following a path as far as it leads."""

    value: Any  # The last value that was reached, or MISSING if not even the variable is known.
    locations: list[Location]  # Each location on the way to `value`. A parameter has none of its own.
    remaining: Path  # The steps from `value` on that could not be taken.


class BoundFunction:
    """A function with the arguments that are known before it is called. It does not change once it is made."""

    def __init__(self, function: types.FunctionType, arguments: Arguments) -> None:
        self.function = function
        self.arguments = arguments
        self.parameters = _known_parameters(function, arguments)

    @property
    def name(self) -> str:
        """The function's name, for a message."""
        return self.function.__qualname__.rpartition("<locals>.")[2]

    def unnamed_arguments(self) -> dict[int | str, Any]:
        """The arguments that the code can reach through no path: by `*args`, `**kwargs` or a bare `super()`."""
        code = self.function.__code__
        if "__class__" in code.co_freevars:  # It calls `super()`, which passes `self` on without naming it.
            return dict(self.arguments)
        named = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *range(code.co_argcount)}
        return {key: value for key, value in self.arguments.items() if key not in named}

    def resolve(self, path: Path) -> Resolved:
        """Follow `path` as far as plain attributes and items lead."""
        value, locations = self._variable(path[0])
        for index, step in enumerate(path[1:], 1):
            inner = MISSING if value is MISSING else _take_step(value, step)
            if inner is MISSING:
                return Resolved(value, locations, path[index:])
            locations.append(location_of(value, step))
            if isinstance(inner, _Property):
                return Resolved(inner.getter, locations, path[index:])
            value = inner
        return Resolved(value, locations, ())

    def callees(self) -> Iterator[tuple[Any, Arguments]]:
        """What the function may call, each with the arguments that are known."""
        accesses = accesses_of(self.function.__code__)
        # Any function that is read may be called indirectly, by `map` or on a thread for example.
        for call in [*accesses.calls, *(Call(path, {}) for path in accesses.reads)]:
            callee = self.resolve(call.callee)
            # A path that ends early at a method has met a property, whose getter will run.
            if callable(callee.value) and (not callee.remaining or isinstance(callee.value, types.MethodType)):
                arguments = {key: self.resolve(path) for key, path in call.arguments.items()}
                yield callee.value, {key: found.value for key, found in arguments.items() if not found.remaining}

    def _variable(self, step: Step) -> tuple[Any, list[Location]]:
        function = self.function
        if step.kind is StepKind.GLOBAL:
            location = Location(id(function.__globals__), StepKind.ATTRIBUTE, step.key)
            return function.__globals__.get(step.key, MISSING), [location]
        free_names = function.__code__.co_freevars
        if step.key in free_names and function.__closure__:
            cell = function.__closure__[free_names.index(step.key)]
            return cell_value(cell), [Location(id(cell), StepKind.ATTRIBUTE, "")]
        return self.parameters.get(step.key, MISSING), []


def _known_parameters(function: types.FunctionType, arguments: Arguments) -> dict[str, Any]:
    """The values of the parameters that have a default or are among `arguments`, by name."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    known = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    known.update(function.__kwdefaults__ or {})
    for key, value in arguments.items():
        if isinstance(key, str):
            known[key] = value
        elif key < len(positional):
            known[positional[key]] = value
    return known


def cell_value(cell: types.CellType) -> Any:
    """The value of a closed-over variable, or MISSING if it has not been assigned."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class _Property(NamedTuple):
    """An immutable result of a step that met one of the user's properties. Its getter counts in place of its value."""

    getter: types.MethodType


def _take_step(owner: Any, step: Step) -> Any:
    """The attribute or item of `owner`, or MISSING if it is absent or getting it might run code."""
    if step.kind is StepKind.ATTRIBUTE:
        return _static_attribute(owner, step.key)
    if step.kind is StepKind.ITEM and type(owner) in (dict, list, tuple):
        try:
            return owner[step.key]
        except (LookupError, TypeError):
            return MISSING
    return MISSING


def _static_attribute(owner: Any, name: str) -> Any:
    """Like `getattr`, but it runs no descriptor's code, and does not look into an installed module or class."""
    if isinstance(owner, types.ModuleType | type) and not is_user_code(owner):
        return MISSING
    if isinstance(owner, types.ModuleType):
        return vars(owner).get(name, MISSING)
    is_instance = not isinstance(owner, type)
    cls = type(owner) if is_instance else owner
    member = inspect.getattr_static(cls, name, MISSING)
    if isinstance(member, property | functools.cached_property):
        getter: Any = member.fget if isinstance(member, property) else member.func
        if is_instance and is_user_function(getter):
            return _Property(types.MethodType(getter, owner))
        return MISSING
    found = inspect.getattr_static(owner, name, MISSING)
    if found is not member or not hasattr(type(member), "__get__"):
        return found  # It is the instance's own attribute, or plain data in the class.
    if isinstance(member, staticmethod | classmethod):
        return member.__get__(None, cls) if is_user_function(member.__func__) else MISSING
    if is_user_function(member):
        return types.MethodType(member, owner) if is_instance else member
    if is_instance and isinstance(member, types.MemberDescriptorType):  # It is one of the `__slots__`.
        return getattr(owner, name, MISSING)
    return MISSING


def unwrap(target: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """What calling `target` calls in the end, through partials, bound methods and callable objects, and with what."""
    while True:
        if isinstance(target, functools.partial):
            leading = target.args
            keywords: dict[Any, Any] = target.keywords
            arguments = {**keywords, **arguments}
            target = target.func
        elif isinstance(target, types.MethodType):
            leading = (target.__self__,)
            target = target.__func__
        else:
            call = inspect.getattr_static(type(target), "__call__", None)
            if not is_user_function(call):
                return target, arguments
            leading = (target,)
            target = call
        shifted = {key if isinstance(key, str) else key + len(leading): value for key, value in arguments.items()}
        arguments = {**shifted, **dict(enumerate(leading))}


def innermost_callable(target: Any) -> Any:
    """What calling `target` calls in the end. It is `target` itself if that wraps nothing."""
    return unwrap(target, {})[0]
