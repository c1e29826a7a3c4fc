"""A bad argument is refused when the dataset is built, by name."""

import asyncio
import threading

import numpy as np
import pytest

import asyncpipe as ap

ds = ap.range(5)


async def coroutine(x):
    return x


def generator(elements):
    yield from elements


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ap.range(1.5), TypeError, "stop"),
        (lambda: ap.range(), TypeError, "stop"),
        (lambda: ap.range(0, 5, 0), ValueError, "step"),
        (lambda: ap.count("1"), TypeError, "start"),
        (lambda: ap.from_items(iter([])), TypeError, "sequence.*from_iterable"),
        (lambda: ap.from_items({"x": [1]}), TypeError, "sequence.*from_slices"),
        (lambda: ap.from_slices(3), TypeError, "structure"),
        (lambda: ap.from_iterable(3), TypeError, "source"),
        (lambda: ap.from_iterable([], executor="process"), ValueError, "executor"),
        (lambda: ap.from_iterable(coroutine, executor="thread"), TypeError, "executor"),
        (lambda: ap.Dataset([1, 2]), TypeError, "from_items"),
        (lambda: ds.map(None), TypeError, "fn"),
        (lambda: ds.map(abs, 0), ValueError, "num_parallel_calls"),
        (lambda: ds.map(abs, -1), ValueError, "num_parallel_calls.*AUTOTUNE"),
        (lambda: ds.map(abs, True), TypeError, "num_parallel_calls"),
        (lambda: ds.map(abs, executor="threads"), ValueError, "executor.*'thread'"),
        (lambda: ds.map(abs, executor=4), TypeError, "executor"),
        (lambda: ds.map(coroutine, executor="process"), TypeError, "executor.*coroutine"),
        (lambda: ds.map(abs, 2, buffer_size=-2), ValueError, "buffer_size"),
        (lambda: ds.map(abs, retries=-1), ValueError, "retries"),
        (lambda: ds.map(abs, timeout=0), ValueError, "timeout"),
        (lambda: ds.map(abs, timeout=float("nan")), ValueError, "timeout"),
        (lambda: ds.map(abs, sloppy="yes"), TypeError, "sloppy"),
        (lambda: ds.map(abs, name=3), TypeError, "name"),
        (lambda: ap.Retry(on=3), TypeError, "on"),
        (lambda: ds.random_map(max, seed=0.5), TypeError, "seed"),
        (lambda: ds.map_and_batch(abs, 0), ValueError, "batch_size"),
        (lambda: ds.interleave(range, 0), ValueError, "cycle_length"),
        (lambda: ds.interleave(range, ap.AUTOTUNE), TypeError, "cycle_length"),
        (lambda: ds.interleave(range, 2, 0), ValueError, "block_length"),
        (lambda: ds.interleave(range, 2, 1, 3), ValueError, "num_parallel_calls.*cycle_length"),
        (lambda: ds.parallel_interleave(range, 2, buffer_output_elements=0), ValueError, "buffer_output_elements"),
        (lambda: ds.parallel_interleave(range, 2, prefetch_input_elements=-2), ValueError, "prefetch_input_elements"),
        (lambda: ds.batch(2.0), TypeError, "batch_size"),
        (lambda: ds.batch(2, collate="list"), TypeError, "collate"),
        (lambda: ds.prefetch(-2), ValueError, "buffer_size"),
        (lambda: ds.shuffle(0), ValueError, "buffer_size"),
        (lambda: ds.shard(2, 2), ValueError, "index"),
        (lambda: ds.shard(0, 0), ValueError, "num_shards"),
        (lambda: ds.shard(2, 0, remainder="fill"), ValueError, "remainder"),
        (lambda: ds.take(-2), ValueError, "count"),
        (lambda: ds.zip([1]), TypeError, "others.*from_items"),
        (lambda: ds.ignore_errors(True), TypeError, "types"),
        (lambda: ds.pipe(generator), TypeError, "fn.*async"),
        (lambda: ds.progress(color="red"), TypeError, "color"),
        (lambda: ds.cache("s3://bucket/cache"), ValueError, "path.*local"),
        (lambda: ds.with_options(autotune=True), TypeError, "autotune"),
        (lambda: ds.with_options(max_run_length=0), ValueError, "max_run_length"),
        (lambda: ds.with_options(cpu_budget=0), ValueError, "cpu_budget"),
        (lambda: ds.with_options(ram_budget="1GB"), TypeError, "ram_budget"),
        (lambda: ds.open(state="state.bin"), TypeError, r"state.*save\(\)"),
        (lambda: ds.open(epoch=-1), ValueError, "epoch"),
    ],
)
def test_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_numpy_integers_will_do():
    assert list(ap.range(np.int64(9)).skip(np.uint8(7)).batch(np.int32(2), collate=list)) == [[7, 8]]


def test_building_and_opening_start_nothing():
    threads = threading.active_count()
    dataset = ap.from_iterable(lambda: 1 / 0).map(abs, executor="process").prefetch()
    iterators = [iter(dataset), aiter(dataset)]
    assert threading.active_count() <= threads
    assert [stage.elements for iterator in iterators for stage in iterator.stats()] == [0] * 6


def test_a_later_option_overrides_only_what_it_names():
    async def loop(_):
        return asyncio.get_running_loop()

    async def on_own_loop(dataset):
        return await dataset.to_list() != [asyncio.get_running_loop()]

    background = ap.range(1).with_options(background=True).map(loop)
    assert asyncio.run(on_own_loop(background.with_options(max_run_length=1)))
    assert not asyncio.run(on_own_loop(background.with_options(background=False)))
