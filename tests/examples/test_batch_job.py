import math
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.sinks.support import lines_in, shown, snapshot

SCRIPT = Path(__file__).parents[2] / "examples" / "batch_job.py"
SQUARES = {str(root * root) for root in range(50)}
SLOW = 30  # calls a second: the job is still far from its end when the kill comes


def finish(folder, *options):
    command = [sys.executable, SCRIPT, folder, "--rate=1000", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def stop_after_a_commit(folder, how):
    def commits():
        return set(folder.glob("results/.asyncpipe-jobs/part/v1-*/*.segment"))

    before = commits()
    command = [sys.executable, SCRIPT, folder, f"--rate={SLOW}"]
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores them.
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=heed_interrupts) as job:
        try:
            while commits() <= before:
                assert job.poll() is None
                time.sleep(0.01)
            time.sleep(0.3)
        finally:
            job.send_signal(how)
    assert job.returncode != 0
    assert shown(folder / "results") == []


@pytest.mark.timeout(300)
def test_after_kills_each_input_is_once_in_the_results_or_the_failures(tmp_path):
    for how in signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        stop_after_a_commit(tmp_path, how)
    said = finish(tmp_path)

    results, failures = pq.read_table(tmp_path / "results").to_pylist(), lines_in(tmp_path / "failures")
    assert said == f"{len(results)} results and {len(failures)} failures\n"
    inputs = (tmp_path / "inputs.txt").read_text().splitlines()
    found = [[result["line"], result["input"]] for result in results] + [failure["input"] for failure in failures]
    assert sorted(found) == [[line, text] for line, text in enumerate(inputs, 1)]
    assert all(math.prod(result["factors"]) == int(result["input"]) for result in results)
    notes = {result["input"]: result["notes"] for result in results}
    assert {text for text, found in notes.items() if found and found["root"]} == notes.keys() & SQUARES
    assert all(bool((result["notes"] or {}).get("is_prime")) == (len(result["factors"]) == 1) for result in results)
    hopeless = {line for line, text in enumerate(inputs, 1) if text == "n/a" or int(text) % 101 == 0}
    failed = {failure["input"][0] for failure in failures}
    # One attempt in ten fails, so without retries there would be dozens more. Six in a row are rare.
    assert hopeless <= failed and len(failed - hopeless) <= 3
    assert any("RefusedError" in failure["error"] and "whole number" in failure["message"] for failure in failures)

    before = snapshot(tmp_path)
    assert finish(tmp_path) == said and snapshot(tmp_path) == before

    finish(tmp_path, "--retry")
    done = pq.read_table(tmp_path / "results")["line"].to_pylist()
    left = [failure["input"][0] for failure in lines_in(tmp_path / "failures", "retry")]
    assert sorted(done + left) == list(range(1, len(inputs) + 1))
    assert sum(inputs[line - 1] != "n/a" for line in left) <= 1
