"""What goes along with a pass: its warm start, its tuner, and the files that are written at its end."""

import asyncio
import importlib
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from asyncpipe._engine.context import Context
from asyncpipe._engine.metrics import StageMetrics
from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Session
from asyncpipe._util import threads

if TYPE_CHECKING:
    from asyncpipe._tuner.model_store import ModelStore
    from asyncpipe._tuner.tuner import Tuner

_FIRST_LOOK = 0.01
_TUNER = "asyncpipe._tuner.tuner"

_learnt: weakref.WeakKeyDictionary[Node, dict[str, Any]] = weakref.WeakKeyDictionary()


class Tuning:
    """A fault in here costs speed or a file, and gives a warning. It never touches the data."""

    def __init__(self, root: Node, consumer: StageMetrics, session: Session) -> None:
        self._root, self._consumer, self._session = root, consumer, session
        self._context: Context | None = None
        self._tuner: Tuner | None = None
        self._keeper: ModelStore | None = None
        self._started = self._unwritten = False
        consumer.careful = session.options.ram_budget is not None
        if session.options.autotune:
            consumer.recall(_learnt.get(root, {}))

    async def begin(self, context: Context, own_loop: bool) -> None:
        session, options = self._session, self._session.options
        session.clock, session.tune = asyncio.get_running_loop().time, self._start
        session.journal.own_loop = own_loop
        session.journal.begin(session.clock())
        self._context, self._started, self._unwritten = context, False, True
        if options.model_dir is not None and options.autotune and self._keeper is None:
            from asyncpipe._tuner.model_store import ModelStore  # with the model, which is slow to import

            self._keeper = ModelStore(options.model_dir, self._root, session)
            if not self._consumer.remembered:
                self._consumer.recall(await threads.run(self._keeper.load))

    def end(self) -> None:
        """The stages have closed."""
        session = self._session
        session.journal.end(session.clock())
        session.tune, self._context = lambda: None, None
        if self._tuner is not None:
            self._tuner.close()
            _learnt[self._root] = self._consumer.settings()

    def has_files(self) -> bool:
        return self._unwritten and (self._keeper is not None or self._session.options.trace is not None)

    def write_files(self) -> None:
        """After `end`, on any thread."""
        if not self.has_files():
            return
        self._unwritten = False
        session = self._session
        if self._keeper is not None:
            self._keeper.save_last(self._consumer, self._tuner.model if self._tuner else None)
        if session.options.trace is not None:
            from asyncpipe._report.trace import write_trace

            try:
                write_trace(os.path.join(session.folder, session.options.trace), self._consumer, session.journal)
            except Exception as error:
                session.warn(f"the trace could not be written to {session.options.trace}: {error}")

    def _start(self) -> None:
        """Some stage has begun to work ahead."""
        if not self._started and self._context is not None:
            self._started = True
            self._context.spawn(self._tune(self._context))

    async def _tune(self, context: Context) -> None:
        await asyncio.sleep(_FIRST_LOOK)
        try:
            if not hasattr(sys.modules.get(_TUNER), "Tuner"):  # only a pass that lasts pays, and not on the loop
                loading = threads.submit(importlib.import_module, _TUNER)
                await threads.soon(loading, _FIRST_LOOK)
                await threads.finished(loading)
            from asyncpipe._tuner.tuner import Tuner

            self._tuner = self._tuner or Tuner(self._consumer, self._session, self._keeper, context.linger)
            await self._tuner.run()
        except Exception as error:
            self._session.warn(f"the tuner has stopped, so the settings stay as they are: {error!r}")
