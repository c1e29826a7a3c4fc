"""The wire's headers, spelled out so that no change to a class can alter them, and what damage to them can do."""

import copy
import random

import msgpack
import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._codec import frames, wire

BASES = [["builtins", "ValueError"], ["builtins", "Exception"], ["builtins", "BaseException"]]
ERROR = {"classes": BASES, "text": "bad", "arguments": ["bad"]}


def test_a_data_header():
    elements = [
        "fine",
        wire.Failed(ValueError("bad"), location="map", uncertain=True, covers=3),
        wire.Failed(ValueError("bad"), truncation="a.txt"),
    ]
    token = wire.ResumeToken(start=2, data=b"opaque", reason="why", decisive=True)
    parts = wire.encode(wire.Data(position=5, elements=elements, resume_token=token, has_failures=True))
    groups = [
        [1, 1],
        {"error": ERROR, "place": "map", "uncertain": True, "covers": 3},
        {"error": ERROR, "place": "", "uncertain": False, "covers": 1, "cut": "a.txt"},
    ]
    header = {"kind": "data", "position": 5, "ticket": [2, b"opaque", "why", True], "groups": groups}
    assert parts == [msgpack.packb(header), msgpack.packb(["fine"])]
    assert repr(wire.decode(parts)) == repr(wire.Data(5, elements, token, has_failures=True))


def test_an_end_header():
    header = {"kind": "end", "position": 9, "error": ERROR}
    assert wire.encode(wire.End(position=9, error=ValueError("bad"))) == [msgpack.packb(header)]


def test_any_header_gives_a_message_or_a_frame_error():
    dice = random.Random(0)
    elements = [1, wire.Failed(OSError(2, "gone", "file"), "here"), np.zeros(3000)]
    samples = [
        wire.encode(wire.Data(3, elements, wire.ResumeToken(0, b"t"), True)),
        wire.encode(wire.End(3, KeyError(1))),
    ]
    odd = [None, -1, 0, 2, 1 << 63, 1.5, "x", b"x", [], [[]], [1, 1], {}, {"error": {}}, True, ["os", "system"]]
    refused = 0
    for _ in range(3000):
        header, *parts = dice.choice(samples)
        holder = top = msgpack.unpackb(header)
        while True:
            key = dice.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], (list, dict))) or dice.random() < 0.3:
                break
            holder = holder[key]
        holder[key] = copy.deepcopy(dice.choice(odd))
        try:
            message = wire.decode([msgpack.packb(top), *parts[: dice.choice([9, 9, 9, 1])]])
        except frames.FrameError:
            refused += 1
        else:
            assert type(message.position) is int
    assert 1000 < refused < 3000


class Eager(Exception):
    def __init__(self, *arguments):
        raise AssertionError("a constructor ran")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (["builtins", "SystemExit"], ap.PipelineError),
        (["builtins", "KeyboardInterrupt"], ap.PipelineError),
        (["os", "system"], ap.PipelineError),
        (["subprocess", "Popen"], ap.PipelineError),
        (["not_imported", "Error"], ap.PipelineError),
        ([__name__, "Eager"], Eager),
    ],
)
def test_an_error_on_the_wire_runs_no_code(name, kind):
    assert type(wire.decode_error({"classes": [name], "text": "true", "arguments": ["true"]})) is kind
