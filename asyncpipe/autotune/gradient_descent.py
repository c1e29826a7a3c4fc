"""Gradient descent: from the minimums, move all settings at once against the gradient."""

import math

from asyncpipe.autotune.search import SMALL, Goal, Reason, Search
from asyncpipe.autotune.snapshot import Snapshot
from asyncpipe.autotune.work import own_work

_STEP = 0.1
_MAX_STEPS = 1000
_MIN_GAIN = 100e-9
_ESSENTIAL_SHARE = 0.3


def gradient_descent(model: Snapshot, goal: Goal) -> Search:
    essential = _essential(model)
    values = model.minimums()
    time, gradient = model.gradient(values)
    spent: Reason | None = None
    reason: Reason = "step_limit"
    for _ in range(_MAX_STEPS):
        yield
        if time < goal.good_enough:
            reason = "good_enough"
            break
        spent = spent or _spent(essential, values, goal)
        moving = [
            i
            for i, slot in model.free.items()
            if values[i] < slot.parameter.maximum and not (spent and slot.kind == "parallelism")
        ]
        if not moving:
            reason = spent or "maximum"
            break
        trial, clamped = _step(model, values, gradient, moving)
        if model.buffered_bytes(trial) > goal.ram_budget:
            reason = "ram_budget"
            break
        after, gradient = model.gradient(trial)
        gain = time - after
        if gain > 0:
            values, time = trial, after
        # A step that a maximum cut short says nothing about what the other settings can gain.
        if gain <= 0 or (gain < _MIN_GAIN and not clamped):
            reason = spent or "no_gain"
            break
    return _round(model, values, goal), reason


def _essential(model: Snapshot) -> list[tuple[int, float, float]]:
    """The parallelisms that matter, each with the cores and the share of the GIL that one call of it uses."""
    even_share = sum(own_work(node).cpu for node in model.nodes) / max(len(model.nodes), 1)
    found = []
    for i, slot in model.slots.items():
        work = own_work(slot.node)
        if slot.kind == "parallelism" and work.time and work.cpu > _ESSENTIAL_SHARE * even_share:
            found.append((i, slot.copies * work.cpu / work.time, slot.copies * work.gil / work.time))
    return found


def _spent(essential: list[tuple[int, float, float]], values: list[float], goal: Goal) -> Reason | None:
    if sum(values[i] * cores for i, cores, _ in essential) > goal.cpu_budget:
        return "cpu_budget"
    if sum(values[i] * gil for i, _, gil in essential) > 1:
        return "gil"
    return None


def _step(model: Snapshot, values: list[float], gradient: list[float], moving: list[int]) -> tuple[list[float], bool]:
    # Measuring a large setting in units of its own size turns a fixed step into a factor.
    units = {i: max(1.0, values[i] - SMALL + 1) for i in moving}
    largest = max(abs(gradient[i]) * unit for i, unit in units.items())
    trial, clamped = list(values), False
    if largest:
        for i, unit in units.items():
            parameter = model.free[i].parameter
            value = values[i] - _STEP * unit * (gradient[i] * unit / largest)
            clamped |= value >= parameter.maximum
            trial[i] = min(max(value, parameter.minimum), parameter.maximum)
    return trial, clamped


def _round(model: Snapshot, values: list[float], goal: Goal) -> list[float]:
    """Round to the nearest, but down wherever rounding up would pass the RAM budget."""
    rounded = [math.floor(value) if i in model.free else value for i, value in enumerate(values)]
    spare = goal.ram_budget - model.buffered_bytes(rounded)
    for i in sorted(model.free, key=lambda i: rounded[i] - values[i]):
        if values[i] - rounded[i] >= 0.5 and model.unit_bytes[i] <= spare:
            rounded[i] += 1
            spare -= model.unit_bytes[i]
    return rounded
