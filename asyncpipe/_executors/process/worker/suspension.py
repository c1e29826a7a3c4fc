"""Lets the functions of several passes take turns in one worker, each as if it had the worker to itself."""

import contextlib
import sys
from typing import Any

from asyncpipe._executors.process.worker import pickling
from asyncpipe._executors.process.worker.function import LoadedFunction


class SuspendableFunction(LoadedFunction):
    """A `LoadedFunction` that finds its classes and constants as it left them, and not as they were sent.

    So what it has built up in a class attribute or a module's cache, such as a model, outlasts another function's turn.
    It is used on a worker's main thread, which must call `suspend` before it loads or activates any function.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._attributes: list[tuple[Any, dict[str, Any]]] | None = None  # of each class or module, once suspended

    def suspend(self) -> None:
        self._attributes = [(definition.cls, dict(vars(definition.cls))) for definition in self._class_definitions]
        for module, class_name, name, _ in self._constants:
            with contextlib.suppress(KeyError, AttributeError):
                owner = getattr(sys.modules[module], class_name) if class_name else sys.modules[module]
                self._attributes.append((owner, {name: vars(owner)[name]}))

    def activate(self) -> None:
        if self._attributes is None:
            super().activate()
            return
        for owner, attributes in self._attributes:
            for name, value in attributes.items():
                if name not in vars(owner) or vars(owner)[name] is not value:
                    setattr(owner, name, value)
        self._attributes = []  # or a value that the function replaces would be kept alive
        pickling.reset_current_classes(self._class_definitions)
