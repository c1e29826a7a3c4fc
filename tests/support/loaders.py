"""Datasets and tools that the tests of `Loader` share."""

import collections
import dataclasses
import io

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

import asyncpipe as ap
from asyncpipe.torch import Loader

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    pixels: object
    name: object


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": np.full(2, number), "id": str(number)} for number in range(7))


class SizedStream(Stream):
    def __len__(self):
        return 7


class StatefulStream(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


PAIRS = TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10))


def plain(value):
    """For comparing batches, their types included."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: plain(field) for key, field in value.items()}
    return (type(value), [plain(item) for item in value]) if isinstance(value, (list, tuple)) else value


def through_disk(state):
    file = io.BytesIO()
    torch.save({"loader": state}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)["loader"]


def numbers(batches):
    return [batch.tolist() for batch in batches]


def only(element, **options):
    (batch,) = Loader(ap.from_items([element]), **options)
    return batch


def over_pipeline():
    return Loader(ap.range(10).shuffle(4, seed=3).batch(3))


def over_torch_dataset():
    return Loader(list(range(10)), batch_size=3, shuffle=True)


either_loader = pytest.mark.parametrize("make", [over_pipeline, over_torch_dataset])
