"""`progress`: a tqdm bar."""

import functools
import inspect
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import OneToOne
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.stage import Stage


@functools.cache
def _bar_type() -> Any:
    from tqdm.auto import tqdm

    # Left to itself, tqdm starts a thread that never ends, and makes a lock between processes.
    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    return bar


def check_bar_options(options: Mapping[str, Any]) -> None:
    from tqdm import std

    known = {*inspect.signature(std.tqdm.__init__).parameters, "display"} - {"self", "iterable", "kwargs"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"progress takes tqdm's options, and {unknown[0]} is not one of them")


@dataclass(eq=False, repr=False)
class Progress(OneToOne):
    kind = "progress"
    excluded_from_state = selects = ignores_values = True

    options: Mapping[str, Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ProgressStage(self, context, mark)


class _ProgressStage(PassThrough):
    def __init__(self, node: Progress, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        total = node.cardinality()
        self._options = {"total": None if total == math.inf else total, "miniters": 1, **node.options}
        self._offset = self._options.pop("initial", 0)
        self._bar: Any = None

    async def pull(self, n: int) -> list[Any]:
        self._show()
        run = await self.input.pull(n)
        self._show()
        return run

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        run = await self.input.gather(positions)
        self._show()
        return run

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self) -> None:
        count = self._offset + self.input.position
        if self._bar is None:
            if not self.context.replaying:  # the rate would count what a restore skips
                self._bar = _bar_type()(initial=count, **self._options)
        elif not self._bar.disable:
            self._bar.update(count - self._bar.n)
