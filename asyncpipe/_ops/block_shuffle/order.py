"""The order of `block_shuffle`. Saved states and seeded runs rely on every number here, so none can ever change.

It is integer arithmetic on the spans of the index, whose weights stand in for bytes. Finding the record at a position
needs no earlier position, so a restore costs the same anywhere.
"""

from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asyncpipe._engine.randomness import derive, hashes
from asyncpipe._index.catalog import Spans
from asyncpipe._index.layout import Numbers
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._ops.permutation import Permutation
from asyncpipe._util.memo import Memo

_DEFAULT_LANES = 192, 96, 48, 24, 8, 4, 2
_FEW_LANES = 8  # Up to so many are worth some waste, since a rank without a lane of its own wastes far more.
_DECODED_AT_ONCE = 128 << 10  # Reading any part of a span may take so much of it.
_SPARE_READER_BYTES = 64 << 20
_MIN_BLOCK_BYTES = 32 << 10
_MIN_BLOCKS = 512
_MIN_BLOCKS_PER_LANE = 4
_MAX_UNCUT_BYTES = 1 << 20  # Cutting a longer block costs a request that hardly counts beside its bytes.
_FIRST_WINDOWS_BYTES = 6 << 20  # The first windows of all lanes have from one to four times as much.
_GROWTH = 4

# These two change only speed.
_CHUNK_BLOCKS = 512
_CHUNKS_AT_ONCE = 128


def default_lanes(spans: Spans, buffer_bytes: int, reader_bytes: int) -> int:
    """The most lanes that the files allow.

    Each lane needs a block. If spans are not seekable, each lane also holds a decompressor, and reads about a third
    of a span that another lane reads too. That should be under a tenth of the data.
    """
    total = int(spans.weights.sum())
    # That of the span in which a random byte lies, or 0 if it is seekable.
    span_weight = sum(weight * weight for weight in spans.weights[~spans.is_seekable].tolist()) // total
    waste = span_weight // 3 + 2 * min(span_weight, _DECODED_AT_ONCE) // 3
    for lanes in _DEFAULT_LANES:
        if lanes <= _FEW_LANES:
            suits_spans = 3 * lanes * span_weight <= 4 * total
        else:
            has_room = lanes * reader_bytes <= buffer_bytes // 2 + _SPARE_READER_BYTES
            suits_spans = has_room and 12 * lanes * waste <= total
        if suits_spans and lanes * _MIN_BLOCK_BYTES <= total and lanes <= spans.firsts[-1]:
            return lanes
    return 1


