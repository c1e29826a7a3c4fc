"""Each section of the manual's page on trainers runs, after the page's opening, in a process of its own.

Its recipes are whole scripts, which `test_recipes.py` runs.
"""

import os
import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from asyncpipe.torch import Loader
from tests.trainers.ranks import on_ranks

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"
OPENING, *SECTIONS = PAGE.read_text(encoding="utf-8").split("\n## ")
BY_TITLE = {section.partition("\n")[0]: section for section in SECTIONS if "```python" in section}
CODE = {title: OPENING + section for title, section in BY_TITLE.items() if not title.startswith("Recipe")}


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


def keras_weights(backend):
    os.environ["KERAS_BACKEND"] = backend
    import keras  # It reads the backend as it is imported.

    found = []
    for cls in (DataLoader, Loader):
        keras.utils.set_random_seed(0)
        torch.manual_seed(0)
        loader = cls(TensorDataset(torch.randn(10, 2), torch.randn(10, 1)), 4)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(loader, validation_data=loader, epochs=2, shuffle=False, verbose=0)
        found.append([weights.tolist() for weights in model.get_weights()])
    return found


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_trains_on_a_loader_as_on_a_dataloader(backend):
    ((theirs, ours),) = on_ranks(1, keras_weights, backend)
    assert ours == theirs


def test_keras_runs_on_jax_too():
    on_ranks(1, run, CODE["Keras"], "jax")
