"""Named tuples and dataclasses, for the codec: stored by name, and rebuilt without running their code."""

import contextlib
import sys
import types
import weakref
from typing import Any

# Classes that their name does not lead to, such as those defined in a function.
_unlisted: weakref.WeakValueDictionary[tuple[str, str, tuple[str, ...]], type] = weakref.WeakValueDictionary()


def fields_of(cls: type) -> tuple[str, ...] | None:
    """The field names of a named tuple or dataclass that can be rebuilt from its attributes alone, else None."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    if "__del__" in members:  # it would run on values that the data chose
        return None
    if issubclass(cls, tuple):
        names = members.get("_fields")
        return names if type(names) is tuple and "_make" in members else None
    if "__dataclass_fields__" not in members:
        return None
    try:
        object.__new__(cls)
    except TypeError:  # it is abstract, or also a dict, an exception or the like
        return None
    return tuple(members["__dataclass_fields__"])


class Layout:
    """How the instances of one class are taken apart and put together."""

    def __init__(self, cls: type[Any], fields: tuple[str, ...]) -> None:
        self.cls = cls
        self.fields = fields
        self.label = [str(cls.__module__), cls.__qualname__, " ".join(fields)]
        self._slots = {
            name: member
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        }

    def attributes(self, record: Any) -> dict[str, Any]:
        """Everything that `record` holds, with what `__post_init__` added."""
        found = dict(zip(self.fields, record, strict=True)) if isinstance(record, tuple) else {}
        found.update(getattr(record, "__dict__", ()))
        found.pop("__orig_class__", None)  # left by `Pair[int](...)`, for type checkers only
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):  # never assigned
                found[name] = slot.__get__(record)
        return found

    def build(self, attributes: dict[str, Any]) -> Any:
        """The inverse of `attributes`. Neither constructors nor setters run."""
        if issubclass(self.cls, tuple):
            record: Any = tuple.__new__(self.cls, [attributes.pop(name) for name in self.fields])
        else:
            record = object.__new__(self.cls)
        for name, value in attributes.items():
            if name in self._slots:
                self._slots[name].__set__(record, value)
            else:
                object.__getattribute__(record, "__dict__")[name] = value
        return record


def layout_of(cls: type) -> Layout | None:
    """The layout of `cls`, or None if it is not a record."""
    fields = fields_of(cls)
    if fields is None:
        return None
    if _listed(str(cls.__module__), cls.__qualname__) is not cls:
        _unlisted[str(cls.__module__), cls.__qualname__, fields] = cls
    return Layout(cls, fields)


def find(module: str, name: str, field_names: str) -> Layout:
    """The layout with this label, among the classes that exist already. Raises LookupError."""
    fields = tuple(field_names.split())
    listed = _listed(module, name)
    if isinstance(listed, type) and fields_of(listed) == fields:
        return Layout(listed, fields)
    cls = _unlisted.get((module, name, fields)) or _search(module, name, fields)
    if cls is not None:
        _unlisted[module, name, fields] = cls
        return Layout(cls, fields)
    if listed is None:
        raise LookupError(f"it holds a {module}.{name}, and that class is not imported; import it first")
    raise LookupError(f"it holds a {module}.{name} with the fields {fields}, which is not what that name means now")


def _listed(module: str, name: str) -> object:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        # Not `getattr` or `vars`: a lazy module would import what the data names.
        if issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        elif issubclass(type(found), type):
            found = vars(found).get(part)
        else:
            return None
    return found


def _search(module: str, name: str, fields: tuple[str, ...]) -> type | None:
    found = None
    seen: set[int] = set()
    classes: list[type] = [object]
    for cls in classes:
        if cls.__qualname__ == name and cls.__module__ == module and fields_of(cls) == fields:
            found = cls  # the last is the most recently defined
        subclasses: list[type] = type.__subclasses__(cls)
        fresh = [sub for sub in subclasses if id(sub) not in seen]
        seen.update(map(id, fresh))
        classes += fresh
    return found
