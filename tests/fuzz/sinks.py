"""Odd elements for every sink. Each is a recorded failure, or is read back as it was, with the index and without."""

import contextlib
import json
import shutil

import asyncpipe as ap
from tests.fuzz.mutations import spoil_bytes, spoil_value
from tests.sinks.support import ELEMENTS, lines_in, write
from tests.support.sample_files import COMPRESS

# Some are line ends to other programs, or begin like a byte-order mark, a compressed file or a tar's metadata.
KEYS = [
    "a\0",
    "",
    " ",
    "\n",
    "a\r",
    "\ufeffa",
    "\ud800",
    "a.b",
    "a/",
    "/a",
    "./a",
    "../a",
    "__a__/b",
    ".a",
    "A",
    "a" * 300,
]
TEXTS = [*KEYS, "\0", "\x85", "x^", "__key__"]
BYTES = [b"", b"\xff", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xff\xfea", b"\0" * 1024]


def odd(element, dice):
    way = dice.randrange(4)
    if way == 0:
        return spoil_value(element, dice)[0]
    if isinstance(element, dict):
        key = dice.choice(list(element))
        return {**element, key: odd(element[key], dice)} if way > 1 else {**element, dice.choice(KEYS): element[key]}
    if isinstance(element, bytes):
        return dice.choice([*BYTES, spoil_bytes(element, dice)])
    return dice.choice(TEXTS) + dice.choice(["", "", *TEXTS])


def same(kind, read, written):
    """Whether it has come back, in the form that the format gives to what it takes."""
    if isinstance(written, dict) and isinstance(read, dict):  # Parquet fills missing fields with nulls.
        keys = {*read, *written} if kind == "parquet" else written
        return (kind == "parquet" or len(read) == len(written)) and all(
            same(kind, read.get(key), written.get(key)) for key in keys
        )
    if isinstance(written, list) and isinstance(read, list):
        return len(read) == len(written) and all(map(same, [kind] * len(read), read, written))
    if isinstance(written, bytes) and isinstance(read, str):
        return kind == "jsonl" or read.encode() == written  # JSON has it in base64.
    if isinstance(written, str) and isinstance(read, bytes):
        return read == written.encode()
    return read == written


@contextlib.asynccontextmanager
async def cases(folder):
    async def case(dice):
        kind = dice.choice(list(ELEMENTS))
        elements = [ELEMENTS[kind](n) for n in range(1, dice.choice([2, 4, 9]))]
        at = dice.choice([0, dice.randrange(len(elements))])
        elements[at] = odd(elements[at], dice)
        shutil.rmtree(folder / "job", ignore_errors=True)
        out, failed = folder / "job" / "out", folder / "job" / "failed"
        compression = None if kind == "parquet" else dice.choice([None] * 3 + list(COMPRESS))
        options = {"compression": compression, "max_file_bytes": dice.choice([1, 100, 1 << 20]), "failures": failed}
        try:
            summary = await write(ap.from_items(elements), kind, out, **options)
            lost = {line["position"] for line in lines_in(failed)}
            kept = [element for position, element in enumerate(elements) if position not in lost]
            assert (summary.elements, summary.failures) == (len(kept), len(lost)), summary
            for index in (None, True) if kept else ():
                found = await getattr(ap, f"read_{kind}")(out / "part-*", index=index).to_list()
                assert same(kind, found, kept), f"wrong data with index={index}"
        except Exception as error:
            error.add_note(f"in {kind}, {compression}, for {json.dumps(elements[at], default=repr):.200} at {at}")
            raise
        return "refused" if lost else "read"

    yield case
