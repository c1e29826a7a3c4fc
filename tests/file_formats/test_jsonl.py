"""JSON lines: each line is one value or one error."""

import json

import pytest

import asyncpipe as ap
from tests.support.sample_files import outcomes, with_error_types


def test_json_values(write):
    values = [{"a": [1, 2.5, None]}, None, "a\u2028b", 10**30, []]
    clean = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
    untidy = "\ufeff\r\n" + "\r\n \t\r\n\ufeff".join(f" {json.dumps(value)}\t" for value in values)
    assert list(ap.read_jsonl(write(clean))) == list(ap.read_jsonl(write(untidy))) == values


@pytest.mark.parametrize("line", [b"{", b"1 2", b"[1]x", b"1,", b"'a'", b'"\xe9"', b"1" * 5000, b"[" * 100_000])
def test_a_bad_json_line_is_one_error(write, line):
    found = outcomes(ap.read_jsonl(write(b"1\n" + line + b"\n2\n")))
    assert with_error_types(found) == [1, ap.DataError, 2]
    assert "line 2" in str(found[1])


def test_json_lines_cannot_complete_each_other(write):
    assert with_error_types(outcomes(ap.read_jsonl(write("[1,\n2]\n")))) == [ap.DataError, ap.DataError]


def test_the_nesting_limit_counts_only_structure(write):
    lines = ["[" * 500 + "]" * 500, json.dumps(['\\"[{' * 600, [[]] * 600]), '["]]",' + "[" * 500 + "]" * 501]
    deepest, wide, error = outcomes(ap.read_jsonl(write("\n".join(lines))))
    assert [json.dumps(deepest), json.dumps(wide)] == lines[:2]
    assert "line 3: the value is nested more than 500 deep" in str(error)
