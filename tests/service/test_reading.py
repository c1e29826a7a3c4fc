"""What arrives: elements, errors, shards and epochs."""

import asyncio
import dataclasses
import datetime
import gc
import sys
import traceback

import numpy as np
import pytest
from aiohttp import test_utils, web

import asyncpipe as ap
from asyncpipe.service import make_app
from tests.service.harness import NEVER, outcomes, read, until, until_blocked


@dataclasses.dataclass
class Point:
    x: int


class Opaque:
    loaded = 0

    def __reduce__(self):
        return load_opaque, ()


def load_opaque():
    Opaque.loaded += 1
    return Opaque()


class OwnError(LookupError):
    pass


class Particular(ValueError):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def __str__(self):
        return f"code {self.code}"


async def test_values_come_back_as_the_same_types(serve):
    values = [None, 2**80, b"\0", "é\ud800", (1, [2]), {3: {4}}, datetime.date(2020, 2, 29), Point(1), np.float32(2)]
    got = await ap.read_remote((await serve(ap.from_items(values))).url).to_list()
    assert got == values
    assert list(map(type, got)) == list(map(type, values))


async def test_large_arrays_arrive_whole_and_writable(serve):
    def make(i):
        return {"image": np.full((700, 1000), i, np.int16).T, "small": np.arange(i)}

    got = await ap.read_remote((await serve(ap.range(5).map(make))).url).to_list()
    assert len(got) == 5
    for i, element in enumerate(got):
        np.testing.assert_array_equal(element["image"], make(i)["image"], strict=True)
        assert element["image"].flags.writeable and element["small"].flags.writeable


@pytest.mark.parametrize("count", [0, 1, 50_000])
async def test_any_number_of_elements(serve, count):
    assert await ap.read_remote((await serve(ap.range(count))).url).to_list() == list(range(count))


async def test_plain_for_and_background_on_both_sides(serve):
    remote = ap.read_remote((await serve(ap.range(500).prefetch().with_options(background=True))).url)
    assert await asyncio.to_thread(list, remote) == list(range(500))
    assert await remote.with_options(background=True).to_list() == list(range(500))


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (ValueError("bad row"), ValueError, "bad row"),
        (KeyError("label"), KeyError, "'label'"),
        (KeyError(("a", 1)), LookupError, "KeyError: ('a', 1)"),
        (FileNotFoundError(2, "No such file", "a.txt"), FileNotFoundError, "[Errno 2] No such file: 'a.txt'"),
        (ap.DataError("line 3"), ap.DataError, "line 3"),
        (OwnError("mine"), OwnError, "mine"),
        (Particular(7), ValueError, "Particular: code 7"),
        (Exception("plain"), ap.PipelineError, "Exception: plain"),
        (StopIteration(), RuntimeError, "the function raised StopIteration"),
        (RuntimeError("died\nTraceback (most recent call last):\n  secret.py"), RuntimeError, "died\n"),
    ],
)
async def test_a_failing_element_arrives_in_its_place(serve, error, kind, text):
    def server_side_function(x):
        if x == 2:
            raise error
        return x

    got, _ = await read(ap.read_remote((await serve(ap.range(5).map(server_side_function, name="work"))).url))
    raised = got.pop(2)
    assert got == [0, 1, 3, 4]
    assert (type(raised), str(raised)) == (kind, text)
    assert raised.__notes__ == [
        "on the server, in the pipeline's stage work, element 2",
        "in the pipeline's stage read_remote(data), element 2",
    ]
    assert "server_side_function" not in "".join(traceback.format_exception(raised))


