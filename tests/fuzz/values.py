"""Documents of the codec, and Examples. Neither has a checksum of its own, so any value will do."""

import contextlib

import msgpack

import asyncpipe as ap
from asyncpipe import tfrecord
from asyncpipe._codec import codec
from tests.formats.cases import EVERY_TYPE, HERE
from tests.fuzz.mutations import clear, spoil_bytes, spoil_value


def parse_twice(example):
    return tfrecord.parse_examples([example, example])


@contextlib.asynccontextmanager
async def cases(folder):
    documents = [codec.encode(value) for value in EVERY_TYPE]
    records = HERE.parent / "file_formats" / "records"
    examples = await ap.read_tfrecord([records / "examples.tfrecord", records / "sequence_examples.tfrecord"]).to_list()

    async def case(dice):
        parsers = [tfrecord.parse_example, tfrecord.parse_sequence_example, parse_twice]
        parse = dice.choice([codec.decode, codec.decode, *parsers])
        data = dice.choice(documents if parse is codec.decode else examples)
        if parse is codec.decode and dice.random() < 0.6:
            raw = msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")
            data = msgpack.packb(spoil_value(raw, dice)[0], default=lambda _: 2**64 - 1, unicode_errors="surrogatepass")
        else:
            data = spoil_bytes(data, dice)
        try:
            parse(data)
        except ap.DataError as error:
            clear(error)
            return "refused"
        return "read"

    yield case
