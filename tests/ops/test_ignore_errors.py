"""`ignore_errors`."""

import asyncio

import pytest

import asyncpipe as ap
from tests.ops.helpers import dying, warned
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read


async def test_ignore_errors_by_type_and_count():
    failing = ap.range(6).map(fail_on(1, 2, 4))
    assert await outcomes(failing.ignore_errors(KeyError)) == [0, ERROR, ERROR, 3, ERROR, 5]
    assert await outcomes(failing.ignore_errors(Boom, max_errors=2)) == [0, 3, ERROR, 5]
    async with failing.ignore_errors().open() as iterator:
        assert await read(iterator) == [0, 3, 5]
    assert iterator.stats()[-1].errors == 3


async def test_on_error_gets_the_failing_functions_argument():
    seen = []

    async def note(error, argument):
        await asyncio.sleep(0)
        seen.append((type(error), argument))

    def broken():
        yield 1
        raise OSError

    tripled = ap.from_iterable(broken).map(lambda x: 3 * x).random_map(lambda x, rng: fail_on(3)(x)).map(str)
    assert await tripled.ignore_errors(on_error=note).to_list() == []
    assert seen == [(Boom, 3), (OSError, None)]


async def test_dropping_a_whole_batch_warns_once():
    with pytest.warns(ap.PipelineWarning, match="before the batch") as caught:
        assert await ap.range(6).map(fail_on(0, 2)).batch(2, collate=list).ignore_errors().to_list() == [[4, 5]]
    assert len(caught) == 1


async def pipe_that_dies(elements):
    async for element in elements:
        yield element
    raise Boom


@pytest.mark.parametrize(
    ("dataset", "named"),
    [
        (ap.from_iterable(dying).map(abs, 2), "from_iterable(dying)"),
        (ap.from_iterable(dying, executor="thread").shuffle(3).repeat(2), "from_iterable(dying)"),
        (ap.range(2).flat_map(lambda _: dying(), name="rows"), "rows"),
        (ap.range(2).interleave(lambda _: ap.from_iterable(dying), 2, executor="process"), "from_iterable(dying)"),
        (ap.range(2).pipe(pipe_that_dies), "pipe(pipe_that_dies)"),
        (ap.read_text("no-such-file"), "no-such-file in read_text"),
        (ap.list_files("no-such-*"), "list_files"),
        (ap.from_iterable(dying).map(fail_on(4)).zip(ap.count()), "from_iterable(dying)"),
    ],
    ids=repr,
)
def test_dropping_an_error_that_cut_a_source_short_warns(dataset, named):
    (message,) = warned(dataset.ignore_errors())[1]
    assert f"cut {named} short" in message and "stage=" in message
    assert warned(dataset.ignore_errors(on_error=lambda *_: None))[1] == []


def test_a_bad_line_or_a_failed_call_cuts_nothing(tmp_path):
    (tmp_path / "a").write_text("1\n{\n2\n3\n")
    assert warned(ap.read_jsonl(tmp_path / "a").map(fail_on(2)).ignore_errors()) == ([1, 3], [])


@pytest.mark.parametrize("group", [lambda ds: ds.batch(2), lambda ds: ds.window(2)])
def test_a_cut_behind_another_error_of_its_batch_warns_even_so(group):
    batches = group(ap.from_iterable(dying).map(fail_on(4), name="call"))
    found, messages = warned(batches.ignore_errors(stage="call"))
    assert len(found) == 2 and sum("cut from_iterable(dying) short with another error" in m for m in messages) == 1


@pytest.mark.parametrize("settings", [{}, {"num_parallel_calls": 2, "retries": 1}, {"executor": "process"}])
async def test_stage_drops_only_that_stages_failures(settings):
    dataset = ap.from_iterable(dying).map(fail_on(1), name="a", **settings).map(fail_on(3), name="a, b")
    assert await outcomes(dataset.ignore_errors(stage="a")) == [0, 2, ERROR, 4, ERROR]
    assert await outcomes(dataset.ignore_errors(stage="a, b")) == [0, ERROR, 2, 4, ERROR]
    assert await outcomes(dataset.ignore_errors(stage="from_iterable(dying)")) == [0, ERROR, 2, ERROR, 4]
    assert await outcomes(dataset.ignore_errors(KeyError, stage="a")) == [0, ERROR, 2, ERROR, 4, ERROR]


@pytest.mark.parametrize(
    "step",
    [
        lambda ds, fn: ds.random_map(lambda x, rng: fn(x), seed=0, name="it"),
        lambda ds, fn: ds.filter(lambda x: fn(x) >= 0, name="it"),
        lambda ds, fn: ds.scan(0, lambda state, x: (state, fn(x)), name="it"),
        lambda ds, fn: ds.unique(fn, name="it"),
        lambda ds, fn: ds.take_while(lambda x: fn(x) >= 0, name="it"),
        lambda ds, fn: ds.batch(1, collate=lambda xs: fn(xs[0]), name="it"),
        lambda ds, fn: ds.flat_map(lambda x: [fn(x)], name="it"),
        lambda ds, fn: ds.flat_map(lambda x: ap.from_items([x]).map(fn, name="before"), name="it"),
        lambda ds, fn: ds.interleave(lambda x: ap.from_items([x]).map(fn), 1, executor="thread", name="it"),
    ],
)
async def test_every_kind_of_stage_can_be_named(step):
    dataset = step(ap.range(600).map(fail_on(2), name="before"), fail_on(1, 500))
    assert await outcomes(dataset.ignore_errors(stage="it")) == [0, ERROR, *range(3, 500), *range(501, 600)]
    assert (await outcomes(dataset.ignore_errors(stage="before"))).count(ERROR) == 2


def test_an_unknown_stage_is_refused_when_built():
    with pytest.raises(ValueError, match=r"'map\(str\)' does not; they are 'range\(0, 3\)', 'map\(abs\)'"):
        ap.range(3).map(abs).ignore_errors(stage="map(str)")
    with pytest.raises(TypeError, match="stage"):
        ap.range(3).ignore_errors(stage=abs)


def test_a_cache_knows_which_stage_is_ignored(tmp_path):
    dataset = ap.range(3).map(fail_on(1), name="a").map(abs, name="b")
    assert list(dataset.ignore_errors(stage="a").cache(tmp_path)) == [0, 2]
    with pytest.warns(ap.PipelineWarning, match="anew"), pytest.raises(Boom):
        list(dataset.ignore_errors(stage="b").cache(tmp_path))
