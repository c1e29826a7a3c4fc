"""The rows of a CSV file: choosing columns, quoting, and rows that are bad or too long."""

import csv
import io
import random

import pytest

import asyncpipe as ap
from tests.support.sample_files import (
    outcomes,
    peak_memory,
    state_after,
    with_error_types,
)

CLEAN = "name,age,height\nAnn,31,1.62\nZoë,,1.8\n"


def test_names_match_in_any_case_and_keys_are_the_users(write):
    path = write(CLEAN.replace("name,age,height", "NAME,Age,Height"))
    rows = list(ap.read_csv(path, columns=["age", "name"], types={"AGE": int}))
    assert [list(row.items()) for row in rows] == [[("age", 31), ("name", "Ann")], [("age", None), ("name", "Zoë")]]
    assert list(ap.read_csv(write("x,X\n1,2\n"), types={"X": int})) == [{"x": "1", "X": 2}]


def test_an_unknown_column(write):
    with pytest.raises(ap.DataError, match=r"types names 'hieght' \(did you mean 'height'\?\)"):
        list(ap.read_csv(write(CLEAN), types={"hieght": float}))


def test_without_a_header(write):
    path = write("1;x\n2;y\n")
    assert list(ap.read_csv(path, header=False, columns=["n", "s"], types={"n": int})) == [
        {"n": 1, "s": "x"},
        {"n": 2, "s": "y"},
    ]
    assert next(iter(ap.read_csv(path, header=False))) == {"column_0": "1", "column_1": "x"}


@pytest.mark.parametrize("max_read_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (b"2", "1 cells"),
        (b"2,x,y", "3 cells"),
        (b'2,"x"y', "quote"),
        (b"two,x", "'two' in the column 'n'"),
        (b"2,\xe9", "encoding="),
        (b"2," + b"x" * 99, "max_record_bytes"),
        (b'2,"' + b"x" * 99 + b'\n9,inside\n"', "max_record_bytes"),
        (b'2,"' + b"9,inside\n" * 20 + b'"', "max_record_bytes"),
    ],
)
def test_a_bad_row_is_one_error(write, trickle, row, problem, max_read_bytes):
    trickle(max_read_bytes)
    path = write(b'n,s\n1,"a\nb"\n' + row + b"\n3,c\nfour,d\n")
    found = outcomes(ap.read_csv(path, types={"n": int}, max_record_bytes=40))
    assert with_error_types(found) == [{"n": 1, "s": "a\nb"}, ap.DataError, {"n": 3, "s": "c"}, ap.DataError]
    assert "line 4: " in str(found[1])
    assert problem in str(found[1])
    extra_lines = row.count(b"\n")
    assert f"line {6 + extra_lines}: " in str(found[3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_many_lines_after_a_stray_quote_are_skipped_in_little_memory(write, encoding):
    path = write(('n,s\n1,"' + "2,x\n3,y\r\n4,z\r" * 200_000 + '"\n5,a\nsix,b\n').encode(encoding))
    with peak_memory() as peak:
        found = outcomes(ap.read_csv(path, types={"n": int}, max_record_bytes=2 << 20))
    assert with_error_types(found) == [ap.DataError, {"n": 5, "s": "a"}, ap.DataError]
    assert "line 600004: " in str(found[2])
    assert peak() < 10 << 20


def test_an_unclosed_quote_ends_the_file(write):
    found = outcomes(ap.read_csv([write('a,b\n1,2\n3,"4\n5,6\n'), write("a,b\n7,8\n")]))
    assert with_error_types(found) == [{"a": "1", "b": "2"}, ap.DataError, {"a": "7", "b": "8"}]
    assert "line 3: a quote in this row is never closed" in str(found[1])


def test_a_long_cell_is_read_and_the_csv_module_is_left_alone(write):
    cell = 'a "line"\n' * 40_000
    path = write('id,text\n1,"' + cell.replace('"', '""') + '"\n')
    assert list(ap.read_csv(path)) == [{"id": "1", "text": cell}]
    assert csv.field_size_limit() < len(cell)


@pytest.mark.parametrize("seed", range(4))
def test_what_the_csv_module_writes_is_read_back(write, seed):
    rng = random.Random(seed)
    cells = ["", "", "1", "2.5", "a", "b c", "x,y", "p;q", "m|n", "t\tu", 'say "hi"', "two\nlines", " pad ", "\n"]
    for _ in range(60):
        header = [f"name{at}" for at in range(rng.randint(2, 5))]
        rows = [rng.choices(cells, k=len(header)) for _ in range(rng.randint(0, 8))]
        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice(",;\t|")).writerows([header, *rows])
        expected = [dict(zip(header, row, strict=True)) for row in rows if "".join(row).strip()]
        assert outcomes(ap.read_csv(write(text.getvalue()))) == expected, text.getvalue()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"nulls": "NA"}, TypeError),
        ({"nulls": [0]}, TypeError),
        ({"quote": False}, TypeError),
        ({"quote": ""}, ValueError),
        ({"quote": ";"}, ValueError),
        ({"quote": "'", "delimiter": "'"}, ValueError),
    ],
)
def test_bad_quotes_and_nulls(options, error):
    with pytest.raises(error, match=next(iter(options))):
        ap.read_csv("a", **options)


