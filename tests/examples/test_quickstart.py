import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "quickstart.py"


def start(folder, *arguments):
    command = [sys.executable, "-u", SCRIPT, "--steps", "400", "--folder", folder, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(program):
    output, errors = program.communicate(timeout=100)
    assert program.returncode == 0, errors
    assert "400/400" in errors
    assert "Warning" not in errors
    return output


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_the_loss_falls_and_a_resumed_run_reaches_the_same(tmp_path):
    whole = finish(start(tmp_path / "whole"))
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", whole)]
    assert losses[-1] < losses[0] - 1
    assert "each of the 80,000 answers is on disk once, in order" in whole
    assert 0 < int(re.search(r"needed ([\d,]+) calls", whole)[1].replace(",", "")) <= 80_000

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may have SIGINT ignored
    stopped = start(tmp_path / "stopped")
    signal.signal(signal.SIGINT, previous)
    while "step    40" not in (line := stopped.stdout.readline()):
        assert line
    stopped.send_signal(signal.SIGINT)
    assert stopped.communicate(timeout=60)[1].endswith("go on with --resume\n")
    resumed = finish(start(tmp_path / "stopped", "--resume"))
    assert 40 <= int(re.match(r"resuming after step (\d+)", resumed)[1]) < 400
    assert resumed.splitlines()[-1] == whole.splitlines()[-1]
