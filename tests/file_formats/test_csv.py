import csv
import datetime
import decimal
import io
import random

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.sample_files import outcomes, shapes, state_after

PEOPLE = [{"name": "Ann", "age": 31, "height": 1.62}, {"name": "Zoë", "age": None, "height": 1.8}]
TYPES = {"age": int, "height": float}
CLEAN = "name,age,height\nAnn,31,1.62\nZoë,,1.8\n"
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last end": CLEAN.strip(),
    "mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "unusual sep line": "\ufeffsep=^\r\n" + CLEAN.replace(",", "^"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'name,age,height\nAnn,31,"1,62"\nZoë,,"1,8"\n',
    "title": "Staff list\n" + CLEAN,
    "title and blank": "Staff list\n\n" + CLEAN,
    "padded title": "Staff list,,\n,,\n" + CLEAN,
    "title with a comma": "Staff, 2024\n" + CLEAN,
    "title with a comma over semicolons": "Staff, 2024\n" + CLEAN.replace(",", ";"),
    "title as wide as the table": "Staff, Paris, spring\n\n" + CLEAN,
    "several titles": 'Staff list\nExported by:,Bo\n"Draft" only\n\n' + CLEAN,
    "labelled titles": "Exported:,2020-01-01,\nUser:,Bo,\n\n" + CLEAN.replace("Zoë", "\nZoë"),
    "whole numbers with a point": CLEAN.replace("31", "31.0"),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "blank row under the header": CLEAN.replace("\n", "\n\n", 1),
    "empty rows": CLEAN.replace("\n", "\n,,\n  \n"),
    "many blank rows on top": "\n" * 250 + CLEAN,
    "spaced header": CLEAN.replace("name,age,height", " name , age ,height "),
    "spaced cells": CLEAN.replace(",", ", ").replace("Ann", '"Ann"'),
    "all quoted": '"name","age","height"\n"Ann","31","1.62"\n"Zoë","","1.8"\n',
    "spare delimiters": CLEAN.replace("\n", ",,\n"),
    "spare delimiters in rows": "name,age,height\nAnn,31,1.62,\nZoë,,1.8,\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_as_people_save_it(write, trickle, way):
    path = write(SAVED[way])
    assert list(ap.read_csv(path, types=TYPES)) == PEOPLE
    trickle(1)
    rows = [(row["name"], row["age"][:2], len(row)) for row in ap.read_csv(path)]
    assert rows == [("Ann", "31", 3), ("Zoë", "", 3)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("a,b\n", []),
        (",,\n\n", []),
        ("word\ncat\ndog\n", [{"word": "cat"}, {"word": "dog"}]),
        ('word\n"a, b"\nc;d\ne\n', [{"word": "a, b"}, {"word": "c;d"}, {"word": "e"}]),
        ("id,tags\n1,a;b;c\n2,d;e;f\n", [{"id": "1", "tags": "a;b;c"}, {"id": "2", "tags": "d;e;f"}]),
        ("id\ttext\n1\ta, b\n2\tc, d\n", [{"id": "1", "text": "a, b"}, {"id": "2", "text": "c, d"}]),
        (",a\n0,x\n", [{"": "0", "a": "x"}]),
        ("land,2019,2020\nPeru,1,2\n", [{"land": "Peru", "2019": "1", "2020": "2"}]),
        ("Friends\nname,city\nAnn,Oslo\n", [{"name": "Ann", "city": "Oslo"}]),
        ('a,b\n"x\r\n\ny""",5" disk\n', [{"a": 'x\r\n\ny"', "b": '5" disk'}]),
        ("a,b\nx\u2028y,\x0c\x85z\n", [{"a": "x\u2028y", "b": "\x0c\x85z"}]),
    ],
)
def test_ordinary_files(write, text, expected):
    assert list(ap.read_csv(write(text))) == expected


