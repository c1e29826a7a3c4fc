"""The arguments of an interleave."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._engine.limits import AUTOTUNE, Autotune


@dataclass(frozen=True)
class Settings:
    cycle_length: int = 1
    block_length: int = 1
    sloppy: bool = False
    parallelism: int | Autotune | None = None  # None: one input at a time, and only on demand
    buffer_size: int | Autotune | None = None
    inputs_ahead: int | Autotune | None = None
    executor: str | Executor | None = None
    processes: int | None = None  # for `executor="process"`; None: one for each core


def checked_settings(
    cycle_length: Any,
    block_length: Any,
    num_parallel_calls: Any,
    sloppy: Any,
    buffer_output_elements: Any,
    prefetch_input_elements: Any,
    every_slot: bool = False,
    executor: Any = None,
) -> Settings:
    cycle_length = checks.integer("cycle_length", cycle_length, 1)
    block_length = checks.integer("block_length", block_length, 1)
    sloppy = checks.flag("sloppy", sloppy)
    parallelism = checks.tunable("num_parallel_calls", num_parallel_calls, 1)
    buffer_size = checks.tunable("buffer_output_elements", buffer_output_elements, 1)
    inputs_ahead = checks.tunable("prefetch_input_elements", prefetch_input_elements, 0)
    if not isinstance(executor, Executor):
        if executor is not None and not isinstance(executor, str):
            raise TypeError(f"executor must be a name or a concurrent.futures.Executor, not {executor!r}")
        checks.choice("executor", executor, ("inline", "thread", "process", "auto", None))
    if parallelism is None and executor not in (None, "inline"):
        parallelism = AUTOTUNE
    processes = parallelism if isinstance(parallelism, int) else None
    if isinstance(parallelism, int):
        if parallelism > cycle_length:
            raise ValueError(f"num_parallel_calls must be at most cycle_length ({cycle_length}), not {parallelism}")
        if inputs_ahead is None:  # the user has said how many inputs may be busy
            inputs_ahead = 0
    elif every_slot or sloppy:  # a slot that is not being read could never be the first that is ready
        parallelism = cycle_length
    return Settings(cycle_length, block_length, sloppy, parallelism, buffer_size, inputs_ahead, executor, processes)
