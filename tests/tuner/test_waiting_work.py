"""The live tuner on real pipelines of coroutines, by a virtual clock."""

import asyncio
import itertools
import random
import statistics

import pytest

import asyncpipe as ap
from asyncpipe import AUTOTUNE
from tests.tuner.virtual import Server, history, pause, settings


def calls_from(report, start):
    return [value for time, value in history(report, "num_parallel_calls") if time >= start]


def stragglers():
    draws = random.Random(0)

    async def straggle(x):
        await asyncio.sleep(min(0.5, 0.01 * draws.paretovariate(1.5)))
        return x

    return straggle


@pytest.mark.parametrize("algorithm", ["hill_climb", "gradient_descent"])
def test_a_thousand_calls_are_reached_in_about_a_second(machine, algorithm):
    server = Server(0.1)
    dataset = ap.count().map(server.fetch, AUTOTUNE).with_options(autotune=algorithm)
    seen = machine.measure(dataset, 0.7, 0.1)
    assert server.most >= 1000
    assert seen.elements == list(range(len(seen.elements)))


@pytest.mark.parametrize(("latency", "slots"), [(0.02, 32), (0.04, 32), (0.1, 32), (0.02, 4), (0.1, 48)])
def test_it_settles_just_above_the_knee_of_a_server(machine, latency, slots):
    seen = machine.measure(ap.count().map(Server(latency, slots).fetch, AUTOTUNE), 2.0, 2.0)
    assert seen.rate >= 0.95 * slots / latency
    assert max(calls_from(seen.report, 2.0)) <= 2 * slots
    assert "only take longer" in settings(seen.report)["num_parallel_calls"].reason


@pytest.mark.parametrize("retries", [0, 20])
def test_it_backs_off_from_errors_even_if_retries_hide_them(machine, retries):
    server = Server(0.05, refuses_above=40)
    seen = machine.measure(ap.count().map(server.fetch, AUTOTUNE, retries=retries).ignore_errors(), 2.0, 2.0)
    assert 20 <= statistics.median(calls_from(seen.report, 2.0)) <= 40
    assert "fail" in settings(seen.report, 1)["num_parallel_calls"].reason


def test_it_backs_off_from_timeouts(machine):
    seen = machine.measure(ap.count().map(Server(0.02, 8).fetch, AUTOTUNE, timeout=0.035).ignore_errors())
    assert seen.rate > 0.9 * 8 / 0.02


def test_it_probes_again_and_finds_a_server_that_has_grown(machine):
    servers = [Server(0.05, 8)]

    async def fetch(x):
        return await servers[-1].fetch(x)

    async def main():
        async with ap.count().map(fetch, AUTOTUNE).open() as it:
            await machine.read(it, 6.0)
            servers.append(Server(0.05, 32))
            await machine.read(it, 5.0)
            return await machine.read(it, 1.0)

    assert machine.run(main()).rate > 0.85 * 32 / 0.05


@pytest.mark.parametrize("latency", [0.02, 0.2])
def test_a_slow_consumer_does_not_wait_and_little_is_buffered(machine, latency):
    seen = machine.measure(ap.count().map(Server(latency).fetch, AUTOTUNE).prefetch(), 2.0, 2.0, pause(0.005))
    needed = latency / 0.005
    assert seen.waiting < 0.01
    assert needed <= seen.stats[1].parallelism <= 2 * needed + 2
    assert seen.stats[1].buffered <= 2 * needed + 8
    assert seen.stats[2].buffered <= 16  # it does not take over what the map has piled up


def test_calls_follow_a_consumer_and_a_latency_that_change(machine):
    server = Server(0.02)

    async def main():
        async with ap.count().map(server.fetch, AUTOTUNE).open() as it:
            for server.latency, step in [(0.02, 0.004), (0.2, 0.004), (0.02, 0.004), (0.2, 0.004), (0.2, 0.04)]:
                await machine.read(it, 2.0, pause(step))
                assert (await machine.read(it, 1.0, pause(step))).waiting < 0.01
                await machine.read(it, 2.0 if step < 0.01 else 20.0, pause(step))
                assert it.stats()[-1].parallelism <= 3 * server.latency / step

    machine.run(main())


def test_stragglers_do_not_make_a_stage_run_away_from_a_slower_one(machine):
    dataset = ap.count().map(stragglers(), AUTOTUNE).map(Server(0.004, 2).fetch, 4)
    seen = machine.measure(dataset, 2.0, 2.0)
    assert seen.rate > 0.95 * 500
    assert max(value for _, value in history(seen.report, "straggle): buffered")) < 3 * 500


def test_the_buffer_grows_so_that_stragglers_do_not_idle_the_calls(machine):
    rates = [machine.measure(ap.count().map(stragglers(), 8, buffer_size=size)).rate for size in (0, AUTOTUNE, 4096)]
    assert rates[1] > 0.9 * rates[2] > 1.5 * rates[0]


def test_a_prefetch_grows_for_bursts_and_shrinks_when_they_end(machine):
    turns = itertools.count()

    async def main():
        async with ap.count().map(Server(0.002).fetch).prefetch().open() as it:
            for _ in range(2):
                seen = await machine.read(it, 1.5, lambda: asyncio.sleep(0 if next(turns) % 40 else 0.1))
            assert seen.waiting < 0.01
            assert it.stats()[-1].buffer_size >= 32
            await machine.read(it, 10.0, pause(0.02))
            assert it.stats()[-1].buffer_size <= 4

    machine.run(main())


