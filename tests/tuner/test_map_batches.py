"""The tuner on a stage whose calls are each for many elements, by a virtual clock."""

import asyncio

import asyncpipe as ap
from asyncpipe import AUTOTUNE
from tests.tuner.virtual import Server, settings


def test_it_settles_just_above_the_knee_of_a_server(machine):
    seen = machine.measure(ap.count().map_batches(Server(0.1, 24).fetch, 8, AUTOTUNE), 2.0, 2.0)
    assert seen.rate >= 0.9 * 8 * 24 / 0.1
    assert seen.stats[-1].parallelism <= 2 * 24


def test_it_gets_no_more_calls_than_its_reader_needs(machine):
    dataset = ap.count().map_batches(Server(0.1).fetch, 50, AUTOTUNE)
    seen = machine.measure(dataset, 3.0, 1.0, lambda: asyncio.sleep(0.002))
    assert seen.waiting < 0.02
    assert settings(seen.report)["num_parallel_calls"].value <= 8


def test_a_slower_stage_is_the_bottleneck(machine):
    dataset = ap.count().map_batches(Server(0.1).fetch, 50, 4).map(Server(0.02).fetch, 4, name="slower")
    assert machine.measure(dataset, 1.0, 1.0).report.bottleneck == "slower"
