"""The two optimisers, and the flat snapshot of a model on which they try out settings.

Both start low, and raise settings until a budget is spent or nothing gains. Each is a generator that yields between
steps, so that a caller on an event loop can let other tasks run.
"""

import math
from bisect import bisect_left
from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple

from asyncpipe.autotune.live import Calls, Consumer
from asyncpipe.autotune.nodes import AsyncInterleave, Node, Parameter, WeightedInput, own_work, total_work
from asyncpipe.autotune.waiting import Formula, overlap, overlap_slope

# Why a search stopped. These strings are public, and are stored in the model's file.
Reason = Literal["cpu_budget", "gil", "ram_budget", "good_enough", "no_gain", "maximum", "step_limit"]

# Up to this value a setting moves in fixed steps. Beyond it, it moves by factors, since calls that mostly wait may need
# a parallelism in the thousands.
_LINEAR_STEP_LIMIT = 8

# Hill climbing.
_GROWTH_FACTOR = 1.25
_MIN_BUFFER_GAIN = 1e-9  # In seconds. A larger buffer always gains a little, so it needs a threshold.
_MAX_SETTINGS_TO_TRY = 8  # With more, a sweep for each setting at each step costs too much, so the gradient picks.
_STEEP_SHARE = 1 / 4  # A slope counts as steep if it is at least this share of the steepest.

# Gradient descent. These are tf.data's values.
_STEP_SIZE = 0.1
_MAX_STEPS = 1000
_MIN_STEP_GAIN = 100e-9  # In seconds.
_ESSENTIAL_SHARE = 0.3  # A node counts against the CPU budget if it uses more than this share of the mean node's CPU.

# For the model of a running pipeline, whose elements may take less than a microsecond.
_MIN_STEP_SHARE = 1e-5  # Of the output time. It stands in for `_MIN_STEP_GAIN`.
_LIVE_GROWTH_FACTOR = 1.1  # A longer step could take memory that another stage needs.
_HEAD_START = 0.5  # The share of the calls that the target takes at the least, from which a search starts.


class Goal(NamedTuple):
    """The immutable limits of one search."""

    cpu_budget: float  # In cores.
    ram_budget: float  # In bytes.
    good_enough: float  # An output time that need not be beaten.


class Outcome(NamedTuple):
    """What a search chose, and why it stopped. The caller owns the list."""

    values: list[float]
    reason: Reason


Search = Generator[None, None, Outcome]


class Setting(NamedTuple):
    """An immutable record of which parameter one entry in a list of values stands for."""

    node: Node
    kind: str  # "parallelism" or "buffer_size".
    parameter: Parameter
    copies: int  # How many running stages share the value.
    visits: float  # The node's elements for each one of the root's.

    def calls_in_use(self, time: float) -> float:
        """How many calls each of its stages has under way on average, if the root gives an element every `time`."""
        return self.visits * self.node.self_time / self.copies / time


class _Row(NamedTuple):
    """One node of a snapshot. It is immutable."""

    formula: Formula
    consumer: int  # The index of an earlier row, or `_PIPELINE_CONSUMER` for the root.
    weight: float  # These three are as in `WeightedInput`, for the edge to the consumer.
    bypasses_formula: bool
    overlaps: bool
    parallelism_index: int  # These two are indices in a list of values.
    buffer_size_index: int


# A sweep's lists have an entry for each row, and a last one for the code that reads from the pipeline.
_PIPELINE_CONSUMER = -1


class _Sweep(NamedTuple):
    """Each row's times for one list of values. The caller owns the lists."""

    input_times: list[float]  # Between two requests that the row makes to its inputs.
    supply_times: list[float]  # What its inputs take to supply one of its outputs.
    output_times: list[float]  # What a request to the row takes.


