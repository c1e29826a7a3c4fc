"""Hill climbing: from the minimums, keep raising the setting that gains most."""

from bisect import bisect_left

from asyncpipe.autotune.search import SMALL, Goal, Reason, Search
from asyncpipe.autotune.snapshot import Snapshot

_BUFFER_GAIN = 1e-9
_FEW = 8  # with more settings than this, trying each one at each step would cost too much


def hill_climb(model: Snapshot, goal: Goal) -> Search:
    floors: list[tuple[float, Reason]] = [
        (model.work.cpu / goal.cpu_budget, "cpu_budget"),
        (model.work.gil, "gil"),
        (goal.good_enough, "good_enough"),
    ]
    target, reached = max(floors)
    values = model.minimums()
    time = model.output_time(values)
    while time >= target:
        yield
        steps = {i: _next(values[i], slot.parameter.maximum) for i, slot in model.free.items()}
        steps = {i: value for i, value in steps.items() if value > values[i]}
        if not steps:
            return values, "maximum"
        if len(steps) > _FEW:
            steps = _steepest(model, values, steps)
            if len(steps) > 1 and (moved := _raise_together(model, goal, values, steps, time, target)):
                values, time = moved
                continue
            steps = dict(list(steps.items())[:2])
        best = _best_step(model, values, steps, time)
        if best is None:
            return values, "no_gain"
        affordable = _affordable(model, goal, values, best, steps[best])
        if affordable == values[best]:
            return values, "ram_budget"
        time = _raise_one(model, values, best, affordable, target)
    return values, reached


def _next(value: float, maximum: int) -> int:
    return min(int(value + 1 if value < SMALL else value * 1.25), maximum)


def _needed_gain(model: Snapshot, index: int) -> float:
    return _BUFFER_GAIN if model.free[index].kind == "buffer_size" else 0.0


def _best_step(model: Snapshot, values: list[float], steps: dict[int, int], time: float) -> int | None:
    """Gains are compared per unit, so that long steps take about the path that steps of one would."""
    best, best_gain = None, 0.0
    for i, value in steps.items():
        before, values[i] = values[i], value
        gain = (time - model.output_time(values)) / (value - before)
        values[i] = before
        if gain > max(best_gain, _needed_gain(model, i)):
            best, best_gain = i, gain
    return best


def _steepest(model: Snapshot, values: list[float], steps: dict[int, int]) -> dict[int, int]:
    """The steps whose slope is close to the steepest, best first."""
    _, gradient = model.gradient(values)
    gaining = sorted((i for i in steps if -gradient[i] > _needed_gain(model, i)), key=gradient.__getitem__)
    return {i: steps[i] for i in gaining if gradient[i] <= gradient[gaining[0]] / 4}


def _raise_together(
    model: Snapshot, goal: Goal, values: list[float], steps: dict[int, int], time: float, target: float
) -> tuple[list[float], float] | None:
    """Take as many of `steps` as gain and stay short of the target and the budget; the last steps go one by one."""
    chosen = list(steps)
    while len(chosen) > 1:
        trial = list(values)
        for i in chosen:
            trial[i] = steps[i]
        if model.buffered_bytes(trial) <= goal.ram_budget and target <= (after := model.output_time(trial)) < time:
            return trial, after
        del chosen[len(chosen) // 2 :]
    return None


def _affordable(model: Snapshot, goal: Goal, values: list[float], index: int, wanted: int) -> int:
    spare = goal.ram_budget - model.buffered_bytes(values)
    unit = model.unit_bytes[index]
    if unit * (wanted - values[index]) <= spare:
        return wanted
    return int(values[index] + (spare // unit if spare > 0 else 0))


def _raise_one(model: Snapshot, values: list[float], index: int, wanted: int, target: float) -> float:
    """Raise a setting to `wanted`, or to the first value before that which meets the target."""

    def time_at(value: int) -> float:
        values[index] = value
        return model.output_time(values)

    choices = range(int(values[index]) + 1, wanted + 1)
    time = time_at(wanted)
    if time < target:
        time = time_at(choices[bisect_left(choices, True, key=lambda value: time_at(value) < target)])
    return time
