"""What goes along with a pass: its warm start, its tuner, and the files that are written at its end."""

import asyncio
import importlib
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import PARALLELISM, StageGroup
from asyncpipe._util import threads

if TYPE_CHECKING:
    from asyncpipe._tuner.model_store import ModelStore
    from asyncpipe._tuner.tuner import Tuner

# A tuner's first steps cost as much as a few hundred quick calls, so a pass gets one only once it has finished so many
# calls or reads, or has lasted so long. Both are multiplied by the number of passes that are open in the process, since
# a server with a request for each has no time to spare.
_ENOUGH_CALLS = 16
_ENOUGH_SECONDS = 0.25
_MAX_CROWD = 256
_FEW_PASSES = 4  # Among no more than these, a pass also gets one as soon as it is short of calls, or has a budget.
_START_DELAY = 0.01  # Between two looks at whether it is time, likewise multiplied.
_TUNER_MODULE = "asyncpipe._tuner.tuner"

# For each dataset, the settings that its last pass ended with.
_last_settings: weakref.WeakKeyDictionary[Node, dict[str, Any]] = weakref.WeakKeyDictionary()
_open_passes: "weakref.WeakSet[Tuning]" = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_passes.clear)


class Tuning:
    """Starts and stops the tuner of one pass, and writes the pass's model and trace. The driver calls it on the loop.

    The tuner is imported and started only once the pass has done enough work to need it. A fault in here costs speed or
    a file, and gives a warning. It never touches the data.
    """

    def __init__(self, root: Node, consumer: StageGroup, session: Session) -> None:
        self._root = root
        self._consumer = consumer
        self._session = session
        self._context: Context | None = None  # Set from `begin` until the tuner's task is started in it, or `end`.
        self._timer: asyncio.TimerHandle | None = None  # Set once a stage works ahead.
        self._tuner: Tuner | None = None
        self._store: ModelStore | None = None
        self._files_are_due = False
        if session.options.autotune:
            consumer.warm_start(_last_settings.get(root, {}))

    async def begin(self, context: Context, *, own_loop: bool) -> None:
        """The stages under `context` are about to be read."""
        session = self._session
        options = session.options
        session.clock = asyncio.get_running_loop().time
        session.start_tuner = self._watch
        session.has_own_loop = own_loop
        session.timeline.begin(session.clock())
        self._context = context
        self._files_are_due = True
        _open_passes.add(self)
        if options.model_dir is not None and options.autotune and self._store is None:
            from asyncpipe._tuner.model_store import ModelStore  # It brings the model, which is slow to import.

            self._store = ModelStore(options.model_dir, self._root, session)
            if not self._consumer.settings.earlier:
                self._consumer.warm_start(await threads.run(self._store.load))

    def end(self) -> None:
        """The stages have closed."""
        session = self._session
        session.timeline.end(session.clock())
        session.start_tuner = lambda: None
        self._context = None
        _open_passes.discard(self)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._tuner is not None:
            self._tuner.close()
            _last_settings[self._root] = self._consumer.tuned_settings()

    def has_files(self) -> bool:
        return self._files_are_due and (self._store is not None or self._session.options.trace is not None)

    def write_files(self) -> None:
        """Write what is due. It blocks, and may be called on any thread after `end`."""
        if not self.has_files():
            return
        self._files_are_due = False
        session = self._session
        if self._store is not None:
            self._store.save_last(self._consumer, self._tuner.model if self._tuner else None)
        if session.options.trace is not None:
            from asyncpipe._report.trace import write_trace

            try:
                write_trace(os.path.join(session.folder, session.options.trace), self._consumer, session.timeline)
            except Exception as error:
                session.warn(f"the trace could not be written to {session.options.trace}: {error}")

    def _watch(self) -> None:
        if self._timer is None and self._context is not None:
            delay = _START_DELAY * (1 if self._has_few_neighbours() else _crowd())
            self._timer = asyncio.get_running_loop().call_later(delay, self._start_if_needed)

    def _start_if_needed(self) -> None:
        context = self._context
        self._timer = None
        if context is not None and self._is_needed():
            self._context = None
            context.spawn(self._tune(context))
        else:
            self._watch()

    def _has_few_neighbours(self) -> bool:
        return len(_open_passes) <= _FEW_PASSES

    def _is_needed(self) -> bool:
        session = self._session
        began = session.timeline.began
        if self.has_files() or began is None or session.clock() - began.loop >= _ENOUGH_SECONDS * _crowd():
            return True
        groups = self._consumer.breadth_first()
        if (
            sum(each.finished for group in groups for each in group.metrics.utilizations.values())
            >= _ENOUGH_CALLS * _crowd()
        ):
            return True
        if not self._has_few_neighbours():
            return False
        # Under a budget, stages are short of memory before they are short of calls.
        has_budget = session.options.ram_budget is not None
        return has_budget or any(_was_short_of_calls(group, session.clock()) for group in groups)

    async def _tune(self, context: Context) -> None:
        try:
            if not hasattr(sys.modules.get(_TUNER_MODULE), "Tuner"):  # Importing it would block the loop.
                loading = threads.submit(importlib.import_module, _TUNER_MODULE)
                await threads.soon(loading, _START_DELAY)
                await threads.finished(loading)
            from asyncpipe._tuner.tuner import Tuner

            self._tuner = self._tuner or Tuner(self._consumer, self._session, self._store, context.wait_at_close)
            await self._tuner.run()
        except Exception as error:
            self._session.warn(f"the tuner has stopped, so the settings stay as they are: {error!r}")


def _crowd() -> int:
    return min(len(_open_passes), _MAX_CROWD)


def _was_short_of_calls(group: StageGroup, now: float) -> bool:
    """Whether its stages have at any time made all the calls that they may, and the tuner could allow more."""
    limit = group.settings.limits.get(PARALLELISM)
    if limit is None or not limit.tunable:
        return False
    return any(each.totals(now).saturated > 0 for each in group.metrics.utilizations.values())
