import pytest
import torch

import asyncpipe as ap
from asyncpipe.torch import Loader
from tests.support.loaders import (
    StatefulStream,
    Stream,
    either_loader,
    numbers,
    over_torch_dataset,
    through_disk,
)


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
            (lambda: Loader(Stream(), num_workers=1, split_iterable=True), "Stream .*replayable=True"),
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
