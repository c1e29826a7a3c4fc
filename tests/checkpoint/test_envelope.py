"""A state that cannot be used is refused with its cause."""

import random
import tracemalloc
import zlib

import msgpack
import pytest
import xxhash

import asyncpipe as ap
from asyncpipe._checkpoint.envelope import VERSION, seal, unseal
from asyncpipe._codec import codec

DATASET = ap.range(30).shuffle(4, seed=0).batch(2, collate=list)


@pytest.fixture(scope="module")
def state():
    with DATASET.open() as iterator:
        next(iterator)
        return iterator.save()


def enveloped(body, version=1):
    return msgpack.packb(["asyncpipe", version, xxhash.xxh3_64_intdigest(body, version), body])


def refusal(state, dataset=DATASET):
    with pytest.raises(ap.CheckpointError) as caught, dataset.open(state=state) as iterator:
        list(iterator)
    return str(caught.value)


def test_the_envelope_is_what_the_manual_says(state):
    assert enveloped(zlib.compress(codec.encode(unseal(state)))) == state


def test_every_cut_is_named(state):
    for length in range(len(state)):
        assert "truncated" in refusal(state[:length])


def test_every_flipped_bit_is_damage_and_never_taken_for_a_newer_version(state):
    for at in range(len(state)):
        for bit in range(8):
            assert "damaged" in refusal(state[:at] + bytes([state[at] ^ 1 << bit]) + state[at + 1 :])


def test_bytes_after_its_end_are_named(state):
    assert "other bytes follow" in refusal(state + b"\n")


@pytest.mark.parametrize("body", [b"", b"not deflated"])
def test_a_newer_state_is_named_whatever_it_holds(body):
    message = refusal(enveloped(body, VERSION + 1))
    assert "newer" in message and f"version {VERSION + 1}" in message and "upgrade" in message


@pytest.mark.parametrize("other", [b"text", b"\x80\x04K\x01.", b'{"step": 3}', msgpack.packb(["other", 1, 0, b""])])
def test_other_bytes_are_not_a_state(other):
    assert "not what an asyncpipe iterator's save() returned" in refusal(other)


@pytest.mark.parametrize("fields", [["1", 0, b""], [0, 0, b""], [1, None, b""], [1, 0, "text"], [1, 0, [[]] * 9]])
def test_a_header_of_other_types_is_damage(fields):
    assert "header cannot be read" in refusal(msgpack.packb(["asyncpipe", *fields]))


def test_a_body_that_is_unsound_under_a_good_checksum_is_damage(state):
    plain = codec.encode(unseal(state))
    for body in b"", plain, zlib.compress(plain)[:-2], zlib.compress(plain) + b"x", zlib.compress(plain[:-1]):
        assert "damaged" in refusal(enveloped(body))


@pytest.mark.parametrize("contents", [None, [], {"step": 3}, [[], 0, 0, [], False, None], [0] * 6])
def test_other_contents_are_damage(contents):
    assert "not what save() writes" in refusal(seal(contents))


@pytest.mark.parametrize(("field", "value"), [(1, -1), (2, "seed"), (3, [1]), (3, {}), (4, "no")])
def test_a_field_of_another_shape_is_damage(state, field, value):
    contents = unseal(state)
    contents[field] = value
    assert "not what save() writes" in refusal(seal(contents))


def test_a_mark_of_another_shape_names_its_stage():
    dataset = ap.range(3).repeat(2).batch(2)
    with dataset.open() as iterator:
        contents = unseal(iterator.save())
    repeats = contents[5][2][1][2]
    repeats[1] = "the round"
    assert "repeat" in refusal(seal(contents), dataset)


def test_a_small_state_cannot_inflate_to_a_huge_one():
    deflater = zlib.compressobj(1)
    bomb = enveloped(b"".join([*(deflater.compress(bytes(1 << 20)) for _ in range(64)), deflater.flush()]))
    tracemalloc.start()
    try:
        assert "inflates to more than" in refusal(bomb)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_header_cannot_promise_more_than_there_is():
    assert "truncated" in refusal(b"\x94\xa9asyncpipe\x01\x00\xc6\xff\xff\xff\xff")


@pytest.mark.parametrize("size", [(1 << 20) - 6, (1 << 20) - 5, 3 << 20])
def test_whatever_is_sealed_opens_however_well_it_deflates(size):
    for contents in bytes(size), random.Random(0).randbytes(size):
        assert unseal(seal(contents)) == contents


def test_a_limit_is_kept_to_the_byte(state):
    size = len(codec.encode(unseal(state)))
    assert unseal(state, size) == unseal(state)
    with pytest.raises(ap.CheckpointError, match=f"more than {size - 1} bytes"):
        unseal(state, size - 1)
