"""`Report`, which `explain()` returns. `import asyncpipe` loads this file, so it imports the others only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncpipe._report.render import Findings


class Report:
    """What holds a pipeline back, and what to do about it. Print it for a table; a notebook shows a picture.

    It is a snapshot: it does not follow the pass, and any thread may use it.

    Attributes:
        bottleneck: A stage's name, or `"consumer"`.
        bound: What limits it: `"waiting"`, `"gil"`, `"cores"`, `"fixed setting"`, `"budget"`, `"consumer"` or
            `"blocked loop"`.
        advice: Sentences, the most useful first.
        gain: How many times as fast the first change that they name should make it, if that can be predicted.

    >>> async def fetch(x):
    ...     await asyncio.sleep(0.02)
    >>> with ap.range(10).map(fetch, num_parallel_calls=2).open() as it:
    ...     _ = list(it)
    >>> it.explain().bottleneck
    'map(fetch)'
    """

    bottleneck: str
    bound: str
    advice: list[str]
    gain: float | None

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.bottleneck = findings.bottleneck
        self.bound = findings.bound
        self.advice = list(findings.advice)
        self.gain = findings.gain

    def to_dict(self) -> dict[str, Any]:
        """All of it, as values that `json.dumps` takes.

        >>> with ap.range(3).open() as it:
        ...     it.explain().to_dict()["stages"][0]["name"]
        'range(0, 3)'
        """
        findings = self._findings
        stages = [row._asdict() | {"settings": [each._asdict() for each in row.settings]} for row in findings.stages]
        history = [{"name": name, "points": list(map(list, points))} for name, points in findings.history]
        return findings._asdict() | {"advice": list(findings.advice), "stages": stages, "history": history}

    def to_html(self) -> str:
        """A whole web page, with no scripts and nothing to fetch.

        >>> with ap.range(3).open() as it:
        ...     it.explain().to_html()[:15]
        '<!doctype html>'
        """
        from asyncpipe._report.render import as_html_page

        return as_html_page(self._findings)

    def __repr__(self) -> str:
        from asyncpipe._report.render import as_text

        return as_text(self._findings)

    def _repr_html_(self) -> str:
        from asyncpipe._report.render import as_html_fragment

        return as_html_fragment(self._findings)
