"""What a stage takes its elements to hold, and what finding that out costs."""

import logging
import threading
import weakref

import numpy as np
import pytest

from asyncpipe._elements import footprint
from asyncpipe._engine.pacing import RunSizer
from tests.elements.shapes import MB, SHAPES, Box, Record, arrow_array, data, library

both_modes = pytest.mark.parametrize("precise", [False, True])


def sizes_of(make, count, *, precise, length=1):
    """The estimates for `count` runs, which stay alive as they would in a buffer."""
    sizer = RunSizer(precise=precise)
    runs = [[make() for _ in range(length)] for _ in range(count)]
    return [sizer.mean_size(run) for run in runs]


@both_modes
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_data_is_found_and_counted_once(shape, length, precise):
    for size in sizes_of(SHAPES[shape], 20, precise=precise, length=length):
        assert 0.95 * MB <= size <= 1.2 * MB


def test_an_element_counts_each_time_that_its_stage_measures_it():
    sizer = RunSizer(precise=True)
    inputs = [Box(data()) for _ in range(9)]
    for element in map(Box, inputs):
        assert [sizer.mean_size([element]) for _ in range(2)] == [MB, MB]


def test_a_budget_counts_the_buffer_behind_an_arrow_slice_once():
    assert sizes_of(lambda: arrow_array().slice(5, 9), 4, precise=True)[1:] == [MB] * 3
    table = library("pyarrow").table({"a": arrow_array()})
    batches = iter(table.to_batches(100))
    assert sizes_of(lambda: next(batches), 4, precise=True) == [100] * 4


def test_a_budget_counts_what_python_takes_for_many_small_objects():
    [size] = sizes_of(lambda: [{"x": index + 0.5} for index in range(10_000)], 1, precise=True)
    assert 1.5 * MB < size < 3 * MB
    assert sizes_of(lambda: [7] * 10_000, 1, precise=True) == [80_000]


@both_modes
def test_a_view_of_what_the_program_keeps_counts_only_itself(precise, tmp_path):
    array, buffer, view = data(), bytes(MB), memoryview(bytes(MB))
    np.save(tmp_path / "a.npy", array)
    for make in [
        lambda: array[:9],
        lambda: Box(array.reshape(-1, 2)[:9, 0]),
        lambda: np.frombuffer(buffer, np.uint8)[:9],
        lambda: memoryview(buffer)[:9],
        lambda: view[:9],
        lambda: np.load(tmp_path / "a.npy", mmap_mode="r")[:9],
    ]:
        assert sizes_of(make, 1, precise=precise) == [9]


@both_modes
def test_a_view_of_a_tensor_that_the_program_keeps_counts_only_itself(precise):
    torch = library("torch")
    tensor, array = torch.empty(MB, dtype=torch.uint8), data()
    for make in [
        lambda: tensor[:9],
        lambda: tensor.detach()[:9],
        lambda: torch.from_numpy(array)[:9],
        lambda: tensor.numpy()[:9],
    ]:
        assert sizes_of(make, 1, precise=precise) == [9]


@both_modes
def test_what_elements_share_soon_stops_counting(precise):
    models = [Box(Box(data())) for _ in range(3)]
    turns = iter(models * 20)
    estimates = sizes_of(lambda: Record((bytes(100), next(turns))), 60, precise=precise)
    assert max(estimates[20:]) < 200


def test_measuring_keeps_nothing_alive():
    sizer = RunSizer(precise=True)
    content = Box(data()[:9])
    references = [weakref.ref(content), weakref.ref(content.content.base)]
    sizer.mean_size([Box(content)])
    del content
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("position", [0, 1, 500, 998])
def test_a_budget_finds_one_large_element_in_a_run(position):
    sizer = RunSizer(precise=True)
    run = [dict.fromkeys(range(60), b"") for _ in range(1000)]
    before = sizer.mean_size(run)
    run[position][41] = data()
    assert sizer.mean_size(run) - before == pytest.approx(MB / 1000, abs=2)


@both_modes
def test_data_that_sampling_misses_is_found_even_if_it_comes_late(precise):
    sizer = RunSizer(precise=precise)
    element = [0] * 500
    sizer.mean_size([element])
    element[111] = data()
    assert [sizer.mean_size([element]) // MB for _ in range(500)][-50:] == [1] * 50


@pytest.mark.parametrize("samples", [32, footprint.MOST_SAMPLES])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: [0] * 3_000_000, 24e6),
        (lambda: [b"abcd"] * 3_000_000 + [data()], 12e6 + MB),
        (lambda: dict.fromkeys(range(500_000), b"abcd"), 6e6),
        (lambda: [[0] * 50 for _ in range(50_000)], 20e6),
        (lambda: [Record(b"abcd") for _ in range(200_000)], 0.8e6),
        (lambda: np.full(3_000_000, b"abcd", object), 36e6),
    ],
)
def test_a_huge_container_is_sampled(make, expected, samples):
    estimate = footprint.measure([make()], samples, footprint.Sightings(), strict=False)
    assert estimate.bytes == pytest.approx(expected, rel=0.05)
    assert estimate.work <= footprint.MAX_WORK


@pytest.fixture
def estimates(monkeypatch):
    """The results of all careful measurements."""
    estimates = []
    measure = footprint.measure

    def recording(*args, **kwargs):
        estimates.append(measure(*args, **kwargs))
        return estimates[-1]

    monkeypatch.setattr(footprint, "measure", recording)
    return estimates


@pytest.mark.parametrize(("precise", "most"), [(False, 50), (True, 1500)])
def test_long_lists_of_numbers_are_seldom_read_in_full(estimates, precise, most):
    tokens = [7] * 20_000
    assert set(sizes_of(lambda: tokens, 1000, precise=precise)) == {160_000}
    assert sum(estimate.work for estimate in estimates) < 1000 * most


def test_elements_that_merely_share_something_go_back_to_the_quick_estimate(estimates):
    model = Box(Box(data()))
    assert max(sizes_of(lambda: Box(model), 1000, precise=False)[20:]) < 100
    assert len(estimates) < 50


def test_a_proxy_deep_in_an_element_is_not_asked_for_anything():
    asked = []

    class Proxy:
        def __getattr__(self, name):
            asked.append(name)

    sizes_of(lambda: Box(Box(Box(Proxy()))), 1, precise=True)
    assert not asked


class Hostile:
    @property
    def nbytes(self):
        raise RuntimeError


class Unhashable(type):
    __hash__ = None


@both_modes
def test_odd_objects_do_not_fail_or_hide_their_neighbours(precise):
    odd = [Hostile(), threading.Lock(), logging, len, ValueError(), object(), (x for x in ())]
    assert MB <= sizes_of(lambda: [*odd, data()], 1, precise=precise)[0] < 1.2 * MB


def test_a_measurement_that_fails_gives_a_guess():
    assert sizes_of(Unhashable("Odd", (), {}), 1, precise=True) == [64]
