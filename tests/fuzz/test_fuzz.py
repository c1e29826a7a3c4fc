"""A quick, seeded part of `python -m tests.fuzz`."""

import pytest

from tests.fuzz import supervisor

CASES = {"states": 1500, "values": 10_000, "caches": 120, "replies": 400, "records": 250, "indexes": 500, "jobs": 150}
CASES |= {"options": 50, "downloads": 30, "sinks": 20}


@pytest.mark.parametrize("target", supervisor.TARGETS)
def test_every_input_gives_the_right_data_or_a_clear_error(target):
    outcomes, faults = supervisor.supervise(target, range(CASES[target]))
    assert faults == []
    assert outcomes.total() == CASES[target]
    assert min(outcomes["refused"], outcomes["read"]) > CASES[target] // 20


def test_the_supervisor_finds_each_kind_of_fault_and_goes_on(monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_BYTES", 64 << 20)
    outcomes, faults = supervisor.supervise("faulty", range(5), max_seconds=1)
    assert outcomes == {"fault": 4, "read": 1}
    for fault, text in zip(faults, ["KeyError", "status 3", "64 MiB", "1 seconds"], strict=True):
        assert text in fault


@pytest.mark.parametrize("seed", [501607, 503230, 512143, 5046520, 5047121, 5049455, 936285920, 936287838, 936289112])
def test_well_formed_states_that_no_pass_could_have_saved(seed):
    assert supervisor.supervise("states", range(seed, seed + 1))[1] == []
