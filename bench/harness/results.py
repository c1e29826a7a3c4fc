"""The stored figures, and the ratios and verdicts that follow from them."""

import json
import os
import platform
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import median

from harness.spec import BEST_PEER, RELATIONS, Case, data_scale

LIBRARIES = (
    "asyncpipe numpy tensorflow-cpu torch torchdata grain spdl aiostream streamable webdataset "
    "datasets pyarrow tokenizers msgspec isal opencv-python-headless"
)


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return f"{len(os.sched_getaffinity(0))} cores of {model or platform.machine()}, Python {platform.python_version()}"


def versions():
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES.split()}
    return {name: distribution.version for name, distribution in found.items() if distribution}


class Store:
    """A JSON file for each workload, with every run that holds the latest outcome of some case."""

    def __init__(self, folder):
        self._folder = folder / "raw"

    def results(self, workload):
        path = self._folder / f"{workload.key}.json"
        return Results(workload, json.loads(path.read_text()) if path.exists() else [])

    def add(self, workload, outcomes, quick, seconds):
        new = {
            "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            "machine": machine(),
            "versions": versions(),
            "quick": quick,
            "scale": data_scale(),
            "seconds": round(seconds, 1),
            "cases": outcomes,
        }
        kept, wanted = [new], {case.name for case in workload.cases} - outcomes.keys()
        for run in reversed(self.results(workload).runs):
            alike = all(run.get(key) == new[key] for key in ("quick", "scale", "machine"))
            if alike and wanted & run["cases"].keys():
                kept.insert(0, run)
                wanted -= run["cases"].keys()
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f"{workload.key}.draft"
        draft.write_text(json.dumps(kept, indent=1) + "\n")
        draft.replace(self._folder / f"{workload.key}.json")


@dataclass(frozen=True)
class Figure:
    """One value for each round."""

    values: list[float]
    bridged: bool = False  # a ratio between two runs, by way of a floor that was in both

    @property
    def median(self):
        return median(self.values)


@dataclass(frozen=True)
class Verdict:
    word: str
    measured: Figure | None
    peer: Case | None
    peer_figure: Figure | None
    absent: list[Case]  # peers that failed or have not run


def series(run, case, metric):
    rounds = run["cases"].get(case.name, {}).get("rounds", []) if run else []
    return [figures[metric] for figures in rounds if figures.get(metric) is not None]


def paired(run, case, over, metric):
    return [a / b for a, b in zip(series(run, case, metric), series(run, over, metric), strict=False)]


class Results:
    def __init__(self, workload, runs):
        self.workload, self.runs = workload, runs

    def latest(self, case):
        return next((run for run in reversed(self.runs) if case.name in run["cases"]), None)

    def outcome(self, case):
        run = self.latest(case)
        return run["cases"][case.name] if run else {}

    def figure(self, case, metric):
        values = series(self.latest(case), case, metric)
        return Figure(values) if values else None

    def ratio(self, case, over, metric):
        """The ratio in each round. Figures of different runs are never divided directly: the machine drifts."""
        run, other = self.latest(case), self.latest(over)
        if (run is other or over.peer == "floor") and (values := paired(run, case, over, metric)):
            return Figure(values)
        for floor in (c for c in self.workload.cases if c.peer == "floor"):
            here, there = paired(run, case, floor, metric), paired(other, over, floor, metric)
            if here and there:
                return Figure([value / median(there) for value in here], bridged=True)
        return None

    def verdict(self, target):
        def quantity(case):
            if isinstance(target.over, Case):
                return self.ratio(case, target.over, target.metric)
            return self.figure(case, target.metric)

        def extreme(figures, highest):
            figures = [(case, figure) for case, figure in figures if figure]
            return (max if highest else min)(figures, key=lambda pair: pair[1].median, default=(None, None))

        rivals = self.workload.rivals(target.among)
        if target.over == BEST_PEER:
            ratios = [(rival, self.ratio(target.subject, rival, target.metric)) for rival in rivals]
            peer, measured = extreme(ratios, highest=not target.more_is_better)
            peer_figure = peer and quantity(peer)
        else:
            measured = quantity(target.subject)
            peer, peer_figure = extreme([(rival, quantity(rival)) for rival in rivals], highest=target.more_is_better)

        if "error" in self.outcome(target.subject):
            word = "failed"
        elif measured is None:
            word = "not measured"
        elif target.bound is None:
            word = "no bound"
        else:
            word = "met" if RELATIONS[target.relation](measured.median, target.bound) else "missed"
        return Verdict(word, measured, peer, peer_figure, [r for r in rivals if "rounds" not in self.outcome(r)])
