"""What a workload declares: its cases, its targets and its panels in the chart."""

import contextlib
import importlib
import operator
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

FEEDS = ["parquet", "shuffle", "tokens", "csv", "jsonl", "gzip", "examples", "pack", "replay", "lm"]
JOBS = ["lm", "parquet", "job", "w2", "w5", "w8"]  # The manual's page on performance shows these.
GROUPS = {"feeds": FEEDS, "jobs": JOBS}
WORKLOADS = {
    "w1": "w1_overhead",
    "w1p": "w1p_prefetch",
    "w2z": "w2z_noop",
    "w2": "w2_latency",
    "w3": "w3_images",
    "w4": "w4_gil",
    "w5": "w5_arrays",
    "w6": "w6_interleave",
    "w7": "w7_cache",
    "w8": "w8_checkpoint",
    "w8f": "w8f_files",
    "w9": "w9_import",
    "rewrites": "rewrites",
    "scaling": "scaling",
    "wakeup": "wakeup",
    "job": "job",
    **{name: f"feeds.{name}" for name in [*FEEDS, "growth"]},
}
BEST_PEER = "the best peer"
RELATIONS = {"<": operator.lt, "≤": operator.le, "≥": operator.ge, ">": operator.gt}


def scratch(*parts):
    """A folder for generated data, which is kept for the next run."""
    path = Path(tempfile.gettempdir(), "asyncpipe-bench", *parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


def data_scale():
    """The factor on the size of the feeds' data. It is in the environment, so that each case's process has it too."""
    return float(os.environ.get("BENCH_SCALE", 1))


def expanded(names):
    """The keys of the workloads that a command line names: a group stands for its members, and none for all."""
    keys = [key for name in names or WORKLOADS for key in GROUPS.get(name, [name])]
    return list(dict.fromkeys(keys))


@dataclass(frozen=True)
class Case:
    """One row of a table. `fn` imports its library itself, so that each process loads only one."""

    peer: str
    config: str
    fn: Callable
    kwargs: dict
    cold: bool = False  # a new process for each turn, and no warm-up
    aside: bool = False  # shown, but does other work or is no pipeline library, so no target is held against it
    private: bool = False  # it uses private names, so it cannot run on another revision
    most_rounds: int | None = None  # for a case that is slow, and far from deciding a target

    @property
    def name(self):
        return f"{self.peer} | {self.config}"

    @property
    def is_peer(self):
        return self.peer not in ("asyncpipe", "floor")

    def but(self, **changes):
        return replace(self, **changes)


def case(peer, config, fn, **kwargs):
    return Case(peer, config, fn, kwargs)


@dataclass(frozen=True)
class Target:
    """The `metric` of `subject`, divided by that of `over` if there is one, stands in `relation` to `bound`."""

    what: str
    subject: Case
    metric: str
    relation: str
    bound: float | None  # None: the figure is only shown
    over: Case | str | None = None  # a case, or BEST_PEER
    among: str | None = ""  # a pattern for the peers that it is set beside; None for none

    @property
    def more_is_better(self):
        return self.relation in ("≥", ">")


@dataclass(frozen=True)
class Panel:
    title: str
    metric: str
    more_is_better: bool = True
    among: str = ""
    job: Case | None = None  # With this, the panel is also in the manual's chart, where this case stands for asyncpipe.


@dataclass(frozen=True)
class Workload:
    """A module of `workloads`. Its docstring is a title and the method; it has CASES, TARGETS and `measure`.

    `measure(fn, quick, **kwargs)` takes one turn of a case, checks the output, and returns a dict of figures.
    Optional: PANELS, ROUNDS, WATCH_MEMORY, and `prepared(quick)`, a context manager that is held around all turns
    and may give environment variables for the cases.
    """

    key: str
    title: str
    method: str
    cases: list[Case]
    targets: list[Target]
    panels: list[Panel]
    rounds: int
    watch_memory: bool
    measure: Callable
    prepared: Callable

    @classmethod
    def load(cls, key):
        module = importlib.import_module(f"workloads.{WORKLOADS[key]}")
        title, _, method = module.__doc__.strip().partition("\n")
        return cls(
            key,
            title,
            method.strip(),
            module.CASES,
            module.TARGETS,
            getattr(module, "PANELS", []),
            getattr(module, "ROUNDS", 5),
            getattr(module, "WATCH_MEMORY", False),
            module.measure,
            getattr(module, "prepared", lambda quick: contextlib.nullcontext()),
        )

    @property
    def label(self):
        return self.title.split()[0].rstrip(":")

    def rivals(self, among):
        if among is None:
            return []
        return [c for c in self.cases if c.is_peer and not c.aside and re.search(among, c.name)]
