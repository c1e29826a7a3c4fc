"""Converting CSV cells: decimal marks, integers, truth values and missing values."""

import csv
import datetime
import decimal
import io

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.sample_files import (
    outcomes,
    with_error_types,
)


def read_column(write, cells, convert, delimiter=";", beside=(), **options):
    """The outcomes of one converted column, with another one beside it that is not converted."""
    text = io.StringIO()
    rows = [(at, cell, beside[at] if at < len(beside) else "") for at, cell in enumerate(cells)]
    csv.writer(text, delimiter=delimiter).writerows([("id", "x", "other"), *rows])
    return with_error_types(
        outcomes(ap.read_csv(write(text.getvalue()), types={"x": convert}, **options).map(lambda r: r["x"]))
    )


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
    assert with_error_types(outcomes(ap.read_csv(path, types={"x": float}).map(lambda row: row["x"]))) == expected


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
    assert with_error_types(outcomes(ap.read_csv(path, types={"n": int}).map(lambda row: row["n"]))) == expected


def test_other_converters(write):
    types = {"a": bool, "b": decimal.Decimal, "c": np.float32, "d": str.split}
    rows = list(ap.read_csv(write("a;b;c;d\nFALSE;0,10;0,5;x y\nyes;;;\n"), types=types))
    assert rows[0] == {"a": False, "b": decimal.Decimal("0.10"), "c": 0.5, "d": ["x", "y"]}
    assert rows[1] == {"a": True, "b": None, "c": None, "d": None}


def test_a_converter_that_raises_stop_iteration_ends_nothing(write):
    rows = ap.read_csv(write("a,b\n1,x\n2,y\n"), types={"b": lambda cell: next(iter(cell.strip("x")))})
    assert with_error_types(outcomes(rows)) == [ap.DataError, {"a": "2", "b": "y"}]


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
    assert read_column(write, cells, float, delimiter, beside) == expected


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
    assert read_column(write, cells, convert, delimiter, beside) == expected


def test_a_point_is_not_read_in_two_ways_in_one_row(write):
    dataset = ap.read_csv(write("n;p\n12.426;1.234\n12.426;1\n"), types={"n": int, "p": float})
    assert with_error_types(outcomes(dataset)) == [ap.DataError, {"n": 12426, "p": 1}]


@pytest.mark.parametrize("convert", [int, float, bool, decimal.Decimal, np.float32, datetime.date.fromisoformat])
def test_the_usual_spellings_of_a_missing_value(write, convert):
    cells = ["NA", "N/A", "n/a", "NULL", " null ", "#N/A", "", "nothing"]
    assert read_column(write, cells, convert) == [None] * 7 + [ap.DataError]


def test_nulls(write):
    assert read_column(write, ["NA", "null"], str.upper) == ["NA", "NULL"]
    assert read_column(write, ["-999", "NA", "3", ""], int, nulls=["-999"]) == [None, ap.DataError, 3, None]
    assert read_column(write, ["-999", "3"], float, nulls={"-999"}) == [None, 3]
    assert read_column(write, ["NA", ""], float, nulls=[]) == [ap.DataError, None]
    assert list(ap.read_csv(write("a,b\nNA,NA\n"), types={"b": str}, nulls=["NA"])) == [{"a": "NA", "b": None}]
