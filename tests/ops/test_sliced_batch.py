"""A batch of `from_slices` is cut from the columns. It must equal the one that is stacked row by row."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._elements.structure import Rows
from tests.support import rewrites
from tests.support.helpers import described, outcomes, state_after

N = 23
GRID = np.arange(N * 6).reshape(N, 2, 3)
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass
class Sample:
    x: object
    y: object


COLUMNS = {
    "numbers": np.arange(N, dtype=np.uint8),
    "bools": np.arange(N) % 3 == 0,
    "huge floats": np.arange(N) * 2.0**60,
    "rows": GRID.astype(np.float32),
    "large rows": np.arange(N * 10_000).reshape(N, -1),
    "empty rows": np.zeros((N, 0)),
    "column-major": np.asfortranarray(GRID),
    "reversed": GRID[::-1, :, ::2],
    "read-only": np.broadcast_to(np.arange(3), (N, 3)),
    "big-endian": np.arange(N, dtype=">i4"),
    "with metadata": np.arange(N).astype(np.dtype("f4", metadata={"unit": "m"})),
    "text": np.array([str(10 ** (i % 4)) for i in range(N)]),
    "dates": np.arange(N).astype("M8[D]"),
    "records": np.zeros(N, [("a", "i2"), ("b", "f4")]),
    "objects": np.array([{"a": i} for i in range(N)]),
    "masked": np.ma.masked_less(GRID, 9),
    "list": [[i, i / 2] for i in range(N)],
    "nested": {"pair": Pair(GRID, ["a"] * N), "sample": Sample(GRID[:, 0], (np.arange(N), np.ones(N)))},
}
CHAINS = {
    "plain": lambda ds: ds,
    "permuted": lambda ds: ds.shuffle(seed=1).shard(2, 1, remainder="pad"),
    "buffered": lambda ds: ds.skip(2).shuffle(5, seed=1).repeat(2).prefetch(3).take(30),
    "split": lambda ds: ds.split(3, 1)[0].with_options(max_run_length=3),
}


async def both_ways(ds):
    seen = []
    for mode in rewrites.MODES:
        with rewrites.applied(mode):
            async with ds.open(epoch=0) as it:
                batches = [batch async for batch in it]
            first, state = await state_after(ds, 2, epoch=0)
        assert described(first + await outcomes(ds, state=state)) == described(batches)
        seen.append((described(batches), [(stage.name, stage.elements, stage.bytes) for stage in it.stats()[-2:-1]]))
    return seen


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("name", COLUMNS)
async def test_it_equals_the_stacked_rows(name, chain):
    cut, stacked = await both_ways(CHAINS[chain](ap.from_slices(COLUMNS[name])).batch(4))
    assert cut[0] == stacked[0]
    assert cut[1] == stacked[1] or name == "text"  # where sizes vary, the estimate depends on the runs


async def test_tensors_and_mapped_files(tmp_path):
    torch = pytest.importorskip("torch")
    np.save(tmp_path / "grid.npy", GRID)
    tensor = torch.from_numpy(GRID)
    columns = (
        tensor,
        tensor[:, 0, 0],
        tensor.transpose(1, 2),
        tensor.to(torch.uint16),
        torch.zeros(N, 2, 4, 4, 3).permute(0, 1, 4, 2, 3),
        np.load(tmp_path / "grid.npy", "r"),
    )
    cut, stacked = await both_ways(ap.from_slices(columns).shuffle(seed=0).batch(4))
    assert cut == stacked


async def test_a_tensor_with_its_own_indexing_is_asked_for_each_row():
    torch = pytest.importorskip("torch")

    class Mirrored(torch.Tensor):
        def __getitem__(self, index):
            return self.as_subclass(torch.Tensor)[index].flip(0)

    (batch,) = await ap.from_slices(torch.arange(6).reshape(3, 2).as_subclass(Mirrored)).batch(3).to_list()
    assert batch.tolist() == [[1, 0], [3, 2], [5, 4]]


async def test_rows_are_not_made_one_by_one(monkeypatch):
    made, at = [], Rows.at
    monkeypatch.setattr(Rows, "at", lambda self, positions: made.extend(positions) or at(self, positions))
    batches = await ap.from_slices(np.arange(100_000)).shuffle(1000, seed=0).batch(100).to_list()
    assert sorted(np.concatenate(batches)) == list(range(100_000))
    assert not made


async def test_editing_a_batch_leaves_the_source_alone():
    source = GRID.copy()
    async for batch in ap.from_slices(source).batch(4):
        batch[:] = -1
    assert np.array_equal(source, GRID)


async def test_a_batch_that_cannot_be_stacked_shows_its_rows():
    seen = []
    ds = ap.from_slices({"x": [[1], [2], [3], [4, 5]]}).batch(2)
    with pytest.warns(ap.PipelineWarning, match="together"):
        await ds.ignore_errors(on_error=lambda error, rows: seen.append((str(error), rows))).to_list()
    ((message, rows),) = seen
    assert message.startswith('batch(2): field "x" has shape (1,) in element 0 and (2,)')
    assert rows == [{"x": [3]}, {"x": [4, 5]}]


async def test_only_the_batch_next_to_the_source_is_cut():
    ds = ap.from_slices(GRID).take(12).batch(2).repeat(2).batch(3)
    assert np.array_equal(await ds.to_list(), np.tile(GRID[:12], (2, 1, 1)).reshape(4, 3, 2, 2, 3))
