"""A model frozen into flat lists, so that an optimiser can try many settings quickly and touch no node."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncpipe.autotune.formulas import Formula
from asyncpipe.autotune.nodes import AsyncInterleave, Node, Parameter
from asyncpipe.autotune.work import total_work


class Slot(NamedTuple):
    """One place in a list of settings."""

    node: Node
    kind: str  # "parallelism" or "buffer_size"
    parameter: Parameter
    copies: int  # how many live limits it stands for


class _Row(NamedTuple):
    formula: Formula
    consumer: int  # an earlier row, or -1 at the root
    weight: float
    bypass: bool
    parallelism: int  # places in the settings
    buffer_size: int


class Snapshot:
    """The two sweeps, the gradient and the buffered bytes, as functions of a list of settings."""

    def __init__(self, root: Node, consumer_time: float) -> None:
        self.consumer_time = consumer_time
        self.work = total_work(root)
        self.nodes: list[Node] = []  # each before its inputs
        self.values: list[float] = []  # the settings as they stand, with a constant wherever a node has no parameter
        self.slots: dict[int, Slot] = {}
        self.unit_bytes: list[float] = []
        self._fixed_bytes = 0.0
        self._rows: list[_Row] = []
        pending = [(root, -1, 1.0, False, 1)] if root.tunable else []
        while pending:
            node, consumer, weight, bypass, copies = pending.pop()
            copies *= node.copies
            for source, share, direct in reversed(node._feeds()):
                pending.append((source, len(self._rows), share, direct, copies))
            self._rows.append(_Row(node._formula(), consumer, weight, bypass, *self._add_settings(node, copies)))
            self.nodes.append(node)
        if len({slot.parameter for slot in self.slots.values()}) < len(self.slots):
            raise ValueError("a Parameter belongs to two nodes; give each its own, or use one node with copies=")
        self.free = {i: slot for i, slot in self.slots.items() if slot.parameter.tunable and slot.node.elements}

    def _add_settings(self, node: Node, copies: int) -> tuple[int, int]:
        sizer, size = node._memory()
        if sizer is None:
            self._fixed_bytes += size * copies
        parameters = node.parameters
        absent = node.open_inputs if isinstance(node, AsyncInterleave) else 1
        for kind in ("parallelism", "buffer_size"):
            parameter = parameters.get(kind)
            if parameter:
                self.slots[len(self.values)] = Slot(node, kind, parameter, copies)
            self.values.append(parameter.value if parameter else absent)
            self.unit_bytes.append(size * copies if parameter and parameter is sizer else 0.0)
        return len(self.values) - 2, len(self.values) - 1

    def minimums(self) -> list[float]:
        return [self.free[i].parameter.minimum if i in self.free else value for i, value in enumerate(self.values)]

    def buffered_bytes(self, values: Sequence[float]) -> float:
        return self._fixed_bytes + sum(self.unit_bytes[i] * values[i] for i in self.slots)

    def input_times(self, values: Sequence[float]) -> list[float]:
        """For each row, how often it asks its inputs. The consumer's time comes last, where the root's -1 finds it."""
        times = [self.consumer_time] * (len(self._rows) + 1)
        for row, (formula, consumer, _, _, c, _) in enumerate(self._rows):
            times[row] = formula.input_time(times[consumer], values[c])
        return times

    def output_times(self, values: Sequence[float]) -> list[float]:
        return self._sweep(values)[2][:-1]

    def output_time(self, values: Sequence[float]) -> float:
        return self._sweep(values)[1][-1]

    def _sweep(self, values: Sequence[float]) -> tuple[list[float], list[float], list[float]]:
        rows = self._rows
        times = self.input_times(values)
        supplies = [0.0] * len(times)
        outputs = [0.0] * len(times)
        for row in range(len(rows) - 1, -1, -1):
            formula, consumer, weight, bypass, c, n = rows[row]
            outputs[row] += formula.output_time(times[consumer], supplies[row], values[c], values[n])
            (outputs if bypass else supplies)[consumer] += weight * outputs[row]
        return times, supplies, outputs

    def gradient(self, values: Sequence[float]) -> tuple[float, list[float]]:
        """The output time, and its derivative in each setting: both sweeps again, in reverse."""
        rows = self._rows
        times, supplies, _ = self._sweep(values)
        by_output = [1.0] * len(times)
        by_supply = [1.0] * len(times)
        slopes = []
        for row, (formula, consumer, weight, bypass, c, n) in enumerate(rows):
            slopes.append(formula.slopes(times[consumer], supplies[row], values[c], values[n]))
            by_output[row] = weight * (by_output if bypass else by_supply)[consumer]
            by_supply[row] = by_output[row] * slopes[row][1]
        by_input_time = [0.0] * len(times)
        gradient = [0.0] * len(values)
        for row in range(len(rows) - 1, -1, -1):
            _, consumer, _, _, c, n = rows[row]
            output_by_t, _, output_by_c, output_by_n, input_by_t, input_by_c = slopes[row]
            by_input_time[consumer] += by_output[row] * output_by_t + by_input_time[row] * input_by_t
            gradient[c] = by_output[row] * output_by_c + by_input_time[row] * input_by_c
            gradient[n] = by_output[row] * output_by_n
        return supplies[-1], gradient
