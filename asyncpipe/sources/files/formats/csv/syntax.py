"""The standard library's CSV parser, without its limit on the length of a cell."""

import importlib.util
from collections.abc import Iterable
from typing import Any


def _private_copy() -> Any:
    """The limit belongs to a copy of the module, so lifting it in our own leaves the user's `csv` alone."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


_csv = _private_copy()
Error: type[Exception] = _csv.Error


def parser(lines: Iterable[str], delimiter: str, spaced: bool = False) -> Any:
    """An iterator of rows that goes on at the next line after an `Error`. Its `line_num` counts the lines it took."""
    return _csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)


def is_unclosed(error: Exception) -> bool:
    """True if the lines ran out inside quotes."""
    return "unexpected end of data" in str(error)


def is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()
