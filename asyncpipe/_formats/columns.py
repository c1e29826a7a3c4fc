"""Finding the columns that a user named among a file's."""

import difflib
import unicodedata
from collections.abc import Sequence


def folded(name: str) -> str:
    """What is left of a name once letter case, spaces around it and the spelling of its accents are set aside."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find(name: str, header: Sequence[str]) -> list[int]:
    """The positions of `name`: of its exact spelling, or failing that, of any other."""
    exact = [at for at, other in enumerate(header) if other == name]
    return exact or [at for at, other in enumerate(header) if folded(other) == folded(name)]


def missing(name: str, argument: str, header: Sequence[str]) -> str:
    listed = ", ".join(repr(other[:40]) for other in header[:20]) + (", ..." if len(header) > 20 else "")
    close = difflib.get_close_matches(name, [other[:200] for other in header[:1000]], n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"{argument} names {name!r}{guess}, but the file's columns are {listed}"
