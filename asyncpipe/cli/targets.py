"""From `MODULE:DATASET` on a command line to the dataset."""

import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from asyncpipe.dataset import Dataset


class TargetError(Exception):
    """The command line does not name a dataset."""


def load(target: str) -> Dataset[Any]:
    """MODULE is a module's name or a .py file, and DATASET a dataset in it or a function of no arguments for one."""
    where, _, name = target.rpartition(":")
    if not where or not name:
        raise TargetError(f"{target!r} is not of the form MODULE:DATASET, as in train:batches")
    folder, module_name = (Path(where).parent, Path(where).stem) if where.endswith(".py") else (Path(), where)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # one of the module's own imports is missing
            raise
        raise TargetError(f"there is no module {where!r} in this folder or on Python's path") from None
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        known = ", ".join(key for key, value in vars(module).items() if isinstance(value, Dataset)) or "none"
        raise TargetError(f"{where} has no {name!r}; its datasets are: {known}") from None
    dataset = found() if callable(found) else found
    if not isinstance(dataset, Dataset):
        raise TargetError(f"{target} {'returns' if callable(found) else 'is'} {type(dataset).__name__}, not a Dataset")
    return dataset
