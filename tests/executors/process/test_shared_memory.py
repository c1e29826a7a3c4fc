"""Large arrays on their way to and from worker processes."""

import errno
import mmap
import os
import sys

import numpy as np
import psutil
import pytest

import asyncpipe as ap
from asyncpipe._elements import collate
from asyncpipe._executors.process import shared_memory, stop_idle_workers
from asyncpipe._executors.process.shared_memory import Arena
from asyncpipe._executors.process.worker.ipc import SharedMemory
from tests.support.processes import first_time, outcomes, run_script

LENGTH = 20_000


def make_row(x):
    return np.full(LENGTH, x, np.float32)


def batches(count, fn=make_row, size=8, **settings):
    return ap.range(count).map(fn, 2, executor="process", **settings).batch(size)


def is_shared(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def check_batch(batch, start):
    """Assert that `batch` is writable and holds the rows that `make_row` gives from `start` on."""
    assert batch.flags.writeable and batch.dtype == np.float32
    assert (batch == np.arange(start, start + len(batch))[:, None]).all()


def test_batches_are_built_in_place_and_their_memory_is_reused():
    addresses = []
    for number, batch in enumerate(batches(803, buffer_size=8)):
        check_batch(batch, 8 * number)
        if is_shared(batch):
            addresses.append(batch.ctypes.data)
        batch[:] = -1
    assert number == 100
    assert len(addresses) > 90 and len(set(addresses)) < 45


def test_kept_batches_are_never_overwritten_and_hold_no_descriptor():
    before = psutil.Process().num_fds()
    kept = [batch[2:] for batch in batches(80)]
    assert sum(1 for _ in batches(400, lambda x: make_row(-1))) == 50
    stop_idle_workers()
    assert psutil.Process().num_fds() == before
    for number, batch in enumerate(kept):
        check_batch(batch, 8 * number + 2)


def test_structures_with_several_arrays():
    def call(x):
        mask = np.full((300, 200), x % 7, np.uint8)
        return {"mask": mask.T, "image": make_row(x), "label": x, "pair": (mask, mask)}

    for number, batch in enumerate(batches(64, call)):
        check_batch(batch["image"], 8 * number)
        assert batch["mask"].shape == (8, 200, 300) and (batch["label"] % 7 == batch["mask"].T).all()
        assert not np.shares_memory(*batch["pair"]) and np.array_equal(*batch["pair"])
    assert is_shared(batch["image"]) and is_shared(batch["mask"])


def test_shapes_that_change_and_elements_that_fail(tmp_path):
    def call(x):
        if x == 21:
            raise ZeroDivisionError
        if x == 43 and first_time(tmp_path / "died"):
            os._exit(1)
        return np.full(LENGTH * (1 + x // 16 % 3), x, np.float32)

    found = outcomes(batches(96, call, retries=ap.Retry(1, backoff=0)))
    assert isinstance(found[2], ZeroDivisionError)
    for number in set(range(12)) - {2}:
        check_batch(found[number], 8 * number)


def test_arrays_of_all_kinds_go_both_ways():
    generator = np.random.default_rng(0)
    arrays = [generator.random(generator.integers(1, 90_000)) for _ in range(40)]
    grid = arrays[0][:1].repeat(90_000).reshape(300, 300) + np.arange(300)
    arrays += [grid.T, grid[::2], grid.astype(">i4"), grid.astype("M8[s]"), grid.astype("U3"), np.empty((0, 3))]
    arrays += [
        np.zeros(9000, [("a", "i1"), ("b", "f8")]),
        np.array([None, "x"]),
        np.array(3),
        np.frombuffer(b"ab", "u1"),
    ]
    for sent, back in zip(arrays, list(ap.from_items(arrays).map(lambda a: a, 2, executor="process")), strict=True):
        assert back.dtype == sent.dtype and back.flags.writeable and np.array_equal(back, sent)


def test_a_function_may_keep_its_argument_and_reuse_its_result():
    kept = []
    out = np.empty(LENGTH, np.float32)

    def call(array):
        kept.append(array)
        return np.add(array, kept[0], out=out)

    for number, batch in enumerate(ap.range(160).map(make_row).map(call, 1, executor="process").batch(8)):
        check_batch(batch, 8 * number)


@pytest.mark.parametrize("shortage", ["small", "full", "none"])
def test_short_of_shared_memory_it_copies(monkeypatch, shortage):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if shortage == "full":
        monkeypatch.setattr(SharedMemory, "commit", refuse)
    else:
        monkeypatch.setattr(shared_memory, "available_memory", lambda: 16 << 20 if shortage == "small" else 0)
    kept = list(batches(200))
    for number, batch in enumerate(kept):
        check_batch(batch, 8 * number)
    assert not is_shared(kept[-1])


def test_a_block_is_given_out_once_and_only_for_its_own_rows():
    block = np.zeros(96, np.uint8)
    collate.register_shared_block(block)
    parts = list(block.view(np.int32).reshape(4, 6))
    for wrong in (
        parts[1:],
        parts[::2],
        [parts[0], parts[1].view(np.float32)],
        [parts[0], parts[1].copy()],
        [parts[0], 1],
    ):
        assert collate.claim_shared_batch(wrong) is None
    assert np.shares_memory(collate.claim_shared_batch(parts), block)
    assert collate.claim_shared_batch(parts) is None


def test_freed_blocks_join_up_again():
    arena = Arena(1 << 20)
    leases = [arena.lease(1 << 16) for _ in range(16)]
    assert arena.lease(1) is None
    del leases[::2]
    assert arena.lease(1 << 17) is None
    del leases
    assert arena.lease(1 << 20) is not None
    arena.close()


def test_a_forked_process_keeps_its_batch_and_gets_workers_of_its_own(tmp_path):
    source = """
        import os, warnings
        import numpy as np
        import asyncpipe as ap
        warnings.simplefilter("ignore", DeprecationWarning)

        def batches(sign):
            return ap.range(64).map(lambda x: np.full(20_000, sign * x), 1, executor="process").batch(8)

        batch = list(batches(1))[-1]
        read, write = os.pipe()
        if not os.fork():
            os.read(read, 1)
            print(batch.min(), list(ap.range(2).map(abs, 1, executor="process")), flush=True)
            os._exit(0)
        del batch
        list(batches(-1))
        os.write(write, b"x")
        os.wait()
    """
    assert run_script(tmp_path, source) == "56 [0, 1]\n"


def test_a_burst_of_blocks_is_kept_for_the_next_and_given_up_once_it_goes_unused(monkeypatch):
    now = [0.0]
    arena = Arena(1 << 22, spare_bytes=1 << 17, clock=lambda: now[0])
    discarded = []
    monkeypatch.setattr(arena.memory, "discard", lambda offset, size: discarded.append(offset))
    for _ in range(20):
        burst = [arena.lease(1 << 16) for _ in range(16)]
        del burst
        now[0] += 30  # between two passes
    assert discarded == []
    for _ in range(40):
        now[0] += 0.05
        arena.lease(1 << 16)
    assert len(discarded) == 13
    arena.close()


@pytest.mark.parametrize("dtype", ["u1", ">f4", "c8", "M8[s]", "S3", [("a", "i1"), ("b", "f8")]])
@pytest.mark.parametrize("order", "CF")
def test_rows_of_any_dtype_and_order_equal_those_stacked_inline(dtype, order):
    def row(x):
        return np.asarray((np.arange(40_000).reshape(200, 200) % 97 + x).astype(dtype), order=order)

    for inline, from_workers in zip(ap.range(30).map(row).batch(4), batches(30, row, 4), strict=True):
        assert np.array_equal(inline, from_workers) and from_workers.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, shared memory cannot be made private")
@pytest.mark.parametrize("workers", ["idle", "stopped", "busy"])
def test_after_a_fork_each_process_edits_only_its_own_batches(tmp_path, workers):
    source = f"""
        import os, warnings
        import numpy as np
        import asyncpipe as ap
        from asyncpipe._executors import process as processes
        warnings.simplefilter("ignore", DeprecationWarning)

        batches = iter(ap.range(160).map(lambda x: np.full(20_000, x), 2, executor="process").batch(4).prefetch(2))
        kept = [next(batches) for _ in range(9)][5:]
        if "{workers}" != "busy":
            batches.close()
        if "{workers}" == "stopped":
            processes.stop_idle_workers()
        for turn in range(2):
            read, write = os.pipe()
            if not os.fork():
                os.read(read, 1)
                print([int(batch[0, 0]) for batch in kept], flush=True)
                for batch in kept:
                    batch[:] = -1
                os._exit(0)
            kept[2] += 100
            os.write(write, b"x")
            os.wait()
        print([int(batch[0, 0]) for batch in kept])
        print(all((batch[:, -1] == np.arange(4 * at, 4 * at + 4)).all() for at, batch in enumerate(batches, 9)))
    """
    assert run_script(tmp_path, source) == "[20, 24, 28, 32]\n[20, 24, 128, 32]\n[20, 24, 228, 32]\nTrue\n"
