"""Options of a whole pipeline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._engine.node import Node, OneToOne


@dataclass(frozen=True)
class Options:
    autotune: str | None = "hill_climb"
    cpu_budget: float | None = None
    ram_budget: int | None = None
    background: bool = False
    max_run_length: int | None = None
    allow_pickle: bool = False
    model_dir: str | None = None
    trace: str | None = None
    close_timeout: float = 3.0


@dataclass(eq=False, repr=False)
class WithOptions(OneToOne):
    kind = "with_options"
    excluded_from_state = selects = ignores_values = True
    has_no_stage = True

    settings: Mapping[str, Any]


def checked_options(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _checked(name, value) for name, value in named.items()}


def _checked(name: str, value: Any) -> Any:
    if name in ("background", "allow_pickle"):
        return checks.flag(name, value)
    if name == "close_timeout":
        return checks.seconds(name, value, zero=True)
    if value is None:
        return None
    if name == "autotune":
        return checks.choice(name, value, ("hill_climb", "gradient_descent", None))
    if name == "cpu_budget":
        return checks.positive(name, value, wanted="a number of cores")
    if name == "ram_budget":
        return math.ceil(checks.positive(name, value, wanted="a number of bytes"))
    return checks.integer(name, value, 1) if name == "max_run_length" else checks.local_path(name, value)


def options_of(root: Node) -> Options:
    settings: dict[str, Any] = {}
    for node in sorted(root.walk(), key=lambda node: node.serial):
        if isinstance(node, WithOptions):
            settings.update(node.settings)
    return Options(**settings)
