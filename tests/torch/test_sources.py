"""Samplers and datasets that have epochs and states of their own."""

import copy
import pickle
import random

import cloudpickle
import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

import asyncpipe as ap
from asyncpipe._sources.from_iterable.snapshots import digest
from asyncpipe.torch import Loader
from tests.support.loaders import numbers, plain, through_disk


def epochs(loader, stop):
    return [[*map(plain, loader), "end"] for _ in range(loader.epoch, stop)]


def assert_resumes_everywhere(make, count=3):
    """Returns the epochs."""
    loader, log, states = make(), [], []
    for _ in range(count):
        states.append((len(log), through_disk(loader.state_dict())))
        for batch in loader:
            log.append(plain(batch))
            states.append((len(log), through_disk(loader.state_dict())))
        log.append("end")
    for done, state in states:
        restarted = make()
        restarted.load_state_dict(state)
        assert [item for epoch in epochs(restarted, count) for item in epoch] == log[done:], done
    return epochs(make(), count)


class Told:
    """A map-style dataset, and a sampler too, that keeps its epoch under a name of its own."""

    def __init__(self):
        self.calls = []

    def set_epoch(self, epoch):
        self.calls.append(epoch)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.calls[-1]

    def __iter__(self):
        return iter([0])


class TestSetEpoch:
    @pytest.mark.parametrize("workers", [0, 1])
    def test_the_epoch_reaches_the_dataset_and_the_sampler(self, workers):
        sampler = Told()
        loader = Loader(Told(), batch_sampler=BatchSampler(sampler, 1, False), num_workers=workers)
        assert numbers(loader) + numbers(loader) == [[0], [1]]
        loader.set_epoch(7)
        assert sampler.calls == [0, 1, 7] and numbers(loader) == [[7]]
        assert numbers(pickle.loads(pickle.dumps(loader))) == [[8]]

    def test_a_program_that_names_the_epoch_that_is_set_already_is_left_to_it(self):
        dataset, sampler = Told(), Told()
        loader = Loader(dataset, sampler=sampler)
        next(iter(loader))
        for epoch in (0, 0, 1):
            sampler.set_epoch(epoch)
            list(loader)
        list(loader)
        assert (sampler.calls, dataset.calls) == ([0, 0, 0, 1], [0, 1, 2, 3, 4])

    def test_an_epoch_that_was_set_before_the_loader_was_built_stays(self):
        own, followed = (DistributedSampler(range(9), 1, 0) for _ in range(2))
        own.set_epoch(4)
        for sampler in (own, followed):
            loader = Loader(range(9), sampler=sampler)
            list(loader), list(loader)
        assert (own.epoch, followed.epoch) == (4, 1)
        list(Loader(range(9), sampler=followed))
        assert followed.epoch == 0
        loader = Loader(range(9), sampler=followed)
        list(loader), list(loader)
        duplicate = copy.deepcopy(loader)
        list(duplicate)
        assert duplicate.sampler.epoch == 2

    def test_an_earlier_call_is_seen_under_another_name_and_another_signature_is_left_alone(self):
        class Rounds(Told):
            number = 0

            def set_epoch(self, epoch):
                self.number = epoch

            def __getitem__(self, index):
                return self.number

        class Scheduled(Rounds):
            def set_epoch(self, epoch, total):
                self.number = epoch / total

        dataset = Rounds()
        dataset.set_epoch(3)
        assert (list(Loader(dataset, None)), list(Loader(Scheduled(), None))) == ([3], [0])

    def test_a_pass_that_release_0_1_saved_goes_on_without_the_epoch(self):
        class Offset(Told):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return self.calls[-1] if self.calls else None

        without = Loader(range(2), None)
        without.set_epoch(4)
        next(iter(without))
        loader = Loader(Offset(), None)
        loader.load_state_dict(without.state_dict())
        loader.set_epoch(4)
        assert (list(loader), list(loader)) == ([None], [5, 5])

    def test_a_batch_sampler_does_not_undo_what_the_program_has_set_in_its_sampler(self):
        class Batches(BatchSampler):
            def set_epoch(self, epoch):
                self.sampler.set_epoch(epoch)

        sampler = Told()
        loader = Loader(range(1), batch_sampler=Batches(sampler, 1, False))
        list(loader), list(loader)
        sampler.set_epoch(9)
        list(loader)
        assert sampler.calls == [0, 0, 1, 1, 9]

    def test_watching_changes_no_copy_no_pickle_and_no_identity(self):
        class Local:
            epoch = 0

            def set_epoch(self, epoch):
                self.epoch = epoch

            def __iter__(self):
                return iter([0])

        sampler = Local()
        before = digest(sampler)
        Loader([0], sampler=sampler)
        duplicate = copy.copy(sampler)
        duplicate.set_epoch(3)
        assert (digest(sampler), vars(sampler), duplicate.epoch) == (before, {}, 3)
        assert b"asyncpipe" not in cloudpickle.dumps(sampler)


