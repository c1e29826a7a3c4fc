"""All the worker processes of this program. Between passes they wait here, with their functions loaded."""

import atexit
import concurrent.futures
import os
import pickle
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from asyncpipe._executors.process.arena import Arena
from asyncpipe._executors.process.child import Child
from asyncpipe._executors.process.parent_env import ParentEnvironment
from asyncpipe._util import threads

T = TypeVar("T")

IDLE_SECONDS = 60.0
_FINISHING = 0.5  # seconds for a call that is running when its pass is closed
_EXITING = 1.0


class _Reserve:
    def __init__(self) -> None:
        self.changed = threading.Condition()  # reentrant, since a finalizer may close a pass at any moment
        self.everyone: set[Child] = set()
        self.idle: dict[Child, float] = {}  # until when
        self.errands: set[concurrent.futures.Future[Any]] = set()
        self.starting = 0
        self.arena: Arena | None = None
        self.janitor: threading.Thread | None = None
        self.exiting = False


_state = _Reserve()


def errand(job: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
    """Do something with workers on a thread. `stop_idle` waits for it."""
    future = threads.submit(job, *args)
    _state.errands.add(future)
    future.add_done_callback(_state.errands.discard)
    return future


def obtain(key: bytes, surroundings: ParentEnvironment) -> Child:
    """An idle worker, by preference one that has the function `key`, or else a new one. Blocks."""
    while child := _take_idle(key):
        if child.settle(0.0) and not surroundings.outdates(child.modules):
            return child
        end(child)
    with _state.changed:
        if _state.exiting:
            raise OSError("the interpreter is exiting")
        if not _state.everyone and not _state.starting and _state.arena is None:
            _state.arena = Arena.create()
        _state.starting += 1
    try:
        child = Child(_state.arena, surroundings)
        _state.everyone.add(child)
        return child
    finally:
        with _state.changed:
            _state.starting -= 1
            _drop_unused_arena()


def _take_idle(key: bytes) -> Child | None:
    with _state.changed:
        for child in list(_state.idle):
            if child.unanswered:
                child.settle(0.0)
        # One that is still loading another function may never finish.
        usable = [child for child in _state.idle if not child.unanswered or child.programs[-1] == key]
        best = max(reversed(usable), key=lambda child: (key in child.programs, not child.unanswered), default=None)
        if best is not None:
            del _state.idle[best]
        return best


def keep(child: Child) -> None:
    """Take back a worker that has no calls."""
    with _state.changed:
        if child not in _state.everyone or _state.exiting:
            return
        _state.idle[child] = monotonic() + IDLE_SECONDS
        if _state.janitor is None:
            _state.janitor = threading.Thread(target=_sweep, name="asyncpipe-idle-workers", daemon=True)
            _state.janitor.start()


def recover(children: list[Child], farewell: Any, patience: float) -> float:
    """Take back workers in mid-pass, and kill those that do not stop soon. Blocks, and returns for how many seconds.

    Each is given `farewell`, unless that is None, as the argument of one last call, which may take `patience` seconds.
    """
    began = monotonic()
    deadline = began + _FINISHING
    settled = []
    for child in children:
        if child.settle(deadline):
            settled.append(child)
            if farewell is not None and not child.unanswered:
                child.assign([(0, None)], pickle.dumps([farewell]), [], [], [], False)
        else:
            end(child)
    deadline = monotonic() + patience
    for child in settled:
        if child.settle(deadline):
            keep(child)
        else:
            end(child)
    return monotonic() - began


def end(child: Child, patience: float = 0.0) -> int:
    code = child.end(patience)
    with _state.changed:
        _state.everyone.discard(child)
        _drop_unused_arena()
    return code


def stop_idle() -> None:
    concurrent.futures.wait(_state.errands.copy(), timeout=10)
    with _state.changed:
        children, janitor = list(_state.idle), _state.janitor
        _state.idle.clear()
        _state.janitor = None
        _state.changed.notify_all()
    _dismiss(children)
    if janitor is not None:
        janitor.join()


def _drop_unused_arena() -> None:
    if _state.arena is not None and not _state.everyone and not _state.starting:
        _state.arena.close()
        _state.arena = None


def _dismiss(children: list[Child]) -> None:
    for child in children:
        child.dismiss()
    deadline = monotonic() + _EXITING
    for child in children:
        end(child, 0.0 if child.unanswered else deadline - monotonic())


def _sweep() -> None:
    while True:
        with _state.changed:
            if _state.janitor is not threading.current_thread():
                return
            if not _state.idle:
                _state.janitor = None
                return
            expired = [child for child, until in list(_state.idle.items()) if until <= monotonic()]
            for child in expired:
                del _state.idle[child]
            if not expired:
                _state.changed.wait(min(_state.idle.values()) - monotonic())
        _dismiss(expired)


@atexit.register
def _at_exit() -> None:
    concurrent.futures.wait(_state.errands.copy(), timeout=_FINISHING)
    with _state.changed:
        _state.exiting = True
        idle = list(_state.idle)
        _state.idle.clear()
    for child in _state.everyone.difference(idle):
        end(child)
    _dismiss(idle)


def _disown() -> None:
    """In a forked copy of the program. Holding the workers' pipes open would let them outlive their parent."""
    global _state
    inherited, _state = _state, _Reserve()
    for child in inherited.everyone:
        child.process.returncode = 0  # not ours to wait for, or to kill
        child.disconnect()
    if inherited.arena is not None:
        inherited.arena.memory.close_descriptor()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
