import inspect
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

import asyncpipe as ap
from asyncpipe.torch import Loader
from tests.support.loaders import PAIRS, Pair, SizedStream, Stream, numbers, plain


class TestInPlaceOfDataLoader:
    @pytest.mark.parametrize(
        ("dataset", "options"),
        [
            (PAIRS, {}),
            (PAIRS, {"batch_size": 4}),
            (PAIRS, {"batch_size": 4, "drop_last": True, "shuffle": None}),
            (PAIRS, {"batch_size": None}),
            (PAIRS, {"batch_size": 3, "collate_fn": lambda rows: np.array([int(label) for _, label in rows])}),
            (PAIRS, {"batch_size": 2, "sampler": DistributedSampler(PAIRS, 3, 1, shuffle=False)}),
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

    @pytest.mark.parametrize("name", ["batch_size", "sampler", "batch_sampler", "drop_last", "dataset"])
    @pytest.mark.parametrize("dataset", [PAIRS, ap.range(3)], ids=["torch dataset", "pipeline"])
    def test_what_a_dataloader_fixes_cannot_be_assigned(self, dataset, name):
        with pytest.raises(ValueError, match=name):
            setattr(Loader(dataset), name, 4)

    def test_what_a_dataloader_lets_be_assigned_takes_effect(self):
        loader = Loader(range(4), 2)
        assert numbers(loader) == [[0, 1], [2, 3]]
        loader.collate_fn = sum
        loader.batch_sampler.batch_size = 3
        assert (len(loader), list(loader)) == (2, [3, 3])

    def test_the_arguments_are_a_dataloaders_in_their_order(self):
        ours, theirs = (inspect.signature(cls.__init__).parameters for cls in (Loader, DataLoader))
        assert [(p.name, p.kind) for p in ours.values()][: len(theirs)] == [(p.name, p.kind) for p in theirs.values()]
        assert Loader[int] and isinstance(Loader(ap.range(1)), DataLoader)

    def test_a_subclass_keeps_its_own_device_and_numbers_serve_as_flags(self):
        class Own(Loader):
            def __init__(self):
                super().__init__(range(3), 2, 0, drop_last=1, pin_memory=0, persistent_workers=0)
                self.device = "meta"

        assert (numbers(Own()), len(iter(Own()))) == ([[0, 1]], 1)

    def test_a_function_makes_the_pipeline_once(self):
        calls = []
        loader = Loader(lambda *shard: calls.append(shard) or ap.range(3))
        assert (len(loader), list(loader), list(loader), calls) == (3, [0, 1, 2], [0, 1, 2], [(1, 0)])
        with pytest.raises(TypeError, match="must return an asyncpipe Dataset, not list"):
            len(Loader(lambda size, rank: [1]))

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
            (PAIRS, {"timeout": -1}, ValueError, "timeout"),
            (PAIRS, {"worker_init_fn": 3}, TypeError, "worker_init_fn"),
            (PAIRS, {"split_iterable": "yes"}, TypeError, "split_iterable"),
            (PAIRS, {"replicated": "yes"}, TypeError, "replicated"),
            (lambda: ap.range(3), {}, TypeError, "dataset .*num_shards"),
            (ap.range(3), {"in_order": False}, TypeError, "sloppy=True"),
            (ap.range(3), {"worker_init_fn": print}, TypeError, "worker_init_fn is for a torch dataset"),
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
