"""How a pool's chunks are packed, and their outcomes unpacked."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from asyncpipe._elements.sizes import size_of
from asyncpipe._executors.process.arguments import ArgumentPickler, LargeArgumentPickler, PickledArguments, TooLarge
from asyncpipe._executors.process.background import BackgroundJobs
from asyncpipe._executors.process.results import decode_outcome, post_decoded, reject_unpicklable
from asyncpipe._executors.process.shared_memory import BRIEF_COPY_BYTES, Arena, ResultBuffer, ResultBuffers, outermost
from asyncpipe._executors.process.worker.outcomes import ARRAY, NOT_CALLED, VALUE, is_large
from asyncpipe._executors.process.worker.pickling import LARGE_ARRAY_BYTES
from asyncpipe._executors.process.worker_process import WorkerProcess
from asyncpipe._executors.work_queue import Call, Chunker, WorkQueue


class _Chunk(NamedTuple):
    """Calls on their way to a worker. Immutable."""

    worker: WorkerProcess
    calls: list[Call]
    buffers: Sequence[ResultBuffer | None]  # empty, or with an item for each call
    fresh_bytes: int  # of those, which have to be committed


class Transport:
    """Pickles chunks for the workers of one pool, and decodes their outcomes into the queue. It runs on the loop.

    Every call that it is given ends up pending in the worker, back in the chunker, or in the queue's `done`. It hands
    whatever would hold the loop for long to a thread, so that may happen only later.
    """

    def __init__(self, queue: WorkQueue, chunker: Chunker, on_packed: Callable[[WorkerProcess], None]) -> None:
        """`on_packed` is called when a worker has left `packing_for`."""
        self._queue = queue
        self._chunker = chunker
        self._on_packed: Callable[[WorkerProcess], None] | None = on_packed  # None once closed
        self._pickler = ArgumentPickler(BRIEF_COPY_BYTES)
        self._background = BackgroundJobs(queue)
        self._arena: Arena | None = None
        self._result_buffers: ResultBuffers | None = None  # None if there is no arena
        # The workers for which a thread is packing a chunk. They may be sent no other. If the pool takes one out, the
        # chunk's calls are put back.
        self.packing_for: set[WorkerProcess] = set()

    def send(self, worker: WorkerProcess, calls: list[Call]) -> None:
        """Send the calls as one chunk. If they cannot be pickled, isolate them, or fail the call if it is alone."""
        if worker.arena is not self._arena:  # this is the first worker, or the first since all of them died
            self._arena = worker.arena
            self._result_buffers = ResultBuffers(self._queue, worker.arena) if worker.arena else None
        buffers: Sequence[ResultBuffer | None] = ()
        if self._result_buffers is not None and self._result_buffers.expected_bytes >= LARGE_ARRAY_BYTES:
            buffers = self._result_buffers.reserve([index for index, _ in calls])
        chunk = _Chunk(worker, calls, buffers, sum(buffer.uncommitted_bytes for buffer in outermost(buffers)))
        arguments = [argument for _, argument in calls]

        # The estimate may be too low, and the pickler then stops in time, except within one long string.
        if max(chunk.fresh_bytes, _estimate_size(arguments)) <= BRIEF_COPY_BYTES:
            try:
                self._send_packed(chunk, partial(_pack, self._pickler, chunk, arguments))
                return
            except TooLarge:
                pass
        self.packing_for.add(worker)
        self._background.add(partial(_pack, LargeArgumentPickler(), chunk, arguments), partial(self._finish, chunk))

    def receive(self, worker: WorkerProcess, outcomes: list[Any], seconds: float, cpu_seconds: float) -> None:
        """Post the outcomes of the worker's oldest pending calls as results."""
        first_number = worker.oldest_number
        calls = worker.pop_answered(len(outcomes))
        self._chunker.record_timing(len(calls), seconds, cpu_seconds)
        self._chunker.end_isolation(calls)
        if worker.has_result_buffers or tuple in map(type, outcomes):
            self._decode(worker, first_number, calls, outcomes)
        else:  # every outcome is an atom, which is its own result
            self._queue.done.extend(zip([index for index, _ in calls], outcomes, strict=True))
        self._queue.notify()

    def take_back(self, worker: WorkerProcess, *, after: int) -> list[Call]:
        """Return the worker's pending calls with numbers above `after`, which it will never answer."""
        calls, buffers = worker.pop_abandoned(after)
        self._release(buffers)
        return calls

    def close(self) -> None:
        self._background.close()
        self._on_packed = None
        self._arena = None
        self._result_buffers = None

    def _send_packed(self, chunk: _Chunk, pack: Callable[[], PickledArguments]) -> None:
        try:
            arguments = pack()
        except Exception as error:
            self._release(chunk.buffers)
            reject_unpicklable(self._queue.name, self._chunker, chunk.calls, error)
            return
        self._chunker.record_size(len(chunk.calls), arguments.size)
        usable = chunk.buffers
        if chunk.fresh_bytes:  # there may have been no memory for some
            usable = [buffer if buffer and not buffer.uncommitted_bytes else None for buffer in usable]
        as_rows = self._queue.batch_layout is not None
        chunk.worker.send_chunk(chunk.calls, arguments, result_buffers=usable, as_rows=as_rows)

    def _finish(self, chunk: _Chunk, packing: Future[PickledArguments]) -> None:
        """Send a chunk that a thread has packed, if its worker can still take it."""
        worker = chunk.worker
        if worker in self.packing_for and not worker.is_recalling:
            self._send_packed(chunk, packing.result)
        else:
            self._release(chunk.buffers)
            self._chunker.put_back(chunk.calls)
        self.packing_for.discard(worker)
        assert self._on_packed is not None
        self._on_packed(worker)

    def _release(self, buffers: Sequence[ResultBuffer | None]) -> None:
        if self._result_buffers is not None:
            for buffer in filter(None, buffers):
                self._result_buffers.release(buffer)

    def _decode(self, worker: WorkerProcess, first_number: int, calls: list[Call], outcomes: list[Any]) -> None:
        queue = self._queue
        result_buffers = self._result_buffers
        not_called = []
        for number, (call, outcome) in enumerate(zip(calls, outcomes, strict=True), first_number):
            tag = outcome[0] if type(outcome) is tuple else None
            buffer = worker.pop_result_buffer(number)
            array_data: Sequence[Any] = ()
            must_copy = False
            if result_buffers is not None:
                if tag in (ARRAY, VALUE):
                    _, _, spans, sizes = outcome
                    if sizes or result_buffers.expected_bytes:
                        result_buffers.record_sizes(sizes)
                    if buffer:
                        array_data, must_copy = result_buffers.read(buffer, spans)
                elif buffer:
                    result_buffers.release(buffer)
            if tag == NOT_CALLED:
                not_called.append(call)
                continue
            decode = _decode_with_copies if must_copy else decode_outcome
            if is_large(outcome) or (must_copy and sum(map(len, array_data)) > BRIEF_COPY_BYTES):
                post = partial(post_decoded, queue.name, self._chunker, call[0])
                self._background.add(partial(decode, queue.name, outcome, array_data), post)
            else:
                queue.done.append((call[0], decode(queue.name, outcome, array_data)))
        if not_called:
            self._chunker.put_back(not_called, isolate=True)


def _estimate_size(arguments: list[Any]) -> int:
    if type(arguments[0]) is str:
        with contextlib.suppress(TypeError):  # not all are strings
            return sum(map(str.__len__, arguments))  # a sample could miss a long one
    return size_of(arguments)


def _pack(pickler: ArgumentPickler, chunk: _Chunk, arguments: list[Any]) -> PickledArguments:
    """The part of sending a chunk that may take long, and that any thread may do."""
    arena = chunk.worker.arena
    if arena is not None and chunk.fresh_bytes:
        for buffer in outermost(chunk.buffers):
            buffer.commit(arena)
    return pickler.pack(arguments, arena)


def _decode_with_copies(stage: str, outcome: Any, array_data: Sequence[Any] = ()) -> Any:
    return decode_outcome(stage, outcome, [view.copy() for view in array_data])
