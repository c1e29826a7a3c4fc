"""Elements of many shapes. Each function makes one that alone holds about `MB` bytes."""

import array
import collections
import dataclasses
import functools
import io
import random
import types

import numpy as np
import pytest

MB = 1 << 20
library = pytest.importorskip


def data():
    return np.empty(MB, np.uint8)


class Box:
    def __init__(self, content):
        self.content = content


class Slots:
    __slots__ = ("__hidden", "unset")

    def __init__(self, content):
        self.__hidden = content


class MoreSlots(Slots):
    __slots__ = ("label",)


class Tokens(list):
    pass


@dataclasses.dataclass(slots=True, frozen=True)
class Record:
    content: object


def nest(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), data())


def among(count, position):
    return [data() if index == position else index % 100 for index in range(count)]


def cycle():
    ring = [Box(None), Box(data()), Box(None)]
    for index, box in enumerate(ring):
        box.next, box.previous = ring[(index + 1) % 3], ring[index - 1]
    return Box(ring[0])


def list_in_itself():
    members = [data()]
    members += [members, members]
    return members


def with_attribute():
    tokens = Tokens([1, 2])
    tokens.audio = data()
    return tokens


def crop():
    start = random.randrange(100)
    return data().reshape(1024, -1)[start : start + 4, :4]


def arrow_array():
    return library("pyarrow").array(data())


SHAPES = {
    "between scalars": lambda: [0, data(), 1],
    "first of a long list": lambda: among(3000, 0),
    "inside a long list": lambda: among(3000, 1234),
    "inside a long tuple": lambda: tuple(among(3000, 77)),
    "inside a deque": lambda: collections.deque(among(3000, 2000)),
    "inside a wide dict": lambda: {f"k{index}": value for index, value in enumerate(among(1000, 617))},
    "in a set": lambda: {*range(100), bytes(MB)},
    "many small parts": lambda: [bytes(MB // 512) for _ in range(512)],
    "deep lists": lambda: nest(lambda inner: [0, inner], 200),
    "deep dicts": lambda: nest(lambda inner: {"inner": inner}, 30),
    "deep objects": lambda: nest(Box, 30),
    "dataclasses": lambda: nest(Record, 10),
    "slots": lambda: MoreSlots(data()),
    "a namespace": lambda: types.SimpleNamespace(a=types.MappingProxyType({"b": data()})),
    "a user's dict": lambda: collections.UserDict(a=collections.OrderedDict(b=data())),
    "a list's attribute": with_attribute,
    "a closure": lambda: (lambda content: lambda: content)(data()),
    "a partial": lambda: functools.partial(len, data()),
    "a cycle": cycle,
    "a list in itself": list_in_itself,
    "an array of objects": lambda: np.array([None, bytes(MB)], object),
    "a crop": crop,
    "two crops": lambda: (lambda whole: {"first": whole[:9], "last": [whole[-9:]]})(data()),
    "an array over bytes": lambda: np.frombuffer(bytes(MB), np.uint8)[:9],
    "a memory view": lambda: memoryview(bytearray(MB))[:9],
    "a file in memory": lambda: io.BytesIO(bytes(MB)),
    "a standard array": lambda: array.array("b", bytes(MB)),
    "wide characters": lambda: chr(0x1F600) * (MB // 4),
    "an image": lambda: library("PIL.Image").new("F", (512, 512)),
    "a tensor": lambda: Box([library("torch").empty(MB // 4)]),
    "a tensor's crop": lambda: library("torch").empty(MB // 4)[5:9],
    "a data frame": lambda: library("pandas").DataFrame({"a": data()}),
    "a data frame's head": lambda: library("pandas").DataFrame({"a": data()}).iloc[:9],
    "a series of objects": lambda: library("pandas").Series([bytes(MB // 2), bytes(MB // 2)]),
    "an Arrow table": lambda: library("pyarrow").table({"a": arrow_array()}),
}
