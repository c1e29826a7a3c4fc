"""Each grouping and mixing operator in random pipelines: against plain lists, and restored at every position."""

import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chaos.grouping import GROUPING
from tests.support import pipelines, properties
from tests.support.pipelines import EXACT, draw

AFTER = [pipelines.add_shuffle, pipelines.add_regrouping, pipelines.add_sloppy_map, pipelines.add_ignore_errors]
AFTER += [pipelines.add_repeat]


def planned(seed, operator):
    rnd = random.Random(seed)
    plan = operator(rnd, draw(rnd, steps=rnd.randint(0, 2), longest=20), 0)
    for _ in range(rnd.randint(0, 2)):
        after = AFTER + [pipelines.add_batch, pipelines.add_skip, pipelines.add_take] * (plan.order == EXACT)
        longer = rnd.choice(GROUPING if rnd.random() < 0.4 else after)(rnd, plan, 0)
        plan = longer if len(longer.expected) <= pipelines.LONGEST else plan
    return rnd, plan


@pytest.mark.parametrize("check", properties.PROPERTIES)
@pytest.mark.parametrize("operator", GROUPING)
@settings(derandomize=True, deadline=None, database=None, max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_random_pipelines(check, operator, seed):
    properties.run(check, seed, partial(planned, operator=operator))