def test_fixed_values_are_never_touched(machine):
    first, second = Server(0.02), Server(0.02, 64)
    dataset = (
        ap.count()
        .interleave(lambda _: ap.range(500), 4, 1, 2, buffer_output_elements=3, prefetch_input_elements=1)
        .map(first.fetch, 24, buffer_size=5)
        .prefetch(3)
        .map(second.fetch, AUTOTUNE)
    )
    seen = machine.measure(dataset, 1.0, 0.1)
    assert [(stage.parallelism, stage.buffer_size) for stage in seen.stats[2:5]] == [(2, 3), (24, 5), (None, 3)]
    assert first.most == 24
    assert settings(seen.report, 2)["prefetch_input_elements"].value == 1
    assert {each.reason for stage in (2, 3, 4) for each in settings(seen.report, stage).values()} == {"fixed"}
    assert len(set(calls_from(seen.report, 0))) > 1


def test_without_a_tuner_autotune_is_one_sensible_value(machine):
    server = Server(0.1)
    seen = machine.measure(ap.count().map(server.fetch, AUTOTUNE).with_options(autotune=None), 1.0, 0.5)
    assert set(calls_from(seen.report, 0)) == {server.most} == {64}
    assert "autotune=None" in settings(seen.report)["num_parallel_calls"].reason


def test_map_and_batch_is_tuned(machine):
    seen = machine.measure(ap.count().map_and_batch(Server(0.1, 100).fetch, 10))
    assert seen.rate > 0.9 * 100


def test_inputs_that_are_slow_to_open_are_opened_ahead(machine):
    async def slow_file(number):
        await asyncio.sleep(0.2)
        return ap.range(3 * number, 3 * number + 3)

    tuned = machine.measure(ap.count().interleave(slow_file, 4, num_parallel_calls=AUTOTUNE))
    fixed = machine.measure(ap.count().interleave(slow_file, 4, num_parallel_calls=4, prefetch_input_elements=0))
    assert tuned.rate > 10 * fixed.rate
    assert tuned.elements[: len(fixed.elements)] == fixed.elements


def test_new_inner_datasets_start_from_what_earlier_ones_learnt(machine):
    server = Server(0.1)
    dataset = ap.count().flat_map(lambda _: ap.range(100).map(server.fetch, AUTOTUNE))
    assert machine.measure(dataset).rate > 0.75 * 100 / 0.1  # from 16 calls, each would take several rounds


def test_short_inner_datasets_do_not_hide_the_knee(machine):
    server = Server(0.02, 16)
    seen = machine.measure(ap.count().flat_map(lambda _: ap.range(100).map(server.fetch, AUTOTUNE)))
    assert statistics.median(calls_from(seen.report, 2.0)) <= 32
    assert seen.rate > 0.8 * 16 / 0.02


def test_calls_stop_rising_when_descriptors_run_short(machine):
    server = Server(0.1)
    machine.descriptors_used = lambda: server.in_flight / 256
    seen = machine.measure(ap.count().map(server.fetch, AUTOTUNE))
    assert 64 <= server.most < 256
    assert "descriptors" in settings(seen.report)["num_parallel_calls"].reason


@pytest.mark.parametrize("algorithm", ["hill_climb", "gradient_descent"])
@pytest.mark.parametrize("sloppy", [False, True])
def test_a_limit_that_is_not_in_use_is_never_raised(machine, algorithm, sloppy):
    draws = random.Random(0)

    async def call(x):
        if draws.random() < 0.01:
            raise ConnectionError(x)
        await asyncio.sleep(3 if draws.random() < 0.005 else draws.uniform(0.15, 0.45))

    dataset = ap.count().throttle(95).map(call, AUTOTUNE, sloppy=sloppy, retries=6).with_options(autotune=algorithm)
    seen = machine.measure(dataset, 10.0, 50.0)
    assert seen.rate > 0.9 * 95
    assert max(calls_from(seen.report, 0)) <= 100  # About 30 are under way.
    assert (seen.report.bottleneck, seen.report.bound) == ("throttle(95)", "fixed setting")


def test_a_chain_of_a_thousand_stages_is_tuned_and_explained(machine):
    dataset = ap.count().map(Server(0.1, 64).fetch, AUTOTUNE)
    for _ in range(1000):
        dataset = dataset.skip(0)
    seen = machine.measure(dataset, 1.0, 0.3)
    assert seen.rate > 0.8 * 640
    assert seen.report.bottleneck == "map(fetch)"


@pytest.mark.parametrize("share", [0.03, 0.1, 0.3])
@pytest.mark.parametrize("seed", range(2))
def test_failures_that_do_not_come_from_the_load_cost_no_calls(machine, share, seed):
    draws = random.Random(seed)

    async def fetch(x):
        await asyncio.sleep(0.1)
        if draws.random() < share:
            raise ValueError(x)

    seen = machine.measure(ap.count().map(fetch, AUTOTUNE).ignore_errors(), 5.0, 40.0, pause(0.01))
    assert seen.rate > 0.95 * 100


def test_a_server_that_is_down_gets_no_more_calls_than_before_and_is_used_again_once_it_is_back(machine):
    server = Server(0.1, 100)
    down = []

    async def fetch(x):
        if 2 < machine.now < 6:
            down.append(x)
            await asyncio.sleep(0.02)
            raise ConnectionError(x)
        return await server.fetch(x)

    seen = machine.measure(ap.count().map(fetch, AUTOTUNE).ignore_errors(), 8.0, 2.0)
    assert len(down) < 4 * 150 / 0.02
    assert seen.rate > 0.9 * 1000


def test_the_maps_of_inner_datasets_share_the_knee_of_their_server(machine):
    server = Server(0.05, 50)
    dataset = ap.count().interleave(lambda _: ap.range(300).map(server.fetch, AUTOTUNE), 8, 1, AUTOTUNE)
    machine.measure(dataset, 4.0, 12.0)
    assert server.calls / machine.now > 0.8 * 1000  # Elements come in bursts, as each cycle of inputs opens.
    assert server.most < 1000
