"""A function as a worker keeps it, with the parts of the parent's state that came with it."""

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from asyncpipe._executors.process.worker import classes

KEPT = 4  # functions in one worker


class Program:
    _applied: ClassVar[object] = None  # stands for the program whose classes and settings are in force

    def __init__(self, data: bytes) -> None:
        importlib.invalidate_caches()  # the module may be newer than this process
        with classes.recording() as self._definitions:
            fn, self.parent, self._main, settings = pickle.loads(data)
        self.fn: Callable[[Any], Any] = fn
        self._settings: list[tuple[str, str, str, bytes]] = settings
        self._identity = object()
        self._loaded_last = True

    def activate(self) -> None:
        """Get ready for a pass."""
        if self.parent == classes.process_uid():  # an executor that pickles, yet stays in the parent
            return
        if Program._applied is not self._identity:
            Program._applied = self._identity
            if not self._loaded_last:  # another function may have brought another version of the same class
                for cls, define, state in self._definitions:
                    define(cls, state)
            for setting in self._settings:
                _apply(*setting)
        self._loaded_last = False
        classes.start_pass(self._definitions)

    def publish(self) -> None:
        """Put what came from the parent's `__main__` into ours, where `pickle` and `multiprocessing` look for it."""
        vars(sys.modules["__main__"]).update(self._main)


def _apply(module: str, cls: str, name: str, value: bytes) -> None:
    with contextlib.suppress(ImportError, AttributeError):
        owner = importlib.import_module(module)
        owner = getattr(owner, cls) if cls else owner
        with contextlib.suppress(Exception):  # an equal value stays, since other modules may hold the same object
            if pickle.dumps(vars(owner)[name], 5) == value:
                return
        setattr(owner, name, pickle.loads(value))


def reseed() -> None:
    """A generator that is not imported yet will seed itself. One that is may have been given a seed, or forked."""
    for name in ("random", "numpy.random"):
        if module := sys.modules.get(name):
            module.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(os.urandom(7)))
