"""What a report says, as plain data, and its two renderings: a table for a terminal, and HTML.

The HTML has no scripts and fetches nothing, and it takes its text colour from the notebook's theme. Stages' names come
from users, so both renderings escape every text that may hold one.
"""

from typing import NamedTuple

from asyncpipe._util.units import printable, show_bytes, show_number, show_seconds

# The names of the fields of these four classes are the keys of `Report.to_dict`, so they are public.


class Setting(NamedTuple):
    """The immutable value of one of a stage's arguments, and why it has that value."""

    name: str
    value: int | str
    reason: str


class StageRow(NamedTuple):
    """One stage's line in a report. Nobody changes it."""

    name: str
    depth: int  # How many inner datasets it is nested in.
    elements: int
    errors: int
    call_time: float  # Its own seconds for each element.
    busy: float  # The share of the time for which it was at work, or the share of its calls if it makes several.
    buffered: int | None
    buffered_bytes: int | None
    buffer_size: int | None
    executor: str | None
    settings: list[Setting]
    is_bottleneck: bool
    retries: int = 0


class Series(NamedTuple):
    """The history of one figure. Nobody changes it."""

    name: str
    points: list[tuple[float, float]]  # The seconds since the pass began, and the value.


class Findings(NamedTuple):
    """All that a `Report` says. Nobody changes it, and it refers to nothing of the pass."""

    bottleneck: str
    bound: str
    advice: list[str]
    gain: float | None
    seconds: float
    elements: int
    waiting: float  # The share of the time for which the consumer waited.
    cores_used: float
    cpu_budget: float
    ram_budget: int
    stages: list[StageRow]
    history: list[Series]


# What the two renderings share.

_WORD_HEADINGS = ("stage", "runs on")  # These columns are aligned to the left, and the others to the right.
_FIGURE_HEADINGS = ("elements", "errors", "each", "busy", "buffered")


def _summary(findings: Findings) -> str:
    rate = findings.elements / findings.seconds if findings.seconds else 0.0
    return (
        f"{findings.elements:,} elements in {show_seconds(findings.seconds)}, {show_number(rate)} a second. "
        f"The consumer waited {findings.waiting:.0%} of the time. {findings.cores_used:.1f} cores in use; "
        f"cpu_budget={findings.cpu_budget:g}, ram_budget={show_bytes(findings.ram_budget)}."
    )


def _figures(row: StageRow) -> list[str]:
    """The cells under `_FIGURE_HEADINGS`."""
    buffered = ""
    if row.buffered is not None:
        buffered = f"{row.buffered:,}"
        if row.buffered_bytes:
            buffered += f" ({show_bytes(row.buffered_bytes)})"
    errors = f"{row.errors:,}" if row.errors else ""
    if row.retries:
        errors = f"{row.errors:,} (retries: {row.retries:,})"
    return [f"{row.elements:,}", errors, show_seconds(row.call_time), f"{row.busy:.0%}", buffered]


def _consumer_row(findings: Findings) -> StageRow:
    busy = 1 - findings.waiting
    return StageRow(
        name="consumer",
        depth=0,
        elements=findings.elements,
        errors=0,
        call_time=findings.seconds * busy / max(findings.elements, 1),
        busy=busy,
        buffered=None,
        buffered_bytes=None,
        buffer_size=None,
        executor=None,
        settings=[],
        is_bottleneck=not any(row.is_bottleneck for row in findings.stages),
    )


# For a terminal.


def as_text(findings: Findings) -> str:
    lines = [_summary(findings), "", *_text_table(findings)]
    settings = [
        f"  {printable(row.name)}: {name}={value} ({reason})"
        for row in findings.stages
        for name, value, reason in row.settings
    ]
    if settings:
        lines += ["", "Settings", *settings]
    lines += ["", f"Bottleneck: {printable(findings.bottleneck)} ({findings.bound})"]
    lines += [f"  {printable(sentence)}" for sentence in findings.advice]
    return "\n".join(lines)


def _text_table(findings: Findings) -> list[str]:
    """A line for each stage, with `>` before the bottleneck."""
    consumer = _consumer_row(findings)
    table = [[*_WORD_HEADINGS, *_FIGURE_HEADINGS]]
    for row in findings.stages:
        table.append(["  " * row.depth + printable(row.name), printable(row.executor or ""), *_figures(row)])
    table.append([consumer.name, "", f"{consumer.elements:,}", "", "", f"{consumer.busy:.0%}", ""])
    markers = ["  "] + ["> " if row.is_bottleneck else "  " for row in [*findings.stages, consumer]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for marker, cells in zip(markers, table, strict=True):
        padded = [
            cell.ljust(widths[column]) if column < len(_WORD_HEADINGS) else cell.rjust(widths[column])
            for column, cell in enumerate(cells)
        ]
        lines.append((marker + "  ".join(padded)).rstrip())
    return lines


# For a browser.

_CHART_WIDTH = 260  # In pixels, as in the style of `figure`.
_CHART_HEIGHT = 64
_MAX_CHARTS = 24
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#39;"})
_STYLE = """
.asyncpipe{font:14px/1.45 system-ui,sans-serif;max-width:62em;overflow-wrap:anywhere}
.asyncpipe h3{font-size:1.15em;margin:1em 0 .3em}
.asyncpipe p,.asyncpipe ul{margin:.3em 0}
.asyncpipe .quiet{opacity:.72}
.asyncpipe .scroll{overflow-x:auto}
.asyncpipe table{border-collapse:collapse;table-layout:auto;margin:.4em 0;font-variant-numeric:tabular-nums}
.asyncpipe table th,.asyncpipe table td{padding:.3em .7em;text-align:right;white-space:nowrap;
 border-bottom:1px solid #8884}
.asyncpipe table .words{text-align:left}
.asyncpipe table .name{text-align:left;white-space:normal;min-width:11em}
.asyncpipe table tr.slow{background:#e8590c22;font-weight:600}
.asyncpipe .bar{display:inline-block;width:6em;height:.7em;margin-left:.5em;background:#8883;text-align:left}
.asyncpipe .bar span{display:block;height:100%;background:#3b82d6}
.asyncpipe .slow .bar span{background:#e8590c}
.asyncpipe .charts{display:flex;flex-wrap:wrap;gap:1em 2em}
.asyncpipe figure{margin:0;width:260px;font-size:12px}
.asyncpipe svg{display:block;border-bottom:1px solid #8888}
.asyncpipe .ends{display:flex;justify-content:space-between}
"""


def as_html_page(findings: Findings) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>asyncpipe report</title>'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark"></head>'
        f'<body style="margin:1.5em">{as_html_fragment(findings)}</body></html>\n'
    )