class Shuffled:
    """A sampler that draws from a global generator as it begins."""

    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        order = list(range(9))
        self.shuffle(order)
        return iter(order)


class Skipping:
    """A stateful sampler or stream whose state, once loaded, holds for one pass, even if it stands at the end."""

    start = given = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < 5:
            self.given += 1
            yield self.given - 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = self.given = state["given"]


class TestSamplers:
    @pytest.mark.parametrize(
        "make",
        [
            lambda: DistributedSampler(range(9), 2, 1),
            lambda: RandomSampler(range(9), generator=torch.Generator().manual_seed(0)),
            lambda: RandomSampler(range(9), True, 70, torch.Generator().manual_seed(0)),
            lambda: np.arange(9),
            Skipping,
        ],
    )
    def test_every_position_resumes(self, make):
        size = 16 if isinstance(make(), RandomSampler) and len(make()) > 9 else 2
        assert_resumes_everywhere(lambda: Loader(range(9), size, sampler=make()))
        assert_resumes_everywhere(lambda: Loader(range(9), batch_sampler=BatchSampler(make(), size, False)), count=2)

    @pytest.mark.parametrize(
        "make",
        [
            lambda: RandomSampler(range(9)),
            lambda: WeightedRandomSampler([1] * 9, 9, replacement=False),
            lambda: Shuffled(lambda order: random.shuffle(order)),
            lambda: Shuffled(lambda order: np.random.shuffle(order)),
            lambda: iter(range(9)),
        ],
    )
    def test_an_order_from_a_global_generator_comes_again_and_leaves_that_as_it_was(self, make):
        def draws():
            return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

        seen = []
        state = None
        for _ in range(5):
            loader = Loader(range(9), 2, sampler=make())
            if state is not None:
                loader.load_state_dict(through_disk(state))
            before = draws()
            seen += next(iter(loader)).tolist()
            assert state is None or draws() == before
            state = loader.state_dict()
        assert sorted(seen) == list(range(9))

    def test_a_batch_sampler_may_fill_one_list_again(self):
        class Refilled:
            def __iter__(self):
                batch = []
                for start in range(0, 40, 2):
                    batch[:] = start, start + 1
                    yield batch

        assert torch.cat(list(Loader(range(40), batch_sampler=Refilled()))).tolist() == list(range(40))

    def test_another_order_warns_and_another_length_raises(self):
        def resume(sampler):
            loader = Loader(range(99), 20, sampler=sampler)
            loader.load_state_dict(state)
            return list(loader)

        first = Loader(range(99), 20, sampler=DistributedSampler(range(99), 2, 0))
        next(iter(first))
        state = first.state_dict()
        with pytest.warns(ap.PipelineWarning, match="DistributedSampler has another order"):
            assert len(resume(DistributedSampler(range(99), 2, 0, seed=1))) == 2
        with pytest.raises(ap.CheckpointError, match="length was 50 and is now 33"):
            resume(DistributedSampler(range(99), 3, 0))


