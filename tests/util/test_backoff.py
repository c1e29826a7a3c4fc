"""The pauses between attempts, and the wait that a server asks for."""

import email.utils
import random
import time
from types import SimpleNamespace

import pytest

from asyncpipe._util.backoff import Backoff, retry_after, retry_after_in_error

HEADERS = {"retry-after": "7"}


@pytest.mark.parametrize(("failures", "full"), [(1, 1), (2, 2), (4, 8), (5, 10), (10**6, 10)])
def test_pauses_double_up_to_the_cap_and_are_shortened_by_up_to_half(failures, full):
    pauses = {Backoff(first=1, longest=10).pause(failures) for _ in range(50)}
    assert len(pauses) > 1
    assert all(full / 2 <= pause <= full for pause in pauses)


def test_the_wait_that_the_server_asks_for_is_a_floor():
    backoff = Backoff(first=4, longest=10)
    assert backoff.pause(1, at_least=60) == 60
    assert backoff.pause(1, at_least=1) >= 2


def test_the_global_generator_is_left_alone():
    before = random.getstate()
    Backoff(first=1, longest=10).pause(1)
    assert random.getstate() == before


@pytest.mark.parametrize("value", ["", "soon", "-5", "nan", "inf", "Wed, 21 Oct 2015 07:28:00 GMT"])
def test_an_unusable_retry_after_asks_for_no_wait(value):
    assert retry_after({"Retry-After": value}) == 0


def test_retry_after_may_be_a_date():
    in_an_hour = email.utils.formatdate(time.time() + 3600, usegmt=True)
    assert 3000 < retry_after({"Retry-After": in_an_hour}) <= 3600


@pytest.mark.parametrize(
    "attributes",
    [
        {"headers": HEADERS},
        {"response": SimpleNamespace(headers=HEADERS)},
        {"response": {"ResponseMetadata": {"HTTPHeaders": HEADERS}}},
    ],
    ids=["aiohttp", "httpx", "botocore"],
)
def test_retry_after_is_found_in_an_error_or_its_cause(attributes):
    cause = Exception()
    vars(cause).update(attributes)
    wrapper = OSError()
    assert retry_after_in_error(wrapper) == 0
    wrapper.__cause__ = cause
    assert retry_after_in_error(cause) == retry_after_in_error(wrapper) == 7


def test_retry_after_may_be_bytes_or_a_date_with_no_zone(monkeypatch):
    assert retry_after({b"retry-after": b"7"}) == 7
    assert retry_after({"Retry-After": "Wed, 21 Oct 99999999999999999999 07:28:00 GMT"}) == 0
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        seconds = retry_after({"Retry-After": time.asctime(time.gmtime(time.time() + 3600))})
    time.tzset()
    assert 3000 < seconds <= 3600