def as_html_fragment(findings: Findings) -> str:
    advice = "".join(f"<li>{_escape(sentence)}</li>" for sentence in findings.advice)
    # The two classes after ours keep a notebook from reading dollar signs in names as mathematics.
    return (
        f'<div class="asyncpipe tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>'
        f"<h3>Bottleneck: {_escape(findings.bottleneck)} ({_escape(findings.bound)})</h3><ul>{advice}</ul>"
        f'<p class="quiet">{_escape(_summary(findings))}</p>'
        f"{_html_stages(findings)}{_html_settings(findings)}{_html_history(findings)}</div>"
    )


def _escape(text: str) -> str:
    return printable(text).translate(_ESCAPES)


def _html_table(title: str, head: str, rows: list[str]) -> str:
    body = f"<thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody>"
    return f'<h3>{title}</h3><div class="scroll"><table>{body}</table></div>'


def _html_stages(findings: Findings) -> str:
    head = "".join(f'<th class="words">{heading}</th>' for heading in _WORD_HEADINGS)
    head += "".join(f"<th>{heading}</th>" for heading in _FIGURE_HEADINGS)
    return _html_table("Stages", head, [_html_stage(row) for row in [*findings.stages, _consumer_row(findings)]])


def _html_stage(row: StageRow) -> str:
    *others, busy, buffered = _figures(row)
    busy += _html_bar(row.busy)
    if row.buffered is not None:
        buffered += _html_bar(row.buffered / (row.buffer_size or 1))
    figures = "".join(f"<td>{figure}</td>" for figure in [*others, busy, buffered])
    opening_tag = '<tr class="slow">' if row.is_bottleneck else "<tr>"
    indent = 0.7 + 1.2 * row.depth
    return (
        f'{opening_tag}<td class="name" style="padding-left:{indent:g}em">{_escape(row.name)}</td>'
        f'<td class="words">{_escape(row.executor or "")}</td>{figures}</tr>'
    )


def _html_bar(share: float) -> str:
    return f'<span class="bar"><span style="width:{min(max(share, 0.0), 1.0):.0%}"></span></span>'


def _html_settings(findings: Findings) -> str:
    rows = [
        f'<tr><td class="name">{_escape(row.name)}</td><td class="words">{name}</td><td>{_escape(str(value))}</td>'
        f'<td class="name">{_escape(reason)}</td></tr>'
        for row in findings.stages
        for name, value, reason in row.settings
    ]
    head = '<th class="words">stage</th><th class="words">setting</th><th>value</th><th class="words">why</th>'
    return _html_table("Settings", head, rows) if rows else ""


def _html_history(findings: Findings) -> str:
    charts = "".join(_html_chart(series, findings.seconds) for series in findings.history[:_MAX_CHARTS])
    return f'<h3>Over time</h3><div class="charts">{charts}</div>' if charts else ""


def _html_chart(series: Series, seconds: float) -> str:
    """A step chart, in which each value holds until the next one."""
    last_time, last_value = series.points[-1]
    end = max(seconds, last_time, 1e-9)
    top = max(value for _, value in series.points)
    xs = [_CHART_WIDTH * time / end for time, _ in series.points]
    # The line stays a few pixels inside the picture, or its stroke would be clipped.
    ys = [_CHART_HEIGHT - 1 - (_CHART_HEIGHT - 4) * value / (top or 1) for _, value in series.points]
    steps = "".join(f"H{x:.1f}V{y:.1f}" for x, y in zip(xs, ys, strict=True))
    line = f"M{xs[0]:.1f} {ys[0]:.1f}{steps}H{_CHART_WIDTH}"
    name = _escape(series.name)
    return (
        f'<figure><figcaption>{name}<br><span class="quiet">last {show_number(last_value)}, '
        f"at most {show_number(top)}</span></figcaption>"
        f'<svg width="{_CHART_WIDTH}" height="{_CHART_HEIGHT}" role="img" aria-label="{name} over time">'
        f'<path d="{line}V{_CHART_HEIGHT}H{xs[0]:.1f}" fill="#3b82d622"/>'
        f'<path d="{line}" fill="none" stroke="#3b82d6" stroke-width="1.5"/></svg>'
        f'<div class="ends quiet"><span>0</span><span>{show_seconds(end)}</span></div></figure>'
    )
