"""A short pass pays for no tuner, leaves no garbage, and reads little."""

import asyncio
import gc

import pytest

import asyncpipe as ap
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe._runtime.tuning import Tuning
from tests.support.helpers import ERROR, fail_on, outcomes, state_after


@pytest.fixture
def tuned(monkeypatch):
    """The passes that have started a tuner."""
    started, tune = [], Tuning._tune
    monkeypatch.setattr(Tuning, "_tune", lambda self, context: started.append(self) or tune(self, context))
    return started


async def call(x):
    await asyncio.sleep(0.02)
    return x


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("passes", "count", "calls", "tuners"),
    [(1, 12, 4, 0), (1, 12, ap.AUTOTUNE, 0), (1, 100, 4, 1), (1, 17, ap.AUTOTUNE, 1), (50, 100, ap.AUTOTUNE, 0)],
)
async def test_a_tuner_starts_only_after_enough_work(tuned, passes, count, calls, tuners):
    dataset = ap.range(count).filter(lambda _: True).map(call, calls)
    assert await asyncio.gather(*(dataset.to_list() for _ in range(passes))) == [list(range(count))] * passes
    assert len(tuned) == tuners


@pytest.mark.looptime
async def test_long_passes_are_tuned_in_a_crowd_too(tuned):
    await asyncio.gather(*(ap.range(400).map(call, ap.AUTOTUNE).to_list() for _ in range(6)))
    assert len(tuned) == 6


@pytest.mark.parametrize("calls", [None, 4, ap.AUTOTUNE])
async def test_a_map_leaves_nothing_to_the_cycle_collector(calls):
    dataset = ap.range(4).map(lambda x: asyncio.sleep(0, x) if calls is None else x, calls)
    await dataset.to_list()
    await asyncio.sleep(0.05)
    gc.collect()
    gc.disable()
    try:
        for _ in range(20):
            await dataset.to_list()
        assert gc.collect() < 20 * 10  # A pass that stayed would be over a hundred objects.
    finally:
        gc.enable()


@pytest.mark.looptime
@pytest.mark.parametrize("count", [16, 17])
async def test_a_map_behaves_alike_on_both_sides_of_the_brief_length(count):
    async def checked(x):
        called.append(x)
        return fail_on(5)(await call(x))

    called, loop = [], asyncio.get_running_loop()
    dataset, began = ap.range(count).map(checked, 4), loop.time()
    expected = [ERROR if x == 5 else x for x in range(count)]
    assert await outcomes(dataset.take(12)) == expected[:12] and loop.time() - began == pytest.approx(0.06)
    called.clear()
    async with dataset.open() as it:
        await anext(it)
        await asyncio.sleep(0.2)
    assert len(called) <= 12  # The calls, the buffer and one run.
    called.clear()
    assert await outcomes(dataset.skip(7)) == expected[7:] and min(called) == 7
    before, state = await state_after(dataset, 9)
    assert before + await outcomes(dataset, state=state) == expected


async def test_a_peek_reads_one_short_block(tmp_path, monkeypatch):
    (tmp_path / "lines.txt").write_text("a line\n" * 500_000)
    buffered, fill = [], ByteReader.fill
    monkeypatch.setattr(
        ByteReader, "fill", lambda self, n: (fill(self, n), buffered.append(self.offset + self.buffered))[0]
    )
    async with ap.read_text(tmp_path / "lines.txt").batch(8).open() as it:
        await anext(it)
        await asyncio.sleep(0.05)
    assert 0 < max(buffered) <= 64 << 10


@pytest.mark.parametrize("calls", [None, 3])
@pytest.mark.parametrize("size", [1, 1 << 20, 8 << 20])
async def test_a_brief_map_gives_all_its_elements_though_its_source_gives_short_runs(size, calls):
    """The inner datasets share what is known of their elements' size, so the first one shortens the others' runs."""
    padding = bytes(size)

    async def number_of(element):
        await asyncio.sleep(0.01)
        return element[0]

    def inner(numbers):
        return ap.from_items([(number, padding) for number in numbers]).map(number_of, 4)

    dataset = ap.from_items([range(1), range(1, 17), range(17, 33)]).interleave(inner, 3, num_parallel_calls=calls)
    assert sorted(await dataset.to_list()) == list(range(33))


@pytest.mark.looptime
@pytest.mark.parametrize("count", [16, 17])
async def test_results_count_as_buffered_as_soon_as_their_calls_end(count):
    async with ap.range(count).map(call, 4).open() as iterator:
        await anext(iterator)
        await asyncio.sleep(1)
        paused = iterator.stats()[-1]
    assert paused.buffered == 8
    assert iterator.stats()[-1].buffered == 0
