"""Throughput and settings over time: a pair of panels for each workload."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

COLOURS = {"hill_climb": "#d9480f", "gradient_descent": "#4c78a8"}
STYLES = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))]
BIN = 0.2  # seconds


def draw(outcomes, path):
    """`outcomes` maps a title to an `Outcome`."""
    figure = Figure(figsize=(12, 0.4 + 1.9 * len(outcomes)), layout="constrained")
    panels = figure.subplots(len(outcomes), 2, squeeze=False)
    for (title, outcome), (speed, settings) in zip(outcomes.items(), panels, strict=True):
        edges = outcome.phase * np.arange(len(outcome.best) + 1)
        speed.stairs([rate for _, rate in outcome.best], edges, baseline=None, color="#555", label="best fixed")
        styles = {}
        for optimiser, trial in outcome.trials.items():
            starts, colour = np.arange(0, edges[-1] - BIN / 2, BIN), COLOURS[optimiser]
            speed.plot(starts + BIN / 2, [trial.rate(at, at + BIN) for at in starts], color=colour, label=optimiser)
            for series in trial.report.to_dict()["history"]:
                name = series["name"]
                if ": " in name and not name.endswith(": buffered"):
                    label = None if name in styles else name
                    style = styles.setdefault(name, STYLES[len(styles) % len(STYLES)])
                    settings.step(*np.array(series["points"]).T, where="post", c=colour, ls=style, label=label)
        speed.set_title(title, loc="left", fontsize=10, fontweight="bold")
        speed.set(ylabel="elements a second", xlim=(0, edges[-1]), ylim=(0, None))
        settings.set_title("settings", loc="left", fontsize=10)
        settings.set(xlim=(0, edges[-1]), yscale="log")
        settings.yaxis.set(major_formatter="{x:,.0f}", minor_formatter=NullFormatter())
        if styles:
            settings.legend(fontsize=7, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        for axes in speed, settings:
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("seconds", fontsize=10)
    figure.savefig(path, dpi=100)
