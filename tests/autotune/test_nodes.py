"""Each kind of node on figures that can be checked on paper, and the gradient on random trees."""

import random

import pytest

from asyncpipe.autotune import (
    AsyncInterleave,
    AsyncKnownRatio,
    Interleave,
    KnownRatio,
    Model,
    Parameter,
    Source,
    Unknown,
    UnknownRatio,
)


def timed(each, elements=100):
    return {"elements": elements, "processing_time": each * elements}


def source(each, elements=100, **more):
    return Source("source", **timed(each, elements), **more)


def figures(node, consumer_time=10):
    """The input time, the output time and the total processing time."""
    model = Model(node, consumer_time=consumer_time)
    return pytest.approx((model.input_time(), model.output_time(), model.total_processing_time()))


def test_source():
    assert figures(source(6)) == (10, 6, 6)
    assert figures(source(6, parallelism=Parameter(3))) == (12, 2, 6)
    assert figures(KnownRatio("r0", [source(50)], ratio=0, **timed(6))) == (10, 6, 6)
    assert figures(AsyncKnownRatio("r0", [source(50)], ratio=0, parallelism=Parameter(3), **timed(6))) == (12, 2, 6)


def test_known_ratio_sums_its_inputs():
    assert figures(KnownRatio("zip", [source(3), source(5)], ratio=4, **timed(2))) == (3, 34, 34)


def test_unknown_ratio_is_measured_at_the_first_input():
    assert figures(UnknownRatio("filter", [source(3, 400), source(5, 7)], **timed(2))) == (3, 34, 34)
    assert figures(UnknownRatio("filter", [source(3, 0), source(5)], **timed(2))) == (10, 2, 2)
    assert figures(UnknownRatio("filter", [source(3)])) == (10, 0, 0)


def test_async_known_ratio():
    # Producer 2 * 6 and consumer 10 + 8 / 4 are equal, so the buffer is empty 1 / (n + 1) of the time.
    calls = {"ratio": 2, **timed(8)}
    assert figures(AsyncKnownRatio("m", [source(6)], parallelism=Parameter(4), **calls)) == (6, 2 + 12 / 3, 20)
    sized = AsyncKnownRatio("m", [source(6)], parallelism=Parameter(4), buffer_size=Parameter(5), **calls)
    assert figures(sized) == (6, 2 + 12 / 6, 20)


def test_interleave_adds_its_share_of_the_outer_input():
    node = Interleave("i", [source(50, 4), source(3), source(5), source(10)], **timed(2))
    assert figures(node) == (36, 2 + 6 + 50 * 0.04, 10)


@pytest.mark.parametrize(("parallelism", "wait"), [(2, 12 / 3), (3, 8 / 8.125), (99, 8 / 8.125), (None, 8 / 8.125)])
def test_async_interleave(parallelism, wait):
    inputs = [source(50, 4), source(12), source(24), source(36)]
    node = AsyncInterleave("i", inputs, parallelism=parallelism and Parameter(parallelism), **timed(2))
    assert figures(node) == (36, 2 + wait + 2, 2 + 24 + 2)


@pytest.mark.parametrize("kind", [Interleave, AsyncInterleave])
def test_an_interleave_with_nothing_open(kind):
    assert figures(kind("i", [source(0)], **timed(2))) == (10, 2, 2)
    assert figures(kind("i", [source(50, 4)], **timed(2))) == (10, 4, 4)


def test_unknown():
    assert figures(Unknown("u", [source(3), source(5)], **timed(99))) == (10, 8, 8)


def test_input_time_reaches_a_buffer_further_up():
    prefetch = AsyncKnownRatio("prefetch", [source(3)], buffer_size=Parameter(2))
    model = Model(KnownRatio("batch", [prefetch], ratio=4, **timed(2)), consumer_time=10)
    assert (model.input_time(prefetch), model.output_time(prefetch), model.output_time()) == pytest.approx((3, 1, 6))


def test_a_node_that_is_not_tunable_is_left_out_with_its_inputs():
    below = source(70, parallelism=Parameter(2), bytes_produced=900)
    hidden = KnownRatio("hidden", [below], tunable=False, **timed(9))
    model = Model(Interleave("i", [source(0), source(3), hidden], **timed(2)), consumer_time=10)
    assert figures(model.root) == (12, 5, 5)
    assert (model.maximum_buffered_bytes(), model.gradient()) == (0, {})
    assert "hidden [known ratio]: 100 elements, own time 9 s, left out" in str(model)
    with pytest.raises(ValueError, match="left out"):
        model.output_time(below)


