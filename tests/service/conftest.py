import pytest

from tests.service.harness import Service


@pytest.fixture(autouse=True)
def _own_key(monkeypatch, tmp_path):
    monkeypatch.delenv("ASYNCPIPE_SERVICE_KEY", raising=False)
    monkeypatch.delenv("ASYNCPIPE_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
async def serve(caplog):
    """Starts services, stops them after the test, and fails it if one logged an error."""
    services = []

    async def start(dataset, **options):
        services.append(service := Service(dataset if isinstance(dataset, dict) else {"data": dataset}, options))
        await service.start()
        return service

    yield start
    for service in services:
        await service.stop()
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []
