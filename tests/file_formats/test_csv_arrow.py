"""Typed CSV through pyarrow and as columns: the same records, errors and cursors as row by row."""

import decimal
import io
import random
import subprocess
import sys

import numpy as np
import pyarrow
import pytest

import asyncpipe as ap
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._engine.failures import Failure
from asyncpipe._formats.csv import arrow
from asyncpipe._formats.csv.format import Csv
from asyncpipe._formats.csv.rows import RowParser
from asyncpipe._io.byte_reader import ByteReader, CancelToken
from tests.support.sample_files import outcomes, state_after, with_error_messages

INTEGERS = [int, int, np.int8, np.uint8, np.int32, np.int64, np.uint64]
FLOATS = [float, float, np.float16, np.float32, np.float64, decimal.Decimal]
ODD_CELLS = [
    *["0x1f", "0X1F", "-0x1", "1_000", "+5", "-0", "007", "+-1", "-", "1.0", "1.5", "1e3"],
    *["1E+400", "1e-400", "1e39", "70000", ".5", "5.", ".", "1e", "1d3", "0x1p3", "1f", "200", "-129"],
    *["nan", "NaN", "-nan", "nan(1)", "nan()", "inf", "-Infinity", "+inf", "infinit", "NA"],
    *["n/a", "null", "None", "-999", "-999.0", "TRUE", "tRue", "Y", "no", "2"],
    *["1,5", "1,234", "1.234", "1.234,5", "5,", ",5", "5,e3", "1 234", "１２", "−3", "1.00000005960464477539062501"],
    *["", " ", "\u00a0", " 7", "7 ", "\t7", "7\x0c", " NA", " -999", " nan", " 0", "0 ", " true", "7\0", "\ufeff7"],
    *[str(2**63), str(-(2**63)), str(-(2**63) - 1), str(2**64), str(2**64 + 5), "0" * 4400 + "1", "\udce9", "\\"],
    *['""', '"7"', '" 7"', '"7" ', ' "7"', '"7"8', '7"', '"7', '"7""', '"a""b"', '"7\n"', '"a\r\n\nb"', '"a\rb"'],
]
ODD_LINES = [
    "",
    " ",
    "{empty}",
    "{spaces}",
    "{row}{delimiter}",
    "{row}{delimiter}x",
    "\ufeff{row}",
    "{row}\r{row}",
    "1",
]


@pytest.fixture(autouse=True)
def _no_signal_pipe():
    """These tests parse on the main thread, where pyarrow would open a pipe for signals and keep it."""
    pyarrow.enable_signal_handlers(False)
    yield
    pyarrow.enable_signal_handlers(True)


@pytest.fixture
def arrow_blocks(monkeypatch):
    """Gives pyarrow even the smallest blocks, and lists what it makes of each: a `ParsedBlock` or None."""
    results = []
    parse = arrow.ArrowParser.parse
    monkeypatch.setattr(arrow, "_MIN_BLOCK_BYTES", 1)
    monkeypatch.setattr(arrow, "_MIN_BYTES_PER_COLUMN", 0)
    monkeypatch.setattr(arrow.ArrowParser, "parse", lambda *args: results.append(parse(*args)) or results[-1])
    return results


def read(format, data, block_bytes, cursor=None):
    """The `repr` of each record or error, and each block's cursor with the number of records before it."""
    stream = ByteReader(io.BytesIO(data), "file", block_bytes, CancelToken(), print)
    found, cursors = [], []
    try:
        for records, next_cursor in format.blocks(stream, cursor):
            for record in records.rows() if type(records) is ColumnRun else records:
                is_failure = type(record) is Failure
                found.append(repr(record.error if is_failure else [(*item, type(item[1])) for item in record.items()]))
            cursors.append((len(found), next_cursor))
    except ap.DataError as error:
        found.append(repr(error))
    return found, cursors


def read_row_by_row(format, data, cursor=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RowParser, "_parse_with_arrow", lambda *args: None)
        patch.setattr(RowParser, "_parse_at_once", lambda *args: None)
        return read(format, data, 1 << 20, cursor)[0]


def csv_format(columns, converters, **options):
    defaults = {"delimiter": ",", "header": True, "skip_rows": 0, "encoding": "auto", "max_record_bytes": 1 << 28}
    return Csv(columns, tuple(converters.items()), **defaults | options)


def random_file(rng):
    delimiter = rng.choice(",,;\t|")
    mark = "," if delimiter == ";" and rng.random() < 0.6 else "."
    kinds = rng.choices([*INTEGERS, *FLOATS, bool, None, None, str.upper], k=rng.randint(1, 5))
    names = [f"c{index}" for index in range(len(kinds))]
    quoted_share, null_share = rng.choice([0, 0, 0.3]), rng.choice([0, 0, 0.1])
    oddity = rng.choice([0, 0.01, 0.03])
    spare = delimiter * rng.choice([0, 0, 0, 1])

    def cell(kind):
        if rng.random() < oddity:
            return rng.choice(ODD_CELLS)
        if rng.random() < null_share:
            return ""
        if kind in INTEGERS:
            text = str(rng.randrange(128))
        elif kind in FLOATS:
            text = str(round(rng.uniform(-99, 99), rng.choice([1, 3, 17]))).replace(".", mark)
        else:
            text = rng.choice(["true", "False", "1", "0"] if kind is bool else ["a", "é猫", " b ", "NA", "10x2"])
        if rng.random() < quoted_share:
            return f'"{text}{rng.choice(["", delimiter, chr(10), 2 * chr(34)]) if kind is None else ""}"'
        return text

    def line():
        row = delimiter.join(map(cell, kinds)) + spare
        empty = delimiter * (len(kinds) - 1) + spare
        template = rng.choice(ODD_LINES) if rng.random() < oddity else "{row}"
        return template.format(row=row, delimiter=delimiter, empty=empty, spaces=f" {empty}")

    end = rng.choice(["\n", "\n", "\r\n"])
    text = end.join([delimiter.join(names), *(line() for _ in range(rng.choice([20, 130])))]) + rng.choice([end, ""])
    format = csv_format(
        tuple(rng.sample(names, rng.randint(1, len(names)))) if rng.random() < 0.3 else None,
        {name: kind for name, kind in zip(names, kinds, strict=True) if kind},
        delimiter=delimiter,
        quote=rng.choice(['"', '"', '"', None]),
        nulls=rng.choice([None, None, (), ("-999", "nan", " 7"), ("0", "None")]),
        max_record_bytes=rng.choice([1 << 20, 1 << 20, 400]),
    )
    return format, text.encode(errors="surrogateescape")