@pytest.mark.parametrize(
    ("text", "argument", "settled", "expected"),
    [
        ("a,b;c\n1,2;3\n", "delimiter=", {"delimiter": ";"}, [{"a,b": "1,2", "c": "3"}]),
        ("tags\na;b\nc;d\n", "delimiter=", {"delimiter": ","}, [{"tags": "a;b"}, {"tags": "c;d"}]),
        ("tags\na;b\nc;d\n", "skip_rows=", {"skip_rows": 1}, [{"a": "c", "b": "d"}]),
        ("My pets\n\nname\nRex\n", "skip_rows=", {"skip_rows": 2}, [{"name": "Rex"}]),
        ("My pets\nage\n3\n", "skip_rows=", {"skip_rows": 1}, [{"age": "3"}]),
        ("By,Bo\nFor,Al\n\npet,age\nRex,3\n", "skip_rows=", {"skip_rows": 3}, [{"pet": "Rex", "age": "3"}]),
        ("a,b,a\n1,2,3\n", "columns=", {"columns": ["b"]}, [{"b": "2"}]),
        (
            "a,a\n1,2\n",
            "header=False",
            {"header": False, "skip_rows": 1, "columns": ["x", "y"]},
            [{"x": "1", "y": "2"}],
        ),
        ("é,b\n1,2\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, [{"é": "1", "b": "2"}]),
    ],
)
def test_an_ambiguous_file_names_the_argument_that_settles_it(write, text, argument, settled, expected):
    path = write(text)
    (error,) = outcomes(ap.read_csv(path))
    assert isinstance(error, ap.DataError)
    assert argument in str(error)
    assert f"{path}, line 1" in str(error)
    assert list(ap.read_csv(path, **settled)) == expected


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


@pytest.mark.parametrize("most", [1, 1 << 20])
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
def test_a_bad_row_is_one_error(write, trickle, row, problem, most):
    trickle(most)
    path = write(b'n,s\n1,"a\nb"\n' + row + b"\n3,c\nfour,d\n")
    found = outcomes(ap.read_csv(path, types={"n": int}, max_record_bytes=40))
    assert shapes(found) == [{"n": 1, "s": "a\nb"}, ap.DataError, {"n": 3, "s": "c"}, ap.DataError]
    assert "line 4: " in str(found[1])
    assert problem in str(found[1])
    assert f"line {6 + row.count(10)}: " in str(found[3])


def test_rows_wider_than_the_header_are_not_taken_for_the_table(write):
    assert shapes(outcomes(ap.read_csv(write("a,b\n1,2,3\n4,5,6\n")))) == [ap.DataError, ap.DataError]


def test_an_unclosed_quote_ends_the_file(write):
    found = outcomes(ap.read_csv([write('a,b\n1,2\n3,"4\n5,6\n'), write("a,b\n7,8\n")]))
    assert shapes(found) == [{"a": "1", "b": "2"}, ap.DataError, {"a": "7", "b": "8"}]
    assert "line 3: a quote in this row is never closed" in str(found[1])


def test_a_long_cell_is_read_and_the_csv_module_is_left_alone(write):
    cell = 'a "line"\n' * 40_000
    path = write('id,text\n1,"' + cell.replace('"', '""') + '"\n')
    assert list(ap.read_csv(path)) == [{"id": "1", "text": cell}]
    assert csv.field_size_limit() < len(cell)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2,5", "1,234", "1.234", "1.234,5", "-1 000,5", "1e3"], [2.5, 1.234, 1234, 1234.5, -1000.5, 1000]),
        (["2.5", "1,234", "1.234", "1,234.5", "inf"], [2.5, 1234, 1.234, 1234.5, float("inf")]),
        (["1,234", "7", " "], [ap.DataError, 7, None]),
        (["1,2,3", "x"], [ap.DataError, ap.DataError]),
    ],
)
def test_decimal_marks(write, cells, expected):
    path = write("id;x\n" + "".join(f"0;{cell}\n" for cell in cells))
    assert shapes(outcomes(ap.read_csv(path, types={"x": float}).map(lambda row: row["x"]))) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["7", "7.0", "7,00", "1 052", "1,234,567", "−3", "１２", "9" * 30],
            [7, 7, 7, 1052, 1234567, -3, 12, 10**30 - 1],
        ),
        (["1.234.567", "1.052"], [1234567, 1052]),
        (["1.000", "1,000", "1e3"], [ap.DataError] * 3),
        (["1.2E+15"], [ap.DataError]),
        (["2.5", "1,052", "1.052"], [ap.DataError, 1052, ap.DataError]),
    ],
)
def test_whole_numbers_are_never_rounded_or_guessed(write, cells, expected):
    path = write("id;n\n" + "".join(f"0;{cell}\n" for cell in cells))
    assert shapes(outcomes(ap.read_csv(path, types={"n": int}).map(lambda row: row["n"]))) == expected


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "Staff list\n", "Staff list\n\n", "Staff, spring\n\n", "From:|May\nBy:|Bo\n\n"])
def test_titles_and_blank_rows_cost_no_data(write, delimiter, title):
    rng = random.Random(delimiter + title)
    kinds = [["Ann", "Cy Lee", "n/a"], ["1", "305", "2020"], ["a, b", "no; yes", "ok"], ["n/a", "4", ""], ["", "x"]]
    for _ in range(15):
        columns = rng.choices(kinds, k=rng.randint(3, 5))
        header = rng.sample(["id", "name", "city", "full name", "score"], len(columns))
        rows = [["Bo", *map(rng.choice, columns[1:])] for _ in range(rng.randint(2, 8))]
        expected = [dict(zip(header, row, strict=True)) for row in rows]
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * len(header)]))
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([header, *rows])
        found = outcomes(ap.read_csv(write(title.replace("|", delimiter) + text.getvalue())))
        if found != expected:
            assert title, text.getvalue()
            assert "pass skip_rows=" in str(found[0]), text.getvalue()


