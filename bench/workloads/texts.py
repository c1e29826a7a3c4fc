"""Text files of equal length, in which every line says where it belongs."""

import functools
import zlib
from dataclasses import dataclass

from harness.spec import scratch

LINE = b"file %04d line %06d short text"


def checksum(lines, so_far=0):
    """Of lines in order, however they are cut into batches."""
    return zlib.crc32(b"".join(lines), so_far)


@dataclass(frozen=True)
class Texts:
    files: int
    lines: int

    @functools.cached_property
    def paths(self):
        folder = scratch(f"text-{self.files}x{self.lines}")
        return [str(folder / f"{i:04}.txt") for i in range(self.files)]

    def write(self):
        done = scratch(f"text-{self.files}x{self.lines}") / "done"
        if not done.exists():
            for i, path in enumerate(self.paths):
                with open(path, "wb") as file:
                    file.writelines(LINE % (i, j) + b"\n" for j in range(self.lines))
            done.touch()

    def interleaved(self, cycle, files=None, parallel=True):
        """The lines of the first `files` files, as a dataset."""
        import asyncpipe as ap

        read = functools.partial(ap.read_text, encoding="bytes")
        return ap.from_items(self.paths[:files]).interleave(read, cycle, 1, ap.AUTOTUNE if parallel else None)

    def line_at(self, position, cycle):
        """In round-robin order, where `cycle` divides the number of files."""
        group, rest = divmod(position, cycle * self.lines)
        return LINE % (group * cycle + rest % cycle, rest // cycle)


@functools.cache
def expected_checksum(texts, cycle, files):
    total = 0
    for first in range(0, files, cycle):
        for j in range(texts.lines):
            total = checksum([LINE % (i, j) for i in range(first, first + cycle)], total)
    return total
