"""What every operator must declare. The cases are those of the stored samples, which cover each one."""

import dataclasses
import inspect
from pathlib import Path

import pytest

from tests.formats.cases import HERE, STATES, Site

SITE = Site(HERE / "data", Path("unused"))


def is_the_users(value):
    return inspect.isroutine(value) and not (value.__module__ or "").startswith("asyncpipe")


@pytest.mark.parametrize("name", STATES)
def test_a_users_function_that_a_node_holds_is_part_of_a_caches_identity(name):
    for node in STATES[name].build(SITE)._node.walk():
        held = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        declared = list(node.fingerprint_inputs().values())
        assert [key for key, value in held.items() if is_the_users(value) and value not in declared] == []
