"""Matching the column names that a user gives to those in a file, for CSV and Parquet."""

import difflib
import unicodedata
from collections.abc import Sequence

# A misjudged header can be huge, so an error message lists and compares only this much of it.
_LISTED_NAMES = 20
_LISTED_LENGTH = 40
_COMPARED_NAMES = 1000
_COMPARED_LENGTH = 200


def normalize_name(name: str) -> str:
    """`name` without the differences that matching ignores: letter case, spaces around it, and Unicode composition."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_column(name: str, header: Sequence[str]) -> list[int]:
    """The indexes of the exact matches of `name` in `header`, or if there are none, of the normalized matches."""
    exact = [index for index, other in enumerate(header) if other == name]
    return exact or [index for index, other in enumerate(header) if normalize_name(other) == normalize_name(name)]


def describe_missing_column(name: str, argument: str, header: Sequence[str]) -> str:
    """The error message for a column `name` that the reader's `argument` asks for and `header` lacks."""
    listed = ", ".join(repr(other[:_LISTED_LENGTH]) for other in header[:_LISTED_NAMES])
    if len(header) > _LISTED_NAMES:
        listed += ", ..."
    similar = difflib.get_close_matches(name, [other[:_COMPARED_LENGTH] for other in header[:_COMPARED_NAMES]], n=1)
    suggestion = f" (did you mean {similar[0]!r}?)" if similar else ""
    return f"{argument} names {name!r}{suggestion}, but the file's columns are {listed}"
