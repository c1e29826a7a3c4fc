import types

import pytest

from asyncpipe._sources.service_client.connection import TIMING
from tests.service.harness import Service


@pytest.fixture(autouse=True)
def _own_key(monkeypatch, tmp_path):
    monkeypatch.delenv("ASYNCPIPE_SERVICE_KEY", raising=False)
    monkeypatch.delenv("ASYNCPIPE_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def failed_attempts(monkeypatch):
    """A list that grows whenever a client is about to try again. The pauses before those attempts are shortened."""
    backoff = TIMING.backoff._replace(first=0.001)
    attempts = []

    def pause(failures):
        attempts.append(failures)
        return backoff.pause(failures)

    monkeypatch.setattr(TIMING, "backoff", types.SimpleNamespace(pause=pause))
    return attempts


@pytest.fixture
async def serve(caplog):
    """Starts services, stops them after the test, and fails it if one logged an error."""
    services = []

    async def start(dataset, **options):
        service = Service(dataset if isinstance(dataset, dict) else {"data": dataset}, options)
        services.append(service)
        await service.start()
        return service

    yield start
    for service in services:
        await service.stop()
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []
