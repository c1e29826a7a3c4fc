import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "distributed_training.py"


@pytest.mark.timeout(400)
def test_a_killed_job_resumes_exactly_on_two_ranks_and_on_three(tmp_path):
    result = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True, timeout=360)
    assert result.returncode == 0, result.stderr
    whole, killed, on_two, on_three = (
        torch.load(tmp_path / f"{name}.pt", weights_only=True)
        for name in ("uninterrupted", "killed", "resumed-on-2", "resumed-on-3")
    )

    assert killed["seen"].sum(dim=1).tolist() == [1500, 1500, 6 * 48, 0, 0]
    assert not torch.allclose(killed["model"]["0.weight"], whole["model"]["0.weight"], atol=1e-2)
    for finished in (whole, on_two, on_three):
        assert finished["step"] == 160
        assert (finished["seen"] == 1).all()
    torch.testing.assert_close(on_two["model"], whole["model"], rtol=0, atol=0)
    torch.testing.assert_close(on_three["model"], whole["model"], rtol=0, atol=1e-4)
    assert float(result.stdout.split()[-1]) > 0.95
