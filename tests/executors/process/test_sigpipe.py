"""A program that has SIGPIPE at its default outlives every write to a dead worker."""

import sys

import pytest

from tests.support.processes import run_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGPIPE")

PRELUDE = """
        import os, shutil, signal, sys
        import asyncpipe as ap
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
"""


def test_each_message_to_a_dead_worker(tmp_path):
    source = """
        from asyncpipe._executors.process.registry import registry

        list(ap.range(1).map(abs, 1, executor="process"))
        [worker] = registry.all_workers
        worker.kill()
        worker.process.wait()
        worker.recall(keep_oldest=False)
        registry.release_when_free([worker], None, 0)
        print("alive")
    """
    assert run_script(tmp_path, PRELUDE + source) == "alive\n"


def test_a_death_while_a_chunk_is_being_written(tmp_path):
    source = """
        blobs = ap.range(12).map(lambda x: (x, bytes(900_000)))
        firsts = blobs.map(lambda pair: os._exit(1) if pair[0] % 3 == 2 else pair[0], 1, executor="process")
        print(list(firsts.ignore_errors(ap.WorkerError)))
    """
    assert run_script(tmp_path, PRELUDE + source) == "[0, 1, 3, 4, 6, 7, 9, 10]\n"


def test_a_worker_that_dies_before_it_has_read_its_import_path(tmp_path):
    source = """
        sys.executable = shutil.which("false")
        sys.path.append("x" * (1 << 20))  # This is more than a pipe holds, so the write is sure to meet the death.
        try:
            list(ap.range(1).map(abs, 1, executor="process"))
        except ap.WorkerError as error:
            print("keep dying" in str(error))
    """
    assert run_script(tmp_path, PRELUDE + source) == "True\n"
