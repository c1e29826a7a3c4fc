"""Where elements go missing without an error, a warning says so, once. Any other warning is an error."""

import asyncio
import collections
import warnings

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, outcomes


def dying():
    yield from range(5)
    raise Boom("the database restarted")


def warned(dataset):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = list(dataset)
    assert {warning.category for warning in seen} <= {ap.PipelineWarning}
    assert {warning.filename for warning in seen} <= {__file__}
    return found, [str(warning.message) for warning in seen]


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


@pytest.mark.parametrize(
    "select",
    [
        lambda ds: ds.skip(9),
        lambda ds: ds.shard(2, 0),
        lambda ds: ds.shard(4, 0, remainder="drop"),
        lambda ds: ds.filter(lambda _: True).map(str).shard(2, 0),
        lambda ds: ds.batch(2).shard(2, 1),
        lambda ds: ds.batch(2).unbatch().skip(9),
        lambda ds: ds.group_by_window(bool, 1).skip(9),
        lambda ds: ds.window(1, shift=4),
        lambda ds: ds.split(1e-9, 1)[0],
    ],
)
@pytest.mark.parametrize("kind", ["iterable", "files", "interleaved"])
def test_passing_over_such_an_error_by_its_position_warns(tmp_path, select, kind):
    (path := tmp_path / "a").write_bytes(b"1122334455!")
    read = lambda path: ap.read_fixed_length(path, 2)  # noqa: E731
    sources = {"iterable": ap.from_iterable(dying), "files": read(path)}
    (message,) = warned(select(sources.get(kind, ap.list_files(path).interleave(read, 2))))[1]
    assert "was cut short by" in message and "passed over" in message


@pytest.mark.parametrize(
    "files",
    [
        lambda folder: ap.list_files(folder / "*"),
        lambda folder: ap.list_files(folder / "*").shuffle(seed=0),
        lambda folder: ap.list_files(folder / "*").filter(bool),
        lambda folder: ap.from_items(sorted(folder.iterdir())),
    ],
)
@pytest.mark.parametrize("steps", [lambda ds: ds, lambda ds: ds.repeat().take(10)])
def test_a_rank_with_no_file_warns(tmp_path, files, steps):
    for name in "ab":
        (tmp_path / name).write_text("1\n")

    def rank(index, **how):
        return warned(steps(files(tmp_path).shard(4, index, **how).interleave(ap.read_jsonl, 2)))

    found, (message,) = rank(3)
    assert found == [] and "shard(4, 3) gives this rank no file, since there are only 2" in message
    assert rank(1)[1] == rank(3, remainder="pad")[1] == []


def test_so_does_any_rank_whose_endless_repeat_is_empty():
    found, (message,) = warned(ap.range(2).shard(4, 3).repeat().take(10))
    assert found == [] and "shard(4, 3)" in message
    assert warned(ap.range(2).shard(4, 3)) == warned(ap.range(0).repeat()) == ([], [])


Pair = collections.namedtuple("Pair", "wave label")


@pytest.mark.parametrize(
    ("element", "key"),
    [({"label": 0, "wave": np.ones(5)}, "'wave'"), (([1, 2, 3], 0), "0"), (Pair(np.ones(5), 1), "0")],
)
def test_the_length_of_a_record_is_no_length(element, key):
    rows = ap.from_items([element] * 3).repeat(2)
    (bucketed,), (sized,) = warned(rows.bucket_by_sequence_length([3], [2, 2]))[1], warned(rows.batch_by_size(9))[1]
    assert f"length=lambda element: len(element[{key}])" in bucketed
    assert f"size=lambda element: len(element[{key}])" in sized
    assert warned(rows.batch_by_size(9, size=lambda row: len(row)))[1] == []
    assert warned(ap.from_items([(1, 2, 3), ("a", "b")]).batch_by_size(9))[1] == []


def slow_to_close(flushed):
    async def source():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(5)
            flushed.append(True)

    return ap.from_iterable(source)


@pytest.mark.looptime
@pytest.mark.parametrize(("options", "seconds"), [({}, 3), ({"close_timeout": 0.5}, 0.5), ({"close_timeout": 9}, 5)])
async def test_closing_waits_for_close_timeout_and_warns_if_that_is_too_short(options, seconds):
    flushed, loop = [], asyncio.get_running_loop()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        async with slow_to_close(flushed).with_options(**options).open() as iterator:
            await anext(iterator)
            began = loop.time()
    assert loop.time() - began == pytest.approx(seconds, abs=0.01)
    assert flushed == [True] * (seconds == 5)
    assert ["from_iterable(source)" in str(w.message) and "close_timeout" in str(w.message) for w in seen] == [True] * (
        not flushed
    )


def test_it_also_warns_at_the_end_of_the_data():
    found, (message,) = warned(slow_to_close([]).take(1).with_options(close_timeout=0.01))
    assert found == [1] and "close_timeout" in message


@pytest.mark.looptime
async def test_and_for_an_iterator_that_was_dropped():
    with pytest.warns(ap.PipelineWarning, match="close_timeout"):
        async for _ in slow_to_close([]):
            break
        await asyncio.sleep(4)


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (None, TypeError), ("3", TypeError)])
def test_a_bad_close_timeout(value, error):
    with pytest.raises(error, match="close_timeout"):
        ap.range(1).with_options(close_timeout=value)
