import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest

from tests.sinks.support import lines_in, shown, snapshot

SCRIPT = Path(__file__).parents[2] / "examples" / "cluster_job.py"


def kill_a_writer(job, counts):
    """Kill a worker at a moment when it has begun a partition and not finished it. Returns that partition."""
    while True:
        assert job.poll() is None, "the job ended before a worker was caught writing"
        for worker in psutil.Process(job.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.suspend()
                for path in (Path(file.path) for file in worker.open_files()):
                    if path.name == "lock" and any(path.parent.glob("v1-*")) and not shown(counts, path.parent.name):
                        worker.kill()
                        return path.parent.name
                worker.resume()
        time.sleep(0.01)


@pytest.mark.timeout(400)
def test_the_output_is_exact_after_a_worker_was_killed(tmp_path):
    command, counts = [sys.executable, SCRIPT, tmp_path], tmp_path / "counts"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            while len(shown(counts)) < 8:
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.01)
            interrupted = kill_a_writer(job, counts)
            said, errors = job.communicate()
        finally:
            job.kill()
    assert (job.returncode, said) == (0, "128000 rows from 64 partitions\n"), errors
    assert len(shown(counts)) == 64 and len(shown(counts, interrupted)) == 1

    words = {document["id"]: document["text"].split() for document in lines_in(tmp_path / "corpus")}
    expected = [{"id": n, "words": len(words[n]), "distinct": len(set(words[n]))} for n in range(128_000)]
    assert pyarrow.parquet.read_table(counts).to_pylist() == expected

    before = snapshot(tmp_path)
    assert subprocess.run(command, capture_output=True, text=True).stdout == said
    assert snapshot(tmp_path) == before
