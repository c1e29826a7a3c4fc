"""The model's file in `model_dir`. Its methods block, so they are called off the loop."""

import threading
import zlib
from pathlib import Path
from typing import Any

from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._tuner.model_builder import Cost, Mirror
from asyncpipe.autotune import Model
from asyncpipe.errors import DataError

_PLACES = ("inline", "thread", "process")


class ModelStore:
    """Loads and saves one pipeline's model. A file that cannot be read or written gives a warning, and no error."""

    def __init__(self, folder: str, root: Node, session: Session) -> None:
        # Pipelines may share a folder. The names of sources and takes are left out, since they hold sizes and paths.
        shape = [node.name if "fn" in node.functions() else node.kind for node in root.walk() if not node.has_no_stage]
        self._path = Path(session.folder, folder) / f"model-{zlib.crc32(ascii(shape).encode()):08x}.json"
        self._session = session
        self._lock = threading.Lock()
        self._closed = False

    def load(self) -> dict[str, Any]:
        """The settings that the last run ended with."""
        try:
            return _checked(Model.load(self._path).notes.get("settings"))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (DataError, OSError) as error:
            self._session.warn(f"the tuner starts afresh: {error}")
            return {}

    def save(self, model: Model, settings: dict[str, Any], *, last: bool = False) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = last
            model.notes["settings"] = settings
            try:
                model.save(self._path)
            except OSError as error:
                self._session.warn(f"the tuner's model could not be saved in model_dir: {error}", self)

    def save_last(self, consumer: StageGroup, model: Model | None) -> None:
        """A pass that ended before its first optimisation has it now."""
        options = self._session.options
        try:
            if model is None:
                model = Mirror(consumer, _mean_cost, 0.0).model
                model.optimize(options.autotune, cpu_budget=options.cpu_budget, ram_budget=self._session.budget.size())
            self.save(model, consumer.tuned_settings(), last=True)
        except Exception as error:
            self._session.warn(f"the tuner's model could not be saved in model_dir: {error!r}", self)


def _mean_cost(metrics: StageGroup) -> Cost:
    time = metrics.metrics.self_time / max(metrics.metrics.elements, 1)
    if metrics.metrics.executor == "inline":
        return Cost(time, time, time)
    return Cost(time, min(time, metrics.metrics.cpu_time / max(metrics.metrics.elements, 1)), 0.0)


def _checked(settings: Any) -> dict[str, Any]:
    """Whatever is not of the form that `StageGroup.settings` gives is left out."""
    found: dict[str, Any] = {}
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if " " in key:
            found[key] = _checked(value)
        elif (key == "name") or (value in _PLACES if key == "executor" else type(value) is int):
            found[key] = value
    return found
