"""The charts: a panel for each workload, with the best configuration of each peer."""

import re

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from harness.report import number

COLUMNS = 3
COLOURS = {"asyncpipe": "#d9480f", "peer, at its best": "#4c78a8", "hand-written floor": "#b5b9bf"}


def bars(results, panel, subjects):
    """(label, value, colour), best first. Of asyncpipe's cases, only `subjects` may stand."""
    found = []
    for case in results.workload.cases:
        figure = results.figure(case, panel.metric)
        if figure and not case.aside and re.search(panel.among, case.name):
            if case.is_peer:
                found.append((case.peer, figure.median, COLOURS["peer, at its best"]))
            elif case.peer == "floor":
                found.append((case.config.split(", ")[0], figure.median, COLOURS["hand-written floor"]))
            elif case in subjects:
                found.append((f"asyncpipe, {case.config.split(', ')[0]}", figure.median, COLOURS["asyncpipe"]))
    if len(ours := [bar for bar in found if bar[2] == COLOURS["asyncpipe"]]) == 1:
        found[found.index(ours[0])] = ("asyncpipe", *ours[0][1:])
    best = {}
    for bar in sorted(found, key=lambda bar: bar[1], reverse=panel.more_is_better):
        best.setdefault(bar[0], bar)
    return list(best.values())


def fill(axes, panel, rows, height):
    labels, values, colours = zip(*rows, strict=True)
    lengths = [value / values[0] if panel.more_is_better else values[0] / value for value in values]
    drawn = axes.barh(labels, lengths, color=colours, height=0.72)
    axes.bar_label(drawn, [number(value) for value in values], padding=3, fontsize=9)
    axes.set_title(f"{panel.title}\n{panel.metric}", loc="left", fontsize=10.5, fontweight="bold")
    axes.set(xlim=(0, 1.36), ylim=(height - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(everything, path):
    """Every workload, with the floors, and with those of asyncpipe's cases that a target is about."""
    panels = []
    for results in everything:
        subjects = [target.subject for target in results.workload.targets if target.bound is not None]
        panels += [(panel, bars(results, panel, subjects)) for panel in results.workload.panels]
    save(everything, panels, COLOURS, path)


def draw_jobs(everything, path):
    """Only the whole jobs, and only libraries."""
    colours = {label: colour for label, colour in COLOURS.items() if label != "hand-written floor"}
    panels = [
        (panel, [bar for bar in bars(results, panel, [panel.job]) if bar[2] in colours.values()])
        for results in everything
        for panel in results.workload.panels
        if panel.job
    ]
    save(everything, panels, colours, path)


def save(everything, panels, colours, path):
    panels = [(panel, rows) for panel, rows in panels if rows]
    lines = [panels[start : start + COLUMNS] for start in range(0, len(panels), COLUMNS)] or [[]]
    heights = [max((len(rows) for _, rows in line), default=1) for line in lines]
    figure = Figure(figsize=(12, 0.9 + 0.22 * sum(heights) + 0.7 * len(lines)), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1)
    grid = figure.add_gridspec(len(lines), COLUMNS, height_ratios=heights)
    for row, line in enumerate(lines):
        for column, (panel, rows) in enumerate(line):
            fill(figure.add_subplot(grid[row, column]), panel, rows, heights[row])
    title = "Longer is better: each bar is a share of the best in its panel"
    if any(run["quick"] for results in everything for run in results.runs):
        title += " (tiny sizes: these figures mean nothing)"
    figure.suptitle(title, fontsize=12)
    patches = [Patch(color=colour, label=label) for label, colour in colours.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    figure.savefig(path, dpi=110)
