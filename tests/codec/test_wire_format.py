"""The names and the order that the wire's headers have, spelled out so that no change to a class can alter them."""

import msgpack

from asyncpipe._codec import wire

BASES = [["builtins", "ValueError"], ["builtins", "Exception"], ["builtins", "BaseException"]]
ERROR = {"classes": BASES, "text": "bad", "arguments": ["bad"]}


def test_a_data_header():
    elements = [
        "fine",
        wire.Failed(ValueError("bad"), location="map", uncertain=True, covers=3),
        wire.Failed(ValueError("bad"), cut="a.txt"),
    ]
    ticket = wire.Ticket(start=2, data=b"opaque", reason="why", decisive=True)
    parts = wire.encode(wire.Data(position=5, elements=elements, ticket=ticket, has_failures=True))
    groups = [
        [1, 1],
        {"error": ERROR, "place": "map", "uncertain": True, "covers": 3},
        {"error": ERROR, "place": "", "uncertain": False, "covers": 1, "cut": "a.txt"},
    ]
    header = {"kind": "data", "position": 5, "ticket": [2, b"opaque", "why", True], "groups": groups}
    assert parts == [msgpack.packb(header), msgpack.packb(["fine"])]
    assert repr(wire.decode(parts)) == repr(wire.Data(5, elements, ticket, has_failures=True))


def test_an_end_header():
    header = {"kind": "end", "position": 9, "error": ERROR}
    assert wire.encode(wire.End(position=9, error=ValueError("bad"))) == [msgpack.packb(header)]
