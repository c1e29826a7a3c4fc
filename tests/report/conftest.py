import pytest

from tests.tuning.virtual import Machine


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)
