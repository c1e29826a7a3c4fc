"""The frozen caches: files damaged, lost or misnamed, and parts changed and then given good checksums."""

import contextlib
import io
import json
import shutil
import struct

import asyncpipe as ap
from asyncpipe._codec import codec, frames
from asyncpipe._ops.cache.segments import Segment, _seed
from tests.formats.cases import CACHES, HERE, Site, recorded
from tests.fuzz.mutations import drain, split, spoil_bytes, spoil_value


def spoil_document(document, dice):
    value, alien = spoil_value(codec.decode(document), dice)
    return codec.encode(value), alien


def reframe(path, dice):
    """Says whether the elements must still be right."""
    data, segment = path.read_bytes(), Segment.named(path.name)
    if segment is None:
        document, _ = spoil_document(frames.read(io.BytesIO(data), len(data))[0], dice)
        path.write_bytes(b"".join(frames.pack([document] * dice.choice([1, 1, 1, 0, 2]))))
        return True
    (offset,) = struct.unpack("<Q", data[-8:])
    table, note = frames.read(io.BytesIO(data[offset:]), len(data), _seed(segment.name, offset))
    way, right = dice.randrange(5), True
    if way == 0:
        table, _ = spoil_document(table, dice)
    elif way < 3:
        note, right = spoil_document(note, dice)
    else:  # one of the marks in the note
        fields = codec.decode(note)
        holder, key = dice.choice([(fields, 5), (fields[4], 0)])
        holder[key], right = spoil_document(holder[key], dice)
        note = codec.encode(fields)
    path.write_bytes(b"".join([data[:offset], *frames.pack([table, note], _seed(segment.name, offset)), data[-8:]]))
    return right


def spoil(path, others, dice):
    way = dice.randrange(10)
    if way < 5:
        return reframe(path, dice)
    if way < 7:
        path.write_bytes(spoil_bytes(path.read_bytes(), dice))
    elif way == 7:
        path.write_bytes(dice.choice(others).read_bytes())
    elif way == 8 and (segment := Segment.named(path.name)):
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
        expected, refusals = json.loads(sample.with_suffix(".json").read_bytes()), 0
        for _ in range(len(paths)):
            good, refused = split(await drain(CACHES[sample.name].build(site), (ap.DataError, ap.CheckpointError)))
            refusals += refused
            if not refused:
                break
        assert not refused, "the cache is not repaired by further passes"
        if must_be_right:  # a shuffle with no seed takes another order if its first segment is gone
            assert sorted(map(repr, recorded(CACHES[sample.name], good))) == sorted(map(repr, expected)), "wrong data"
        return "refused" if refusals else "read"

    yield case
