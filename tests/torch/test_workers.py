"""A torch dataset in worker processes, and on its thread without them."""

import decimal
import os
import random
import sqlite3
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info

import asyncpipe as ap
from asyncpipe._executors.process.registry import registry
from asyncpipe.torch import Loader
from tests.support.loaders import Stream, numbers, through_disk


class Draws:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), np.random.random(), random.random()])


def seed_from_torch(number):
    np.random.seed(torch.initial_seed() % 2**32)


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def test_draws_follow_torchs_seed_and_resume():
    def make(seed, workers=2, **options):
        if seed is not None:
            torch.manual_seed(seed)
        return Loader(Draws(), None, num_workers=workers, **options)

    def epochs(loader):
        return numbers(loader) + numbers(loader)

    for options in ({}, {"shuffle": True}, {"worker_init_fn": seed_from_torch}, {"sampler": np.arange(6)}):
        first = epochs(make(0, **options))
        assert len(set(np.ravel(first))) == 36
        assert epochs(make(0, **options)) == first != epochs(make(1, **options))
        loader = make(0, **options)
        batches = iter(loader)
        next(batches), next(batches), next(batches)
        restarted = make(7, **options)
        restarted.load_state_dict(through_disk(loader.state_dict()))
        assert epochs(restarted) == first[3:]
    assert epochs(make(0, 1)) == epochs(make(0, ap.AUTOTUNE)) == epochs(make(0)) != epochs(make(None))
    assert epochs(make(1, generator=torch.Generator())) == epochs(make(2, generator=torch.Generator()))


@pytest.mark.parametrize("sampler", [None, np.arange(6), torch.utils.data.RandomSampler(range(6))], ids=type)
def test_two_loaders_draw_differently(sampler):
    def make():
        return Loader(Draws(), None, sampler=sampler, num_workers=1)

    side_by_side = [numbers(pair) for pair in zip(make(), make(), strict=True)]
    assert len(set(np.ravel([*zip(*side_by_side, strict=True), numbers(make()), numbers(make())]))) == 4 * 18


def test_workers_leave_the_orders_that_a_seed_gives_as_they_are():
    def orders(workers):
        torch.manual_seed(0)
        sampled = Loader(range(9), 9, sampler=torch.utils.data.RandomSampler(range(9)), num_workers=workers)
        shuffled = Loader(range(9), 9, shuffle=True, num_workers=workers)
        return [numbers(loader) for loader in (sampled, shuffled, sampled)]

    assert orders(1) == orders(0)


def test_worker_init_fn_runs_once_for_each_copy():
    class Counted:
        calls = 0

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return get_worker_info().id, self.calls, torch.initial_seed()

    def init(number):
        get_worker_info().dataset.calls += 1
        torch.manual_seed(40 + number)

    for persistent in (False, True):
        loader = Loader(Counted(), None, num_workers=2, worker_init_fn=init, persistent_workers=persistent)
        assert list(loader) == list(loader) == [[0, 1, 40], [1, 1, 41]]
    with pytest.raises(ZeroDivisionError):
        list(Loader(Counted(), num_workers=1, worker_init_fn=lambda number: 1 / number))
    assert list(ap.range(1).map(lambda _: get_worker_info(), 1, executor="process")) == [None]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_timeout_loses_nothing_and_leaves_out_the_start_of_workers(workers, tmp_path):
    class Stuck:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            if index:
                wait_for(tmp_path / "go")
            return index

        def __setstate__(self, state):
            time.sleep(2.5)

        def __getstate__(self):
            return {"has": "a state"}

    loader = Loader(Stuck(), None, num_workers=workers, timeout=2)
    batches = iter(loader)
    assert next(batches) == 0
    with pytest.raises(RuntimeError, match="timed out after 2 seconds") as caught:
        next(batches)
    if not workers:
        with pytest.raises(TimeoutError, match="Stuck is still in a call"):
            iter(loader)
    (tmp_path / "go").touch()
    assert isinstance(caught.value, TimeoutError) and list(batches) == [1]


async def test_a_timeout_holds_for_a_pipeline_under_async_for():
    go = threading.Event()
    batches = aiter(Loader(ap.range(1).map(lambda _: go.wait(), 1), timeout=0.1))
    with pytest.raises(TimeoutError):
        await anext(batches)
    go.set()
    await batches.aclose()


def test_out_of_order_batches_pass_a_slow_one_and_resume(tmp_path):
    class SlowFirst(IterableDataset):
        def __iter__(self):
            if get_worker_info().id == 0:
                wait_for(tmp_path / "stream")
            return iter([get_worker_info().id] * 5)

    class SlowTable:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            if index == 0:
                wait_for(tmp_path / "table")
            return index

    batches = iter(Loader(SlowFirst(), None, num_workers=2, in_order=False, split_iterable=True))
    assert [next(batches) for _ in range(5)] == [1] * 5
    (tmp_path / "stream").touch()
    assert list(batches) == [0] * 5

    loader, restarted = (Loader(SlowTable(), None, num_workers=workers, in_order=False) for workers in (2, 0))
    batches = iter(loader)
    first = [next(batches) for _ in range(4)]
    restarted.load_state_dict(loader.state_dict())
    (tmp_path / "table").touch()
    assert 0 not in first and sorted(first + list(restarted)) == sorted(first + list(batches)) == list(range(9))


