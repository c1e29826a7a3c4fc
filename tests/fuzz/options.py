"""Damaged files under the readers' options. An index, a fast parser, columns and a restore must change no outcome."""

import contextlib
import datetime
import shutil
from unittest import mock

import pyarrow

import asyncpipe as ap
from asyncpipe._formats import jsonl
from asyncpipe._formats.csv import arrow
from asyncpipe._io import inflate
from tests.fuzz.mutations import drain, spoil_bytes
from tests.fuzz.records import lying_tar, read_parquet_unbuffered
from tests.support.sample_files import COMPRESS, STREAMED, parquet, sample, with_error_types

CELLS = ["1", "-2", "3.5", "1e3", "", "NA", "null", "-999", '"4"', '"a\nb"', "1,5", " 6", 'x"', "true"]
OPTIONS = {
    "text": {"newline": [None, "\n"], "encoding": ["auto", "bytes", "cp1252"]},
    "utf-16": {"newline": [None, "\n"]},
    "table": {"quote": ['"', "'", None], "nulls": [[], ["-999", "NA"]], "columns": [["b", "a"]], "skip_rows": [0]},
}


def table(dice):
    """A reader and a file of typed columns, with an odd cell now and then."""
    cell = lambda: dice.choice(CELLS) if dice.random() < 0.05 else str(dice.randrange(99))  # noqa: E731
    rows = [["a", "b", "c"], *([cell(), cell(), cell()] for _ in range(40))]
    types = {"a": int, "b": dice.choice([float, int, str])}
    data = "\n".join(map(dice.choice(",;\t").join, rows)).encode()
    return lambda path, **options: ap.read_csv(path, types=types, **options), data


def fast_parsers():
    """They are given even the smallest files."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.multiple(arrow, _MIN_BLOCK_BYTES=1, _MIN_BYTES_PER_COLUMN=0))
    stack.enter_context(mock.patch.object(inflate, "_MIN_FILE_BYTES", 0))
    return stack


def careful_parsers():
    return mock.patch.object(jsonl, "_parse_with_msgspec", lambda raw: None)


async def outcomes(dataset, **opening):
    """In a form in which NaNs are equal."""
    return list(map(repr, with_error_types(await drain(dataset, ap.DataError, **opening))))


async def check_a_restore(dataset, expected, dice):
    failed = repr(ap.DataError)
    # A state that is saved just after an error stands before it.
    if places := [at + 1 for at, outcome in enumerate(expected) if outcome != failed]:
        place = dice.choice(places)
        async with dataset.open() as iterator:
            for _ in range(place):
                with contextlib.suppress(ap.DataError):
                    await anext(iterator)
            state = iterator.save()
        assert await outcomes(dataset, state=state) == expected[place:], "a restore differs"


async def stream_case(folder, samples, dice):
    kind = dice.choice([*STREAMED, "table", "table", "table"])
    read, data = table(dice) if kind == "table" else samples[kind][:2]
    options = {name: dice.choice(values) for name, values in OPTIONS.get(kind, {}).items() if dice.random() < 0.5}
    if dice.random() < 0.2:
        options["max_record_bytes"] = dice.choice([10, 50])
    pack = dice.choice([bytes] * 4 + [COMPRESS["gzip"], *COMPRESS.values()])
    cut = dice.choice([0, dice.randrange(len(data))])
    if pack is not bytes and dice.random() < 0.4:
        spoilt = spoil_bytes(pack(data[:cut]) + pack(data[cut:]), dice)
    else:
        data = lying_tar(dice) if kind == "tar" and dice.random() < 0.5 else spoil_bytes(data, dice)
        spoilt = pack(data[:cut]) + pack(data[cut:])
    path = folder / "sample"
    path.write_bytes(spoilt)
    with careful_parsers():
        expected = await outcomes(read(path, **options))
    try:
        with fast_parsers():
            assert await outcomes(read(path, **options)) == expected, "the fast parsers differ"
            await check_a_restore(read(path, **options), expected, dice)
            if kind not in ("csv", "table"):
                indexed = read(path, index=folder / "index", **options)
                assert await outcomes(indexed) == expected, "the index differs"
                assert sorted(await outcomes(indexed.block_shuffle(seed=0))) == sorted(expected), "the blocks differ"
                await check_a_restore(indexed, expected, dice)
    except Exception as error:
        error.add_note(f"in {kind}, with {options}")
        raise
    return expected


async def parquet_case(folder, rows, dice):
    """The footer has no checksum, so damage there may give any rows. The pages have one."""
    sound = parquet(rows, row_group_size=7, write_page_checksum=True)
    footer = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
    spoils_footer = dice.random() < 0.4
    if spoils_footer:
        spoilt = sound[:footer] + spoil_bytes(sound[footer:], dice)
    else:
        spoilt = spoil_bytes(sound[:footer], dice)[:footer].ljust(footer, b"\0") + sound[footer:]
    for year, data in enumerate([spoilt, sound]):
        (folder / "table" / f"year={year}").mkdir(parents=True, exist_ok=True)
        (folder / "table" / f"year={year}" / "part").write_bytes(data)
    options = {"arrays": dice.random() < 0.5, "index": dice.choice([None, folder / "index"])}
    dataset = ap.read_parquet(folder / "table", columns=dice.choice([None, ["year", "ids", "n"]]), **options)
    found = await drain(dataset, ap.DataError)
    good = [row for row in found if not isinstance(row, Exception)]
    assert [row["n"] for row in good if row["year"] == 1] == list(range(len(rows))), "the sound file is not whole"
    if not spoils_footer:
        assert all(list(row["ids"]) == rows[row["n"]]["ids"] for row in good), "wrong data"
    await drain(dataset.shuffle(5, seed=0).batch(4), (ap.DataError, ValueError))
    return list(map(repr, with_error_types(found)))


@contextlib.asynccontextmanager
async def cases(folder):
    pyarrow.enable_signal_handlers(False)
    read_parquet_unbuffered()
    samples = {kind: sample(kind, 12) for kind in STREAMED}
    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    rows = [
        {
            "n": n,
            "ids": [n, -n],
            "x": n / 2 if n % 5 else None,
            "at": start + datetime.timedelta(n),
            "word": "ab"[n % 2],
        }
        for n in range(20)
    ]

    async def case(dice):
        shutil.rmtree(folder / "index", ignore_errors=True)
        found = await (parquet_case(folder, rows, dice) if dice.random() < 0.15 else stream_case(folder, samples, dice))
        return "refused" if repr(ap.DataError) in found else "read"

    yield case
