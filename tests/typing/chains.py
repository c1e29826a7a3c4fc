"""Checked by mypy and pyright, never run. A `type: ignore` that is not needed fails, so each marks a refusal."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeGuard, assert_type

import numpy as np
from anyio.abc import ObjectReceiveStream

import asyncpipe as ap


async def fetch(number: int) -> bytes:
    return bytes(number)


def jitter(number: int, rng: np.random.Generator) -> float:
    return number + rng.random()


def letters(number: int) -> Iterator[str]:
    yield str(number)


async def lines(number: int) -> AsyncIterator[str]:
    yield str(number)


async def lengths(elements: AsyncIterator[str]) -> AsyncIterator[int]:
    async for element in elements:
        yield len(element)


def running(total: int, number: int) -> tuple[int, str]:
    return total + number, str(total)


def join_runs(words: list[str]) -> str:
    return " ".join(words)


async def embed(words: list[str]) -> list[float]:
    return [0.0 for _ in words]


def tokenize(words: list[str]) -> dict[str, list[list[int]]]:
    return {"ids": [[len(word)] for word in words]}


def split(text: str) -> list[str]:
    return text.split()


def sources() -> None:
    assert_type(ap.range(3), ap.Dataset[int])
    assert_type(ap.count(), ap.Dataset[int])
    assert_type(ap.from_items(["a"]), ap.Dataset[str])
    assert_type(ap.from_iterable(lambda: letters(1)), ap.Dataset[str])
    assert_type(ap.from_iterable(lines(1)), ap.Dataset[str])
    assert_type(ap.list_files("*"), ap.Dataset[str])
    assert_type(ap.read_text("a"), ap.Dataset[str])
    assert_type(ap.read_text("a", encoding="bytes"), ap.Dataset[bytes])
    assert_type(ap.read_tfrecord("a"), ap.Dataset[bytes])
    assert_type(ap.read_csv("a"), ap.Dataset[dict[str, Any]])
    assert_type(ap.sample_from_datasets([ap.range(1), ap.count()]), ap.Dataset[int])


def operators(numbers: ap.Dataset[int], words: ap.Dataset[str]) -> None:
    assert_type(numbers.map(str), ap.Dataset[str])
    assert_type(numbers.map(fetch, ap.AUTOTUNE), ap.Dataset[bytes])
    assert_type(numbers.map(lambda number: number / 2), ap.Dataset[float])
    assert_type(numbers.random_map(jitter), ap.Dataset[float])
    assert_type(numbers.map_batches(lambda group: [str(number) for number in group], 8), ap.Dataset[str])
    assert_type(words.map_batches(embed, 8, ap.AUTOTUNE), ap.Dataset[float])
    assert_type(words.map_batches(tokenize, 8), ap.Dataset[dict[str, Any]])
    assert_type(words.map_batches(split, 8, collate=join_runs), ap.Dataset[str])
    assert_type(numbers.map_batches(lambda group: np.ones(len(group)), 8), ap.Dataset[Any])
    assert_type(numbers.map_batches(np.sqrt, 8, collate=None), ap.Dataset[Any])
    assert_type(numbers.scan(0, running), ap.Dataset[str])
    assert_type(numbers.flat_map(letters), ap.Dataset[str])
    assert_type(numbers.interleave(lines, 2), ap.Dataset[str])
    assert_type(words.interleave(ap.read_text, 2), ap.Dataset[str])
    assert_type(words.parallel_interleave(ap.read_tfrecord, 2), ap.Dataset[bytes])
    assert_type(words.pipe(lengths), ap.Dataset[int])
    assert_type(words.enumerate(), ap.Dataset[tuple[int, str]])
    assert_type(numbers.zip(words), ap.Dataset[tuple[int, str]])
    assert_type(numbers.concatenate(words), ap.Dataset[int | str])
    assert_type(words.window(2), ap.Dataset[list[str]])
    assert_type(words.batch(2, collate=join_runs), ap.Dataset[str])
    assert_type(words.split(1, 1), tuple[ap.Dataset[str], ...])
    assert_type(words.filter(bool).shuffle().shard(2, 0).take(1).repeat().cache().prefetch(), ap.Dataset[str])


async def reading(words: ap.Dataset[str]) -> None:
    assert_type(await words.to_list(), list[str])
    assert_type(next(iter(words)), str)
    async with words.open() as awaited:
        assert_type(awaited, ap.AsyncIterator[str])
        assert_type(await anext(awaited), str)
        assert_type(awaited.save(), bytes)
    with words.open() as plain:
        assert_type(plain, ap.Iterator[str])
        assert_type(plain.stats(), list[ap.StageStats])


class Lines:
    def write(self, elements: list[str]) -> None: ...

    async def commit(self, state: bytes | None) -> None: ...

    def restore(self) -> bytes | None: ...


async def rows(after: int | None) -> AsyncIterator[tuple[int, str]]:
    yield 1, "one"


async def jobs(numbers: ap.Dataset[int]) -> None:
    assert_type(ap.from_cursor(rows), ap.Dataset[str])
    assert_type(numbers.map(fetch, limits=[ap.RateLimit(5)], key=abs, fallback=lambda *_: b""), ap.Dataset[bytes])
    assert_type(await numbers.write_jsonl("folder"), ap.WriteSummary)
    await ap.from_cursor(rows).write(Lines())
    await numbers.write(Lines())  # type: ignore[arg-type]


def covariance(flags: ap.Dataset[bool]) -> ap.Dataset[int]:
    return flags


def mistakes(numbers: ap.Dataset[int], words: ap.Dataset[str]) -> ap.Dataset[str]:
    words.map(fetch)  # type: ignore[arg-type]
    numbers.map(str, executor="processes")  # type: ignore[call-overload]
    numbers.map_batches(embed, 8)  # type: ignore[arg-type]
    numbers.prefetch("auto")  # type: ignore[arg-type]
    return numbers  # type: ignore[return-value]


def is_text(value: str | None) -> TypeGuard[str]:
    return value is not None


class Digits:
    def process(self, number: int) -> Iterator[str]:
        yield from str(number)


class Fetched(ap.Operator[int, bytes]):
    async def process(self, number: int) -> list[bytes]:
        return [await fetch(number)]


class Streamed:
    def process(self, number: int) -> AsyncIterator[str]:
        return lines(number)


@contextlib.asynccontextmanager
async def connect() -> AsyncIterator[str]:
    yield "connection"


def labels(prefix: str) -> ap.Dataset[str]:
    return ap.range(3).map(lambda number: f"{prefix} {number}")


def lists_and_guards(maybe: ap.Dataset[str | None]) -> None:
    assert_type(ap.range(3).batch(2, collate=list), ap.Dataset[list[int]])
    assert_type(ap.range(3).batch(2, collate=list, timeout=1).unbatch(), ap.Dataset[int])
    assert_type(ap.range(3).batch(2).unbatch(), ap.Dataset[Any])
    assert_type(maybe.filter(is_text), ap.Dataset[str])
    assert_type(maybe.filter(lambda value: value is not None), ap.Dataset[str | None])
    assert_type(labels("a").batch_by_size(9, collate=list, timeout=1), ap.Dataset[list[str]])
    assert_type(labels("a").group_by_window(len, 2, timeout=1), ap.Dataset[list[str]])


async def inside_a_server(
    jobs: asyncio.Queue[int], texts: queue.Queue[str], stream: ObjectReceiveStream[bytes]
) -> None:
    assert_type(ap.from_queue(jobs, sentinel=None), ap.Dataset[int])
    assert_type(ap.from_queue(texts), ap.Dataset[str])
    assert_type(ap.from_queue(stream), ap.Dataset[bytes])
    assert_type(ap.merge(ap.from_queue(jobs), ap.range(3)), ap.Dataset[int])
    assert_type(ap.using(connect, labels), ap.Dataset[str])
    assert_type(ap.using(lambda: contextlib.nullcontext("name"), labels), ap.Dataset[str])
    assert_type(ap.range(3).transform(Digits), ap.Dataset[str])
    assert_type(ap.range(3).transform(Fetched), ap.Dataset[bytes])
    assert_type(ap.range(3).transform(Streamed), ap.Dataset[str])
    labels("a").transform(Digits)  # type: ignore[arg-type]
    async with ap.range(3).tee() as (left, _):
        assert_type(await anext(left), int)
    async with ap.Batcher(embed, 8) as embedding:
        assert_type(await embedding("word"), float)
        await embedding(3)  # type: ignore[arg-type]
    assert_type(await ap.Batcher(tokenize, 8)("word"), dict[Any, Any])
    await ap.Batcher(lambda words: [str(word) for word in words], 8)("word")  # A lambda needs no annotation.
