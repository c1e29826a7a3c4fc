"""What a report says, as plain data."""

from typing import NamedTuple


class Setting(NamedTuple):
    name: str
    value: int | str
    reason: str


class StageRow(NamedTuple):
    name: str
    depth: int  # of inner datasets
    elements: int
    errors: int
    call_time: float  # seconds of its own for each element
    busy: float  # the share of the time for which it was at work; of its calls, if it makes several at once
    buffered: int | None
    buffered_bytes: int | None
    buffer_size: int | None
    executor: str | None
    settings: list[Setting]
    is_bottleneck: bool


class Series(NamedTuple):
    name: str
    points: list[tuple[float, float]]  # seconds since the pass began, and the value


class Findings(NamedTuple):
    bottleneck: str
    bound: str
    advice: list[str]
    gain: float | None
    seconds: float
    elements: int
    waiting: float  # the consumer's share of the time
    cores_used: float
    cpu_budget: float
    ram_budget: int
    stages: list[StageRow]
    history: list[Series]
