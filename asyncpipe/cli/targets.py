"""From `MODULE:DATASET` on a command line to the dataset."""

import functools
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncpipe.dataset import Dataset


class UsageError(Exception):
    """The command line has a mistake that argparse cannot see. It is shown with the usage, and without a traceback."""


def load_dataset(target: str) -> Dataset[Any]:
    """MODULE is a module's name or a .py file, and DATASET a dataset in it or a function of no arguments for one."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"{target!r} is not of the form MODULE:DATASET, as in train:batches")
    module = _import(source)
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        known = ", ".join(key for key, value in vars(module).items() if isinstance(value, Dataset)) or "none"
        raise UsageError(f"{source} has no {name!r}; its datasets are: {known}") from None
    dataset = found() if callable(found) else found
    if not isinstance(dataset, Dataset):
        verb = "returns" if callable(found) else "is"
        raise UsageError(f"{target} {verb} {type(dataset).__name__}, not a Dataset")
    return dataset


def _import(source: str) -> ModuleType:
    """Import a file from its own folder, or a module's name from the working folder or Python's path."""
    if source.endswith(".py"):
        folder = Path(source).parent
        name = Path(source).stem
    else:
        folder = Path()
        name = source
    sys.path.insert(0, os.path.abspath(folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # If the module exists and one of its own imports is missing, the user needs the traceback.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {source!r} in this folder or on Python's path") from None