def check_random_file(rng):
    format, data = random_file(rng)
    expected = read_row_by_row(format, data)
    found, cursors = read(format, data, rng.choice([40, 300, 1 << 20]))
    assert found == expected, (format, data)
    if cursors:
        count, cursor = rng.choice(cursors)
        assert read(format, data, 200, cursor)[0] == expected[count:], (format, data)


def test_random_files(arrow_blocks):
    rng = random.Random(0)
    for _ in range(80):
        check_random_file(rng)
    assert 20 < arrow_blocks.count(None) < len(arrow_blocks) / 2


@pytest.mark.parametrize(
    ("convert", "plain", "nulls"),
    [
        (int, "1", None),
        (np.uint8, "1", ("-999", "0")),
        (float, "1.5", None),
        (float, "1.5", ("-999", "nan")),
        (float, "1,5", None),
        (np.float32, "1.5", None),
        (bool, "yes", ("0",)),
    ],
)
def test_each_odd_cell_at_the_start_of_a_block(arrow_blocks, convert, plain, nulls):
    format = csv_format(("a",), {"a": convert}, delimiter=";", nulls=nulls)
    head = f"a;b\n{plain};text\n".encode()
    cursor = (len(head), 3, False)
    for cell in ODD_CELLS:
        for row in f"{cell};text\n", f"{plain};{cell}\n":
            data = head + row.encode(errors="surrogateescape")
            assert read(format, data, 1 << 20, cursor)[0] == read_row_by_row(format, data, cursor), row
    assert any(arrow_blocks)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("1,2.5,x\n", {}),
        ('"1",,"a ""b"",\nc"\r\n', {}),
        ("NA;2,5;é\n\n", {"delimiter": ";"}),
        ("-999\t1e5\tx\t\n", {"delimiter": "\t", "nulls": ("-999",)}),
    ],
)
def test_ordinary_files_are_not_refused(arrow_blocks, line, options):
    format = csv_format(None, {"a": int, "b": np.float32}, **options)
    data = (format.delimiter.join("abc") + "\n" + line * 300).encode()
    assert read(format, data, 1000)[0] == read_row_by_row(format, data)
    assert len(arrow_blocks) > 1 and all(arrow_blocks)


def test_a_file_that_is_always_refused_is_seldom_tried(arrow_blocks):
    found, cursors = read(csv_format(None, {"a": int}), b"a\n" + b"1_0\n" * 5000, 100)
    assert found == [repr([("a", 10, int)])] * 5000
    assert 0 < len(arrow_blocks) < len(cursors) / 10


def test_blocks_are_long_only_for_pyarrow():
    format = csv_format(None, {"a": int})
    data = b"a,b\n" + b"1,%b\n" % (b"x" * 500) * 3000 + b"1_0,%b\n" % (b"x" * 500) * 1000
    found, cursors = read(format, data, format.block_bytes)
    assert found == read_row_by_row(format, data)
    sizes = np.diff([cursor[0] for _, cursor in cursors])
    assert sizes[0] > 1_000_000 and max(sizes[1:]) < 70_000


@pytest.mark.parametrize("has_pyarrow", [True, False])
def test_batches_errors_and_restores_of_a_long_file(write, monkeypatch, has_pyarrow):
    if not has_pyarrow:
        monkeypatch.setattr(arrow, "_pyarrow", lambda: None)
    text = "n,x,y,s\n" + "".join(f"{n},{n / 4},{n % 8},row {n}\n" for n in range(9000)) + "0x1,1,1,z\n"
    dataset = ap.read_csv(write(text), types={"n": int, "x": float, "y": np.float32})
    batch, error = outcomes(dataset.batch(9000))
    assert [batch[key].dtype for key in "nxy"] == [np.int64, np.float64, np.float32] and batch["n"].flags.writeable
    assert batch["x"].tolist() == [n / 4 for n in range(9000)] and list(batch["s"]) == [f"row {n}" for n in range(9000)]
    assert "line 9002: types cannot convert '0x1'" in str(error)
    row, message = with_error_messages(outcomes(dataset, state_after(dataset, 8999)))
    assert row == {"n": 8999, "x": 2249.75, "y": 7, "s": "row 8999"} and "line 9002" in message
    assert list(map(type, row.values())) == [int, float, np.float32, str]


def test_only_a_large_file_imports_pyarrow_and_none_imports_pandas(write):
    paths = [write("a,b\n" + f"1,{'x' * 100}\n" * rows) for rows in (1000, 12_000)]
    code = """if True:
        import sys, asyncpipe
        for path in sys.argv[1:]:
            print(len(list(asyncpipe.read_csv(path, types={"a": int}))), *{"pyarrow", "pandas"} & set(sys.modules))
    """
    result = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["1000", "12000 pyarrow"]
