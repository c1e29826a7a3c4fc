"""Makes the batch that a `DataLoader` would make from some keys of a map-style dataset."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncpipe.torch.tensors import torch

torch_worker = torch.utils.data._utils.worker  # It holds what `get_worker_info` returns.
_default_collate = torch.utils.data.default_collate


def fetch(dataset: Any, collate_fn: Callable[[Any], Any], batched: bool, keys: Any) -> Any:
    if not batched:
        return collate(collate_fn, dataset[keys])
    if _is_table(dataset):
        keys = _as_range(keys, len(dataset))
        if collate_fn is _default_collate:
            return collate(_collate_columns, dataset[keys])
    at_once = getattr(dataset, "__getitems__", None)
    return collate(collate_fn, at_once(keys) if at_once else [dataset[key] for key in keys])


def collate(collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    """Where torch's own function sees a worker, it stacks into new shared memory, which ours have no use for."""
    if collate_fn in (_default_collate, _collate_columns) and torch_worker._worker_info is not None:
        info, torch_worker._worker_info = torch_worker._worker_info, None
        try:
            return collate_fn(samples)
        finally:
            torch_worker._worker_info = info
    return collate_fn(samples)


def _is_table(dataset: Any) -> bool:
    """Whether it is a Hugging Face `Dataset` that gives a dict of columns, with no transform of the user's."""
    is_exact = type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)
    return is_exact and getattr(dataset, "_format_type", "") in (None, "torch", "numpy")


def _as_range(keys: Any, length: int) -> Any:
    """A table cuts consecutive rows out at once, and gathers others one by one."""
    if type(keys) is list and keys and type(keys[0]) is int and 0 <= keys[0] <= length - len(keys):
        consecutive = range(keys[0], keys[0] + len(keys))
        return consecutive if keys == list(consecutive) else keys
    return keys


def _collate_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """What `default_collate` makes of the rows, without taking the columns apart where they are stacked already."""
    return {name: _collate_column(column) for name, column in columns.items()}


def _collate_column(column: Any) -> Any:
    if type(column) is torch.Tensor:
        return column.contiguous()
    if type(column) is np.ndarray and column.dtype.kind in "biuf":
        return torch.from_numpy(column.copy())
    if type(column[0]) is list and column[0] and type(column[0][0]) in (int, float):
        with contextlib.suppress(ValueError):  # The lists differ in length.
            rows = np.array(column)
            if rows.dtype == type(column[0][0]):  # Lists become a list of tensors, one for each place in them.
                return [torch.from_numpy(place.copy()) for place in rows.T]
    return _default_collate(list(column))
