"""The one way to run a tree of stages. The driver, the service and inner datasets on workers all read it by runs."""

from typing import Any, NamedTuple, Self

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._engine.context import Access, Context, Environment, ReadMode
from asyncpipe._engine.failures import not_the_end
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import ColumnPort, Port
from asyncpipe._engine.randomness import Scope
from asyncpipe._engine.runs import ColumnUse
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import StageGroup


class ReadRequest(NamedTuple):
    """An immutable description of one read from a pipeline."""

    length: int  # The most elements to give, or to skip. Skipping 0 only restores the stages.
    mode: ReadMode = ReadMode.FREE
    skip: bool = False


class Run(NamedTuple):
    """What one read from a pipeline gave. The list belongs to whoever asked."""

    elements: list[Any]  # Empty if the request was to skip.
    mark: Mark  # After the elements, or after those that were skipped.


class Pipeline:
    """The open stages of one pass, as an async iterator of `Run`s. Each step carries out `request`.

    It may be made on any thread, and is then used on one loop, by one task at a time. A read that is cancelled or
    raises leaves the stages unusable, so its owner must then close it. A reader that may be cancelled therefore goes
    through a `Driver`.
    """

    def __init__(
        self,
        root: Node,
        mark: Mark | None,
        session: Session,
        consumer: StageGroup,
        env: Environment,
        *,
        access: Access = Access.ON_DEMAND,
        scope: Scope | None = None,
        log_usage: LogUsage | None = None,
        takes_columns: bool = False,
    ) -> None:
        """Open `root` at `mark`, with its groups under `consumer`.

        `scope` is that of a later round, if the reader repeats the pipeline. `log_usage` is set once a stage logs a
        decision. If it `takes_columns`, the elements of a run may be a `ColumnRun`.
        """
        self.request = ReadRequest(session.max_run_length)
        self.context = Context(session, consumer.name, consumer, env)
        if scope is not None:
            env = env._replace(scope=scope)
        if takes_columns:
            self.context.column_use = ColumnUse.STACKED
        port_class: Any = ColumnPort if takes_columns else Port
        self.port: Port = port_class(self.context, root, mark, access=access, env=env, log_usage=log_usage)

    @property
    def closed(self) -> bool:
        return self.context.closed

    def mark(self) -> Mark:
        return self.port.mark()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Run:
        length, mode, skip = self.request
        port = self.port
        self.context.begin_call(mode)
        if skip:
            elements = []
            skipped = await not_the_end(port.skip(length))
            if length and not skipped:
                raise StopAsyncIteration
        else:
            elements = await anext(port.runs(length))
        if self.context.closed:  # User code swallowed its cancellation, and closed stages have no marks.
            raise StopAsyncIteration
        return Run(elements, port.mark())

    async def confirm(self) -> None:
        """A replay is over. Raise if a source no longer gives what it gave."""
        await self.context.confirm()

    def log_usages(self) -> set[LogUsage]:
        """Those of the pipeline, and of the rounds and inner datasets that are open in it."""
        return {context.log_usage for context in self.context.subtree() if context.log_usage is not None}

    def close(self) -> None:
        """Stop all stages, without waiting. It also works after the loop has closed."""
        self.context.close()

    async def aclose(self) -> None:
        """Stop all stages, and wait for their clean-up, for `close_timeout` at most."""
        await self.context.aclose()