class _Blocks:
    """The blocks, numbered in the files' order. It is immutable, and its size does not grow with their number.

    Neighbouring spans that are shorter than a block are joined into one *group*, which is a block. A longer span is a
    group by itself. If it is seekable it is cut into equal blocks, and otherwise it is one.
    """

    def __init__(self, spans: Spans, block_bytes: int) -> None:
        is_long = spans.weights >= block_bytes
        bucket = (np.cumsum(spans.weights) - spans.weights) // block_bytes
        begins_group = np.ones(len(is_long), bool)
        begins_group[1:] = is_long[1:] | is_long[:-1] | (bucket[1:] != bucket[:-1])
        leaders = np.flatnonzero(begins_group)
        weights = np.add.reduceat(spans.weights, leaders)
        self._firsts = spans.firsts[leaders]
        self._counts = np.add.reduceat(spans.counts, leaders)
        self._record_weights = -(-weights // self._counts)
        parts = np.clip((weights + block_bytes // 2) // block_bytes, 1, self._counts)
        self._parts = np.where(is_long[leaders] & spans.is_seekable[leaders], parts, 1)
        self._first_blocks = np.cumsum(self._parts) - self._parts
        self.count = int(self._parts.sum())

    def describe(self, numbers: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Each one's first record, its number of records, and the weight of each of those."""
        groups = np.searchsorted(self._first_blocks, numbers, "right") - 1
        part = numbers - self._first_blocks[groups]
        length, longer = np.divmod(self._counts[groups], self._parts[groups])
        firsts = self._firsts[groups] + part * length + np.minimum(part, longer)
        return firsts, length + (part < longer), self._record_weights[groups]


class _Chunk(NamedTuple):
    """Some consecutive blocks of the sequence. Nobody changes it."""

    firsts: Numbers  # In the files.
    record_weights: Numbers
    offsets: Numbers  # How many records of the sequence lie before each block, and then before the next chunk.
    weights: Numbers  # Likewise, their weight.


class _Sequence:
    """The records of the permuted blocks. An *offset* counts them. Any thread may use it.

    It keeps the totals before every so many blocks, and works out the blocks in between when they are needed.
    """

    def __init__(self, blocks: _Blocks, key: int, cached_chunks: int, cancel_token: CancelToken) -> None:
        self._blocks = blocks
        self._permutation = Permutation(key, blocks.count)
        self._chunks = Memo[int, _Chunk](cached_chunks)
        self._offsets = [0]
        self._weights = [0]
        for start in cancel_token.checked(range(0, blocks.count, _CHUNK_BLOCKS * _CHUNKS_AT_ONCE)):
            _, counts, record_weights = self._describe(start, start + _CHUNK_BLOCKS * _CHUNKS_AT_ONCE)
            edges = np.arange(0, len(counts), _CHUNK_BLOCKS)
            self._offsets += (self._offsets[-1] + np.cumsum(np.add.reduceat(counts, edges))).tolist()
            self._weights += (self._weights[-1] + np.cumsum(np.add.reduceat(counts * record_weights, edges))).tolist()

    def weight_before(self, offset: int) -> int:
        if offset == self._offsets[-1]:
            return self._weights[-1]
        chunk, block = self._block_at(offset)
        return int(chunk.weights[block] + (offset - chunk.offsets[block]) * chunk.record_weights[block])

    def cut_at(self, weight: int, max_uncut: int) -> int:
        """The first offset with at least `weight` before it, or the start of a block there of up to `max_uncut`."""
        if weight >= self._weights[-1]:
            return self._offsets[-1]
        chunk = self._chunk(bisect_right(self._weights, weight) - 1)
        block = int(chunk.weights.searchsorted(weight, "right")) - 1
        if chunk.weights[block + 1] - chunk.weights[block] <= max_uncut:
            return int(chunk.offsets[block])
        return int(chunk.offsets[block] - (chunk.weights[block] - weight) // chunk.record_weights[block])

    def nearest_edge(self, offset: int) -> int:
        """The nearest offset at which a block begins or ends, and the earlier one of two."""
        if offset == self._offsets[-1]:
            return offset
        chunk, block = self._block_at(offset)
        start, stop = chunk.offsets[block : block + 2].tolist()
        return int(start if offset - start <= stop - offset else stop)

    def records(self, start: int, stop: int) -> Numbers:
        """The records at these offsets, by their positions in the files."""
        pieces = []
        while start < stop:
            chunk, block = self._block_at(start)
            end = min(stop, int(chunk.offsets[block + 1]))
            shift = int(chunk.firsts[block] - chunk.offsets[block])
            pieces.append(np.arange(start + shift, end + shift))
            start = end
        return np.concatenate(pieces)

    def _block_at(self, offset: int) -> tuple[_Chunk, int]:
        chunk = self._chunk(bisect_right(self._offsets, offset) - 1)
        return chunk, int(chunk.offsets.searchsorted(offset, "right")) - 1

    def _chunk(self, number: int) -> _Chunk:
        def make() -> _Chunk:
            firsts, counts, record_weights = self._describe(number * _CHUNK_BLOCKS, (number + 1) * _CHUNK_BLOCKS)
            offsets = np.cumsum(np.concatenate([[self._offsets[number]], counts]))
            weights = np.cumsum(np.concatenate([[self._weights[number]], counts * record_weights]))
            return _Chunk(firsts, record_weights, offsets, weights)

        return self._chunks.get(number, make)

    def _describe(self, start: int, stop: int) -> tuple[Numbers, Numbers, Numbers]:
        return self._blocks.describe(self._permutation.of_array(np.arange(start, min(stop, self._blocks.count))))


class Window(NamedTuple):
    """Some consecutive elements of a lane. Nobody changes it."""

    start: int  # The index of the first in its lane.
    records: Numbers  # Their positions in the files, in the order of the sequence.
    permutation: Numbers  # For each element in turn, its index in `records`.
    weight: int


class BlockOrder:
    """A permutation of the records of `spans`, of which there is at least one. Any thread may use it.

    Making it takes time in proportion to the number of blocks.
    """

    def __init__(
        self, spans: Spans, reader_bytes: int, key: int, buffer_bytes: int, lanes: int | None, cancel_token: CancelToken
    ) -> None:
        """`reader_bytes` is the memory that a lane needs for reading on in a span that is not seekable."""
        self.size = int(spans.firsts[-1])
        self.lanes = lanes or default_lanes(spans, buffer_bytes, reader_bytes)
        share = buffer_bytes // self.lanes
        self.window_bytes = max(2 * _MIN_BLOCK_BYTES, share - min(reader_bytes, share // 2))
        # Where the buffer holds much of the data, blocks are shorter than half a window, so that a lane has several.
        min_blocks = max(_MIN_BLOCKS, self.lanes * _MIN_BLOCKS_PER_LANE)
        block_bytes = max(_MIN_BLOCK_BYTES, min(self.window_bytes // 2, int(spans.weights.sum()) // min_blocks))
        self._key = key
        self._sequence = _Sequence(_Blocks(spans, block_bytes), derive(key, 0), 2 * self.lanes + 2, cancel_token)
        self._stretches = self._divide()
        self._recent: dict[int, tuple[int, Numbers]] = {}  # By lane, the start and the records of a window, in turn.

    def window(self, lane: int, index: int) -> Window:
        """The window that has the lane's element number `index`."""
        before = 0
        for stretch in self._stretches[lane]:
            if index < before + len(stretch):
                break
            before += len(stretch)
        sequence = self._sequence
        start, stop = self._window_around(
            stretch[index - before], stretch, self._first_edges(lane) if before == 0 else [0]
        )
        weight = sequence.weight_before(stop) - sequence.weight_before(start)
        permutation = _permutation(derive(self._key, 1, start), stop - start)
        return Window(before + start - stretch.start, sequence.records(start, stop), permutation, weight)

    def records_at(self, positions: Numbers) -> Numbers:
        """The positions in the files of the elements at `positions`."""
        indexes, lanes = np.divmod(positions, self.lanes)
        found = np.empty(len(positions), np.int64)
        by_lane = np.lexsort((indexes, lanes))
        edges = [0, *(np.flatnonzero(np.diff(lanes[by_lane])) + 1).tolist(), len(positions)]
        for first, stop in pairwise(edges):
            places = by_lane[first:stop]
            while len(places):
                start, records = self._records_around(int(lanes[places[0]]), int(indexes[places[0]]))
                offsets = indexes[places] - start
                inside = int(offsets.searchsorted(len(records)))
                found[places[:inside]] = records[offsets[:inside]]
                places = places[inside:]
        return found

    def _records_around(self, lane: int, index: int) -> tuple[int, Numbers]:
        recent = self._recent.get(lane)
        if recent is None or not recent[0] <= index < recent[0] + len(recent[1]):
            window = self.window(lane, index)
            recent = self._recent[lane] = window.start, window.records[window.permutation]
        return recent

    def _divide(self) -> list[list[range]]:
        """The stretches of the sequence that make up each lane.

        Cutting the sequence evenly would begin most lanes deep inside a block, and one that is not seekable would be
        read twice up to there. So each lane gets whole blocks, as near to its length as they come. One with too many
        records then gives its first ones to those with too few, and only so many are read twice.
        """
        length, longer = divmod(self.size, self.lanes)
        edges = [self._sequence.nearest_edge(lane * length + min(lane, longer)) for lane in range(self.lanes + 1)]
        lanes = []
        spare = []
        for lane, (start, stop) in enumerate(pairwise(edges)):
            kept = max(start, stop - length - (lane < longer))
            lanes.append([range(kept, stop)])
            if kept > start:
                spare.append(range(start, kept))
        for lane, stretches in enumerate(lanes):
            missing = length + (lane < longer) - len(stretches[0])
            while missing:
                given = spare.pop()
                stretches.append(given[:missing])
                if len(given) > missing:
                    spare.append(given[missing:])
                missing -= len(stretches[-1])
        return lanes

    def _first_edges(self, lane: int) -> list[int]:
        """The weights at which a lane's first windows begin. Each later one begins `window_bytes` after the last.

        The edges are staggered between the lanes, so that windows come due one at a time, and the buffer is half empty
        on average. The first windows are short, so that the first batch need not wait for a whole buffer.
        """
        edges = [self.window_bytes // 3 + self.window_bytes * (lane + 1) // self.lanes]
        while edges[-1] // _GROWTH * self.lanes >= _FIRST_WINDOWS_BYTES:
            edges.append(edges[-1] // _GROWTH)
        return [0, *reversed(edges)]

    def _window_around(self, offset: int, stretch: range, first_edges: list[int]) -> tuple[int, int]:
        """The offsets at which the window that has `offset` starts and stops.

        An edge inside a short block moves to that block's start, which saves a request.
        """
        origin = self._sequence.weight_before(stretch.start)

        def edge_weight(number: int) -> int:
            later = max(0, number - len(first_edges) + 1)
            return first_edges[number - later] + later * self.window_bytes

        def edge_offset(number: int) -> int:
            if number == 0:
                return stretch.start
            max_uncut = min(edge_weight(number) - edge_weight(number - 1), _MAX_UNCUT_BYTES)
            return min(stretch.stop, self._sequence.cut_at(origin + edge_weight(number), max_uncut))

        weight = self._sequence.weight_before(offset) - origin
        number = bisect_right(first_edges, weight) - 1 + max(0, weight - first_edges[-1]) // self.window_bytes
        stop = edge_offset(number + 1)
        return (edge_offset(number), stop) if offset < stop else (stop, edge_offset(number + 2))


def _permutation(key: int, length: int) -> Numbers:
    """Each index takes the place of its hash's low bits, so no two are equal, and any sort gives the same order."""
    mask = np.uint64((1 << length.bit_length()) - 1)
    keys = hashes(key, 0, length) & ~mask | np.arange(length, dtype=np.uint64)
    keys.sort()
    return (keys & mask).astype(np.int64)
