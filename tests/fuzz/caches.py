"""The frozen caches: files damaged, lost or misnamed, and parts changed and then given good checksums."""

import contextlib
import io
import json
import shutil
import struct

import asyncpipe as ap
from asyncpipe._codec import codec, frames
from asyncpipe._ops.cache.segments import Segment, checksum_seed
from tests.formats.cases import CACHES, HERE, Site, recorded
from tests.fuzz.mutations import drain, split, spoil_bytes, spoil_value


def spoil_document(document, dice):
    value, alien = spoil_value(codec.decode(document), dice)
    return codec.encode(value), alien


def reframe(path, dice):
    """Change a part of a file, and give it good checksums. Says whether the elements must still be right."""
    data = path.read_bytes()
    segment = Segment.from_name(path.name)
    if segment is None:
        document, _ = spoil_document(frames.read(io.BytesIO(data), len(data))[0], dice)
        path.write_bytes(b"".join(frames.pack([document] * dice.choice([1, 1, 1, 0, 2]))))
        return True
    (offset,) = struct.unpack("<Q", data[-8:])
    table, metadata = frames.read(io.BytesIO(data[offset:]), len(data), checksum_seed(segment.name, offset))
    choice = dice.randrange(5)
    right = True
    if choice == 0:
        table, _ = spoil_document(table, dice)
    elif choice < 3:
        metadata, right = spoil_document(metadata, dice)
    else:  # Change the end mark or the first waypoint.
        fields = codec.decode(metadata)
        holder, key = dice.choice([(fields, 5), (fields[4], 0)])
        holder[key], right = spoil_document(holder[key], dice)
        metadata = codec.encode(fields)
    index = frames.pack([table, metadata], checksum_seed(segment.name, offset))
    path.write_bytes(b"".join([data[:offset], *index, data[-8:]]))
    return right


def spoil(path, others, dice):
    choice = dice.randrange(10)
    if choice < 5:
        return reframe(path, dice)
    if choice < 7:
        path.write_bytes(spoil_bytes(path.read_bytes(), dice))
    elif choice == 7:
        path.write_bytes(dice.choice(others).read_bytes())
    elif choice == 8 and (segment := Segment.from_name(path.name)):
        change = dice.choice([{"size": 0}, {"size": 10**19}, {"start": segment.start + 1}, {"parent": segment.id}])
        path.rename(path.with_name(segment._replace(**change).name))
    else:
        path.unlink()
    return True


@contextlib.asynccontextmanager
async def cases(folder):
    samples = sorted(path for path in HERE.glob("caches-v*/*") if path.is_dir())
    site = Site(folder, folder / "cache")

    async def case(dice):
        sample = dice.choice(samples)
        shutil.rmtree(site.cache, ignore_errors=True)
        paths = sorted(shutil.copytree(sample, site.cache).glob("*/*"))
        must_be_right = spoil(dice.choice(paths), paths, dice)
        expected = json.loads(sample.with_suffix(".json").read_bytes())
        refusals = 0
        for _ in range(len(paths)):
            good, refused = split(await drain(CACHES[sample.name].build(site), (ap.DataError, ap.CheckpointError)))
            refusals += refused
            if not refused:
                break
        assert not refused, "the cache is not repaired by further passes"
        if must_be_right:  # A shuffle with no seed takes another order if its first segment is gone.
            assert sorted(map(repr, recorded(CACHES[sample.name], good))) == sorted(map(repr, expected)), "wrong data"
        return "refused" if refusals else "read"

    yield case