class Snapshot:
    """A model as flat lists, which predicts times and memory for any list of values without touching a node.

    A list of values has two entries for each node: its parallelism and its buffer's size. Where the node has no such
    parameter, the entry is a constant. A snapshot does not change once it is made, and any one thread may use it.
    """

    def __init__(self, root: Node, consumer_time: float) -> None:
        self.consumer_time = consumer_time
        self.work = total_work(root)
        self.is_live = isinstance(root, Consumer)  # Whether it is made of the nodes in `live`.
        self.visits: dict[Node, float] = {}  # Each node's elements for one of the root's.
        self.nodes: list[Node] = []  # One for each row. Each comes before its inputs.
        self.values: list[float] = []  # As they were when the snapshot was made.
        self.unit_bytes: list[float] = []  # For each value, the memory that raising it by one costs.
        self.settings: dict[int, Setting] = {}  # By index in a list of values.
        self._fixed_bytes = 0.0
        self._rows: list[_Row] = []
        if root.tunable:
            self._add_tree(root)
        if len({setting.parameter for setting in self.settings.values()}) < len(self.settings):
            raise ValueError("a Parameter belongs to two nodes; give each its own, or use one node with copies=")
        # Nothing is known of a node that has produced no element, so its settings are left alone.
        self.tunable = {
            index: setting
            for index, setting in self.settings.items()
            if setting.parameter.tunable and setting.node.elements
        }

    def _add_tree(self, root: Node) -> None:
        pending = [(WeightedInput(root, 1.0), _PIPELINE_CONSUMER, 1)]
        while pending:
            (node, weight, bypasses, overlaps), consumer, consumer_copies = pending.pop()
            copies = consumer_copies * node.copies
            row = len(self._rows)
            pending += [(each, row, copies) for each in reversed(node._weighted_inputs())]
            index = len(self.values)
            self._rows.append(_Row(node._formula(), consumer, weight, bypasses, overlaps, index, index + 1))
            self.visits[node] = weight * self.visits[self.nodes[consumer]] if row else weight
            self.nodes.append(node)
            self._add_values(node, copies)

    def _add_values(self, node: Node, copies: int) -> None:
        sized_by, size = node._buffer_cost()
        if sized_by is None:
            self._fixed_bytes += size * copies
        parameters = node.parameters
        # An interleave with no parallelism reads all its inputs at once.
        default = node.open_inputs if isinstance(node, AsyncInterleave) else 1
        for kind in ("parallelism", "buffer_size"):
            parameter = parameters.get(kind)
            if parameter is None:
                self.values.append(default)
                self.unit_bytes.append(0.0)
            else:
                self.settings[len(self.values)] = Setting(node, kind, parameter, copies, self.visits[node])
                self.values.append(parameter.value)
                self.unit_bytes.append(size * copies if parameter is sized_by else 0.0)

    def minimums(self) -> list[float]:
        """A new list of values, with each tunable setting at its minimum."""
        values = list(self.values)
        for index, setting in self.tunable.items():
            values[index] = setting.parameter.minimum
        return values

    def lower_bound(self, goal: Goal) -> tuple[float, Reason]:
        """The output time at which a search may stop, and why."""
        bounds: list[tuple[float, Reason]] = [
            (self.work.cpu / goal.cpu_budget, "cpu_budget"),
            (self.work.gil, "gil"),
            (goal.good_enough, "good_enough"),
        ]
        return max(bounds)

    def first_values(self, goal: Goal) -> list[float]:
        """A new list of the values from which to search: the minimums, but for the `Calls` of a running pipeline.

        Those cannot meet the lower bound with fewer calls than Little's law gives. Starting part of the way there
        saves most of the steps, which the tuner takes on the event loop.
        """
        minimums = self.minimums()
        time = self.lower_bound(goal)[0] / _HEAD_START
        while 0 < time < math.inf:
            values = list(minimums)
            for index, setting in self.tunable.items():
                if isinstance(setting.node, Calls):
                    calls = math.floor(setting.calls_in_use(time))
                    values[index] = max(values[index], min(calls, setting.parameter.maximum))
            if values == minimums or self.buffered_bytes(values) <= _HEAD_START * goal.ram_budget:
                return values
            time *= 2
        return minimums

    def buffered_bytes(self, values: Sequence[float]) -> float:
        """The bytes held when every buffer is full."""
        return self._fixed_bytes + sum(self.unit_bytes[index] * values[index] for index in self.settings)

    def input_times(self, values: Sequence[float]) -> list[float]:
        """For each row, the time between two requests to its inputs. This sweep goes from the root to the leaves."""
        times = [self.consumer_time] * (len(self._rows) + 1)
        for row, (formula, consumer, _, _, _, parallelism_index, _) in enumerate(self._rows):
            times[row] = formula.input_time(times[consumer], values[parallelism_index])
        return times

    def output_times(self, values: Sequence[float]) -> list[float]:
        """For each row, the time that a request to it takes."""
        return self._sweep(values).output_times[: len(self._rows)]

    def output_time(self, values: Sequence[float]) -> float:
        """The time that a request to the whole pipeline takes. This is what the optimisers minimise."""
        return self._sweep(values).supply_times[_PIPELINE_CONSUMER]

    def _sweep(self, values: Sequence[float]) -> _Sweep:
        """Work out the input times, and then the other times from the leaves to the root."""
        rows = self._rows
        inputs = self.input_times(values)
        supplies = [0.0] * len(inputs)
        outputs = [0.0] * len(inputs)
        for row in reversed(range(len(rows))):
            formula, consumer, weight, bypasses_formula, overlaps, parallelism_index, buffer_size_index = rows[row]
            outputs[row] += formula.output_time(
                inputs[consumer], supplies[row], values[parallelism_index], values[buffer_size_index]
            )
            if bypasses_formula:
                outputs[consumer] += weight * outputs[row]
            elif overlaps:
                supplies[consumer] = overlap(supplies[consumer], weight * outputs[row])
            else:
                supplies[consumer] += weight * outputs[row]
        return _Sweep(inputs, supplies, outputs)

    def gradient(self, values: Sequence[float]) -> tuple[float, list[float]]:
        """The output time, and its derivative with respect to each value.

        This is reverse-mode differentiation: it goes back through both sweeps. Each `by_` list holds the derivative of
        the pipeline's output time with respect to one of each row's times.
        """
        rows = self._rows
        inputs, supplies, outputs = self._sweep(values)
        by_output = [1.0] * len(inputs)
        by_supply = [1.0] * len(inputs)
        row_slopes = []
        for row in range(len(rows)):
            formula, consumer, weight, bypasses_formula, overlaps, parallelism_index, buffer_size_index = rows[row]
            slopes = formula.slopes(
                inputs[consumer], supplies[row], values[parallelism_index], values[buffer_size_index]
            )
            row_slopes.append(slopes)
            by_output[row] = weight * (by_output[consumer] if bypasses_formula else by_supply[consumer])
            if overlaps:
                by_output[row] *= overlap_slope(weight * outputs[row], supplies[consumer])
            by_supply[row] = by_output[row] * slopes.output_by_supply

        by_input = [0.0] * len(inputs)
        gradient = [0.0] * len(values)
        for row in reversed(range(len(rows))):
            _, consumer, _, _, _, parallelism_index, buffer_size_index = rows[row]
            slopes = row_slopes[row]
            by_input[consumer] += by_output[row] * slopes.output_by_interval + by_input[row] * slopes.input_by_interval
            gradient[parallelism_index] = (
                by_output[row] * slopes.output_by_parallelism + by_input[row] * slopes.input_by_parallelism
            )
            gradient[buffer_size_index] = by_output[row] * slopes.output_by_buffer_size
        return supplies[_PIPELINE_CONSUMER], gradient


