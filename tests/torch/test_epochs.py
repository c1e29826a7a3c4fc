import asyncio
import contextlib
import copy
import gc
import pickle
import threading

import pytest

import asyncpipe as ap
from asyncpipe.torch import Loader
from tests.support.loaders import (
    either_loader,
    numbers,
    through_disk,
)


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
