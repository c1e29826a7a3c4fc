"""A report for a terminal."""

from asyncpipe._report.findings import Findings, StageRow
from asyncpipe._util.units import printable, show_bytes, show_number, show_seconds

HEADINGS = ("stage", "runs on", "elements", "errors", "each", "busy", "buffered")
_TEXT_COLUMNS = 2


def summary(findings: Findings) -> str:
    rate = findings.elements / findings.seconds if findings.seconds else 0.0
    return (
        f"{findings.elements:,} elements in {show_seconds(findings.seconds)}, {show_number(rate)} a second. "
        f"The consumer waited {findings.waiting:.0%} of the time. {findings.cores_used:.1f} cores in use; "
        f"cpu_budget={findings.cpu_budget:g}, ram_budget={show_bytes(findings.ram_budget)}."
    )


def cells(row: StageRow) -> list[str]:
    """The figures under `HEADINGS`, after the name."""
    buffered = ""
    if row.buffered is not None:
        buffered = f"{row.buffered:,}" + (f" ({show_bytes(row.buffered_bytes)})" if row.buffered_bytes else "")
    errors = f"{row.errors:,}" if row.errors else ""
    return [row.executor or "", f"{row.elements:,}", errors, show_seconds(row.call_time), f"{row.busy:.0%}", buffered]


def table(findings: Findings) -> str:
    rows = [list(HEADINGS)]
    rows += [["  " * row.depth + printable(row.name), *map(printable, cells(row))] for row in findings.stages]
    rows.append(["consumer", "", f"{findings.elements:,}", "", "", f"{1 - findings.waiting:.0%}", ""])
    marked = [False, *(row.is_bottleneck for row in findings.stages)]
    marked.append(not any(marked))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [summary(findings), ""]
    for row, mark in zip(rows, marked, strict=True):
        padded = [
            cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append((("> " if mark else "  ") + "  ".join(padded)).rstrip())
    settings = [
        f"  {printable(row.name)}: {name}={value} ({reason})"
        for row in findings.stages
        for name, value, reason in row.settings
    ]
    if settings:
        lines += ["", "Settings", *settings]
    lines += ["", f"Bottleneck: {printable(findings.bottleneck)} ({findings.bound})"]
    return "\n".join(lines + [f"  {printable(sentence)}" for sentence in findings.advice])
