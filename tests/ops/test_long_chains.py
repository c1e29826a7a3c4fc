"""Pipelines with more stages than Python's recursion limit."""

import asyncio
import copy
import pickle

import pytest

import asyncpipe as ap

LENGTH = 1000


def same(x):
    return x


async def same_async(x):
    return x


def first(pair):
    return pair[0]


def anything(x):
    return True


def carry(state, x):
    return state, x


def fails_at_2(x):
    if x == 2:
        raise ValueError("two")
    return x


def index_and_draw(x, rng):
    return x, rng.random()


# Each leaves the elements as they are. The number says how many stages it adds.
LINKS = {
    "map": (1, lambda ds: ds.map(same)),
    "async map": (1, lambda ds: ds.map(same_async)),
    "parallel map": (1, lambda ds: ds.map(same_async, 2)),
    "tuned map": (1, lambda ds: ds.map(same_async, ap.AUTOTUNE)),
    "sloppy map": (1, lambda ds: ds.map(same_async, 1, sloppy=True)),
    "filter": (1, lambda ds: ds.filter(anything)),
    "scan": (1, lambda ds: ds.scan(0, carry)),
    "batch": (2, lambda ds: ds.batch(2, collate=list).unbatch()),
    "prefetch": (1, lambda ds: ds.prefetch(1)),
    "skip": (1, lambda ds: ds.skip(0)),
    "take": (1, lambda ds: ds.take(100)),
    "shard": (1, lambda ds: ds.shard(1, 0)),
    "shuffle": (1, lambda ds: ds.shuffle(1, seed=0)),
    "repeat": (1, lambda ds: ds.repeat(1)),
    "ignore_errors": (1, lambda ds: ds.ignore_errors()),
    "concatenate": (1, lambda ds: ap.range(0).concatenate(ds)),
    "zip": (2, lambda ds: ds.zip(ap.count()).map(first)),
}


def chain(kind, source=None):
    dataset = ap.range(6) if source is None else source
    stages, link = LINKS[kind]
    for _ in range(LENGTH // stages):
        dataset = link(dataset)
    return dataset


def test_a_long_chain_of_concatenations():
    dataset = ap.range(1)
    for x in range(1, 1500):
        dataset = dataset.concatenate(ap.from_items([x]))
    assert list(dataset) == list(range(1500))


@pytest.mark.parametrize("kind", LINKS)
async def test_a_long_chain_is_read_saved_and_restored(kind):
    dataset = chain(kind)
    async with dataset.open() as iterator:
        states = [iterator.save()]
        before = [await anext(iterator) for _ in range(3)]
        states.append(iterator.save())
        assert len(iterator.stats()) > LENGTH * 0.9
    assert before == [0, 1, 2]
    assert asyncio.all_tasks() == {asyncio.current_task()}
    for position, state in zip([0, 3], states, strict=True):
        async with dataset.open(state=state) as iterator:
            assert [x async for x in iterator] == list(range(position, 6))


@pytest.mark.parametrize("kind", LINKS)
def test_a_long_chain_is_described_and_copied(kind):
    dataset = chain(kind)
    length = dataset.cardinality()
    assert length == (None if kind in ("filter", "batch", "ignore_errors") else 6)
    assert len(repr(dataset)) > 5 * LENGTH
    for other in pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset):
        assert (repr(other), other.cardinality()) == (repr(dataset), length)


def test_the_length_of_a_long_chain_follows_its_source():
    items = [1, 2]
    dataset = chain("skip", ap.from_items(items))
    assert len(dataset) == 2
    items.append(3)
    assert len(dataset) == 3


def test_a_selection_moves_upstream_of_a_long_chain_and_changes_no_random_value():
    short = ap.range(6).random_map(index_and_draw, seed=0).shard(2, 1)
    long = chain("map").random_map(index_and_draw, seed=0).shard(2, 1)
    assert list(long) == list(short)


def test_an_error_after_a_long_chain_names_its_file(tmp_path):
    (tmp_path / "numbers.txt").write_text("0\n1\n2\n3\n")
    dataset = chain("map", ap.read_text(tmp_path / "numbers.txt").map(int)).map(fails_at_2)
    with pytest.raises(ValueError, match="two") as caught:
        list(dataset)
    assert "element 2, from" in caught.value.__notes__[0] and "numbers.txt" in caught.value.__notes__[0]


def test_an_error_passes_through_a_long_chain():
    with chain("filter", ap.range(4).map(fails_at_2)).open() as iterator:
        assert [next(iterator), next(iterator)] == [0, 1]
        with pytest.raises(ValueError, match="two"):
            next(iterator)
        assert list(iterator) == [3]


def test_a_first_mark_reaches_the_logs_beyond_a_long_chain():
    def make(fn):
        return chain("skip", ap.range(20).map(fn).ignore_errors()).shuffle(10, seed=0)

    with make(fails_at_2).open() as iterator:
        before = [next(iterator) for _ in range(3)]
        state = iterator.save()
    assert before + list(make(same).open(state=state)) == list(make(fails_at_2))


def test_a_long_chain_is_cached_on_disk(tmp_path):
    for computed in 6, 0:
        with chain("filter").cache(tmp_path / "cache").open() as iterator:
            assert list(iterator) == list(range(6))
        assert sum(stage.elements for stage in iterator.stats() if stage.name.startswith("range")) == computed


@pytest.mark.parametrize("executor", [None, "thread"])
def test_an_inner_dataset_may_be_a_long_chain(executor):
    dataset = ap.range(1).interleave(lambda _: chain("filter"), 2, executor=executor)
    with dataset.open() as iterator:
        before = [next(iterator) for _ in range(3)]
        state = iterator.save()
    assert before + list(dataset.open(state=state)) == list(range(6))
