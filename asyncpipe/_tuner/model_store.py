"""The model's file in `model_dir`, which carries the tuned settings over to the next run."""

import threading
import zlib
from pathlib import Path
from typing import Any

from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import EXECUTOR, NAME, StageGroup
from asyncpipe._tuner.description import describe
from asyncpipe._tuner.modelling import PipelineModel, budgets_of
from asyncpipe._tuner.totals import whole_pass
from asyncpipe.autotune import Model
from asyncpipe.autotune.model import run_to_end
from asyncpipe.errors import DataError

_SETTINGS_KEY = "settings"  # In the model's notes. It is part of the file's format.
_EXECUTORS = ("inline", "thread", "process")


class ModelStore:
    """Loads and saves the model of one pass. A file that cannot be read or written gives a warning, and no error.

    Its methods block, so they are called off the loop, on any thread. Saves take turns, and none follows the last one.
    """

    def __init__(self, folder: str, root: Node, session: Session) -> None:
        self._path = Path(session.folder, folder) / _file_name(root)
        self._session = session
        self._lock = threading.Lock()
        self._has_saved_last = False

    def load(self) -> dict[str, Any]:
        """The settings that the last run ended with, for `StageGroup.warm_start`."""
        try:
            return _valid_settings(Model.load(self._path).notes.get(_SETTINGS_KEY))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (DataError, OSError) as error:
            self._session.warn(f"the tuner starts afresh: {error}")
            return {}

    def save(self, model: Model, settings: dict[str, Any], *, last: bool = False) -> None:
        with self._lock:
            if self._has_saved_last:  # This save was under way when the pass ended, and is out of date.
                return
            self._has_saved_last = last
            model.notes[_SETTINGS_KEY] = settings
            try:
                model.save(self._path)
            except (OSError, RecursionError) as error:  # The settings are nested as deeply as the stages.
                self._session.warn(f"the tuner's model could not be saved in model_dir: {error}", self)

    def save_last(self, consumer: StageGroup, model: Model | None) -> None:
        """The pass has ended. If that was before the tuner had a `model`, build and optimise one now."""
        session = self._session
        try:
            if model is None:
                budgets = budgets_of(session)
                totals = whole_pass(consumer, session, session.clock())
                description = describe(totals, budgets.machine_cores, own_loop=session.has_own_loop)
                pipeline = PipelineModel(description, budgets)
                run_to_end(pipeline.optimize(session.options.autotune or "hill_climb"))
                model = pipeline.model
            self.save(model, consumer.tuned_settings(), last=True)
        except Exception as error:
            self._session.warn(f"the tuner's model could not be saved in model_dir: {error!r}", self)


def _file_name(root: Node) -> str:
    """A name for each shape of pipeline, so that several may share a folder. A run finds an older run's file by it.

    An operator with a function counts by its name, which holds the function's. The others count by their kind, since
    their names hold sizes and paths that change from run to run.
    """
    shape = [node.name if "fn" in node.functions() else node.kind for node in root.walk() if not node.has_no_stage]
    return f"model-{zlib.crc32(ascii(shape).encode()):08x}.json"


def _valid_settings(settings: Any) -> dict[str, Any]:
    """What a file says, less all that is not of the form that `StageGroup.tuned_settings` gives."""
    if not isinstance(settings, dict):
        return {}
    valid: dict[str, Any] = {}
    for key, value in settings.items():
        if " " in key:  # It is the label of an input's group.
            valid[key] = _valid_settings(value)
        elif _is_valid_setting(key, value):
            valid[key] = value
    return valid


def _is_valid_setting(key: str, value: Any) -> bool:
    if key == NAME:  # It is only ever compared with a stage's name.
        return True
    if key == EXECUTOR:
        return value in _EXECUTORS
    return type(value) is int