def test_copies_equal_separate_inputs():
    def inner(**more):
        return AsyncKnownRatio("m", [source(3)], parallelism=Parameter(2), bytes_produced=700, **timed(8), **more)

    def model(inners):
        return Model(AsyncInterleave("i", [source(1), source(9), *inners], parallelism=Parameter(3), **timed(1)))

    one = model([inner(copies=5)])
    many = model([inner() for _ in range(5)])
    assert (many.input_time(), many.output_time(), many.total_processing_time()) == figures(one.root, 0)
    assert one.maximum_buffered_bytes() == many.maximum_buffered_bytes() == 5 * 2 * 7


@pytest.mark.parametrize(
    ("earlier", "their_elements", "elements", "expected"),
    [(30, 30, 0, 4), (30, 30, 1, 14), (30, 30, 2, 15), (30, 30, 30, 16), (29, 30, 1, 16), (30, 29, 1, 16)],
)
def test_a_new_input_is_blended_with_finished_ones(earlier, their_elements, elements, expected):
    old = [source(8, their_elements) for _ in range(earlier)]
    node = Interleave("i", [source(0), *old, source(16, elements)])
    for inner in old:
        node.finish(inner)
    assert Model(node).total_processing_time() == pytest.approx(expected)


def test_a_new_input_is_blended_with_earlier_open_ones():
    node = Interleave("i", [source(0), *(source(8) for _ in range(31)), source(16, 1)])
    assert Model(node).total_processing_time() == pytest.approx((31 * 8 + 14) / 32)


def test_buffered_bytes():
    def size(node):
        return Model(node).maximum_buffered_bytes()

    made = {"elements": 10, "bytes_produced": 1000}
    held = {"buffered_elements": 2, "buffered_bytes": 600}
    assert size(AsyncKnownRatio("p", buffer_size=Parameter(4), **made)) == 400
    assert size(AsyncKnownRatio("p", buffer_size=Parameter(4), **held)) == 1200
    assert size(AsyncKnownRatio("p", buffer_size=Parameter(4), parallelism=Parameter(9), **made, **held)) == 800
    assert size(AsyncKnownRatio("mb", parallelism=Parameter(8), ratio=4, elements_per_item=4, **made)) == 200
    inputs = [source(1), source(1, copies=3), AsyncKnownRatio("p", buffer_size=Parameter(4), **made)]
    assert size(AsyncInterleave("i", inputs, buffer_size=Parameter(5), **made)) == 4 * 5 * 100 + 400
    assert size(KnownRatio("batch", **made)) == 0


def random_tree(rng, depth):
    def parameter():
        return Parameter(rng.randrange(1, 6) + rng.uniform(0.1, 0.9)) if rng.random() < 0.75 else None

    own = {**timed(rng.uniform(0.1, 5), rng.randrange(20, 200)), "copies": rng.choice([1, 1, 3])}
    if not depth:
        return Source("source", parallelism=parameter(), **own)
    inputs = [random_tree(rng, rng.randrange(depth)) for _ in range(rng.randrange(1, 4))]
    ratio = rng.choice([0, 0.5, 1, 1, 4])
    kind, more = rng.choice(
        [
            (KnownRatio, {"ratio": ratio}),
            (UnknownRatio, {}),
            (Unknown, {}),
            (Interleave, {}),
            (AsyncInterleave, {"parallelism": parameter(), "buffer_size": parameter()}),
            (AsyncKnownRatio, {"ratio": ratio, "parallelism": parameter(), "buffer_size": parameter()}),
            (AsyncKnownRatio, {"ratio": ratio, "parallelism": parameter()}),
        ]
    )
    return kind("node", inputs, **own, **more)


def test_the_gradient_matches_finite_differences():
    sloped = 0
    for seed in range(250):
        rng = random.Random(seed)
        model = Model(random_tree(rng, 5), consumer_time=rng.choice([0, 0.5, 8]))
        for parameter, slope in model.gradient().items():
            parameter.value += 1e-5
            above = model.output_time()
            parameter.value -= 2e-5
            below = model.output_time()
            parameter.value += 1e-5
            assert slope == pytest.approx((above - below) / 2e-5, rel=1e-5, abs=1e-7), seed
            if abs(slope) > 1e-3:
                sloped += 1
    assert sloped > 500


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="minimum=4"):
        Parameter(2, minimum=4)
    with pytest.raises(ValueError, match="read: processing_time"):
        Source("read", processing_time=-1)
    with pytest.raises(ValueError, match="batch: ratio"):
        KnownRatio("batch", ratio=float("nan"))
    with pytest.raises(ValueError, match="minimum of parallelism"):
        Source("read", parallelism=Parameter(minimum=0))
    with pytest.raises(TypeError, match="parallelism must be a Parameter"):
        Source("read", parallelism=4)
    shared = Parameter()
    with pytest.raises(ValueError, match="two nodes"):
        Model(Unknown("u", [source(1, parallelism=shared), source(1, parallelism=shared)])).output_time()
