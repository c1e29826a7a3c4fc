"""Records of one length."""

import pytest

import asyncpipe as ap
from tests.support.sample_files import outcomes, with_error_types


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b"H1122F", [b"11", b"22"]), (b"HF", []), (b"H11223F", [b"11", b"22", ap.DataError]), (b"", [ap.DataError])],
)
def test_fixed_length(write, data, expected):
    assert with_error_types(outcomes(ap.read_fixed_length(write(data), 2, header_bytes=1, footer_bytes=1))) == expected


@pytest.mark.parametrize("argument", ["header_bytes", "footer_bytes"])
@pytest.mark.parametrize("size", [2**50, 2**70])
def test_a_huge_header_or_footer_is_a_short_file(write, argument, size):
    with pytest.raises(ap.DataError, match=argument):
        list(ap.read_fixed_length(write(b"1122"), 2, **{argument: size}))
