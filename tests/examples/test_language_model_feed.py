import subprocess
import sys
from pathlib import Path
from statistics import mean

SCRIPT = Path(__file__).parents[2] / "examples" / "language_model_feed.py"


def steps(*arguments):
    """The script fetches GPT-2's tokenizer on first use: the only download that the tests make."""
    done = subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("step")]


def test_rows_are_packed_and_a_resumed_feed_is_the_uninterrupted_one(tmp_path):
    whole, state = steps("--steps", "12"), tmp_path / "feed.state"
    assert len({line.partition("checksum")[2] for line in whole}) == 12
    assert mean(int(line.partition("% full")[0].split()[-1]) for line in whole) > 80
    assert steps("--steps", "5", "--state", state) + steps("--steps", "7", "--state", state) == whole
    assert state.stat().st_size < 4000
    assert steps("--steps", "1", "--state", state, "--prose", "0.9")[0].startswith("step   13")
    legs = [steps("--steps", "4", "--state", tmp_path / "ranks.state", "--ranks", ranks) for ranks in "428"]
    assert [line for leg in legs for line in leg] == whole
