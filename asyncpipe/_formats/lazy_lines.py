"""Lines that are cut apart only on the loop, as they are wanted.

Many threads that did so would keep the GIL from it in turn. And a long block, which spares trips to a thread, would
hold it for long if it were cut in one go.
"""

from typing import Any

_STRETCH = 1 << 15  # characters that are cut at a time, to the end of a line


class LazyLines:
    def __init__(self, text: Any, ends: int) -> None:
        """`text` is `str` or `bytes`, not empty, with so many LFs and no other line ends."""
        self._text, self._end = text, "\n" if type(text) is str else b"\n"
        self._count = ends + (not text.endswith(self._end))
        self._lines: list[Any] = []  # that are cut
        self._first = 0  # the number of the first of them
        self._offset = 0  # in the text, after the last

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> list[Any]:
        """Lines from `span.start` to `span.stop`. Earlier ones can no longer be had."""
        text, lines = self._text, self._lines
        while self._first + len(lines) < span.stop:
            passed = min(span.start - self._first, len(lines))
            del lines[:passed]
            self._first += passed
            end = text.find(self._end, self._offset + _STRETCH)
            end = len(text) if end < 0 else end
            lines += text[self._offset : end].split(self._end)
            self._offset = end + 1
        return lines[span.start - self._first : span.stop - self._first]

    def split(self) -> list[Any]:
        """All the lines."""
        lines: list[Any] = self._text.split(self._end)
        del lines[self._count :]
        return lines
