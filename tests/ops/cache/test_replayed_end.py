"""A replay that goes past a cache's end, where its input had dropped a failure."""

import pytest

import asyncpipe as ap
from tests.support.helpers import Boom, outcomes, state_after

pytestmark = pytest.mark.filterwarnings("ignore:.*(was cut short|cut .* short):asyncpipe.PipelineWarning")

DROPS = {"skip": lambda ds: ds.skip(2), "ignore_errors": lambda ds: ds.ignore_errors()}


def pipeline(values, drop, path, *, breaks=True):
    """`unique` makes a restore replay from the start."""

    def source():
        yield from values
        if breaks:
            raise Boom
        yield from (100, 101, 102)

    cached = drop(ap.from_iterable(source, replayable=True)).cache(path, version=1)
    return cached.concatenate(ap.range(10, 15)).unique()


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("breaks_again", [True, False])
@pytest.mark.parametrize(
    ("values", "drop", "kept"), [([1], "skip", []), ([], "ignore_errors", []), ([1, 2], "ignore_errors", [1, 2])]
)
async def test_it_ends_where_it_did_though_nothing_is_stored(values, drop, kept, breaks_again, on_disk, tmp_path):
    first, second = (tmp_path / "first", tmp_path / "second") if on_disk else (None, None)
    before, state = await state_after(pipeline(values, DROPS[drop], first), len(kept) + 2)
    after = await outcomes(pipeline(values, DROPS[drop], second, breaks=breaks_again), state=state)
    assert before + after == [*kept, 10, 11, 12, 13, 14]
