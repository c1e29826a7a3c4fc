"""The Markdown tables."""

from statistics import median

from harness.spec import BEST_PEER, Case

QUICK = "**Tiny sizes (`--quick`): this shows that the cases work. The figures and verdicts mean nothing.**"
BRIDGED = "† An estimate: the two were in different runs, and are compared by way of a floor that was in both."
METHOD = """\
Each case has a process of its own, and they take turns. A figure is the median of the rounds and a ratio is the median
of the rounds' ratios, with the range in brackets. Every case's output is checked. A floor is hand-written code that
does the least possible. No target is held against a row marked *aside*: it does other work, or is no pipeline library.
`spin ns` is the time of a fixed loop, which shows how fast the machine was; `noise` is the cores that others used."""


def number(value):
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if isinstance(value, float) else str(value)


def spread(figure, unit=""):
    low, high = number(min(figure.values)), number(max(figure.values))
    return number(figure.median) + unit + (f" ({low} to {high})" if low != high else "") + " †" * figure.bridged


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def target_row(results, target):
    verdict = results.verdict(target)
    unit = "×" if target.over else f" {target.metric}"
    peer = "-"
    if verdict.peer:
        peer_unit = "×" if isinstance(target.over, Case) else f" {target.metric}"
        figure = number(verdict.peer_figure.median) + peer_unit + " †" * verdict.peer_figure.bridged
        peer = f"{figure} ({verdict.peer.peer})"
    word = "**missed**" if verdict.word == "missed" else verdict.word
    if target.over == BEST_PEER and verdict.measured and verdict.absent:
        word += f", without {', '.join(dict.fromkeys(case.peer for case in verdict.absent))}"
    bound = "-" if target.bound is None else f"{target.relation} {target.bound:,g}{unit}"
    measured = spread(verdict.measured, unit) if verdict.measured else "-"
    return [results.workload.label, target.what, bound, measured, peer, word]


def targets(everything):
    rows = [target_row(results, target) for results in everything for target in results.workload.targets]
    text = table(["Workload", "What", "Target", "asyncpipe", "Best peer", "Verdict"], rows)
    quick = [QUICK] if any(run["quick"] for results in everything for run in results.runs) else []
    return "\n\n".join([*quick, text, *([BRIDGED] if "†" in text else [])])


def details(results, only=None):
    cases = [c for c in results.workload.cases if results.outcome(c) and (only is None or c.name in only)]
    keys = dict.fromkeys(key for c in cases for figures in results.outcome(c).get("rounds", []) for key in figures)
    columns = sorted(keys, key=lambda key: key in ("spin ns", "noise")) or ["outcome"]

    def cells(case):
        outcome = results.outcome(case)
        if "error" in outcome:
            return [f"**failed**: {outcome['error'][:120]}", *[""] * len(columns)]
        first, *rest = (results.figure(case, column) for column in columns)
        rest = [number(median(figure.values)) if figure else "-" for figure in rest]
        earlier = results.latest(case) is not results.runs[-1]
        return [spread(first) if first else "-", *rest, f"{len(outcome['rounds'])}{', earlier run' * earlier}"]

    rows = [[case.peer, case.config + " (*aside*)" * case.aside, *cells(case)] for case in cases]
    return f"## {results.workload.title}\n\n" + table(["peer", "configuration", *columns, "rounds"], rows)


def page(everything):
    runs = [run for results in everything for run in results.runs]
    machines = "; ".join(dict.fromkeys(run["machine"] for run in runs))
    libraries = ", ".join(dict.fromkeys(f"{name} {v}" for run in runs for name, v in run["versions"].items()))
    dates = " to ".join(dict.fromkeys(pick(run["date"] for run in runs) for pick in (min, max)))
    parts = [
        "# Benchmark results",
        f"Written by `make bench`, {dates}, on {machines}. Versions: {libraries}.",
        METHOD,
        "## Targets",
        targets(everything),
        "![The best configuration of each library on each workload](chart.png)",
    ]
    for results in everything:
        parts += [details(results), results.workload.method]
    return "\n\n".join(parts) + "\n"
