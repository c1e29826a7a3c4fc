"""Stored states of a `Loader` keep opening. `python -m tests.formats.test_loaders` writes those that are missing."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler

import asyncpipe as ap
from asyncpipe.torch import Loader, states
from tests.support.loaders import StatefulStream, numbers

FOLDER = Path(__file__).with_name("loaders-v6")


class Counting:
    reads = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        return 10 * self.reads + index

    def state_dict(self):
        return {"reads": torch.tensor(self.reads)}

    def load_state_dict(self, state):
        self.reads = int(state["reads"])


class Draws:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return int(torch.randint(1000, ()))


def partitions(size, rank):
    return ap.from_partitions(lambda part: ap.range(4 * part, 4 * part + 4), 4, shard=(size, rank)).batch(2)


LOADERS = {
    "dataset": lambda: Loader(Counting(), 2),
    "workers": lambda: Loader(Counting(), 2, num_workers=2),
    "draws": lambda: Loader(Draws(), 2, num_workers=1),
    "split": lambda: Loader(StatefulStream(), 3, num_workers=2, split_iterable=True),
    "sampler": lambda: Loader(range(16), 2, sampler=DistributedSampler(range(16), 2, 1)),
    "random-sampler": lambda: Loader(range(8), 2, sampler=RandomSampler(range(8), generator=torch.Generator())),
    "gathered": lambda: Loader(partitions),
}


def after_three(loader):
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    return loader.state_dict()


def rest(name, state):
    loader = LOADERS[name]()
    loader.load_state_dict(state)
    return [numbers(loader), numbers(loader)]


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_gives_the_rest_of_its_epoch_and_the_next(name):
    state = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    assert rest(name, state) == json.loads((FOLDER / f"{name}.json").read_bytes())


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in [name for name in LOADERS if not (FOLDER / f"{name}.pt").exists()]:
        if name == "gathered":
            state = states.combine([after_three(Loader(partitions(2, rank))) for rank in range(2)])
        else:
            state = after_three(LOADERS[name]())
        torch.save(state, FOLDER / f"{name}.pt")
        (FOLDER / f"{name}.json").write_text(json.dumps(rest(name, state)) + "\n")
