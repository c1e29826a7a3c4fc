"""`WriteSummary`. `import asyncpipe` loads this file, and no other of its folder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WriteSummary:
    """What a finished job has written, in all its runs together. It is immutable.

    Attributes:
        elements: The elements in the output.
        failures: The elements that went to `failures=` instead.
        files: The number of the output's files, without those of failures. It is 0 for a sink of your own.
        bytes: Their size.

    >>> asyncio.run(ap.range(3).write_jsonl(folder))
    WriteSummary(elements=3, failures=0, files=1, bytes=6)
    """

    elements: int
    failures: int
    files: int
    bytes: int
