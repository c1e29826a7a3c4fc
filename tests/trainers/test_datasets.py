"""Hugging Face's `datasets` under a `Loader`."""

import datasets
import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

from asyncpipe.torch import Loader
from tests.support.loaders import plain, through_disk

COLUMNS = {
    "label": list(range(11)),
    "weight": [n / 3 for n in range(11)],
    "flag": [n % 2 == 0 for n in range(11)],
    "text": [f"row {n}" for n in range(11)],
    "ids": [[n, n + 1, 2**40] for n in range(11)],
    "scores": [[n / 7, 1.0] for n in range(11)],
    "mask": [[True, False]] * 11,
    "grid": [[[n, 1], [2, 3]] for n in range(11)],
    "meta": [{"name": "a", "size": n} for n in range(11)],
}
ORDERS = [None, [3, 4, 5, 6, 0, 9, 2, 3], [7, 8, 9, 10, 1, 1, 3, 4], np.arange(11)]


@pytest.mark.parametrize("kind", [None, "torch", "numpy"])
@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("collate_fn", [None, list])
def test_a_table_gives_a_dataloaders_batches(kind, order, collate_fn):
    table = datasets.Dataset.from_dict(COLUMNS)
    if kind == "numpy" and collate_fn is None:
        table = table.remove_columns(["text", "meta"])
    for dataset in (table.with_format(kind), table.shuffle(seed=0).with_format(kind)):
        ours, theirs = (cls(dataset, 4, sampler=order, collate_fn=collate_fn) for cls in (Loader, DataLoader))
        assert plain(list(ours)) == plain(list(theirs))


@pytest.mark.parametrize("kind", [None, "torch"])
@pytest.mark.parametrize("column", [[[1, 2], [3]], [[1, 2], [3, None]], [1, None]], ids=str)
def test_a_table_that_cannot_be_stacked_does_what_it_does_in_a_dataloader(kind, column):
    def outcome(cls):
        try:
            return str(list(cls(datasets.Dataset.from_dict({"x": column}).with_format(kind), 2)))
        except (RuntimeError, TypeError) as error:
            return type(error)

    assert outcome(Loader) == outcome(DataLoader)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_stream_has_an_order_for_each_epoch_and_resumes_to_whole_epochs(options, is_shuffled):
    def make():
        stream = datasets.Dataset.from_dict({"x": list(range(24))}).to_iterable_dataset(6)
        stream = stream.shuffle(seed=0, buffer_size=5).map(dict) if is_shuffled else stream
        return Loader(stream, 4, split_iterable=True, **options)

    loader, log, states = make(), [], []
    for _ in range(3):
        states.append((len(log), loader.state_dict()))
        for batch in loader:
            log += batch["x"].tolist()
            states.append((len(log), loader.state_dict()))
    assert sorted(log) == sorted([*range(24)] * 3) and log[:24] != log[24:48] != log[48:]
    for done, state in states[::2]:
        restarted = make()
        restarted.load_state_dict(through_disk(state))
        assert [x for _ in range(restarted.epoch, 3) for batch in restarted for x in batch["x"].tolist()] == log[done:]


class Wrapper(IterableDataset):
    """It has no `set_epoch`, so the stream stays at epoch 0."""

    def __init__(self):
        self.stream = datasets.Dataset.from_dict({"x": list(range(24))}).to_iterable_dataset(6)

    def __iter__(self):
        return iter(self.stream)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_stream_whose_epoch_never_changes_is_whole_after_a_resume(options):
    loader = Loader(Wrapper(), 4, split_iterable=True, **options)
    states = [loader.state_dict() for _ in loader] + [loader.state_dict()]
    assert [len(list(loader)) for _ in range(2)] == [6, 6]
    for state, first in [(states[1], 4), (states[-1], 6)]:
        restarted = Loader(Wrapper(), 4, split_iterable=True, **options)
        restarted.load_state_dict(state)
        assert [len(list(restarted)) for _ in range(3)] == [first, 6, 6]
