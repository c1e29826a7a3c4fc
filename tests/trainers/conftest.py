"""The tests of this folder need the `trainers` extra, and run each job in processes of its own."""

import os

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", KERAS_BACKEND="torch", TOKENIZERS_PARALLELISM="false")


@pytest.fixture(autouse=True)
def _no_leaks():
    """In place of the check for leaks: the server that forks the ranks stays for the whole run."""
