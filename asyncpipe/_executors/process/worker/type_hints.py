"""How annotations, and the objects that `typing` makes for them, are pickled by value.

Type aliases and type parameters pickle themselves by name, which fails if they are in `__main__` or in a function. From
Python 3.12 on they are also lazy, as annotations are from 3.14 on: they may refer to themselves, or to names that exist
only for type checkers. A worker gets what can be evaluated here, and the rest raises there only if it is used.
"""

import contextlib
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from asyncpipe._util.origins import portable

if sys.version_info >= (3, 14):
    import annotationlib

# Given a type hint, returns it or something that can be pickled in its place.
Screen = Callable[[Any], Any]

_MODULES = {"typing", "typing_extensions", "annotationlib"}
_PARAMETER_PREFIXES = {"TypeVar": "", "TypeVarTuple": "*", "ParamSpec": "**"}
_NAMED_KINDS = {"NewType", "TypeAliasType", *_PARAMETER_PREFIXES}
CLASS_NAMES = frozenset({"ForwardRef", "ParamSpecArgs", "ParamSpecKwargs", *_NAMED_KINDS})


def annotations_of(owner: Any) -> dict[str, Any]:
    """The annotations of a function or of a class's own body. What cannot be evaluated is a `ForwardRef`."""
    if sys.version_info >= (3, 14):
        try:
            return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
        except Exception:  # an annotation may be any expression
            return {}
    annotations = vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__
    return annotations if isinstance(annotations, dict) else {}  # a proxy's class may have a property of that name


def without_annotations(fn: types.FunctionType) -> types.FunctionType:
    """A copy of `fn` that shares its globals, closure and attributes, and has no annotations to evaluate."""
    copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    for name in ("__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(fn, name))
    return copy


def is_annotate_function(fn: types.FunctionType) -> bool:
    """Whether the compiler made `fn` to evaluate annotations. `functools.update_wrapper` hands such functions on."""
    return sys.version_info >= (3, 14) and fn.__code__.co_name == "__annotate__"


def reduce_annotate_function(fn: types.FunctionType, screen: Screen) -> Any:
    """Reduce `fn` to the annotations that it gives, since its closure may hold a class's whole namespace."""
    holder = without_annotations(fn)
    holder.__annotate__ = fn  # type: ignore[attr-defined, unused-ignore]
    return _new_annotate_function, ({name: screen(hint) for name, hint in annotations_of(holder).items()},)


def reduce_hint(hint: Any, is_importable: Callable[[str], bool], screen: Screen) -> Any:
    """Reduce an object whose class has one of the `CLASS_NAMES`. `NotImplemented` asks for the standard handling."""
    cls = type(hint)
    kind = cls.__name__
    if cls.__module__ not in _MODULES:
        return NotImplemented
    if kind == "ForwardRef":  # it may hold all the variables of the place where it was made
        return _call, (cls, (hint.__forward_arg__,), {"module": hint.__forward_module__})
    if kind not in _NAMED_KINDS:
        return cls, (hint.__origin__,)
    module = hint.__module__
    if getattr(sys.modules.get(module), hint.__name__, None) is hint and is_importable(module):
        return NotImplemented
    if kind == "NewType":
        return cls, (hint.__name__, screen(hint.__supertype__))
    return _reduce_alias(hint, screen) if kind == "TypeAliasType" else _reduce_parameter(hint, screen)


def _reduce_alias(alias: Any, screen: Screen) -> Any:
    parameters = alias.__type_params__
    if type(alias).__module__ != "typing":  # the backport is not lazy
        return _call, (type(alias), (alias.__name__, screen(alias.__value__)), {"type_params": parameters})
    return _reduce_lazily(_new_alias, (alias.__name__, parameters), _evaluate(alias, ["__value__"], screen))


def _reduce_parameter(parameter: Any, screen: Screen) -> Any:
    cls = type(parameter)
    # A part is missing from these if it cannot be evaluated.
    parts = _evaluate(parameter, ["__bound__", "__constraints__", "__default__"], screen)
    has_default = hasattr(cls, "has_default") and parameter.has_default()
    if sys.version_info < (3, 12) or parameter.__module__ not in ("typing", None):  # a call made it, so it is not lazy
        options = {name: True for name in ("covariant", "contravariant") if getattr(parameter, f"__{name}__", False)}
        if cls is typing.TypeVar:
            options["bound"] = parts["__bound__"]
        if has_default:
            options["default"] = parts["__default__"]
        return _call, (cls, (parameter.__name__, *parts.get("__constraints__", ())), options)
    declaration = _PARAMETER_PREFIXES[cls.__name__] + parameter.__name__
    if parts.get("__constraints__"):
        declaration += ": (*__constraints__,)"
    elif cls is typing.TypeVar and parts.get("__bound__", ...) is not None:
        declaration += ": __bound__"
    if has_default:
        declaration += " = __default__"
    return _reduce_lazily(_new_parameter, (declaration,), parts)


def _evaluate(hint: Any, attributes: list[str], screen: Screen) -> dict[str, Any]:
    """The values of those of the `attributes` that exist and can be evaluated."""
    values = {}
    for name in attributes:
        with contextlib.suppress(Exception):
            value = getattr(hint, name)
            values[name] = tuple(map(screen, value)) if name == "__constraints__" else screen(value)
    return values


def _reduce_lazily(make: Callable[..., Any], arguments: tuple[Any, ...], variables: dict[str, Any]) -> Any:
    """Have `make` build an object that reads `variables` on first use. They arrive after it, so may refer to it."""
    namespace: dict[str, Any] = {}
    return make, (*arguments, namespace), (namespace, variables), None, None, _fill_namespace


@portable
def _fill_namespace(_: object, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    namespace, variables = state
    namespace.update(variables)


@portable
def _new_alias(name: str, parameters: tuple[Any, ...], namespace: dict[str, Any]) -> Any:
    # Only the statement makes a lazy alias, and only the call takes parameters that exist already.
    exec(f"type {name} = __value__", namespace)
    alias = namespace[name]
    return type(alias)(name, alias, type_params=parameters) if parameters else alias


@portable
def _new_parameter(declaration: str, namespace: dict[str, Any]) -> Any:
    exec(f"def generic[{declaration}](): pass", namespace)
    return namespace["generic"].__type_params__[0]


@portable
def _new_annotate_function(annotations: dict[str, Any]) -> Any:
    return lambda format: dict(annotations)


@portable
def _call(fn: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return fn(*arguments, **keywords)
