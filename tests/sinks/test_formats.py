"""What is written reads back equal, with our readers and with others, and what could not is refused."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import json
import math
import tarfile
import uuid
import zlib

import numpy as np
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncpipe as ap
from asyncpipe._index import scan
from tests.sinks.support import DECOMPRESS, ELEMENTS, FORMATS, lines_in, read_elsewhere, shown, write

pytestmark = pytest.mark.usefixtures("user_cache")

CASES = [(kind, name) for kind in FORMATS if kind != "parquet" for name in DECOMPRESS]
CASES += [("parquet", name) for name in (None, "snappy", "zstd", "gzip", "brotli", "lz4")]


class Colour(enum.Enum):
    RED = "red"


class Answer(pydantic.BaseModel):
    id: uuid.UUID
    colour: Colour


@dataclasses.dataclass
class Box:
    size: np.ndarray


def reader(kind):
    return getattr(ap, f"read_{kind}")


@pytest.mark.parametrize(("kind", "compression"), CASES)
async def test_local_files_read_back_equal_and_need_no_scan(kind, compression, tmp_path, monkeypatch):
    elements = list(map(ELEMENTS[kind], range(400)))
    limit = 200_000 if kind == "tar" else 3000
    summary = await write(ap.from_items(elements), kind, tmp_path, compression=compression, max_file_bytes=limit)
    files = shown(tmp_path)
    assert summary == ap.WriteSummary(400, 0, len(files), sum(path.stat().st_size for path in files))
    assert len(files) > 2
    assert [path.name.partition(".")[0] for path in files] == [f"part-{n:05}" for n in range(len(files))]
    assert kind == "parquet" or max(path.stat().st_size for path in files) <= limit
    assert await reader(kind)(tmp_path / "*").to_list() == elements
    assert [x for path in files for x in read_elsewhere(kind, path.read_bytes(), compression)] == elements
    with reader(kind)(files, index=tmp_path / ".scanned").skip(390).open() as scanned:
        state = scanned.save() if next(scanned) == elements[390] else None
    monkeypatch.setattr(scan.FileScan, "run", None)
    assert list(reader(kind)(tmp_path / "*", index=True).skip(390).open(state=state)) == elements[391:]


@pytest.mark.keeps_resources
@pytest.mark.parametrize("kind", FORMATS)
async def test_files_on_s3_read_back_equal_and_need_no_scan(kind, bucket, remote, monkeypatch):
    put, options = bucket
    elements = list(map(ELEMENTS[kind], range(200)))
    limit, folder = 200_000 if kind == "tar" else 2000 * (5 if kind == "jsonl" else 1), f"s3://data/[a] {kind}"
    summary = await write(ap.from_items(elements), kind, folder, max_file_bytes=limit, storage_options=options)
    pages = put.client.get_paginator("list_objects_v2").paginate(Bucket="data", Prefix=f"[a] {kind}/")
    keys = [item["Key"] for page in pages for item in page["Contents"]]
    files = [key for key in keys if "/." not in key]
    assert summary.files == len(files) > 1
    assert [key for key in keys if ".asyncpipe-jobs" in key] == [f"[a] {kind}/.asyncpipe-jobs/part/record"]
    contents = [put.client.get_object(Bucket="data", Key=key)["Body"].read() for key in files]
    assert [x for data in contents for x in read_elsewhere(kind, data)] == elements
    monkeypatch.setattr(scan.FileScan, "run", None)
    for index in None, True:
        assert await reader(kind)(f"{folder}/part-*", storage_options=options, index=index).to_list() == elements
    assert await write(ap.from_items(elements), kind, folder, storage_options=options) == summary


async def test_a_large_file_is_compressed_in_members_that_begin_with_a_line(tmp_path):
    await ap.range(6000).map(lambda n: f"{n:1000}").write_text(tmp_path, compression="gzip")
    data, members = (tmp_path / "part-00000.txt.gz").read_bytes(), []
    while data:
        member = zlib.decompressobj(31)
        members.append(member.decompress(data))
        data = member.unused_data
    assert 4 <= len(members) <= 6
    assert all(len(member) % 1001 == 0 for member in members)


@pytest.mark.parametrize(("kind", "compression"), [("tar", "gzip"), ("tfrecord", "zlib")])
async def test_a_file_whose_other_readers_stop_after_one_member_has_only_one(kind, compression, tmp_path):
    elements = [bytes(300_000) if kind == "tfrecord" else {"__key__": f"{n}", "x": bytes(300_000)} for n in range(9)]
    await write(ap.from_items(elements), kind, tmp_path, compression=compression)
    (path,) = shown(tmp_path)
    assert read_elsewhere(kind, path.read_bytes(), compression) == elements


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(JSON_VALUES, max_size=20))
def test_any_json_values_read_back_equal(tmp_path, values):
    asyncio.run(ap.from_items(values).write_jsonl(tmp_path, overwrite=True))
    assert json.dumps(lines_in(tmp_path)) == json.dumps(values)


async def test_json_takes_the_values_that_have_a_json_form(tmp_path):
    key = uuid.UUID(int=7)
    values = {
        "array": (np.eye(2, dtype=np.float32), [[1, 0], [0, 1]]),
        "scalar": (np.int8(3), 3),
        "bytes": (b"hi", "aGk="),
        "time": (datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), "2020-01-02T00:00:00+00:00"),
        "decimal": (decimal.Decimal("1.10"), "1.10"),
        "uuid": (key, str(key)),
        "enum": (Colour.RED, "red"),
        "model": (Answer(id=key, colour=Colour.RED), {"id": str(key), "colour": "red"}),
        "dataclass": (Box(np.arange(2)), {"size": [0, 1]}),
        "keys": ({key: 1, Colour.RED: 2, 3: 3}, {str(key): 1, "red": 2, "3": 3}),
        "surrogate": ("a\ud800", "a\ud800"),
        "long": (2**80, 2**80),
    }
    await ap.from_items([{name: value} for name, (value, _) in values.items()]).write_jsonl(tmp_path)
    assert lines_in(tmp_path) == [{name: expected} for name, (_, expected) in values.items()]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


CYCLE = []
CYCLE += [CYCLE, CYCLE]
REFUSED = [
    ("jsonl", {"a": [1, {"b": math.nan}]}, 'field "a.1.b" is nan'),
    ("jsonl", {"a": None, "b": -math.inf}, 'field "b" is -inf'),
    ("jsonl", {"a": np.array([1, np.nan])}, 'field "a.1" is nan'),
    ("jsonl", {"a": {"b": object()}}, 'field "a.b" is a value of type object'),
    ("jsonl", {"a": {(1, 2): 3}}, 'field "a" has the key \\(1, 2\\)'),
    ("jsonl", {"a": datetime.timedelta(1)}, 'field "a" is a value of type timedelta'),
    ("jsonl", {"a": np.timedelta64(1, "ns")}, 'field "a" is a value of type timedelta'),
    ("jsonl", {"a": np.ones(1, [("b", "m8[ns]")])}, 'field "a.0.0" is a value of type timedelta'),
    ("jsonl", nested(600), "nested"),
    ("jsonl", CYCLE, "contains itself"),
    *[("text", line, "line end") for line in ("a\nb", "a\r", "\n", b"a\nb")],
    ("text", "\ufeffa", "byte-order mark"),
    ("text", b"\xff\xfea", "byte-order mark"),
    ("text", "a\ud800", "UTF-8 cannot hold"),
    ("text", 7, "type int"),
    ("tfrecord", {"a": 1}, "encode_example"),
    ("tfrecord", "text", "type str"),
    *[
        ("tar", {"__key__": key, "txt": b""}, 'field "__key__"')
        for key in ("../a", "a/../../b", "/etc/a", "a//b", "a/", "", "a.b", ".", "__a__/b", "a\0", "a\\b", "C:a", 7)
    ],
    *[
        ("tar", {"__key__": "a", field: b""}, f'field "{field}"')
        for field in ("JPG", "x/../../y", "", "__own__", 3, "x/y.z")
    ],
    ("tar", {"__key__": "a", "cls": 3}, 'field "cls" is a value of type int'),
    ("tar", {"__key__": "a"}, "no field but"),
    ("tar", {"txt": b""}, "must be a str"),
    ("tar", ELEMENTS["tar"](69), "would merge"),
    ("tar", b"", "must be a dict"),
]


@pytest.mark.parametrize(("kind", "bad", "problem"), REFUSED, ids=lambda value: repr(value)[:30] if value else "")
async def test_a_value_that_the_format_cannot_hold_is_named_and_the_job_goes_on(kind, bad, problem, tmp_path):
    good = list(map(ELEMENTS[kind], range(100)))
    calls = []

    def job(seventieth, folder, **options):
        make = lambda n: calls.append(n) or (seventieth if n == 70 else good[n])  # noqa: E731
        return write(ap.range(100).map(make), kind, tmp_path / folder, **options)

    with pytest.raises(ap.DataError, match=f"write_{kind}: element 70 cannot be written: .*{problem}"):
        await job(bad, "mended")
    assert shown(tmp_path / "mended") == []
    calls.clear()
    await job(good[70], "mended")
    assert (await reader(kind)(tmp_path / "mended/*").to_list(), calls) == (good, list(range(70, 100)))

    summary = await job(bad, "rest", failures=tmp_path / "failed")
    assert await reader(kind)(tmp_path / "rest/*").to_list() == good[:70] + good[71:]
    (failure,) = lines_in(tmp_path / "failed")
    assert (summary.failures, failure["error"], failure["stage"], failure["position"]) == (
        1,
        "DataError",
        f"write_{kind}",
        70,
    )


async def test_keys_of_a_tar_stay_names_inside_it(tmp_path):
    keys = ["./a", "a b/ü", "v1.2/c", "x" * 300, "-rf", "a\nb"]
    await ap.from_items([{"__key__": key, "txt": "é"} for key in keys]).write_tar(tmp_path / "out")
    with tarfile.open(tmp_path / "out/part-00000.tar") as archive:
        assert [(member.name, member.isfile()) for member in archive] == [(f"{key}.txt", True) for key in keys]
    assert await ap.read_tar(tmp_path / "out/*").to_list() == [{"__key__": key, "txt": "é".encode()} for key in keys]


async def test_lines_may_be_bytes(tmp_path):
    await ap.from_items([b"\xff", "é", b""]).write_text(tmp_path)
    assert await ap.read_text(tmp_path / "*", encoding="bytes").to_list() == [b"\xff", "é".encode(), b""]


async def test_a_sample_from_webdataset_is_written_without_its_origin(tmp_path):
    await ap.from_items([{"__key__": "a", "__url__": "old.tar", "txt": b"x"}]).write_tar(tmp_path)
    assert await ap.read_tar(tmp_path / "*.tar").to_list() == [{"__key__": "a", "txt": b"x"}]


async def test_a_masked_time_is_null_in_json(tmp_path):
    days = np.ma.array(np.array(["2024-01-01", "2024-01-02"], "M8[D]"), mask=[False, True])
    await ap.from_items([days]).write_jsonl(tmp_path)
    assert list(ap.read_jsonl(tmp_path / "*.jsonl")) == [["2024-01-01", None]]
