"""The standard library's CSV parser, without its limit on the length of a cell."""

import importlib.util
from collections.abc import Iterable
from typing import Any, NamedTuple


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


class Dialect(NamedTuple):
    """How the cells of a file are written."""

    delimiter: str
    quote: str | None
    spaced: bool = False  # a space follows each delimiter

    def parser(self, lines: Iterable[str]) -> Any:
        """An iterator of rows that goes on at the next line after an `Error`. `line_num` counts the lines it took."""
        quoting = _csv.QUOTE_NONE if self.quote is None else _csv.QUOTE_MINIMAL
        settings = {"quotechar": self.quote, "quoting": quoting, "skipinitialspace": self.spaced}
        return _csv.reader(lines, delimiter=self.delimiter, strict=True, **settings)

    def unquoted(self, lines: Iterable[str]) -> list[list[str]]:
        """The rows that are not blank, if quotes were ordinary characters."""
        return [row for row in self._replace(quote=None).parser(lines) if not is_blank(row)]


def is_unclosed(error: Exception) -> bool:
    """True if the lines ran out inside quotes."""
    return "unexpected end of data" in str(error)


def is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()
