"""The summary of a listing."""

import pytest

from asyncpipe._formats import scan
from asyncpipe._io.byte_reader import CancelToken, ReadCancelled
from asyncpipe._io.paths import File

FILES = [File(f"{number}.txt") for number in range(1000)]


@pytest.mark.parametrize("compares", [False, True])
def test_going_through_a_listing_stops_when_the_pass_closes(compares, monkeypatch):
    cancel_token, seen = CancelToken(), []
    saved = scan.summarize(FILES, cancel_token)
    monkeypatch.setattr(scan, "redact", lambda path: seen.append(path) or cancel_token.set() or path)
    with pytest.raises(ReadCancelled):
        scan.describe_change(saved, FILES, cancel_token) if compares else scan.summarize(FILES, cancel_token)
    assert len(seen) == 1
