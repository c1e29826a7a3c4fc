import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "fine_tune.py"


@pytest.mark.timeout(900)
def test_a_pretrained_model_is_fine_tuned_killed_and_resumed(tmp_path):
    """It downloads the model from Hugging Face, unless that is in its cache."""
    result = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True, timeout=850)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[1:3] == ["killed at step 17", "resuming from checkpoint-10"] and lines[4] == "the weights are the same"
    whole, resumed = map(float, re.findall(r"accuracy (\S+)", result.stdout))
    assert whole == resumed > 0.9
