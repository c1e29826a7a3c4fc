"""Each section of the manual's page on trainers runs, after the page's opening, in a process of its own."""

import os
import re
from pathlib import Path

import pytest

from tests.trainers.ranks import on_ranks

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"
OPENING, *SECTIONS = PAGE.read_text(encoding="utf-8").split("\n## ")
CODE = {section.partition("\n")[0]: OPENING + section for section in SECTIONS if "```python" in section}


def run(text, backend):
    os.environ.update(KERAS_BACKEND=backend, XLA_FLAGS="--xla_force_host_platform_device_count=4")
    names = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, str(PAGE), "exec"), names)


def test_every_framework_has_a_section():
    assert list(CODE) == [
        "Lightning",
        "Accelerate",
        "The Hugging Face Trainer",
        "Distributed checkpoints",
        "Keras",
        "JAX",
    ]


@pytest.mark.parametrize("section", CODE)
def test_a_section_runs(section):
    on_ranks(1, run, CODE[section], "torch")


@pytest.mark.parametrize("section", ["Accelerate", "The Hugging Face Trainer", "Distributed checkpoints"])
def test_a_section_runs_on_two_ranks(section):
    on_ranks(2, run, CODE[section], "torch")


def test_keras_runs_on_jax_too():
    on_ranks(1, run, CODE["Keras"], "jax")
