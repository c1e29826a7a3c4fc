"""Reading ahead during a replay, which makes a restore as parallel as the run was.

A state does not say how far a replay will read each input: only `pack` can find out how many inputs make its next
element. So a stage that works ahead reads its input before it knows that the replay needs those elements. Such a read
is *speculative*, and the last few go beyond the replay's end.

That is nearly always harmless, since a replay and a run give the same elements. Where they may not, the read is *in
doubt*: it has repeated a logged failure that should be tried again, say. Stages report that with `Context.note_doubt`.
If the replay goes on to use all of that read, nothing was wrong. Otherwise none of the rest is handed on: `Overrun` is
raised, and the driver restores again. So it does if a speculative read raises. In the new attempt each input has a
*barrier* where the last one stopped, and reads there only what the replay needs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from asyncpipe._checkpoint.marks import RestoreFailed
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.port import Port
from asyncpipe._engine.runs import R
from asyncpipe._engine.session import Extent
from asyncpipe._util.tasks import Wakeup
from asyncpipe.errors import PipelineError


class Overrun(RestoreFailed):
    """A speculative read cannot be trusted. The driver restores again, and the consumer sees no error."""

    def __init__(self) -> None:
        super().__init__(PipelineError("a restore has read further than its state reaches"))


class Speculator:
    """Lets a task read one input ahead of the replay. The stage says what the replay needs, and what it has used.

    A stage makes one only while `Context.may_speculate`, and uses it on the loop. When the replay ends, it raises
    `Overrun` unless all the reads in doubt have been used. From then on it allows every read.
    """

    def __init__(self, context: Context, used: int, name: Hashable = None) -> None:
        """The replay stands at position `used`. `name` tells the input from the stage's others, in every attempt."""
        self._context = context
        self._key = context.group, context.env.scope, name
        self._extent = Extent(used, used)
        self._barrier = context.session.attempts.enter(self._key, self._extent)
        self._needed = used  # The position up to which the stage's reader is waiting for elements.
        self._certain = used  # The same, without the reader's own speculative reads.
        self._doubted = used  # The position after the last read that was in doubt.
        self._changed = Wakeup()
        context.at_replay_end.add(self._end)

    def need(self, stop: int) -> None:
        """The stage's current call needs the elements before position `stop`, if they exist."""
        if stop > self._certain and not self._context.may_be_overrun:
            self._certain = stop
        if stop > self._needed:
            self._needed = stop
            self._changed.set()

    def use(self, stop: int) -> None:
        """The replay has used the elements before position `stop`."""
        self._extent.used = stop
        if stop >= self._doubted:
            self._context.unused_doubts.discard(self)

    def finish(self) -> None:
        """The replay has used all of the input."""
        self.need(self._needed + 1)  # A task may still be waiting to read.
        self._context.unused_doubts.discard(self)
        self._context.at_replay_end.discard(self._end)
        self._context.session.attempts.leave(self._key)

    async def allow(self, start: int, n: int) -> int:
        """Wait until any of `n` elements from `start` on may be read, and say how many."""
        while self._context.replaying:
            for stop in self._certain, self._needed:  # A read is certain or speculative as a whole.
                if start < stop:
                    return min(n, stop - start)
            if not self._context.is_confirmed:  # Otherwise the replay has probably ended.
                if self._barrier is None or start >= self._barrier.stop:
                    return n
                if start < self._barrier.start:
                    return min(n, self._barrier.start - start)
            await self._changed.wait()
        return n

    @contextlib.contextmanager
    def reading(self, start: int, n: int) -> Iterator[bool]:
        """Surrounds a read that has been allowed, and says whether it is speculative."""
        if start < self._certain or not self._context.replaying:
            yield False
            return
        self._extent.asked = start + n
        try:
            yield True
        except Drained:
            raise
        except Exception:
            raise Overrun from None

    def doubt(self, stop: int) -> None:
        """A speculative read, which has asked up to position `stop`, is in doubt."""
        if not self._context.replaying:
            raise Overrun
        self._doubted = stop
        self._context.unused_doubts.add(self)
        self._context.note_doubt()

    def _end(self) -> None:
        if self in self._context.unused_doubts:
            raise Overrun
        self._changed.set()


class AheadInput(TrackedInput[R]):
    """A `TrackedInput` that a task may also read ahead of a replay, given a speculator. It is used on the loop."""

    def __init__(self, port: Port[R], speculator: Speculator | None = None) -> None:
        super().__init__(port)
        self.speculator = speculator

    def speculate(self, used: int) -> Speculator:
        """Its speculator. The first call makes it for a replay that stands at `used`, before any task reads ahead."""
        if self.speculator is None:
            self.speculator = Speculator(self.port.reader, used)
        return self.speculator

    async def pull(self, n: int) -> R:
        run = await (self.port.pull(n) if self.speculator is None else self._pull_with(self.speculator, n))
        return self._track_pull(run)

    async def _pull_with(self, speculator: Speculator, n: int) -> R:
        port = self.port
        start = self.position
        doubts = port.doubts
        n = await speculator.allow(start, n)
        with speculator.reading(start, n) as is_speculative:
            port.context.is_speculative = is_speculative
            run = await port.pull(n)
            port.context.is_speculative = False
            if is_speculative and port.reader.is_confirmed:  # It may have restored sources since then.
                await port.context.confirm()
        if is_speculative and port.doubts > doubts:
            speculator.doubt(start + n)  # The input may be holding the rest of what was asked for.
        return run
