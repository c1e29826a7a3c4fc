"""Closing waits for `close_timeout`, and warns if that cuts a clean-up short."""

import asyncio
import warnings

import pytest

import asyncpipe as ap
from tests.ops.helpers import warned


def slow_to_close(flushed):
    async def source():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(5)
            flushed.append(True)

    return ap.from_iterable(source)


@pytest.mark.looptime
@pytest.mark.parametrize(("options", "seconds"), [({}, 3), ({"close_timeout": 0.5}, 0.5), ({"close_timeout": 9}, 5)])
async def test_closing_waits_for_close_timeout_and_warns_if_that_is_too_short(options, seconds):
    flushed, loop = [], asyncio.get_running_loop()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        async with slow_to_close(flushed).with_options(**options).open() as iterator:
            await anext(iterator)
            began = loop.time()
    assert loop.time() - began == pytest.approx(seconds, abs=0.01)
    if seconds == 5:
        assert (flushed, seen) == ([True], [])
    else:
        (warning,) = seen
        assert flushed == []
        assert "from_iterable(source)" in str(warning.message) and "close_timeout" in str(warning.message)


def test_it_also_warns_at_the_end_of_the_data():
    found, (message,) = warned(slow_to_close([]).take(1).with_options(close_timeout=0.01))
    assert found == [1] and "close_timeout" in message


@pytest.mark.looptime
async def test_and_for_an_iterator_that_was_dropped():
    with pytest.warns(ap.PipelineWarning, match="close_timeout"):
        async for _ in slow_to_close([]):
            break
        await asyncio.sleep(4)


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (None, TypeError), ("3", TypeError)])
def test_a_bad_close_timeout(value, error):
    with pytest.raises(error, match="close_timeout"):
        ap.range(1).with_options(close_timeout=value)


@pytest.mark.looptime
async def test_a_timeout_during_the_closing_is_raised_once_that_is_over():
    log = []

    async def source():
        try:
            yield 0
        finally:
            await asyncio.sleep(2)
            log.append("closed")

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), ap.from_iterable(source).open() as it:
            await anext(it)
    assert log == ["closed"]
