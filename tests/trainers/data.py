"""The data and the network that the trainers are tested with. A sample is `{"x": number}`."""

from pathlib import Path

import torch

import asyncpipe as ap
from asyncpipe.torch import Loader
from tests.trainers.ranks import world

SAMPLES = Path(__file__).parent.parent / "formats" / "trainers-v1"
BATCH = 2
STEPS = 5  # In an epoch. It is odd, so that an epoch ends within an accumulation of two.


def sample(number):
    return {"x": number}


def jittered(number, rng):
    return {"x": number + rng.random() / 2}


class Noisy(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"x": index + torch.rand(()) / 2}


class Passes(torch.utils.data.IterableDataset):
    """Each pass has another order, and the dataset keeps count of them itself."""

    def __init__(self):
        self.passes = self.at = 0

    def __iter__(self):
        _, rank = world()
        order = torch.randperm(STEPS * BATCH, generator=torch.Generator().manual_seed(self.passes)).tolist()
        while self.at < len(order):
            self.at += 1
            yield sample(100 * rank + order[self.at - 1])
        self.passes, self.at = self.passes + 1, 0

    def state_dict(self):
        return {"passes": torch.tensor(self.passes), "at": self.at}

    def load_state_dict(self, state):
        self.passes, self.at = int(state["passes"]), state["at"]


def write_files(folder, count, lines):
    for number in range(count):
        Path(folder, f"{number:02}.jsonl").write_text("".join(f"{number * lines + line}\n" for line in range(lines)))
    return f"{folder}/*.jsonl"


def make_loader(kind, pattern):
    """All but the short ones have `STEPS` batches. `pattern` is for two files of `STEPS` lines for each rank."""
    count = world()[0] * STEPS * BATCH
    samples = [sample(number) for number in range(count)]

    def sized(size, rank):
        return ap.range(count).shuffle(seed=0).shard(size, rank).random_map(jittered, seed=0).batch(BATCH)

    def unsized(size, rank):
        own = ap.range(count).shard(size, rank).filter(lambda _: True)
        return own.shuffle(4, seed=0).random_map(jittered, seed=0).batch(BATCH)

    def files(size, rank):
        own = ap.list_files(pattern).shuffle(seed=0).shard(size, rank)
        return own.interleave(ap.read_jsonl, 2).shuffle(3, seed=0).map(sample).batch(BATCH)

    return {
        "torch dataset": lambda: Loader(samples, BATCH, shuffle=True),
        "random sampler": lambda: Loader(
            samples, BATCH, sampler=torch.utils.data.WeightedRandomSampler([1] * count, count)
        ),
        "workers": lambda: Loader(Noisy(count), BATCH, num_workers=1),
        "stateful stream": lambda: Loader(Passes(), BATCH, replicated=True),
        "sized": lambda: Loader(sized),
        "unsized": lambda: Loader(unsized),
        "files": lambda: Loader(files),
        "short": lambda: Loader(sized(1, 0).take(2)),
        "short unsized": lambda: Loader(unsized(1, 0).take(2)),
    }[kind]()


def elastic_loader(kind, pattern, batch):
    """Over twelve files of six lines."""

    def blocks(size, rank):
        records = ap.read_jsonl(pattern, index=Path(pattern).parent / "index")
        return records.block_shuffle(seed=0, lanes=6).shard(size, rank, remainder="pad").map(sample).batch(batch)

    def partition(number):
        return ap.list_files(pattern).shard(6, number).interleave(ap.read_jsonl, 2).shuffle(3, seed=0).map(sample)

    def partitions(size, rank):
        return ap.from_partitions(partition, 6, shard=(size, rank)).batch(batch)

    return Loader({"block_shuffle": blocks, "from_partitions": partitions}[kind])


class Network(torch.nn.Module):
    """Its dropout makes the weights depend on torch's generator too."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))

    def forward(self, x):
        return (self.layers(x.float()[:, None] / 10) - 1).square().mean()


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()]).tolist()
