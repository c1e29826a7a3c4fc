import json
import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "batch_job.py"
SLOW = 50  # inputs a second: the job is still far from its end when the kill comes


def finish(folder):
    result = subprocess.run([sys.executable, SCRIPT, folder, "--rate=1000"], capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")
    return [
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("results", "failures")
    ]


def stop_at(folder, count, how):
    """Run the job until it has `count` results, and say how many it had when it died."""
    results = folder / "results.jsonl"
    with subprocess.Popen([sys.executable, SCRIPT, folder, f"--rate={SLOW}"], stdout=subprocess.DEVNULL) as job:
        try:
            while not results.exists() or results.read_bytes().count(b"\n") < count:
                assert job.poll() is None
                time.sleep(0.01)
        finally:
            job.send_signal(how)
    assert job.returncode != 0
    return results.read_bytes().count(b"\n")


@pytest.mark.timeout(300)
def test_after_kills_each_input_is_once_in_the_results_or_the_failures(tmp_path):
    started = time.monotonic()
    assert stop_at(tmp_path, 10, signal.SIGKILL) <= 1 + SLOW * (time.monotonic() - started)
    stop_at(tmp_path, 45, signal.SIGKILL)
    stop_at(tmp_path, 90, signal.SIGINT)
    stop_at(tmp_path, 135, signal.SIGKILL)
    committed = (tmp_path / "results.jsonl").read_bytes()[
        : json.loads((tmp_path / "checkpoint.json").read_text())["results"]
    ]
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"line": 7, "inp')  # a write that the kill cut short

    results, failures = finish(tmp_path)

    inputs = (tmp_path / "inputs.txt").read_text().splitlines()
    assert sorted((record["line"], record["input"]) for record in results + failures) == list(enumerate(inputs, 1))
    assert committed.count(b"\n") >= 125 and (tmp_path / "results.jsonl").read_bytes().startswith(committed)
    assert all(math.prod(result["factors"]) == int(result["input"]) for result in results)
    hopeless = {line for line, text in enumerate(inputs, 1) if text == "n/a" or int(text) % 101 == 0}
    failed = {failure["line"] for failure in failures}
    # One attempt in ten fails, so without retries there would be dozens more. Six in a row are rare.
    assert hopeless <= failed and len(failed - hopeless) <= 3
    assert any(failure["error"].startswith("RefusedError: not a whole number") for failure in failures)
    assert finish(tmp_path) == [results, failures]
