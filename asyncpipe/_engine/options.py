"""Options of a whole pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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


def options_of(root: Node) -> Options:
    settings: dict[str, Any] = {}
    for node in sorted(root.walk(), key=lambda node: node.serial):
        if isinstance(node, WithOptions):
            settings.update(node.settings)
    return Options(**settings)