def test_one_column_with_decimal_commas(write):
    assert list(ap.read_csv(write("x\n1,5\n2,25\n"), types={"x": float})) == [{"x": 1.5}, {"x": 2.25}]


def test_other_converters(write):
    types = {"a": bool, "b": decimal.Decimal, "c": np.float32, "d": str.split}
    rows = list(ap.read_csv(write("a;b;c;d\nFALSE;0,10;0,5;x y\nyes;;;\n"), types=types))
    assert rows[0] == {"a": False, "b": decimal.Decimal("0.10"), "c": 0.5, "d": ["x", "y"]}
    assert rows[1] == {"a": True, "b": None, "c": None, "d": None}


def test_a_converter_that_raises_stop_iteration_ends_nothing(write):
    rows = ap.read_csv(write("a,b\n1,x\n2,y\n"), types={"b": lambda cell: next(iter(cell.strip("x")))})
    assert shapes(outcomes(rows)) == [ap.DataError, {"a": "2", "b": "y"}]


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


def column(write, cells, convert, delimiter=";", beside=(), **options):
    """The outcomes of one converted column, with another one beside it that is not converted."""
    text = io.StringIO()
    rows = [(at, cell, beside[at] if at < len(beside) else "") for at, cell in enumerate(cells)]
    csv.writer(text, delimiter=delimiter).writerows([("id", "x", "other"), *rows])
    return shapes(outcomes(ap.read_csv(write(text.getvalue()), types={"x": convert}, **options).map(lambda r: r["x"])))


