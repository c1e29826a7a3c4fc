"""A report as HTML. It has no scripts and fetches nothing, and takes its text colour from the notebook's theme."""

from asyncpipe._report.findings import Findings, Series, StageRow
from asyncpipe._report.text import HEADINGS, cells, summary
from asyncpipe._util.units import printable, show_number, show_seconds

_WIDTH, _HEIGHT = 260, 64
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


def page(findings: Findings) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>asyncpipe report</title>'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark"></head>'
        f'<body style="margin:1.5em">{fragment(findings)}</body></html>\n'
    )


def fragment(findings: Findings) -> str:
    advice = "".join(f"<li>{_text(sentence)}</li>" for sentence in findings.advice)
    charts = "".join(_chart(series, findings.seconds) for series in findings.history[:_MAX_CHARTS])
    # The two classes after ours keep a notebook from reading dollar signs in names as mathematics.
    return (
        f'<div class="asyncpipe tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>'
        f"<h3>Bottleneck: {_text(findings.bottleneck)} ({_text(findings.bound)})</h3><ul>{advice}</ul>"
        f'<p class="quiet">{_text(summary(findings))}</p>{_stages(findings)}{_settings(findings)}'
        + (f'<h3>Over time</h3><div class="charts">{charts}</div>' if charts else "")
        + "</div>"
    )


def _text(text: str) -> str:
    return printable(text).translate(_ESCAPES)


def _bar(share: float) -> str:
    return f'<span class="bar"><span style="width:{min(max(share, 0.0), 1.0):.0%}"></span></span>'


def _table(title: str, head: str, rows: list[str]) -> str:
    body = f"<thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody>"
    return f'<h3>{title}</h3><div class="scroll"><table>{body}</table></div>'


def _stages(findings: Findings) -> str:
    consumer = StageRow(
        "consumer",
        0,
        findings.elements,
        0,
        findings.seconds * (1 - findings.waiting) / max(findings.elements, 1),
        1 - findings.waiting,
        *(None, None, None, None),
        [],
        not any(row.is_bottleneck for row in findings.stages),
    )
    head = "".join(f'<th class="words">{name}</th>' for name in HEADINGS[:2])
    head += "".join(f"<th>{name}</th>" for name in HEADINGS[2:])
    return _table("Stages", head, [_stage(row) for row in [*findings.stages, consumer]])


def _stage(row: StageRow) -> str:
    executor, *figures = map(_text, cells(row))
    figures[-2] += _bar(row.busy)
    if row.buffered is not None:
        figures[-1] += _bar(row.buffered / (row.buffer_size or 1))
    return (
        ('<tr class="slow">' if row.is_bottleneck else "<tr>")
        + f'<td class="name" style="padding-left:{0.7 + 1.2 * row.depth:g}em">{_text(row.name)}</td>'
        + f'<td class="words">{executor}</td>{"".join(f"<td>{figure}</td>" for figure in figures)}</tr>'
    )


def _settings(findings: Findings) -> str:
    rows = [
        f'<tr><td class="name">{_text(row.name)}</td><td class="words">{name}</td><td>{_text(str(value))}</td>'
        f'<td class="name">{_text(reason)}</td></tr>'
        for row in findings.stages
        for name, value, reason in row.settings
    ]
    head = '<th class="words">stage</th><th class="words">setting</th><th>value</th><th class="words">why</th>'
    return _table("Settings", head, rows) if rows else ""


def _chart(series: Series, seconds: float) -> str:
    end = max(seconds, series.points[-1][0], 1e-9)
    top = max(value for _, value in series.points)
    heights = [_HEIGHT - 1 - (_HEIGHT - 4) * value / (top or 1) for _, value in series.points]
    places = [_WIDTH * time / end for time, _ in series.points]
    steps = "".join(f"H{x:.1f}V{y:.1f}" for x, y in zip(places, heights, strict=True))
    line = f"M{places[0]:.1f} {heights[0]:.1f}{steps}H{_WIDTH}"
    return (
        f'<figure><figcaption>{_text(series.name)}<br><span class="quiet">last {show_number(series.points[-1][1])}, '
        f"at most {show_number(top)}</span></figcaption>"
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="{_text(series.name)} over time">'
        f'<path d="{line}V{_HEIGHT}H{places[0]:.1f}" fill="#3b82d622"/>'
        f'<path d="{line}" fill="none" stroke="#3b82d6" stroke-width="1.5"/></svg>'
        f'<div class="ends quiet"><span>0</span><span>{show_seconds(end)}</span></div></figure>'
    )