class Noise:
    """Each sample takes the next value of the dataset's own generator."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.level = 0

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.level + torch.rand((), generator=self.generator)

    def state_dict(self):
        return {"generator": self.generator.get_state(), "level": self.level}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.level = state["level"]


class NoiseStream(Noise, IterableDataset):
    """It is its own iterator."""

    def __iter__(self):
        return self

    def __next__(self):
        self.level = (self.level + 1) % 6
        if not self.level:
            raise StopIteration
        return self[0]


class SkippingStream(Skipping, IterableDataset):
    pass


class Cursor:
    at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 5:
            raise StopIteration
        return self.at

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor()


class TestOwnStates:
    @pytest.mark.parametrize("kind", [Noise, NoiseStream, SkippingStream, WithCursor])
    @pytest.mark.parametrize(
        "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
    )
    def test_every_position_resumes(self, kind, options):
        first, second, _ = assert_resumes_everywhere(lambda: Loader(kind(), 2, split_iterable=True, **options))
        copies = 2 if options and kind is not Noise else 1
        assert len(first) == len(second) == 3 * copies + 1
        starts_afresh = kind is NoiseStream and options == {"num_workers": 2}  # As in a `DataLoader`.
        assert (first == second) == (starts_afresh or not issubclass(kind, Noise))

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_change_that_the_program_makes_in_an_epoch_is_saved(self, workers):
        loader, restarted = (Loader(Noise(), 2, num_workers=workers) for _ in range(2))
        batches = iter(loader)
        next(batches)
        loader.dataset.level = 10
        restarted.load_state_dict(loader.state_dict())
        rest = numbers(batches)
        assert (numbers(restarted), restarted.dataset.level) == (rest, 10) and (rest[0][0] > 10) == (not workers)
        following = numbers(loader)
        assert numbers(restarted) == following and following[0][0] > 10

    def test_after_a_break_persistent_workers_start_as_their_copies_decide(self):
        loader = Loader(SkippingStream(), None, num_workers=1, split_iterable=True, persistent_workers=True)
        next(iter(loader))
        assert list(loader) == [0, 1, 2, 3, 4]

    def test_a_state_from_after_an_epoch_that_was_left_warns(self):
        loader = Loader(SkippingStream())
        next(iter(loader))
        loader.set_epoch(1)
        with pytest.warns(ap.PipelineWarning, match="left early"):
            Loader(SkippingStream()).load_state_dict(loader.state_dict())

    def test_a_state_that_does_not_fit_is_refused(self):
        loader = Loader(Noise(), num_workers=2)
        next(iter(loader))
        for other, message in [
            (Loader(Noise(), num_workers=1), "2 workers' copies"),
            (Loader(range(5)), "no load_state_dict"),
            (Loader(ap.range(5)), "from a torch dataset"),
        ]:
            with pytest.raises(ap.CheckpointError, match=message):
                other.load_state_dict(loader.state_dict())

    def test_a_state_that_cannot_be_stored_is_named(self):
        class Odd(SkippingStream):
            def state_dict(self):
                return {"given": self.given, "thing": object()}

        loader = Loader(Odd())
        with pytest.warns(ap.PipelineWarning, match=r"leaves out.*\['thing'\]"):
            assert loader.state_dict()["position"] is None
        next(iter(loader))
        with pytest.raises(ap.CheckpointError, match=r"Odd cannot be saved.*\['thing'\]"):
            loader.state_dict()

    @pytest.mark.parametrize(
        "tensor",
        [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.zeros(0, 2), torch.tensor([1j]).conj()],
    )
    def test_a_pipelines_source_may_hold_tensors_too(self, tensor):
        class Holder(Skipping):
            def state_dict(self):
                return {"given": self.given, "tensor": tensor}

            def load_state_dict(self, state):
                assert state["tensor"].dtype == tensor.dtype and torch.equal(state["tensor"], tensor)
                super().load_state_dict(state)

        with ap.from_iterable(Holder()).open() as numbers:
            next(numbers)
            assert list(ap.from_iterable(Holder()).open(state=numbers.save())) == [1, 2, 3, 4]