@pytest.mark.parametrize(
    ("cells", "beside", "delimiter", "expected"),
    [
        (["1.250", "80"], ["45,5", "1,2"], ";", [1250, 80]),
        (["1,250", "80"], ["45.5", "NA"], ",", [1250, 80]),
        (["1,250", "80"], ["45,5", "1"], "\t", [1.25, 80]),
        (["1.250", "80"], ["4,5", "k.A."], ";", [1250, 80]),
        (["1.250", "80"], ["4,5 %", "€ 2"], ";", [1250, 80]),
        (["1.250", "80", "1"], ["4,5", "words", "more"], ";", [1.25, 80, 1]),
        (["1.250", "80"], ["4,5", "1,2,3"], "\t", [1.25, 80]),
        (["1.250", "80"], ["1,2", "3,14"], "\t", [ap.DataError, 80]),
        (["1,250", "1.250"], ["1.2", "2.0"], ";", [ap.DataError, 1.25]),
        (["1.250", "2.5"], ["4,5", "1,2"], ";", [1.25, 2.5]),
        (["1.250", "80"], ["1,2", "3,4"], ",", [ap.DataError, 80]),
        (["1.250", "2,5", "2.5"], [], ";", [ap.DataError, 2.5, 2.5]),
        (["1.250", *["1"] * 120, "2,5"], [], ";", [1.25, *[1] * 120, ap.DataError]),
    ],
)
def test_the_decimal_mark_is_judged_from_every_column_of_numbers(write, cells, beside, delimiter, expected):
    assert column(write, cells, float, delimiter, beside) == expected


@pytest.mark.parametrize(
    ("cells", "beside", "delimiter", "expected"),
    [
        (["12,426", "776", "-1,158", "12,000"], [], ",", [12426, 776, -1158, 12000]),
        (["7"] * 120 + ["12,426"], [], ",", [7] * 120 + [12426]),
        (["12.426", "3.000"], [], ";", [12426, 3000]),
        (["12.426"], [], ",", [ap.DataError]),
        (["12,426"], ["2,5"], ";", [ap.DataError]),
        (["0,426", "12,42"], [], ",", [ap.DataError] * 2),
    ],
)
@pytest.mark.parametrize("convert", [int, np.int32])
def test_thousands_in_a_whole_number(write, cells, beside, delimiter, expected, convert):
    assert column(write, cells, convert, delimiter, beside) == expected


def test_a_point_is_not_read_in_two_ways_in_one_row(write):
    dataset = ap.read_csv(write("n;p\n12.426;1.234\n12.426;1\n"), types={"n": int, "p": float})
    assert shapes(outcomes(dataset)) == [ap.DataError, {"n": 12426, "p": 1}]


@pytest.mark.parametrize("convert", [int, float, bool, decimal.Decimal, np.float32, datetime.date.fromisoformat])
def test_the_usual_spellings_of_a_missing_value(write, convert):
    cells = ["NA", "N/A", "n/a", "NULL", " null ", "#N/A", "", "nothing"]
    assert column(write, cells, convert) == [None] * 7 + [ap.DataError]


def test_nulls(write):
    assert column(write, ["NA", "null"], str.upper) == ["NA", "NULL"]
    assert column(write, ["-999", "NA", "3", ""], int, nulls=["-999"]) == [None, ap.DataError, 3, None]
    assert column(write, ["-999", "3"], float, nulls={"-999"}) == [None, 3]
    assert column(write, ["NA", ""], float, nulls=[]) == [ap.DataError, None]
    assert list(ap.read_csv(write("a,b\nNA,NA\n"), types={"b": str}, nulls=["NA"])) == [{"a": "NA", "b": None}]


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


