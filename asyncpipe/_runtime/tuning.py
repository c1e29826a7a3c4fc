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
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._util import threads

if TYPE_CHECKING:
    from asyncpipe._tuner.model_store import ModelStore
    from asyncpipe._tuner.tuner import Tuner

_START_DELAY = 0.01  # A pass that is over sooner does not pay for a tuner.
_TUNER_MODULE = "asyncpipe._tuner.tuner"

# For each dataset, the settings that its last pass ended with.
_last_settings: weakref.WeakKeyDictionary[Node, dict[str, Any]] = weakref.WeakKeyDictionary()


class Tuning:
    """Starts and stops the tuner of one pass, and writes the pass's model and trace. The driver calls it on the loop.

    The tuner is imported and started only once a stage has worked ahead for a moment. A fault in here costs speed or a
    file, and gives a warning. It never touches the data.
    """

    def __init__(self, root: Node, consumer: StageGroup, session: Session) -> None:
        self._root = root
        self._consumer = consumer
        self._session = session
        self._context: Context | None = None  # Set from `begin` until the tuner's task is started in it, or `end`.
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
        session.start_tuner = self._start
        session.timeline.own_loop = own_loop
        session.timeline.begin(session.clock())
        self._context = context
        self._files_are_due = True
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

    def _start(self) -> None:
        context = self._context
        self._context = None
        if context is not None:
            context.spawn(self._tune(context))

    async def _tune(self, context: Context) -> None:
        await asyncio.sleep(_START_DELAY)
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
