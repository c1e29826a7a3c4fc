"""Every recorded tf.data pipeline gives the same elements here."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, read


def cases(name):
    lines = (Path(__file__).parent / "tfdata" / name).read_text().splitlines()
    return {case["id"]: case for case in map(json.loads, lines)}


ORDERS, ERRORS = cases("orders.jsonl"), cases("errors.jsonl")

# An error takes its element's place. In tf.data these three do not count it...
COUNTED = {"take": [0, 1, 2, ERROR, 4], "skip": [5, 6, 7, 8, 9, ERROR, 11, 12], "shard": [0, 2, 4, 6, 8, ERROR, 12]}
# ...and a sequential interleave has another order after an error than a parallel one.
AS_IF_PARALLEL = ["interleave-fn", "interleave-input", "interleave-inner", "interleave-inner-ignore"]
# tf.data takes an endless repeat of an unknown count to be infinite, and a take of it to be full. Both are wrong if the
# input is empty, and a cardinality must never be wrong; so here these are unknown.
MAY_BE_EMPTY = [f"order-{number:03}" for number in (73, 100, 129, 145, 147, 188, 192, 195, 214, 228, 239, 275, 287)]


def fail_on_3_mod_7(x):
    if x % 7 == 3:
        raise Boom(x)
    return x


def spread(x):
    return ap.range(100 * x, 100 * x + x % 5)


FUNCTIONS = {
    "inc": lambda x: x + 1,
    "square": lambda x: x * x,
    "mod7": lambda x: x % 7,
    "mod3": lambda x: x % 3,
    "even": lambda x: x % 2 == 0,
    "lt20": lambda x: x < 20,
    "ramp": lambda x: list(range(x % 5)),
    "running_sum": lambda state, x: (state + x, state + x),
    "spread": spread,
    "spread_long": lambda x: ap.range(100 * x, 100 * x + x * 7 % 11),
    "fail_on_3_mod_7": fail_on_3_mod_7,
    "fail_then_spread": lambda x: spread(fail_on_3_mod_7(x)),
    "spread_then_fail": lambda x: spread(x).map(fail_on_3_mod_7),
}


def build(pipeline):
    dataset = ap
    for op, recorded in pipeline:
        arguments = {key: FUNCTIONS[value] if key in ("fn", "key") else value for key, value in recorded.items()}
        if op == "from_slices":
            dataset = ap.from_slices(np.array(arguments["values"], np.int64))
        elif op in ("zip", "concatenate"):
            dataset = getattr(dataset, op)(build(arguments["other"]))
        elif op == "choose_from_datasets":
            dataset = ap.choose_from_datasets(**{**arguments, "datasets": list(map(build, arguments["datasets"]))})
        elif op == "scan":
            dataset = dataset.scan(0, **arguments)
        else:
            dataset = getattr(dataset, op)(**arguments)
    return dataset


def plain(value):
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


async def run(case, max_run_length):
    """The elements and the cardinality."""
    dataset = build(case["pipeline"]).with_options(max_run_length=max_run_length)
    async with dataset.open() as iterator:
        return plain(await read(iterator, 20 if case["cardinality"] == "infinite" else None)), dataset.cardinality()


@pytest.mark.parametrize("name", ORDERS)
async def test_orders(name):
    case = ORDERS[name]
    right = {"unknown": [None, len(case["expect"])], "infinite": [math.inf]}.get(case["cardinality"])
    right = [None] if name in MAY_BE_EMPTY else right or [case["cardinality"]]
    for max_run_length in (None, 1):
        elements, cardinality = await run(case, max_run_length)
        assert elements == case["expect"]
        assert cardinality in right


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.filterwarnings("ignore:ignore_errors dropped . elements together")
async def test_errors(name):
    case = ERRORS[name.replace("interleave", "interleave-parallel") if name in AS_IF_PARALLEL else name]
    expected = COUNTED.get(name) or case.get("expect_optimized", case["expect"])
    for max_run_length in (None, 1):
        elements, cardinality = await run(ERRORS[name], max_run_length)
        assert elements == expected
        assert cardinality == (None if case["cardinality"] == "unknown" else case["cardinality"])


def test_all_cases_are_there():
    assert (len(ORDERS), len(ERRORS)) == (300, 36)


@pytest.mark.parametrize("name", MAY_BE_EMPTY)
def test_the_cardinalities_that_differ_repeat_an_unknown_count(name):
    pipeline = ORDERS[name]["pipeline"]
    assert build(pipeline[: pipeline.index(["repeat", {"count": -1}])]).cardinality() is None
