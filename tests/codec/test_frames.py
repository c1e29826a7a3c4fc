import io
import struct

import pytest
import xxhash

from asyncpipe._codec import frames

PARTS = [b"head", b"", bytes(range(40))]
FRAME = b"".join(frames.pack(PARTS, seed=7))


class ShortReads(io.BytesIO):
    def readinto(self, buffer):
        return super().readinto(buffer[:3])


def test_frames_are_read_one_after_another_from_short_reads():
    file = ShortReads(FRAME + b"".join(frames.pack([])))
    parts = frames.read(file, len(FRAME), seed=7)
    assert [bytes(part) for part in parts] == PARTS
    assert not any(part.readonly for part in parts)
    assert file.tell() == frames.size(PARTS)
    assert frames.read(file, 100) == []


def test_every_flipped_bit_is_noticed():
    for bit in range(8 * len(FRAME)):
        damaged = bytearray(FRAME)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(frames.FrameError, match="checksum|no frame"):
            frames.read(io.BytesIO(damaged), 2**62, seed=7)


def test_every_cut_is_noticed():
    for end in range(len(FRAME)):
        with pytest.raises(frames.FrameError, match="cut short"):
            frames.read(io.BytesIO(FRAME[:end]), 1000, seed=7)


def test_a_frame_with_another_seed_is_refused():
    with pytest.raises(frames.FrameError, match="checksum"):
        frames.read(io.BytesIO(FRAME), 1000, seed=8)


@pytest.mark.parametrize("limit", [len(FRAME) - 1, frames.HEADER_BYTES])
def test_a_frame_over_the_limit_is_refused(limit):
    with pytest.raises(frames.FrameError, match="does not fit"):
        frames.read(io.BytesIO(FRAME), limit, seed=7)


def test_a_newer_frame_is_named():
    header = FRAME[:3] + b"\x02" + FRAME[4:24]
    with pytest.raises(frames.FrameError, match="version 2.*upgrade"):
        frames.read(io.BytesIO(header + struct.pack("<Q", xxhash.xxh3_64_intdigest(header))), 1000)


def test_splitting_in_place_gives_the_same_parts_and_finds_the_same_damage():
    assert frames.split(memoryview(FRAME + b"more"), seed=7) == frames.read(io.BytesIO(FRAME), 1000, seed=7)
    flipped = [FRAME[:at] + bytes([FRAME[at] ^ 16]) + FRAME[at + 1 :] for at in range(len(FRAME))]
    for damaged in flipped + [FRAME[:end] for end in range(len(FRAME))]:
        with pytest.raises(frames.FrameError):
            frames.split(memoryview(damaged), seed=7)
