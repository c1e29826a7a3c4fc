import subprocess
import sys
from pathlib import Path


def test_the_classifier_learns():
    script = Path(__file__).parents[2] / "examples" / "image_classifier.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("1437 images to train on and 360 to validate, in 10 classes")
    assert float(result.stdout.split()[-1]) > 0.93
