"""The loop that calls a user's function inline."""

import time

import pytest

import asyncpipe as ap
from asyncpipe._engine import calls
from tests.support.helpers import Boom, outcomes, read


async def test_an_error_from_a_signal_handler_after_the_last_call_reaches_the_consumer(monkeypatch):
    """Python runs a handler after any call, such as the reading of the clock that follows the function's last."""
    pending = []

    def clock():
        if pending:
            raise pending.pop()
        return time.perf_counter()

    def signalled_at_two(x):
        if x == 2:
            pending.append(Boom())
        return x

    monkeypatch.setattr(calls, "perf_counter", clock)
    async with ap.range(6).map(signalled_at_two).with_options(max_run_length=1).open() as iterator:
        assert await read(iterator, 2) == [0, 1]
        with pytest.raises(Boom):
            await anext(iterator)
        state = iterator.save()
    assert await outcomes(ap.range(6).map(abs), state=state) == [2, 3, 4, 5]
