import asyncio
import collections
import contextlib
import copy
import dataclasses
import gc
import io
import os
import pickle
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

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


class TestInPlaceOfDataLoader:
    @pytest.mark.parametrize(
        ("dataset", "options"),
        [
            (PAIRS, {}),
            (PAIRS, {"batch_size": 4}),
            (PAIRS, {"batch_size": 4, "drop_last": True, "shuffle": None}),
            (PAIRS, {"batch_size": None}),
            (PAIRS, {"batch_size": 3, "collate_fn": lambda rows: np.array([int(label) for _, label in rows])}),
            (PAIRS, {"batch_size": 2, "sampler": DistributedSampler(PAIRS, 3, 1)}),
            (PAIRS, {"batch_size": 2, "sampler": [7, 7, 1]}),
            (PAIRS, {"batch_sampler": BatchSampler(range(9, 0, -1), 4, False)}),
            (PAIRS, {"batch_size": None, "sampler": [[1, 2], [5]]}),
            (Subset(PAIRS, [8, 2, 4]), {"batch_size": 2}),
            ([{"ids": [1, 2], "text": "a", "pair": Pair(1.5, np.ones(2))}] * 3, {"batch_size": 2}),
            ({"a": 1, "b": 2}, {"batch_size": 2, "sampler": ["b", "a"]}),
            ([], {"batch_size": 2}),
            (SizedStream(), {"batch_size": 3}),
            (SizedStream(), {"batch_size": 3, "drop_last": True}),
            (SizedStream(), {"batch_size": None}),
        ],
    )
    def test_gives_the_same_batches(self, dataset, options):
        ours, theirs = Loader(dataset, **options), DataLoader(dataset, **options)
        assert plain(list(ours)) == plain(list(ours)) == plain(list(theirs))
        assert (len(ours), ours.batch_size) == (len(theirs), theirs.batch_size)
        assert ours.dataset is dataset

    def test_workers_are_processes_that_stay_and_see_changes_between_epochs(self):
        class Scaled:
            factor, reads = 1, 0

            def __len__(self):
                return 6

            def __getitem__(self, index):
                self.reads += 1
                return torch.tensor([index * self.factor]), os.getpid(), self.reads

        dataset = Scaled()
        loader = Loader(dataset, 4, num_workers=1, persistent_workers=True)
        first = list(loader)
        assert list(loader)[-1][2].tolist() == [11, 12]
        dataset.factor = 10
        second = list(loader)
        assert torch.cat([values for values, *_ in first]).flatten().tolist() == [0, 1, 2, 3, 4, 5]
        assert torch.cat([values for values, *_ in second]).flatten().tolist() == [0, 10, 20, 30, 40, 50]
        (worker,) = set(torch.cat([pids for _, pids, _ in first + second]).tolist())
        assert worker != os.getpid()

    def test_a_batch_is_fetched_at_once_where_the_dataset_can(self):
        class Table(list):
            def __getitems__(self, indices):
                return [len(indices)] * len(indices)

        assert numbers(Loader(Table(range(5)), 3)) == [[3, 3, 3], [2, 2]]

    def test_prefetch_factor_sizes_the_buffer(self):
        batches = iter(Loader(PAIRS, prefetch_factor=3))
        assert (len(list(batches)), batches.stats()[-1].buffer_size) == (10, 3)

    def test_a_sampler_that_is_used_up_is_an_error_and_not_an_empty_epoch(self):
        loader = Loader(PAIRS, sampler=iter([0, 1]))
        assert len(list(loader)) == 2
        with pytest.raises(ap.PipelineError, match="used up"):
            list(loader)

    def test_a_dataset_may_grow_between_epochs(self):
        loader = Loader(items := [0], 2)
        assert numbers(loader) == [[0]]
        items += [1, 2]
        assert (len(loader), numbers(loader)) == (2, [[0, 1], [2]])

    def test_shuffling_follows_torchs_seed_or_a_generator(self):
        def order(**options):
            return numbers(Loader(range(50), 50, shuffle=True, **options))[0]

        torch.manual_seed(1)
        first, second = order(), order()
        torch.manual_seed(1)
        assert order() == first != second
        assert sorted(first) == list(range(50))
        assert order(generator=torch.Generator().manual_seed(2)) == order(generator=torch.Generator().manual_seed(2))

    def test_a_distributed_samplers_epoch_is_the_users_to_set(self):
        loader = Loader(range(30), 15, sampler=DistributedSampler(range(30), 2, 0))
        loader.sampler.set_epoch(4)
        assert numbers(loader) == [list(loader.sampler)]

    @pytest.mark.parametrize("dataset", [ap.count(), ap.range(4).filter(bool), Stream()])
    def test_an_unknown_length_is_a_type_error(self, dataset):
        loader = Loader(dataset)
        with pytest.raises(TypeError, match="no len"):
            len(loader)
        assert loader
        assert next(iter(loader)) is not None

    @pytest.mark.parametrize(
        ("dataset", "options", "error", "message"),
        [
            (iter([1]), {}, TypeError, "dataset .* list_iterator .*from_iterable"),
            ("data.csv", {}, TypeError, "dataset .* str"),
            (DataLoader(PAIRS), {}, TypeError, "dataset .* DataLoader"),
            (PAIRS, {"batch_size": 0}, ValueError, "batch_size"),
            (PAIRS, {"batch_size": "8"}, TypeError, "batch_size"),
            (PAIRS, {"shuffle": "yes"}, TypeError, "shuffle"),
            (PAIRS, {"num_workers": -2}, ValueError, "num_workers"),
            (PAIRS, {"prefetch_factor": 0}, ValueError, "prefetch_factor"),
            (PAIRS, {"collate_fn": 3}, TypeError, "collate_fn"),
            (PAIRS, {"sampler": 3}, TypeError, "sampler"),
            (PAIRS, {"generator": 3}, TypeError, "generator"),
            (PAIRS, {"pin_memory": "cuda"}, TypeError, "pin_memory"),
            (PAIRS, {"device": 1.5}, TypeError, "device"),
            (PAIRS, {"device": "gpu"}, ValueError, "device='gpu'"),
            (PAIRS, {"device": "cuda:99"}, ValueError, "device='cuda:99'"),
            (PAIRS, {"shuffle": True, "sampler": [0]}, ValueError, "shuffle and sampler"),
            (PAIRS, {"batch_size": 2, "batch_sampler": [[0]]}, ValueError, "batch_sampler"),
            (PAIRS, {"batch_size": None, "drop_last": True}, ValueError, "drop_last"),
            (Stream(), {"shuffle": True}, ValueError, "shuffle .*IterableDataset"),
            (ap.range(3), {"batch_size": 1}, TypeError, r"batch_size .*\.batch\("),
            (ap.range(3), {"num_workers": 2}, TypeError, "num_workers .*process"),
            (ap.range(3), {"shuffle": True}, TypeError, r"\.shuffle\("),
        ],
    )
    def test_bad_arguments_are_named(self, dataset, options, error, message):
        with pytest.raises(error, match=message):
            Loader(dataset, **options)

    def test_a_missing_torch_gives_the_install_command(self):
        code = "import sys; sys.modules['torch'] = None; import asyncpipe; print('fine'); import asyncpipe.torch"
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert result.stdout == "fine\n"
        assert result.stderr.endswith("-m pip install torch\n")