@pytest.mark.parametrize("most", [5, 1 << 20])
@pytest.mark.parametrize("before", [0, 150])
def test_a_tsv_that_reads_both_ways_names_quote(write, trickle, before, most):
    trickle(most)
    texts = ["plain"] * before + ['"Awful, he said', "plain", 'my 15"', "last"]
    path = write("id\ttext\n" + "".join(f"{at}\t{text}\n" for at, text in enumerate(texts)))
    *_, error, last = outcomes(ap.read_csv(path))
    assert f"line {before + 2}: cannot tell whether these 3 lines" in str(error) and "quote=None" in str(error)
    assert last["text"] == "last"
    unquoted = ap.read_csv(path, quote=None)
    assert [row["text"] for row in unquoted] == texts
    assert outcomes(unquoted, state_after(unquoted, before + 1)) == list(unquoted)[before + 1 :]
    assert shapes(outcomes(ap.read_csv(path, quote='"'), state_after(ap.read_csv(path), before + 1))) == [
        {"id": str(before), "text": f"Awful, he said\n{before + 1}\tplain\n{before + 2}\tmy 15"},
        last,
    ]
    with pytest.raises(ap.CheckpointError, match="quote"):
        unquoted.open(state=state_after(ap.read_csv(path), 1))


@pytest.mark.parametrize(
    "text", ['id\ttext\n1\t"Hi," she said.\n', 'id\ttext\n1\t"open\n2\tx\n', '"id\ttext\n1"\tx\n2\ty\n']
)
def test_other_stray_quotes_point_to_it_too(write, text):
    path, expected = write(text), [line.split("\t") for line in text.splitlines()[1:]]
    assert "quote=None" in str(outcomes(ap.read_csv(path))[0])
    assert [list(row.values()) for row in ap.read_csv(path, quote=None)] == expected


def test_a_tsv_that_needs_its_quotes_is_read_with_them(write):
    rows = [["1", "two\nlines"], ["2", "a\nb\tc"]]
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([["id", "text"], *rows])
    assert [list(row.values()) for row in ap.read_csv(write(text.getvalue()))] == rows


def test_another_quote(write):
    path = write("a,b\n'x,\n''y''',\"z\n" + "'long\n" + "," * 60 + "',1\n2,3\n")
    found = shapes(outcomes(ap.read_csv(path, quote="'", max_record_bytes=40)))
    assert found == [{"a": "x,\n'y'", "b": '"z'}, ap.DataError, {"a": "2", "b": "3"}]


@pytest.mark.parametrize(
    "text",
    [
        "text\nHello, world\nGood morning, all\nYes, please\n",
        "Text\nHello\nGood morning, all\nYes, please\nNo, thanks\n",
        "Full name\nSmith, John\nDoe, Jane\n",
        "Name\n\nSmith, John\nDoe, Jane\n",
        "tags\nred,blue\ngreen,pink\n",
        "Tags\nred,blue\ngreen,red\n",
        "Review\nIt broke,so sad.\nWorks,fine\n",
        "sentence\nyes\tplease\nno\tthanks\n",
        "Name\nSmith,John\nDoe,Jane\nRoe,Rich\n",
        "Home town\nParis,France\nRome,Italy\n",
        "review text\ngood,cheap\nbad,slow\n",
        "Name\n\nSmith,John\nDoe,Jane\n",
        "a,b\nr1,x,NA\nr2,y,2\n",
    ],
)
def test_a_header_is_never_taken_for_a_title(write, text):
    found = outcomes(ap.read_csv(write(text)))
    assert all(isinstance(row, ap.DataError) for row in found) and "skip_rows=" in str(found[0])


@pytest.mark.parametrize("title", ["Friends\n", "My friends\n\n", "friends\n"])
def test_a_title_over_figures_is_still_one(write, title):
    assert list(ap.read_csv(write(title + "name, age\nAnn, 3\n"))) == [{"name": "Ann", "age": "3"}]


@pytest.mark.parametrize(
    "top",
    [
        "customers\n\nname,city",
        "Customers\nname,city",
        "Customer list\nname, city",
        "Customer list\n\nName,City",
        "Customer list,\nName,City",
        "List of our customers\nName,City",
        "Customers\nFirst name,City",
    ],
)
def test_a_title_over_words_needs_a_sign(write, top):
    rows = ap.read_csv(write(f"{top}\nAnn,Paris\nBo,Rome\n"))
    assert [list(row.values()) for row in rows] == [["Ann", "Paris"], ["Bo", "Rome"]]