def hill_climb(model: Snapshot, goal: Goal) -> Search:
    """Keep raising the setting that gains most, until the output time is as low as the CPU budget or the GIL allows."""
    return _climb(model, goal, model.first_values(goal))


def _climb(model: Snapshot, goal: Goal, values: list[float]) -> Search:
    target, target_reason = model.lower_bound(goal)
    time = model.output_time(values)
    while time >= target:
        yield
        steps = _possible_steps(model, values)
        if not steps:
            return Outcome(values, "maximum")
        if len(steps) > _MAX_SETTINGS_TO_TRY:
            steps = _steepest_steps(model, values, steps)
            raised = _raise_together(model, goal, values, steps, time, target)
            if raised is not None:
                values, time = raised
                continue
            steps = dict(list(steps.items())[:2])  # The search is near its end, so try the best two one by one.
        best = _best_step(model, values, steps, time)
        if best is None:
            return Outcome(values, "no_gain")
        affordable = _affordable_value(model, goal, values, best, steps[best])
        if affordable == values[best]:
            return Outcome(values, "ram_budget")
        time = _raise_one(model, values, best, affordable, target)
    return Outcome(values, target_reason)


def _possible_steps(model: Snapshot, values: list[float]) -> dict[int, int]:
    """The next higher value of each setting that is below its maximum, by index."""
    steps = {}
    factor = _LIVE_GROWTH_FACTOR if model.is_live else _GROWTH_FACTOR
    for index, setting in model.tunable.items():
        value = values[index]
        higher = value + 1 if value < _LINEAR_STEP_LIMIT else max(value + 1, value * factor)
        step = min(int(higher), setting.parameter.maximum)
        if step > value:
            steps[index] = step
    return steps


