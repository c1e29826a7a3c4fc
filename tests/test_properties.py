import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import properties, rewrites


@pytest.mark.parametrize("mode", rewrites.MODES)
@pytest.mark.parametrize("check", properties.PROPERTIES)
@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(seed=st.integers(0, 2**32))
def test_random_pipelines(check, mode, seed):
    with rewrites.applied(mode):
        properties.run(check, seed)
