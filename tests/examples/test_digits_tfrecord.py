import subprocess
import sys
from pathlib import Path


def test_the_classifier_learns():
    script = Path(__file__).parents[2] / "examples" / "digits_tfrecord.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    assert float(result.stdout.split()[-1]) > 0.94