def _min_gain(model: Snapshot, index: int) -> float:
    return _MIN_BUFFER_GAIN if model.tunable[index].kind == "buffer_size" else 0.0


def _best_step(model: Snapshot, values: list[float], steps: dict[int, int], time: float) -> int | None:
    """The index of the step that gains most, or None if none gains.

    Gains are compared per unit of the setting, so that long steps follow about the same route as steps of one would.
    """
    best = None
    best_gain = 0.0
    for index, value in steps.items():
        before = values[index]
        values[index] = value
        gain = (time - model.output_time(values)) / (value - before)
        values[index] = before
        if gain > max(best_gain, _min_gain(model, index)):
            best = index
            best_gain = gain
    return best


def _steepest_steps(model: Snapshot, values: list[float], steps: dict[int, int]) -> dict[int, int]:
    """The steps whose slope is close to the steepest, best first. A slope that gains is negative."""
    _, gradient = model.gradient(values)
    gaining = [index for index in steps if -gradient[index] > _min_gain(model, index)]
    gaining.sort(key=gradient.__getitem__)
    return {index: steps[index] for index in gaining if gradient[index] <= gradient[gaining[0]] * _STEEP_SHARE}


def _raise_together(
    model: Snapshot, goal: Goal, values: list[float], steps: dict[int, int], time: float, target: float
) -> tuple[list[float], float] | None:
    """New values and their output time after taking two or more of the first `steps` at once, or None.

    The steps must gain, fit the RAM budget and stay short of `target`, so that the search cannot overshoot.
    """
    chosen = list(steps)
    while len(chosen) > 1:
        trial = list(values)
        for index in chosen:
            trial[index] = steps[index]
        if model.buffered_bytes(trial) <= goal.ram_budget:
            trial_time = model.output_time(trial)
            if target <= trial_time < time:
                return trial, trial_time
        del chosen[len(chosen) // 2 :]
    return None


def _affordable_value(model: Snapshot, goal: Goal, values: list[float], index: int, wanted: int) -> int:
    """`wanted`, or the highest value below it that the RAM budget allows. It is never less than the current one."""
    spare_bytes = goal.ram_budget - model.buffered_bytes(values)
    unit_bytes = model.unit_bytes[index]
    if unit_bytes * (wanted - values[index]) <= spare_bytes:
        return wanted
    if spare_bytes <= 0:
        return int(values[index])
    return int(values[index] + spare_bytes // unit_bytes)


def _raise_one(model: Snapshot, values: list[float], index: int, wanted: int, target: float) -> float:
    """Raise `values[index]` to `wanted`, or to the first value that meets `target`. Return the new output time."""

    def set_value(value: int) -> float:
        values[index] = value
        return model.output_time(values)

    choices = range(int(values[index]) + 1, wanted + 1)
    time = set_value(wanted)
    if time < target:
        first_enough = bisect_left(choices, True, key=lambda value: set_value(value) < target)
        time = set_value(choices[first_enough])
    return time


class _CpuUser(NamedTuple):
    """An immutable record of a parallelism that counts against the CPU budget, with what one unit of it uses."""

    value_index: int
    cores: float
    gil_share: float


def gradient_descent(model: Snapshot, goal: Goal) -> Search:
    """Move all settings at once against the gradient. Once the CPU budget or the GIL is used up, only buffers move.

    tf.data takes every call that may be under way to be so. That would stop a running pipeline at once if it has more
    computing stages than cores, so its model stops where hill climbing does.
    """
    cpu_users = [] if model.is_live else _cpu_users(model)
    target, target_reason = model.lower_bound(goal)
    if not model.is_live:
        target, target_reason = goal.good_enough, "good_enough"
    values = model.first_values(goal)
    time, gradient = model.gradient(values)
    exhausted: Reason | None = None
    reason: Reason = "step_limit"
    for _ in range(_MAX_STEPS):
        yield
        if time < target:
            reason = target_reason
            break
        exhausted = exhausted or _exhausted_resource(cpu_users, values, goal)
        moving = [
            index
            for index, setting in model.tunable.items()
            if values[index] < setting.parameter.maximum and not (exhausted and setting.kind == "parallelism")
        ]
        if not moving:
            reason = exhausted or "maximum"
            break
        trial, reached_a_maximum = _descend(model, values, gradient, moving)
        if model.buffered_bytes(trial) > goal.ram_budget:
            reason = "ram_budget"
            break
        trial_time, gradient = model.gradient(trial)
        gain = time - trial_time
        if gain > 0:
            values = trial
            time = trial_time
        # A step that a maximum cut short says nothing about what the other settings can gain.
        least_gain = _MIN_STEP_SHARE * time if model.is_live else _MIN_STEP_GAIN
        if gain <= 0 or (gain < least_gain and not reached_a_maximum):
            reason = exhausted or "no_gain"
            break
    if model.is_live and reason == "ram_budget":
        return (yield from _climb(model, goal, _one_step_lower(model, values)))
    return Outcome(_round_within_budget(model, values, goal), reason)


def _cpu_users(model: Snapshot) -> list[_CpuUser]:
    mean_cpu = sum(own_work(node).cpu for node in model.nodes) / max(len(model.nodes), 1)
    users = []
    for index, setting in model.settings.items():
        work = own_work(setting.node)
        if setting.kind == "parallelism" and work.time and work.cpu > _ESSENTIAL_SHARE * mean_cpu:
            users.append(_CpuUser(index, setting.copies * work.cpu / work.time, setting.copies * work.gil / work.time))
    return users


def _exhausted_resource(users: list[_CpuUser], values: list[float], goal: Goal) -> Reason | None:
    if sum(values[user.value_index] * user.cores for user in users) > goal.cpu_budget:
        return "cpu_budget"
    if sum(values[user.value_index] * user.gil_share for user in users) > 1:
        return "gil"
    return None


def _descend(
    model: Snapshot, values: list[float], gradient: list[float], moving: list[int]
) -> tuple[list[float], bool]:
    """The values after one step of the settings in `moving`, and whether any of them reached its maximum."""
    # Measuring a large setting in units of its own size turns a fixed step into a factor.
    units = {index: max(1.0, values[index] - _LINEAR_STEP_LIMIT + 1) for index in moving}
    steepest = max(abs(gradient[index]) * unit for index, unit in units.items())
    trial = list(values)
    reached_a_maximum = False
    if steepest:
        for index, unit in units.items():
            parameter = model.tunable[index].parameter
            value = values[index] - _STEP_SIZE * unit * (gradient[index] * unit / steepest)
            if value >= parameter.maximum:
                reached_a_maximum = True
            trial[index] = min(max(value, parameter.minimum), parameter.maximum)
    return trial, reached_a_maximum


def _one_step_lower(model: Snapshot, values: list[float]) -> list[float]:
    """Whole values from which to climb to the RAM budget. Rounding would shortchange the stages that have few calls."""
    lower = list(values)
    for index, setting in model.tunable.items():
        lower[index] = max(setting.parameter.minimum, math.floor(values[index] / _LIVE_GROWTH_FACTOR))
    return lower


def _round_within_budget(model: Snapshot, values: list[float], goal: Goal) -> list[float]:
    """Round to the nearest integer, largest fractions first, but down where rounding up would pass the RAM budget."""
    rounded = [math.floor(value) if index in model.tunable else value for index, value in enumerate(values)]
    spare_bytes = goal.ram_budget - model.buffered_bytes(rounded)
    for index in sorted(model.tunable, key=lambda index: rounded[index] - values[index]):
        if values[index] - rounded[index] >= 0.5 and model.unit_bytes[index] <= spare_bytes:
            rounded[index] += 1
            spare_bytes -= model.unit_bytes[index]
    return rounded