class TestTensors:
    @pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "float16", "float32", "complex64"])
    def test_memory_is_shared(self, dtype):
        array = np.ones((4, 6), dtype)[:, ::2]
        tensor = only(array)
        assert (tensor.data_ptr(), tensor.dtype) == (array.ctypes.data, getattr(torch, dtype))

    @pytest.mark.parametrize(
        "array",
        [
            np.frombuffer(b"abc", np.uint8),
            np.arange(3)[::-1],
            np.arange(3, dtype=">i4"),
            np.broadcast_to(np.arange(2), (2, 2)),
            np.ones(3, "u1,i4")["f1"],
            np.float32(1.5),
        ],
    )
    def test_what_torch_cannot_share_is_copied(self, array):
        before, tensor = array.tolist(), only(array)
        assert tensor.tolist() == before
        tensor += 1
        assert array.tolist() == before

    @pytest.mark.parametrize(
        "value",
        [
            None,
            3,
            ["a", "b"],
            np.array(["a"]),
            np.array([None]),
            np.zeros(1, "M8[s]"),
            np.ma.array([1], mask=[True]),
            torch.ones(1),
            {"name": ("a", 1)},
        ],
    )
    def test_all_else_is_left_alone(self, value):
        assert only(value) is value

    def test_structures_keep_their_classes_and_the_originals_are_not_edited(self):
        one = np.ones(1)
        source = collections.UserDict(a=Pair([one, "x"], (one,)), b=Sample(one, "y"), c=collections.OrderedDict(d=one))
        batch = only(source)
        assert [type(part) for part in (batch, *batch.values())] == [type(part) for part in (source, *source.values())]
        assert all(map(torch.is_tensor, [batch["a"].left[0], batch["a"].right[0], batch["b"].pixels, batch["c"]["d"]]))
        assert (batch["a"].left[1], batch["b"].name) == ("x", "y")
        assert source["a"].left[0] is source["b"].pixels is source["c"]["d"] is one

    def test_every_tensor_goes_to_the_device(self):
        class Graph:
            def to(self, device):
                return f"a graph on {device}"

        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
        batch = only({"a": np.ones(2), "b": [torch.ones(1), "x"], "graph": Graph(), "packed": packed}, device="meta")
        assert batch["a"].is_meta and batch["b"][0].is_meta and batch["packed"].data.is_meta
        assert (batch["b"][1], batch["graph"], batch["packed"].batch_sizes.tolist()) == ("x", "a graph on meta", [1, 1])
        assert all(part.is_meta for batch in Loader(PAIRS, 4, device=torch.device("meta")) for part in batch)

    def test_the_cpu_as_device_copies_nothing(self):
        array = np.ones(3)
        assert only(array, device="cpu").data_ptr() == array.ctypes.data

    def test_pin_memory_is_harmless_without_a_gpu(self):
        tensor = only(np.arange(2), pin_memory=True)
        assert (tensor.tolist(), tensor.is_pinned()) == ([0, 1], torch.cuda.is_available())


