"""Working out a CSV file's delimiter and header. A file is read correctly, or the error says what to pass."""

import csv
import io
import random

import pytest

import asyncpipe as ap
from tests.support.sample_files import (
    outcomes,
    with_error_types,
)

PEOPLE = [{"name": "Ann", "age": 31, "height": 1.62}, {"name": "Zoë", "age": None, "height": 1.8}]


TYPES = {"age": int, "height": float}


CLEAN = "name,age,height\nAnn,31,1.62\nZoë,,1.8\n"


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last end": CLEAN.strip(),
    "byte-order mark": "\ufeff" + CLEAN,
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


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_way_of_saving_a_table_gives_the_same_rows(write, trickle, variant):
    path = write(VARIANTS[variant])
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


def test_rows_wider_than_the_header_are_not_taken_for_the_table(write):
    assert with_error_types(outcomes(ap.read_csv(write("a,b\n1,2,3\n4,5,6\n")))) == [ap.DataError, ap.DataError]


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
def test_a_title_over_words_is_recognized_by_its_spelling_or_spacing(write, top):
    rows = ap.read_csv(write(f"{top}\nAnn,Paris\nBo,Rome\n"))
    assert [list(row.values()) for row in rows] == [["Ann", "Paris"], ["Bo", "Rome"]]
