import collections
import dataclasses
import datetime as dt
import decimal
import enum
import pathlib
import random
import sys
import threading
import tracemalloc
import types
import typing
import uuid
import zoneinfo

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from asyncpipe._codec import records
from asyncpipe._codec.codec import DecodeError, EncodeError, decode, decode_parts, encode, encode_parts

Point = collections.namedtuple("Point", "x y")
CALLS = []


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    name: str
    payload: typing.Any = None


@dataclasses.dataclass
class Watched:
    size: int

    def __post_init__(self):
        CALLS.append("init")
        self.double = 2 * self.size

    def __setattr__(self, name, value):
        CALLS.append("setattr")
        super().__setattr__(name, value)


@dataclasses.dataclass
class Finalized:
    path: str

    def __del__(self):
        CALLS.append("del")


class Opaque:
    def __init__(self, inner=None):
        self.inner = inner


class Colour(enum.IntEnum):
    RED = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Zone(dt.tzinfo):
    def utcoffset(self, when):
        return dt.timedelta(0)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.dtype.type, got.shape) == (want.dtype, want.dtype.type, want.shape)
        assert repr(got.tolist()) == repr(want.tolist())
        assert isinstance(got, np.generic) or (got.flags.writeable and got.flags.aligned)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for a, b in zip(got, want, strict=True):
            assert_same(a, b)
    elif isinstance(want, set | frozenset):
        assert sorted(map(repr, got)) == sorted(map(repr, want))
    else:
        assert repr(got) == repr(want)


def tag(code):
    return msgpack.ExtType(code, b"")


PADDED = np.dtype([("a", "u1"), (("title", "b"), ">f8", (2,)), ("c", [("d", "U2"), ("e", "M8[D]")])], align=True)
VALUES = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, -(10**400), -0.0, float("nan"), 1 - 2j),
    *("", "é😀", "\ud800", "\ud83d\ude00", "\udcff", b"\0", bytearray(b"ab"), [(bytearray(b"x"), np.arange(3))]),
    *([], (), {}, set(), ((), [()]), {(1, (2,)): {None: 1, 2.5: 2, b"k": 3}}, {1, "a", (2,)}, frozenset({frozenset()})),
    *(dt.date.min, dt.time(1, 2, 3, 4, dt.UTC), dt.datetime.max, dt.timedelta.min, dt.timedelta(microseconds=-1)),
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"), fold=1),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=45), "NPT")),
    *(decimal.Decimal("1.10"), decimal.Decimal("-0"), decimal.Decimal("NaN"), decimal.Decimal("1" * 60)),
    *(pathlib.Path("a/b c"), pathlib.PurePosixPath("/\udcff"), pathlib.PureWindowsPath("C:/x")),
    *(np.float64(1.5), np.float16(2), np.bool_(True), np.longlong(3), np.longdouble(1) / 3, np.complex64(1j)),
    *(np.str_("a\0"), np.str_(""), np.bytes_(b"a\0"), np.bytes_(b""), np.void(b"ab"), np.ones(1, PADDED)[0]),
    *(np.datetime64("2020-01-01T10", "h"), np.datetime64("NaT", "s"), np.timedelta64(3, "25s")),
    *(np.array(3), np.zeros((0, 3)), np.arange(6, dtype=">i4").reshape(2, 3).T, np.ones(3, PADDED), np.zeros(2, [])),
    *(np.array(["a", "bcd"]), np.array([b"x"]), np.arange(3).astype("M8[ns]"), np.broadcast_to(1.0, (3000, 2))),
    *(np.arange(9000)[::-2], np.arange(4000).astype(">m8[s]"), np.frombuffer(bytes(20_000), np.uint8)),
    *(uuid.UUID(int=5), Colour.RED, Access.READ | Access.WRITE, Access(0), {Colour.RED: uuid.UUID(int=0)}),
    *(Point(1, (2, Point(3, 4))), Slotted("a", [Point(1, 2)]), Slotted("b", bytearray(b"x")), {Slotted("k"): 1}),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_was(value):
    assert_same(decode(encode(value)), value)
    assert_same(decode_parts([bytes(part) for part in encode_parts({"in": [value]})]), {"in": [value]})


keys = st.none() | st.integers() | st.text(st.characters()) | st.binary() | st.datetimes() | st.dates()
leaves = keys | st.floats() | st.decimals() | st.frozensets(keys) | st_numpy.arrays(st_numpy.nested_dtypes(), (2,))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.recursive(leaves, lambda of: st.lists(of) | st.tuples(of, of) | st.dictionaries(keys, of), max_leaves=8))
def test_nested_values_come_back(value):
    assert_same(decode(encode(value)), value)


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
def test_variable_width_strings():
    assert_same(decode(encode(value := np.array([["a", "long " * 9]], "T"))), value)
    assert_same(decode(encode(value := np.array(["a", None], np.dtypes.StringDType(na_object=None)))), value)


def test_a_mapped_array_comes_back_in_memory(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4))
    assert_same(decode(encode(np.load(tmp_path / "a.npy", mmap_mode="r"))), np.arange(4))


def test_plain_data_is_plain_msgpack():
    value = [{"id": 1, "score": 0.5, "name": b"x", "tags": ["a", None]}]
    assert encode(value) == msgpack.packb(value)


