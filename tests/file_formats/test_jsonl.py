"""JSON lines: each line is one value or one error."""

import json
import random

import pytest

import asyncpipe as ap
from asyncpipe._formats import jsonl
from tests.support.sample_files import outcomes, peak_memory, state_after, with_error_messages, with_error_types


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


@pytest.mark.parametrize("part_bytes", [1, 7, 100])
def test_nesting_is_counted_across_the_parts_of_a_long_line(monkeypatch, part_bytes):
    monkeypatch.setattr(jsonl, "_SHORT_BLOCK_BYTES", part_bytes)
    for text in ("[[", "]]", "", '\\"]'):
        level = f"[{json.dumps(text)},[],"
        assert [jsonl.is_too_deep(level * depth) for depth in (499, 500)] == [False, True]


def test_deep_nesting_is_found_in_little_memory():
    line = '["[",' * 1_000_000
    with peak_memory() as peak:
        assert jsonl.is_too_deep(line)
    assert peak() < 2 * len(line)


ODD_LINES = [
    *[b"NaN", b"[-Infinity]", b"1e999", b"1e-999", b"-0", b"-0.0", b"1E2", b"01", b"1.", b"0.1" + b"7" * 900],
    *[b"%d" % number for number in (2**63, -(2**63) - 1, 2**64, 2**64 + 10**19, 10**400)],
    *[b"1" * 4301, b"0." + b"0" * 100_000 + b"1e100001", b"1" + b"0" * 10_000 + b"e-100001"],
    *[rb'"\ud800"', rb'"\udc00\ud800"', rb'"\ud83d\ude00"', rb'"\u0000"', rb'"\x"', b'"\t"', b'"\xed\xa0\x80"'],
    *[b'{"a":1,"b":2,"a":3}', b'{"\xff":1}', b'{"a":"\xff","a":1}', b"\xef\xbb\xbf1", b"", b" ", b"\x0c1", b" 1\t"],
    *[b"1 2", b"{}{}", b"[1,\n2]", b"1 2\n[1,\n2]", b"[1,\r2]", b"1\r2", b"1\r", b"[1,\r2]\r\n3\n4\r", b"[1,]", b"1\0"],
    *[b"[" * depth + b"]" * depth for depth in (8, 9, 500, 501)],
    b'{"a":' + b"[" * 500 + b"]" * 500 + b',"a":1}',
]


def outcomes_without_msgspec(dataset):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "_parse_with_msgspec", lambda raw: None)
        return with_error_messages(outcomes(dataset))


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_msgspec_agrees_with_json_on_each_odd_line(write, end):
    dataset = ap.read_jsonl([write(b"1" + end + line + end + b"2" + end) for line in ODD_LINES])
    assert repr(with_error_messages(outcomes(dataset))) == repr(outcomes_without_msgspec(dataset))


def test_msgspec_agrees_with_json_on_random_files(write, trickle):
    rng = random.Random(0)
    short_lines = [line for line in ODD_LINES if len(line) < 2000]
    for _ in range(10):
        values = [{"n": rng.getrandbits(70), "x": [rng.random() * 10 ** rng.randint(-30, 30)]} for _ in range(60)]
        lines = [rng.choice(short_lines) if rng.random() < 0.05 else json.dumps(value).encode() for value in values]
        path = write(rng.choice([b"\n", b"\r\n", b"\r"]).join(lines))
        dataset = ap.read_jsonl(path, max_record_bytes=rng.choice([300, 1 << 20]))
        trickle(rng.choice([100, 1000]))
        expected = outcomes_without_msgspec(dataset)
        assert repr(with_error_messages(outcomes(dataset))) == repr(expected)
        count = next(at for at in range(40, 60) if isinstance(expected[at - 1], dict))
        assert repr(with_error_messages(outcomes(dataset, state_after(dataset, count)))) == repr(expected[count:])


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_documents_are_parsed_by_msgspec_in_long_blocks(write, monkeypatch, end):
    sizes = []
    parse = jsonl._parse_with_msgspec
    monkeypatch.setattr(jsonl, "_parse_with_msgspec", lambda raw: sizes.append(len(raw)) or parse(raw))
    monkeypatch.delattr(jsonl, "_parse_with_json")
    for value, is_long in [({"text": "é [x]\n" * 150, "meta": {"ids": [1]}}, True), ([1, 2.5, None] * 100, False)]:
        sizes.clear()
        assert list(ap.read_jsonl(write((json.dumps(value) + end) * 700))) == [value] * 700
        assert (max(sizes) > 500_000) == is_long
