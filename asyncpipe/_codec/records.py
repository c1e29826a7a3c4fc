"""Records (named tuples and dataclasses) and enum members, which the codec stores by the names of their classes.

They are rebuilt without running their code.
"""

import contextlib
import enum
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

# Classes that cannot be reached by their names, such as those defined in a function. The key is the module, the name
# and the fields.
_local_classes: weakref.WeakValueDictionary[tuple[str, str, tuple[str, ...]], type] = weakref.WeakValueDictionary()


def _record_fields(cls: type) -> tuple[str, ...] | None:
    """The field names of a named tuple or dataclass that can be rebuilt from its attributes alone, else None."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    if "__del__" in members:  # It would run on attributes that the data chose.
        return None
    if issubclass(cls, tuple):
        names = members.get("_fields")
        return names if type(names) is tuple and "_make" in members else None
    if "__dataclass_fields__" not in members:
        return None
    try:
        object.__new__(cls)
    except TypeError:  # The class is abstract, or also derives from a built-in type such as dict.
        return None
    return tuple(members["__dataclass_fields__"])


class Layout:
    """How the instances of one record class are taken apart and put together. It does not change once it is made."""

    def __init__(self, cls: type[Any], fields: tuple[str, ...]) -> None:
        self.cls = cls
        self.fields = fields
        # This is stored with each record, and `find_layout` takes it back.
        self.label = [str(cls.__module__), cls.__qualname__, " ".join(fields)]
        self._slots = {
            name: member
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        }

    def attributes(self, record: Any) -> dict[str, Any]:
        """Everything that `record` holds, including what `__post_init__` added."""
        found = dict(zip(self.fields, record, strict=True)) if isinstance(record, tuple) else {}
        found.update(getattr(record, "__dict__", ()))
        found.pop("__orig_class__", None)  # `Pair[int](...)` leaves this, and it cannot be stored.
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):  # The slot was never assigned.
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
    fields = _record_fields(cls)
    if fields is None:
        return None
    if find_imported(str(cls.__module__), cls.__qualname__) is not cls:
        _local_classes[str(cls.__module__), cls.__qualname__, fields] = cls
    return Layout(cls, fields)


def find_layout(module: str, name: str, field_names: str) -> Layout:
    """The layout with this label, among the classes that exist already. Raises LookupError."""
    fields = tuple(field_names.split())
    imported = find_imported(module, name)
    if isinstance(imported, type) and _record_fields(imported) == fields:
        return Layout(imported, fields)
    cls = _local_classes.get((module, name, fields)) or _search_all_classes(
        module, name, lambda cls: _record_fields(cls) == fields
    )
    if cls is not None:
        _local_classes[module, name, fields] = cls
        return Layout(cls, fields)
    if imported is None:
        raise LookupError(f"it holds a {module}.{name}, and that class is not imported; import it first")
    raise LookupError(f"it holds a {module}.{name} with the fields {fields}, which is not what that name means now")


def describe_member(member: enum.Enum) -> list[Any]:
    """The module and the name of its class, and its own name. A flag, which may be a combination, has its number."""
    cls = type(member)
    if find_imported(str(cls.__module__), cls.__qualname__) is not cls:
        _local_classes[str(cls.__module__), cls.__qualname__, ()] = cls
    return [str(cls.__module__), cls.__qualname__, member._value_ if isinstance(member, enum.Flag) else member._name_]


def find_member(module: str, name: str, member: str | int) -> enum.Enum:
    """The inverse of `describe_member`, among the classes that exist already. Raises LookupError."""
    cls = find_imported(module, name)
    if not isinstance(cls, enum.EnumType):
        cls = _local_classes.get((module, name, ())) or _search_all_classes(
            module, name, lambda cls: isinstance(cls, enum.EnumType)
        )
        if not isinstance(cls, enum.EnumType):
            raise LookupError(f"it holds a {module}.{name}, and that enum is not imported; import it first")
        _local_classes[module, name, ()] = cls
    found: Any = cls
    if type(member) is int and issubclass(found, enum.Flag):
        flag: enum.Flag = found(member)
        return flag
    if member not in found.__members__:
        raise LookupError(f"it holds {module}.{name}.{member}, and that enum has no such member now")
    named: enum.Enum = found.__members__[member]
    return named


def find_imported(module: str, name: str) -> object:
    """What has the qualified `name` in `module` if that is already imported, else None. No code runs to find it."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        # With `getattr` or `vars`, a lazy module would import what the data names.
        if issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        elif issubclass(type(found), type):
            found = vars(found).get(part)
        else:
            return None
    return found


def _search_all_classes(module: str, name: str, fits: Callable[[type], bool]) -> type | None:
    """The most recently defined class that matches, among all the classes in the process."""
    found = None
    seen: set[int] = set()
    classes: list[type] = [object]
    for cls in classes:  # The list grows as the loop runs.
        if cls.__qualname__ == name and cls.__module__ == module and fits(cls):
            found = cls
        subclasses: list[type] = type.__subclasses__(cls)
        unseen = [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, unseen))
        classes += unseen
    return found
