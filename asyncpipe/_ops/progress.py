"""`progress`: a tqdm bar."""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, OneToOne, cardinality_with_indexes
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage
from asyncpipe._util import threads


def check_bar_options(options: Mapping[str, Any]) -> None:
    """Refuse an unknown option when the dataset is built. tqdm would do so only once the pass has begun."""
    from tqdm import std

    # Only the bar for notebooks has the option "display".
    known = {*inspect.signature(std.tqdm.__init__).parameters, "display"} - {"self", "iterable", "kwargs"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"progress takes tqdm's options, and {unknown[0]} is not one of them")


@functools.cache
def _bar_type() -> Any:
    """A tqdm class that leaves nothing behind. The usual one starts a thread for good, and a lock between processes."""
    from tqdm.auto import tqdm

    bar_type: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar_type.set_lock(threading.RLock())
    return bar_type


@dataclass(eq=False, repr=False)
class Progress(OneToOne):
    """The immutable node of `progress`. It leaves no trace in a state, so it may come and go on resuming."""

    kind = "progress"
    excluded_from_state = True
    selects = True
    ignores_values = True

    options: Mapping[str, Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ProgressStage(self, context, mark)


class _ProgressStage(PassThrough[AnyRun]):
    """Shows its input's position, so the count is right after a restore or a skip. It draws the bar on the loop."""

    def __init__(self, node: Progress, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._options = {"total": _finite(node.cardinality()), "miniters": 1, **node.options}
        is_indexed = "total" not in node.options and any(source.has_index for source in node.walk())
        self._uncounted = node if is_indexed else None
        self._initial = self._options.pop("initial", 0)
        self._bar: Any = None

    async def pull(self, n: int) -> AnyRun:
        self._update_bar()  # The bar should be there while the first element is awaited.
        run = await self.input.pull(n)
        if self._uncounted is not None and self._bar is not None:  # Only now, since the read has built the index.
            node = self._uncounted
            self._uncounted = None
            with contextlib.suppress(OSError, ValueError):  # The reader whose files are at fault reports that.
                self._bar.total = _finite(await threads.run(lambda: cardinality_with_indexes(node, warns=False)))
        self._update_bar()
        return run

    async def gather(self, positions: Sequence[int]) -> AnyRun:
        run = await self.input.gather(positions)
        self._update_bar()
        return run

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _update_bar(self) -> None:
        if self.context.replaying:  # The bar starts after the replay, whose elements would inflate the rate.
            return
        count = self._initial + self.input.position
        if self._bar is None:
            self._bar = _bar_type()(initial=count, **self._options)
        elif not self._bar.disable:
            self._bar.update(count - self._bar.n)


def _finite(count: Cardinality) -> Cardinality:
    return None if count == math.inf else count
