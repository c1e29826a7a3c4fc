"""The user's function as another process keeps it between passes, with the parent's state that came with it."""

import contextlib
import importlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, ClassVar

from asyncpipe._executors.process.worker import pickling

MAX_LOADED_FUNCTIONS = 4  # in one process; the least recently used is dropped, as each may hold a large model

# A module-level or class-level value that a function reads: the module, the class in it or "", the name, and the
# pickled value.
Constant = tuple[str, str, str, bytes]


class LoadedFunction:
    """An unpickled `FunctionPayload`. One thread at a time may load or activate functions.

    Several functions stay loaded in a process, and they may have brought different versions of one class or constant.
    After `activate`, the versions in force are this function's.
    """

    # The `_identity` of the function that was activated last. The function itself would be kept alive after eviction.
    _active: ClassVar[object] = None

    def __init__(self, data: bytes) -> None:
        importlib.invalidate_caches()  # the function's module may have been written after this process started
        with pickling.record_class_definitions() as class_definitions:
            fn, parent_uid, main_definitions, constants = pickle.loads(data)
        self.fn: Callable[[Any], Any] = fn
        self.parent_uid: bytes = parent_uid  # the `process_uid` of the sender
        self._main_definitions: dict[str, Any] = main_definitions
        self._constants: list[Constant] = constants
        self._class_definitions = class_definitions
        self._identity = object()
        self._just_loaded = True  # so unpickling has just applied the class definitions

    def activate(self) -> None:
        """Apply this function's classes and constants, at the start of a pass."""
        if self.parent_uid == pickling.process_uid():
            return  # an executor that pickles its tasks but runs them in the parent, whose state is the original
        if LoadedFunction._active is not self._identity:
            LoadedFunction._active = self._identity
            if not self._just_loaded:
                for definition in self._class_definitions:
                    definition.apply()
            for constant in self._constants:
                _set_constant(*constant)
        self._just_loaded = False
        pickling.reset_current_classes(self._class_definitions)

    def publish_main_definitions(self) -> None:
        """Put what came from the parent's `__main__` into ours, where `pickle` and `multiprocessing` look for it."""
        vars(sys.modules["__main__"]).update(self._main_definitions)


def _set_constant(module: str, class_name: str, name: str, pickled_value: bytes) -> None:
    with contextlib.suppress(ImportError, AttributeError):
        owner = importlib.import_module(module)
        if class_name:
            owner = getattr(owner, class_name)
        with contextlib.suppress(Exception):
            # An equal value is left in place, since other modules may hold the same object.
            if pickle.dumps(vars(owner)[name], 5) == pickled_value:
                return
        setattr(owner, name, pickle.loads(pickled_value))


def describe_load_error(error: BaseException) -> str:
    """The text that tells the user why a function could not be loaded: the error and its three innermost frames."""
    return "".join(traceback.format_exception(error, limit=-3)).strip()


def reseed_global_generators() -> None:
    """Give the global generators of Python, NumPy and torch new seeds, so that workers draw different values.

    A generator that is imported already may have been seeded, or copied by a fork. Any other will seed itself.
    """
    for name in ("random", "numpy.random"):
        if module := sys.modules.get(name):
            module.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(os.urandom(7)))  # 7 bytes fit a signed 64-bit integer


def default_torch_dtype() -> str:
    """The name of torch's default dtype. It does not import torch, or wait for another thread that does."""
    get_dtype = getattr(sys.modules.get("torch"), "get_default_dtype", None)
    return "float32" if get_dtype is None else str(get_dtype()).removeprefix("torch.")


def set_default_torch_dtype(name: str) -> None:
    if name != default_torch_dtype():
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, name))