@pytest.mark.parametrize("max_read_bytes", [5, 1 << 20])
@pytest.mark.parametrize("before", [0, 150])
def test_a_tsv_that_reads_both_ways_names_quote(write, trickle, before, max_read_bytes):
    trickle(max_read_bytes)
    texts = ["plain"] * before + ['"Awful, he said', "plain", 'my 15"', "last"]
    path = write("id\ttext\n" + "".join(f"{at}\t{text}\n" for at, text in enumerate(texts)))
    *_, error, last = outcomes(ap.read_csv(path))
    assert f"line {before + 2}: cannot tell whether these 3 lines" in str(error) and "quote=None" in str(error)
    assert last["text"] == "last"
    unquoted = ap.read_csv(path, quote=None)
    assert [row["text"] for row in unquoted] == texts
    assert outcomes(unquoted, state_after(unquoted, before + 1)) == list(unquoted)[before + 1 :]
    assert with_error_types(outcomes(ap.read_csv(path, quote='"'), state_after(ap.read_csv(path), before + 1))) == [
        {"id": str(before), "text": f"Awful, he said\n{before + 1}\tplain\n{before + 2}\tmy 15"},
        last,
    ]
    with pytest.raises(ap.CheckpointError, match="quote"):
        unquoted.open(state=state_after(ap.read_csv(path), 1))


@pytest.mark.parametrize(
    "text", ['id\ttext\n1\t"Hi," she said.\n', 'id\ttext\n1\t"open\n2\tx\n', '"id\ttext\n1"\tx\n2\ty\n']
)
def test_other_stray_quotes_suggest_quote_none(write, text):
    path = write(text)
    expected = [line.split("\t") for line in text.splitlines()[1:]]
    assert "quote=None" in str(outcomes(ap.read_csv(path))[0])
    assert [list(row.values()) for row in ap.read_csv(path, quote=None)] == expected


def test_a_tsv_that_needs_its_quotes_is_read_with_them(write):
    rows = [["1", "two\nlines"], ["2", "a\nb\tc"]]
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([["id", "text"], *rows])
    assert [list(row.values()) for row in ap.read_csv(write(text.getvalue()))] == rows


def test_another_quote(write):
    path = write("a,b\n'x,\n''y''',\"z\n" + "'long\n" + "," * 60 + "',1\n2,3\n")
    found = with_error_types(outcomes(ap.read_csv(path, quote="'", max_record_bytes=40)))
    assert found == [{"a": "x,\n'y'", "b": '"z'}, ap.DataError, {"a": "2", "b": "3"}]