def test_large_arrays_are_not_copied_into_or_out_of_parts():
    array = np.arange(10_000)
    head, view = encode_parts([array, bytearray(1)])
    assert np.shares_memory(np.asarray(view), array)
    buffer = bytearray(view)
    assert np.shares_memory(decode_parts([head, buffer])[0], np.frombuffer(buffer, np.uint8))
    assert not np.shares_memory(decode_parts([head, view.toreadonly()])[0], array)
    for parts in [head], [head, buffer, buffer], [head, buffer[1:]]:
        with pytest.raises(DecodeError):
            decode_parts(parts)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (Opaque(), "Opaque"),
        (collections.OrderedDict(a=1), "OrderedDict"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, [("a", "O")]), "'O'"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (dt.datetime(2020, 1, 1, tzinfo=Zone()), "Zone"),
        (msgpack.ExtType(0, b""), "ExtType"),
        (msgpack.Timestamp(1), "Timestamp"),
    ],
)
def test_other_types_need_allow_pickle(value, name):
    element = {"ok": 1, "boxes": [0, Slotted("a", value)]}
    with pytest.raises(EncodeError, match=rf"{name}.* in field \['boxes'\]\[1\]\.payload.*allow_pickle"):
        encode(element)
    data = encode(element, allow_pickle=True)
    with pytest.raises(DecodeError, match="allow_pickle"):
        decode(data)
    assert type(decode(data, allow_pickle=True)["boxes"][1].payload) is type(value)


def test_an_enum_member_is_found_by_its_name_and_one_that_has_gone_is_named(monkeypatch):
    def define(members):
        module = types.ModuleType("stored_enums")
        module.Mood = enum.Enum("Mood", members, module=module.__name__)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return module.Mood

    data = encode(define(["GLAD", "SAD"]).SAD)
    renumbered = define(["SAD", "GLAD"])
    assert decode(data) is renumbered.SAD
    define(["GLAD"])
    with pytest.raises(DecodeError, match=r"Mood\.SAD, and that enum has no such member"):
        decode(data)
    with pytest.raises(DecodeError, match=r"absent_enums\.Mood, and that enum is not imported"):
        decode(data.replace(b"stored_enums", b"absent_enums"))
    local = enum.Enum("Local", ["ONE"])
    assert decode(encode(local.ONE)) is local.ONE


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(EncodeError, match=r"lock in field \['guard'\], even with allow_pickle"):
        encode({"guard": threading.Lock()}, allow_pickle=True)


def test_cycles_need_allow_pickle():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(EncodeError, match="contains itself"):
        encode(cycle)
    back = decode(encode(cycle, allow_pickle=True), allow_pickle=True)
    assert back[0] is back


def test_whatever_depth_encodes_also_decodes():
    value, refused = (), 0
    for depth in range(1100):
        value = (value,)
        if depth % 512 > 505 or depth % 512 < 3:
            try:
                decode(encode(value))
            except EncodeError:
                refused += 1
    assert refused


def test_a_record_is_rebuilt_without_running_its_code():
    data = encode(Watched(2))
    CALLS.clear()
    assert vars(decode(data)) == {"size": 2, "double": 4}
    assert CALLS == []


def test_a_class_defined_in_a_function_is_found():
    class Local(typing.NamedTuple):
        a: int

    data = encode(Local(1))
    assert type(decode(data)) is Local
    records._local_classes.clear()  # as in a process that only reads
    assert type(decode(data)) is Local


def test_data_cannot_import_or_choose_other_classes(monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = CALLS.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    CALLS.clear()
    for module, name, fields, message in [
        ("this", "Zen", "a", "not imported"),
        ("lazy", "Thing", "a", "not imported"),
        (__name__, "Opaque", "inner", "not what that name means"),
        (__name__, "Finalized", "path", "not what that name means"),
        (__name__, "Point", "y x", "not what that name means"),
    ]:
        with pytest.raises(DecodeError, match=message):
            decode(msgpack.packb([tag(6), module, name, fields, dict.fromkeys(fields.split())]))
    assert "this" not in sys.modules
    assert CALLS == []


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1",
        b"\x01\x02",
        b"\x91" * 5000 + b"\x00",
        b"\xdd\xff\xff\xff\xff",
        b"\xdd\x00\x01\x00\x00" * 900 + bytes(70_000),
        *map(
            msgpack.packb,
            [
                tag(0),
                [1, tag(0)],
                [tag(99)],
                [tag(18), 10**9],
                [tag(28), 10**9],
                [tag(3), "<f8", [10**9], b""],
                [tag(3), "<f8", [-1], bytes(8)],
                [tag(3), "|u1", ["a", 10**9], b""],
                [tag(3), "|O", [1], bytes(8)],
                [tag(3), {"fields": [["a", "O", 0]], "itemsize": 8, "aligned": False}, [1], bytes(8)],
                [tag(4), "|V2000000000", b""],
                [tag(21), "../../etc/hostname", 0, 0, 0, 0, 0],
            ],
        ),
    ],
    ids=lambda data: data[:12].hex(),
)
def test_bad_bytes_are_refused_without_a_big_allocation(data):
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_random_damage_gives_a_value_or_a_decode_error():
    rng = random.Random(0)
    samples = [data for data in map(encode, VALUES) if 3 < len(data) < 1000]
    refused = 0
    for _ in range(5000):
        data = bytearray(rng.choice(samples))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            decode(data)
        except DecodeError:
            refused += 1
    assert refused > 1000