def test_an_iterable_that_is_not_split_is_read_once_and_says_so():
    with pytest.warns(ap.PipelineWarning, match="reads Stream once.*split_iterable=True"):
        loader = Loader(Stream(), num_workers=2)
    assert len(list(loader)) == 7 and not registry.all_workers


def test_a_split_dataset_whose_worker_dies_repeats_nothing():
    class Deadly(IterableDataset):
        def __iter__(self):
            for number in range(get_worker_info().id, 10, 2):
                if number == 5:
                    time.sleep(0.5)
                    os._exit(3)
                yield number

    batches, seen, errors = iter(Loader(Deadly(), None, num_workers=2, split_iterable=True)), [], []
    for _ in range(12):
        try:
            seen.append(next(batches, None))
        except ap.WorkerError as error:
            errors.append(str(error))
    assert [number for number in seen if number is not None] == [0, 1, 2, 3, 4, 6, 8]
    assert "died" in errors[0] and "rest of its part" in errors[1] and len(errors) == 2


def test_workers_start_with_the_loader_and_are_the_ones_that_serve_it():
    class Pid(Draws):
        def __getitem__(self, index):
            return os.getpid()

    loader, _ = Loader(Pid(), None, num_workers=1), Loader(Pid(), None, num_workers=1)
    (worker,) = registry.all_workers
    assert set(loader) == {worker.process.pid}


class TestSharing:
    @staticmethod
    def there(fn):
        class Calls:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return fn()

        return next(iter(Loader(Calls(), None, num_workers=1, collate_fn=lambda sample: sample)))

    def test_the_default_dtype_reaches_workers_and_follows_changes(self):
        torch.set_default_dtype(torch.float64)
        try:
            assert self.there(lambda: torch.tensor(0.1).dtype) == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)
        assert self.there(lambda: torch.tensor(0.1).dtype) == torch.float32

    def test_mapped_files_and_shared_tensors_stay_shared(self, tmp_path):
        whole = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.int32, (6, 4))
        views = whole[::-2, 1:], np.asarray(whole).T, np.load(tmp_path / "a.npy", mmap_mode="r")[4]
        counts = torch.zeros(3, 2, dtype=torch.bfloat16).share_memory_()[1:, 1]
        from_file = torch.from_file(str(tmp_path / "b"), shared=True, size=2)
        whole[:] = np.arange(24).reshape(6, 4)

        def write():
            views[0][0, 0] = views[1][0, 4] = -1
            counts.add_(1)
            from_file.add_(2)
            return [view.tolist() for view in views], [type(view) for view in views], views[2].flags.writeable

        assert self.there(write) == ([view.tolist() for view in views], list(map(type, views)), False)
        assert (whole[5, 1], whole[4, 0], counts.tolist(), from_file.tolist()) == (-1, -1, [1, 1], [2, 2])

    def test_a_large_mapping_costs_a_worker_nothing(self, tmp_path):
        tokens = np.memmap(tmp_path / "tokens", np.uint8, "w+", shape=200 << 20)
        small = self.there(lambda: psutil.Process().memory_info().rss)
        assert self.there(lambda: tokens[-1] + np.int64(psutil.Process().memory_info().rss)) - small < 50 << 20

    def test_a_mapping_that_its_file_no_longer_shows_is_copied(self, tmp_path):
        for name in "abc":
            (tmp_path / name).write_bytes(b"\1")
        deleted, replaced, private = (
            np.memmap(tmp_path / name, mode=mode) for name, mode in zip("abc", "rrc", strict=True)
        )
        (tmp_path / "a").unlink()
        (tmp_path / "new").write_bytes(b"\2")
        (tmp_path / "new").replace(tmp_path / "b")
        private[0] = 3
        assert self.there(lambda: [int(array[0]) for array in (deleted, replaced, private)]) == [1, 1, 3]


class Rows:
    """Every method uses a connection that works only on the thread that opened it."""

    connection = None

    def query(self, number):
        self.connection = self.connection or sqlite3.connect(":memory:")
        return self.connection.execute("select ?", (number,)).fetchone()[0]

    def __len__(self):
        return self.query(4)

    def __getitem__(self, index):
        return self.query(index)

    set_epoch = query


class StatefulRows(Rows):
    def state_dict(self):
        return self.query(0)

    def load_state_dict(self, state):
        self.query(state)


class StreamedRows(StatefulRows, IterableDataset):
    def __iter__(self):
        return map(self.query, range(4))


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", [Rows, StatefulRows, StreamedRows])
def test_without_workers_a_dataset_is_called_on_one_thread(kind):
    dataset = kind()
    loader = Loader(dataset, None)
    other = Loader(dataset if kind is StreamedRows else Subset(dataset, range(4)), None)
    for _ in range(2):
        assert (len(loader), list(loader), list(other)) == (4, [0, 1, 2, 3], [0, 1, 2, 3])
        loader.load_state_dict(loader.state_dict())
        assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(4)]
        time.sleep(0.6)  # Idle threads end after half a second.


def test_context_variables_that_worker_init_fn_sets_last():
    def init(_):
        decimal.setcontext(decimal.Context(prec=7))

    loader = Loader(range(6), num_workers=1, worker_init_fn=init, collate_fn=lambda _: decimal.getcontext().prec)
    assert list(loader) == [7] * 6
