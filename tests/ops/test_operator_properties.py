"""Each grouping and mixing operator in random pipelines: against plain lists, and restored at every position."""

import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chaos.grouping import GROUPING
from tests.support import pipelines, properties
from tests.support.pipelines import EXACT, draw

# The operators that may follow any plan, and those that need its exact order to be known.
AFTER_ANY = [
    pipelines.add_shuffle,
    pipelines.add_regrouping,
    pipelines.add_sloppy_map,
    pipelines.add_ignore_errors,
    pipelines.add_repeat,
]
AFTER_EXACT = [*AFTER_ANY, pipelines.add_batch, pipelines.add_skip, pipelines.add_take]


def planned(seed, operator):
    """A random plan with `operator` in its middle."""
    rnd = random.Random(seed)
    plan = operator(rnd, draw(rnd, steps=rnd.randint(0, 2), longest=20), 0)
    for _ in range(rnd.randint(0, 2)):
        after = AFTER_EXACT if plan.order == EXACT else AFTER_ANY
        longer = rnd.choice(GROUPING if rnd.random() < 0.4 else after)(rnd, plan, 0)
        plan = longer if len(longer.expected) <= pipelines.LONGEST else plan
    return rnd, plan


@pytest.mark.parametrize("check", properties.PROPERTIES)
@pytest.mark.parametrize("operator", GROUPING)
@settings(derandomize=True, deadline=None, database=None, max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_random_pipelines(check, operator, seed):
    properties.run(check, seed, partial(planned, operator=operator))
