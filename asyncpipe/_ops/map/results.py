"""Takes what the function of `map_batches` has returned apart into one result for each element."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

from asyncpipe._elements.structure import FieldPath, describe_field, fields_of, rebuild_like


def single_results(value: Any, count: int, path: FieldPath = (), *, is_stacked: bool = False) -> list[Any]:
    """The `count` results in a sequence, or in a mapping, named tuple or dataclass of columns. Raises for all else.

    A plain tuple is a sequence of results. But stacking makes tuples of columns, so if the argument `is_stacked`, a
    tuple whose members all have `count` rows is taken for one of those.

    >>> single_results({"ids": [[1, 2], [3]], "label": ("a", "b")}, 2)
    [{'ids': [1, 2], 'label': 'a'}, {'ids': [3], 'label': 'b'}]
    """
    is_sequence = type(value) is list or (type(value) is tuple and not (is_stacked and is_columns(value, count)))
    fields = None if is_sequence else fields_of(value)
    if not fields:
        return _members(value, count, path)
    keys = list(fields)
    rows = zip(*[single_results(fields[key], count, (*path, key), is_stacked=is_stacked) for key in keys], strict=True)
    if isinstance(value, Mapping):  # This is what `rebuild_like` gives, in loops that run in C.
        return list(map(dict, map(zip, repeat(keys), rows)))
    return [rebuild_like(value, keys, row) for row in rows]


def is_columns(value: Any, count: int) -> bool:
    """Whether it is a column of `count` rows, or a structure of such."""
    if (fields := fields_of(value)) is not None:
        return all(is_columns(field, count) for field in fields.values())
    return _remedy_unless_sequence(value) is None and len(value) == count


def _members(sequence: Any, count: int, path: FieldPath) -> list[Any]:
    place = f" in {describe_field(path)}" if path else ""
    if remedy := _remedy_unless_sequence(sequence):
        kind = "None" if sequence is None else f"a value of type {type(sequence).__name__}"
        raise TypeError(f"fn must return one result for each element, and returned {kind}{place}; {remedy}")
    members = list(sequence)
    if len(members) != count:
        remedy = "return one for each, in order, and drop or add elements with filter or flat_map"
        if type(sequence) is tuple:
            remedy += ". A tuple counts as a sequence of results, so return columns in a dict"
        raise ValueError(f"fn was given {count} elements and returned {len(members)} results{place}; {remedy}")
    return members


def _remedy_unless_sequence(value: Any) -> str | None:
    kind = type(value)
    if isinstance(value, Iterator):  # Its work would be done on the loop, outside the executor and the timeout.
        return "make a list of it"
    if hasattr(kind, "columns"):  # Some tables have the length of their rows, and iterate over their columns.
        return "return a dict of its columns"
    has_members = hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and getattr(value, "ndim", 1) != 0
    if not has_members or isinstance(value, (str, bytes, bytearray, Mapping)):
        return "return a list, an array, or a dict of those"
    return None