async def test_the_client_can_ignore_errors_by_type(serve):
    remote = ap.read_remote((await serve(ap.range(4).map(lambda x: 6 // x))).url)
    assert await remote.ignore_errors(ZeroDivisionError).to_list() == [6, 3, 2]


async def test_an_element_that_cannot_travel_fails_alone(serve):
    got, _ = await read(ap.read_remote((await serve(ap.from_items([0, 1, 2, {"x": Opaque()}, 4]))).url))
    assert "Opaque in field ['x']" in str(got[3]) and "allow_pickle" in str(got[3])
    assert got[:3] + got[4:] == [0, 1, 2, 4]


async def test_a_pickle_is_loaded_only_if_the_client_allows_it(serve, monkeypatch):
    monkeypatch.setattr(Opaque, "loaded", 0)
    remote = ap.read_remote((await serve(ap.from_items([0, 1, Opaque(), 3]).with_options(allow_pickle=True))).url)
    got, _ = await read(remote)
    assert "allow_pickle" in str(got.pop(2))
    assert (got, Opaque.loaded) == ([0, 1, 3], 0)
    assert type((await remote.with_options(allow_pickle=True).to_list())[2]) is Opaque


async def test_shards_are_disjoint_and_computed_once(serve):
    calls = []
    service = await serve(ap.range(50).shuffle(seed=3).map(lambda x: calls.append(x) or x))
    parts = [(await read(ap.read_remote(service.url, shard=(3, i)), epoch=4))[0] for i in range(3)]
    assert sorted(calls) == list(range(50))
    whole, _ = await read(ap.read_remote(service.url), epoch=4)
    assert parts == [whole[i::3] for i in range(3)]


async def test_shards_inside_an_interleave_share_one_order(serve):
    url = (await serve(ap.range(60).shuffle(seed=3))).url
    merged = ap.range(3).interleave(lambda i: ap.read_remote(url, shard=(3, i)), 3, num_parallel_calls=3)
    assert await merged.to_list() == await ap.read_remote(url).to_list()


async def test_ranks_draw_different_random_values_from_one_seed(serve):
    url = (await serve(ap.range(8))).url
    draws = [ap.read_remote(url, shard=(2, i)).random_map(lambda _, rng: rng.random(), seed=0) for i in range(2)]
    assert len({*await draws[0].to_list(), *await draws[1].to_list()}) == 8


async def test_a_dataset_whose_shards_could_overlap_is_refused(serve):
    with pytest.raises(ValueError, match="400.*shard cannot follow shuffle.*no seed"):
        await ap.read_remote((await serve(ap.range(9).shuffle())).url, shard=(2, 0)).to_list()


async def test_epochs_and_rounds_give_the_local_orders(serve):
    local = ap.range(30).shuffle(seed=1)
    remote = ap.read_remote((await serve(local)).url)
    orders = set()
    for epoch in range(2):
        got, _ = await read(remote.repeat(2), epoch=epoch)
        assert got == (await read(local.repeat(2), epoch=epoch))[0]
        orders |= {tuple(got[:30]), tuple(got[30:])}
    assert len(orders) == 4


async def test_rounds_on_both_sides_all_differ(serve):
    got = await ap.read_remote((await serve(ap.range(30).shuffle(seed=1).repeat(2))).url).repeat(2).to_list()
    assert len({tuple(got[start : start + 30]) for start in range(0, 120, 30)}) == 4


async def test_as_a_sub_application():
    app = web.Application()
    app.add_subapp("/v1/data", make_app({"my set.é": ap.range(9)}, token="sesame"))
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        remote = ap.read_remote(client.make_url("/v1/data/datasets/my set.é"), token="sesame")
        first, state = await read(remote, 4)
        assert first + (await read(remote, state=state))[0] == list(range(9))
        for path in ("", "/", "/metrics", "/status"):
            assert (await client.get(f"/v1/data{path}", headers={"Authorization": "Bearer sesame"})).status == 200
        assert (await client.get("/elsewhere")).status == 404


@pytest.mark.parametrize("idle", [False, True])
@pytest.mark.parametrize("how", ["close", "drop"])
async def test_a_client_that_leaves_closes_its_pipeline(serve, idle, how):
    closed = asyncio.Event()

    async def source():
        try:
            while True:
                yield bytes(1000)
                await asyncio.sleep(NEVER if idle else 0)
        finally:
            await asyncio.sleep(0)
            closed.set()

    service = await serve(ap.from_iterable(source).with_options(close_timeout=NEVER))
    gc.disable()
    try:
        iterator = aiter(ap.read_remote(service.url))
        await anext(iterator)
        if how == "close":
            await iterator.aclose()
        del iterator
        await until(closed.is_set)
    finally:
        gc.enable()


async def test_a_cancelled_read_loses_nothing(serve):
    gate = asyncio.Event()

    async def gated(x):
        await gate.wait()
        return x

    async with ap.read_remote((await serve(ap.range(5).map(gated))).url).open() as iterator:
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(iterator), 0.02)
        gate.set()
        assert await outcomes(iterator) == list(range(5))


async def test_a_paused_client_stops_its_pipeline_and_nobody_elses(serve):
    made = []
    service = await serve({"data": ap.count().map(lambda i: made.append(i) or np.full(1 << 17, i)), "b": ap.range(99)})
    async with ap.read_remote(service.url).open() as iterator:
        await anext(iterator)
        await until_blocked(service.runner, lambda: len(made))
        assert len(made) < 64  # Each is a megabyte, and most are in the system's socket buffers.
        assert await ap.read_remote(f"{service.base}/datasets/b").to_list() == list(range(99))
        assert [array[0] for array in await outcomes(iterator, 80)] == list(range(1, 81))


@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ({"url": 5}, TypeError, "url"),
        ({"url": "127.0.0.1:80/datasets/a"}, ValueError, "url"),
        ({"url": "http://127.0.0.1:port/datasets/a?token=sesame"}, ValueError, "url"),
        ({"url": "http://a:sesame@127.0.0.1/datasets/a"}, ValueError, "credentials"),
        ({"token": b"sesame"}, TypeError, "token"),
        ({"token": "sesame\n"}, ValueError, "token"),
        ({"token": ""}, ValueError, "token"),
        ({"shard": 2}, TypeError, "shard"),
        ({"shard": (2,)}, ValueError, "shard"),
        ({"shard": (2, 2)}, ValueError, "shard"),
        ({"shard": (0, 0)}, ValueError, "shard"),
        ({"shard": (10**6, 0)}, ValueError, "shard"),
        ({"shard": (2.0, 0)}, TypeError, "shard"),
        ({"reconnect_timeout": -1}, ValueError, "reconnect_timeout"),
    ],
)
def test_bad_arguments_of_read_remote(arguments, kind, named):
    with pytest.raises(kind, match=named) as caught:
        ap.read_remote(**{"url": "http://127.0.0.1/datasets/a", **arguments})
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ({"datasets": ap.range(1)}, TypeError, "datasets"),
        ({"datasets": {}}, ValueError, "datasets"),
        ({"datasets": {"a": [1]}}, TypeError, "datasets"),
        ({"datasets": {1: ap.range(1)}}, TypeError, "datasets"),
        ({"datasets": {"a/b": ap.range(1)}}, ValueError, "datasets"),
        ({"datasets": {"..": ap.range(1)}}, ValueError, "datasets"),
        ({"token": ""}, ValueError, "token"),
        ({"max_streams": 0}, ValueError, "max_streams"),
    ],
)
def test_bad_arguments_of_make_app(arguments, kind, named):
    with pytest.raises(kind, match=named):
        make_app(**{"datasets": {"a": ap.range(1)}, **arguments})


def test_without_aiohttp_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ModuleNotFoundError, match="read_remote needs aiohttp.*pip install aiohttp"):
        ap.read_remote("http://127.0.0.1/datasets/a")


async def test_a_source_that_was_cut_short_on_the_server_is_not_dropped_in_silence(serve):
    def dying():
        yield 1
        raise KeyError

    service = await serve(ap.from_iterable(dying, replayable=True))
    with pytest.warns(ap.PipelineWarning, match=r"cut from_iterable\(dying\) behind read_remote.* short"):
        assert await ap.read_remote(service.url).ignore_errors().to_list() == [1]
