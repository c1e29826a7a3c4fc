"""Durations, sizes, numbers and names, formatted for reports and messages."""


def show_seconds(seconds: float) -> str:
    """A duration in the largest unit that it fills.

    >>> show_seconds(0.01234)
    '12.3 ms'
    """
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{show_number(seconds / size)} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds else "0 s"


def show_bytes(count: float) -> str:
    """A size in decimal units.

    >>> show_bytes(2_500_000)
    '2.5 MB'
    """
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{show_number(count / size)} {unit}"
    return f"{count:.0f} B"


def show_number(number: float) -> str:
    """Three significant digits, or from 100 on the whole number with commas."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def printable(name: str) -> str:
    """A stage's name on one line, with control characters escaped so that a terminal does not act on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)
