import pytest

from tests.tuner.virtual import Machine


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch.setattr)