class TestEpochs:
    def test_passes_are_the_pipelines_epochs(self):
        dataset = ap.range(20).shuffle(seed=0)
        loader = Loader(dataset)
        assert [list(loader) for _ in range(3)] == [list(dataset.open(epoch=epoch)) for epoch in range(3)]
        loader.set_epoch(1)
        assert [list(loader) for _ in range(2)] == [list(dataset.open(epoch=epoch)) for epoch in (1, 2)]
        with pytest.raises(ValueError, match="epoch"):
            loader.set_epoch(-1)

    def test_a_pass_that_was_left_counts_and_one_that_was_never_read_does_not(self):
        loader = Loader(ap.range(5))
        iter(loader)
        assert loader.epoch == 0
        next(iter(loader))
        assert (loader.epoch, list(loader), loader.epoch) == (1, [0, 1, 2, 3, 4], 2)

    def test_passes_side_by_side_are_different_epochs(self):
        loader = Loader(ap.range(5))
        assert [iterator.epoch for iterator in [iter(loader), iter(loader)]] == [0, 1]

    @either_loader
    async def test_async_for_is_the_same(self, make):
        loader, twin = make(), make()
        twin.load_state_dict(loader.state_dict())
        expected = numbers(twin) + numbers(twin)
        seen = []
        async for batch in loader:
            seen.append(batch)
            break
        twin.load_state_dict(through_disk(loader.state_dict()))
        assert numbers(seen + [batch for _ in range(2) for batch in [item async for item in twin]]) == expected

    async def test_async_for_keeps_coroutines_on_the_callers_loop(self):
        async def where(_):
            return asyncio.get_running_loop()

        assert [loop async for loop in Loader(ap.range(1).map(where))] == [asyncio.get_running_loop()]

    @either_loader
    @pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
    def test_a_copy_of_a_used_loader_counts_on_by_itself(self, make, duplicate):
        loader = make()
        list(loader)
        assert numbers(duplicate(loader)) == numbers(loader)
        assert loader.epoch == 2

    def test_it_works_ahead_of_the_step(self):
        second_is_made = threading.Event()
        batches = iter(Loader(ap.range(3).map(lambda x: x == 1 and second_is_made.set())))
        next(batches)
        assert second_is_made.wait(30)

    @pytest.mark.parametrize("failing", [False, True])
    def test_leaving_the_loop_closes_the_pipeline_without_the_collector(self, failing):
        closed = threading.Event()

        def endless():
            try:
                while True:
                    yield int(not failing)
            finally:
                closed.set()

        loader = Loader(ap.from_iterable(endless).map(lambda x: 1 / x))
        gc.disable()
        try:
            with pytest.raises(ZeroDivisionError) if failing else contextlib.nullcontext():
                for _ in loader:
                    break
            assert closed.wait(30)
        finally:
            gc.enable()

    def test_an_error_takes_its_batchs_place_and_a_state_stands_before_it(self):
        loader = Loader(ap.from_items([1, 0, 2]).map(lambda x: 2 // x))
        batches = iter(loader)
        assert next(batches) == 2
        with pytest.raises(ZeroDivisionError):
            next(batches)
        mended = Loader(ap.from_items([1, 0, 2]).map(lambda x: x))
        mended.load_state_dict(loader.state_dict())
        assert (list(batches), list(mended)) == ([1], [0, 2])


class TestStates:
    @staticmethod
    def train(loader, states, named, start=None):
        """Three epochs. `states` gets every state on the way, with the log's length and the loop's own epoch."""
        log = []
        for epoch in range(loader.epoch if start is None else start, 3):
            if named:
                loader.set_epoch(epoch)
            states.append((len(log), epoch, through_disk(loader.state_dict())))
            for batch in loader:
                log.append((epoch, batch.tolist()))
                states.append((len(log), epoch, through_disk(loader.state_dict())))
            states.append((len(log), epoch, through_disk(loader.state_dict())))
        return log

    @either_loader
    @pytest.mark.parametrize("style", ["counted", "named", "named from the checkpoint's own epoch"])
    def test_no_batch_or_epoch_is_lost_or_doubled(self, make, style):
        states, named = [], style != "counted"
        whole = self.train(make(), states, named)
        assert len(whole) == 12 and whole[0][1] + whole[1][1] != whole[4][1] + whole[5][1]
        for done, epoch, state in states:
            loader = make()
            loader.load_state_dict(state)
            iter(loader)
            assert loader.state_dict() == state
            assert self.train(loader, [], named, epoch if "own" in style else None) == whole[done:]

    @either_loader
    def test_a_job_that_is_restarted_after_every_batch(self, make):
        loader = make()
        state, whole, seen = loader.state_dict(), numbers(loader) + numbers(loader), []
        while state["epoch"] < 2:
            loader = make()
            loader.load_state_dict(through_disk(state))
            for batch in loader:
                seen.append(batch.tolist())
                break
            state = loader.state_dict()
        assert seen == whole

    def test_a_state_after_closing_is_not_the_end(self):
        loader = Loader(ap.range(3))
        batches = iter(loader)
        next(batches)
        batches.close()
        assert list(batches) == []
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == [1, 2]

    def test_another_epoch_starts_from_its_beginning(self):
        loader = Loader(ap.range(3))
        next(iter(loader))
        in_mid_pass = loader.state_dict()
        loader.set_epoch(5)
        loader.load_state_dict(loader.state_dict())
        assert (loader.epoch, list(loader)) == (5, [0, 1, 2])
        loader.load_state_dict(in_mid_pass)
        loader.set_epoch(1)
        assert (loader.epoch, list(loader)) == (1, [0, 1, 2])

    def test_a_state_fits_another_device_and_another_number_of_ranks(self):
        def rank(ranks, index, **options):
            return Loader(ap.range(24).shuffle(seed=0).shard(ranks, index).batch(6 // ranks), **options)

        before = [rank(2, 0, device="meta"), rank(2, 0), rank(2, 1)]
        seen = [next(iter(loader)) for loader in before][1:]
        for index in range(3):
            loader = rank(3, index)
            loader.load_state_dict(before[0].state_dict())
            seen += loader
        assert sorted(torch.cat(seen).tolist()) == list(range(24))

    def test_an_iterable_dataset_with_a_state_of_its_own(self):
        loader, restarted = Loader(StatefulStream(), 4), Loader(StatefulStream(), 4)
        next(iter(loader))
        restarted.load_state_dict(through_disk(loader.state_dict()))
        assert numbers(restarted) == [[5, 6, 7, 8], [9, 10]]

    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: Loader(Stream()), "Stream .*replayable=True"),
            (lambda: Loader(PAIRS, sampler=torch.utils.data.RandomSampler(PAIRS)), "RandomSampler .*shuffle=True"),
            (lambda: Loader(ap.from_iterable(lambda: range(3))), "from_iterable"),
        ],
    )
    def test_what_may_not_come_again_is_saved_between_epochs_only(self, make, message):
        loader = make()
        batches = iter(loader)
        assert loader.state_dict()["epoch"] == 0
        next(batches)
        with pytest.raises(ap.CheckpointError, match=message):
            loader.state_dict()
        list(batches)
        assert loader.state_dict()["epoch"] == 1

    def test_a_state_that_does_not_fit_is_refused_at_once_and_changes_nothing(self):
        other = Loader(list(range(11)), 3, shuffle=True)
        next(iter(other))
        state, loader = other.state_dict(), over_torch_dataset()
        before = loader.state_dict()
        for bad, message in [
            (state, "stop was 11 and is now 10"),
            ({**state, "position": state["position"][:-3]}, "truncated"),
            ({**state, "epoch": "0"}, "'epoch' is '0'"),
            ({"weight": 1}, "no 'epoch'"),
        ]:
            with pytest.raises(ap.CheckpointError, match=message):
                loader.load_state_dict(bad)
        with pytest.raises(TypeError, match="state_dict"):
            loader.load_state_dict(state["position"])
        assert loader.state_dict() == before


class TestSideStream:
    @pytest.fixture
    def calls(self, monkeypatch):
        """CUDA's calls are replaced by notes of them. That shows their order and threads, not that they work."""
        calls, gpu, local = [], torch.device("cuda", 1), threading.local()

        def note(name, result=None):
            calls.append((name, getattr(local, "stream", None), threading.current_thread() is threading.main_thread()))
            return result

        @contextlib.contextmanager
        def on_stream(stream):
            local.stream = "side"
            yield
            local.stream = None

        side = types.SimpleNamespace(record_event=lambda event: note("record_event", event))
        for name, replacement in {
            "is_available": lambda: True,
            "Stream": lambda device: side,
            "Event": lambda blocking: types.SimpleNamespace(synchronize=lambda: note("synchronize")),
            "stream": on_stream,
            "set_device": lambda device: note(f"set_device({device})"),
            "current_device": lambda: 1,
            "current_stream": lambda device: f"the step's on {device}",
        }.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: note("pin_memory", self))
        monkeypatch.setattr(torch.Tensor, "to", lambda self, to, non_blocking=False: note(f"to({non_blocking})", self))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: note(f"record_stream({stream})"))
        monkeypatch.setattr("asyncpipe.torch.loader.checked_device", lambda device: device and gpu)
        return calls

    def test_the_copy_is_finished_in_the_background_and_recorded_on_the_consumers_stream(self, calls):
        assert only(np.arange(2), device="cuda", pin_memory=True).tolist() == [0, 1]
        assert calls == [
            ("set_device(cuda:1)", None, False),
            ("pin_memory", None, False),
            ("to(True)", "side", False),
            ("record_event", None, False),
            ("synchronize", None, False),
            ("record_stream(the step's on cuda:1)", None, True),
        ]

    def test_pinning_alone_is_done_in_the_background(self, calls):
        only(np.arange(2), pin_memory=True)
        assert calls == [("set_device(1)", None, False), ("pin_memory", None, False)]

    def test_what_cannot_be_recorded_is_moved_by_the_consumer(self, calls):
        only(torch.eye(2).to_sparse(), device="cuda", pin_memory=True)
        assert [call for call in calls if call[0].startswith(("to", "pin", "record_s"))] == [("to(False)", None, True)]

    def test_batches_that_were_copied_ahead_are_not_in_the_state(self, calls):
        loader, restarted = Loader(ap.range(9).batch(1), device="cuda"), Loader(ap.range(9).batch(1))
        next(iter(loader))
        restarted.load_state_dict(loader.state_dict())
        assert torch.cat(list(restarted)).tolist() == list(range(1, 9))

    @pytest.mark.keeps_resources
    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
    @pytest.mark.parametrize("pin_memory", [False, True])
    def test_a_slow_step_on_a_real_gpu_sees_its_own_batch(self, pin_memory):
        batches = ap.range(50).map(lambda number: np.full(1 << 20, number, np.int32))
        sums = []
        for batch in Loader(batches, device="cuda", pin_memory=pin_memory):
            torch.cuda._sleep(10_000_000)  # so that the batch is dropped while its kernel is still queued
            sums.append(batch.sum())
        assert torch.stack(sums).tolist() == [number << 20 for number in range(50)]
