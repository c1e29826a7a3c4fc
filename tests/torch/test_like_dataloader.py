"""Draws datasets and arguments, and compares `Loader` with the real `DataLoader`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from asyncpipe.torch import Loader
from tests.support.loaders import Pair, plain, through_disk

ATTRIBUTES = "batch_size drop_last num_workers pin_memory timeout prefetch_factor persistent_workers in_order".split()  # noqa: SIM905
ATTRIBUTES += ["collate_fn", "worker_init_fn", "generator", "multiprocessing_context", "pin_memory_device"]
SHAPES = {
    "number": lambda n: n,
    "array": lambda n: np.full(2, n, np.float32),
    "tuple": lambda n: (torch.tensor([n, n]), f"name {n}"),
    "nested": lambda n: {"pair": Pair(float(n), [n, n + 1]), "flag": n % 2 == 0},
}


def worker():
    info = data.get_worker_info()
    return (-1, 0) if info is None else (info.id, info.num_workers)


class Table:
    """A sample says which worker made it, and what `worker_init_fn` had told that."""

    offset = 0

    def __init__(self, count, shape):
        self.count, self.shape = count, shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return SHAPES[self.shape](index + self.offset + 100 * worker()[0])


class BulkTable(Table):
    def __getitems__(self, indices):
        return [self[index + len(indices)] for index in indices]


class Parts(data.IterableDataset):
    """Workers get parts of different lengths. It can be saved, and starts again once it has ended."""

    offset = at = 0

    def __init__(self, count, shape):
        self.count, self.shape = count, shape

    def __iter__(self):
        number, _ = worker()
        own = range(100 * number, 100 * number + self.count // (number + 2))
        while self.at < len(own):
            self.at += 1
            yield SHAPES[self.shape](own[self.at - 1] + self.offset)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class SizedParts(Parts):
    def __len__(self):
        return self.count


def shift(number):
    data.get_worker_info().dataset.offset += 1000 * (number + 1)


def seeded():
    return torch.Generator().manual_seed(5)


SAMPLERS = {
    "list": lambda count: [n for n in range(count) if n % 3] * 2,
    "array": lambda count: np.arange(count)[::-1],
    "random": lambda count: data.RandomSampler(range(count), generator=seeded()) if count else [],
    "weighted": lambda count: data.WeightedRandomSampler([1] * count, 7, generator=seeded()) if count else [],
    "distributed": lambda count: data.DistributedSampler(range(count), 3, 1, seed=2),
}


@st.composite
def cases(draw, workers):
    """A function that makes a dataset and the arguments anew."""
    kind = draw(st.sampled_from([Table, BulkTable, Parts, SizedParts]))
    count, shape = draw(st.integers(0, 14)), draw(st.sampled_from(sorted(SHAPES)))
    options = {"num_workers": draw(workers), "collate_fn": draw(st.sampled_from([None, None, repr]))}
    size = draw(st.none() | st.integers(1, 5))
    drop_last = size is not None and draw(st.booleans())
    sampler = draw(st.sampled_from([None, *SAMPLERS])) if issubclass(kind, Table) else None
    in_batches = sampler is not None and size is not None and draw(st.booleans())
    if options["num_workers"]:
        options["worker_init_fn"] = draw(st.sampled_from([None, shift]))
        options["prefetch_factor"] = draw(st.none() | st.integers(1, 3))
        options["persistent_workers"] = draw(st.booleans())
        options["timeout"] = draw(st.sampled_from([0, 200]))

    def make():
        keys = sampler and SAMPLERS[sampler](count)
        if in_batches:
            return kind(count, shape), {**options, "batch_sampler": data.BatchSampler(keys, size, drop_last)}
        return kind(count, shape), {**options, "sampler": keys, "batch_size": size, "drop_last": drop_last}

    return make


def length(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def check(make, cut):
    def ours():
        dataset, options = make()
        return Loader(dataset, split_iterable=True, **options)

    dataset, options = make()
    loader, theirs = ours(), data.DataLoader(dataset, **options)
    assert [getattr(loader, name) for name in ATTRIBUTES] == [getattr(theirs, name) for name in ATTRIBUTES]
    assert (type(loader.sampler), type(loader.batch_sampler)) == (type(theirs.sampler), type(theirs.batch_sampler))
    assert length(loader) == length(theirs)

    expected, found, states = [], [], [(0, loader.state_dict())]
    for epoch in range(2):
        if hasattr(sampler := getattr(theirs.batch_sampler, "sampler", theirs.sampler), "set_epoch"):
            sampler.set_epoch(epoch)
        expected += [plain(batch) for batch in theirs] + ["end"]
        for batch in loader:
            found.append(plain(batch))
            states.append((len(found), loader.state_dict()))
        found.append("end")
        states.append((len(found), loader.state_dict()))
    assert found == expected

    done, state = states[cut % len(states)]
    restarted = ours()
    restarted.load_state_dict(through_disk(state))
    assert [item for _ in range(restarted.epoch, 2) for item in [*map(plain, restarted), "end"]] == expected[done:]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(cases(st.just(0)), st.integers(0, 100))
def test_without_workers(make, cut):
    check(make, cut)


# A `DataLoader` forks, and warns of that and of more workers than cores.
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork", "ignore:Length of IterableDataset")
@pytest.mark.keeps_resources
@settings(max_examples=60, deadline=None, derandomize=True)
@given(cases(st.integers(1, 3)), st.integers(0, 100))
def test_with_workers(make, cut):
    check(make, cut)
