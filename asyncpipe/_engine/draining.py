"""How `drain()` ends a pass early, so that nothing is lost and a state still goes on from there.

A source that must stop raises `Drained` in place of its next run. That travels downstream like any error of the whole
pass, behind all that was read before it, and the driver takes it for the end. No stage has then seen its input end, so
what was delivered is the beginning of an ordinary pass, and the marks are ordinary marks.

That would leave behind what a stage holds until its input ends, such as a short batch. So in two cases a port gives its
reader an end instead, and `Drained` goes on only after that reader's last element:

- The reader `flushes`. The position of its input is noted as a *cut*. A state holds all the cuts, so a replay flushes
  at the same place, and then reads on. It is not done before a stage that needs its input as in any other pass.
- The reader has a *live* source, which cannot be read again. There is no state to keep right, and anything left would
  be lost.
"""

from asyncpipe._checkpoint.marks import Unsaveable
from asyncpipe._engine.context import Context
from asyncpipe._engine.randomness import derive
from asyncpipe._engine.stage_group import INNER


class Drained(Exception):
    """A stage has nothing more to give in this pass, since it is being drained. No user's code ever sees it."""


def must_stop(context: Context) -> bool:
    """Whether the pass is being drained, and this is a source that is to give no more. `context` may be a part."""
    if not context.session.is_draining or context.session.is_needed_whole:
        return False
    if context.owner is None and context.parent is not None:
        return must_stop(context.parent)
    # A cache that serves its elements has no input open, and so counts as a source too.
    if context.owner is None or any(each.owner is not None for each in context.subtree() if each is not context):
        return False
    if context.owner.node.outlasts_drain:
        return False
    port = context.owner
    for reader in context.ancestors():
        if reader.owner is not None:
            if reader.owner.stage.needs_rest_of(port):
                return False
            port = reader.owner
    return True


def stop_if_due(context: Context) -> None:
    """For a source that is about to take more."""
    if must_stop(context):
        raise Drained


def may_regroup(context: Context) -> bool:
    """Whether the stage may give other elements, or in another order, than it would have without the drain."""
    port = context.owner
    if port is None or context.replaying:
        return False
    for reader in context.ancestors():
        if reader.owner is not None:
            if reader.owner.node.needs_same_input(port.role):
                return False
            port = reader.owner
    return True


def ends_input(reader: Context, position: int) -> bool:
    """An input of `reader` has been drained at `position`. Say whether that counts as its end, and note it if so."""
    session = reader.session
    if reader.owner is None or reader.replaying or reader.owner.node.needs_whole_input:
        return False
    if reader.is_live:
        forbid_saving(reader)
    elif not reader.owner.node.flushes or not may_regroup(reader):
        return False
    elif (cut := (_key(reader), position)) not in session.cuts:
        session.cuts += (cut,)
    reader.is_cut_off = True
    return True


def forbid_saving(context: Context) -> None:
    """The stage has a live source, and may now take a drain for the end, which no state could go on from."""
    session = context.session
    if not any(isinstance(cut, Unsaveable) for cut in session.cuts):
        reason = f"{context.name} cannot be saved after drain(), since one of its sources cannot be read again"
        session.cuts += (Unsaveable(reason),)


def _key(context: Context) -> int:
    """What a stage is known by in a state's cuts, whichever buffers come and go. It is part of the state format."""
    path = []
    for each in context, *context.ancestors():
        if each.owner is not None:
            if not each.owner.node.excluded_from_state:
                path.append(0)
            if role := each.owner.role:
                path.append(role - INNER + 1)
    return derive(context.env.scope.epoch, context.env.scope.path, *path)


class Flushes:
    """The cuts of one stage that `flushes`, from earlier drains. It is used on the loop.

    The stage reads only what `allow` says. When that gives nothing, it does as at the end of its input. Once it has
    given all that it held, it asks `go_on`. The positions are those of its input.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._cuts: list[int] | None = None if context.session.cuts else []  # The next is last.

    def allow(self, position: int, n: int) -> int:
        """How many of the `n` inputs from `position` on lie before the next cut."""
        cuts = self._cuts_from(position)
        return min(n, cuts[-1] - position) if cuts else n

    def has_cut_ahead(self, position: int) -> bool:
        return bool(self._cuts_from(position))

    def is_early(self, position: int) -> bool:
        """Whether it is a drain, now or earlier, that has ended the input at `position`."""
        return self._context.is_cut_off or not self.allow(position, 1)

    def go_on(self, position: int) -> bool:
        """The stage has flushed at `position`. If that is an earlier cut, move past it, and say so."""
        if self.allow(position, 1):
            return False
        self._cuts_from(position).pop()
        return True

    def _cuts_from(self, position: int) -> list[int]:
        if self._cuts is None:  # The key needs the ports downstream, which do not exist while the stage is built.
            key = _key(self._context)
            saved = [cut for cut in self._context.session.cuts if not isinstance(cut, Unsaveable)]
            self._cuts = sorted((at for owner, at in saved if owner == key), reverse=True)
        while self._cuts and self._cuts[-1] < position:
            self._cuts.pop()
        return self._cuts
