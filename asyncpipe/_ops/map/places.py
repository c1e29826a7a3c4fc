"""Where a parallel map's calls run at first, and how many of them."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from asyncpipe._engine.calls import is_async
from asyncpipe._engine.session import Options
from asyncpipe._ops.map.settings import Settings
from asyncpipe._util.machine import usable_cores


def first_place(fn: Callable[[Any], Any], settings: Settings, known: str | None) -> str | Executor:
    """`known` is where earlier stages at this place of the pipeline ended up."""
    if is_async(fn) or (known == "coroutine" and settings.executor != "process"):
        return "coroutine"
    if settings.executor in (None, "auto"):
        return "inline" if settings.parallelism is None and settings.timeout is None else "thread"
    assert settings.executor is not None
    return settings.executor


def parallelism_at(place: str | Executor, options: Options) -> tuple[int, int]:
    """What `AUTOTUNE` starts from, and the most that it may come to."""
    cores = math.ceil(usable_cores())
    budget = max(1, min(cores, int(options.cpu_budget or cores)))
    if not isinstance(place, str):
        workers: int | None = getattr(place, "_max_workers", None)
        return workers or cores, 4 * workers if workers else 4096
    if place == "process":
        return budget, max(4 * cores, 16)
    if place == "thread":
        if options.cpu_budget:
            return budget, 1024
        return min(32, max(cores, 2) if options.autotune else cores + 4), 1024
    if place == "inline":
        return 1, 1
    return 16 if options.autotune else 64, 16_384  # gently, since a server may be on the other end
