"""JAX arrays are stacked into NumPy arrays."""

import subprocess
import sys

# JAX starts threads and changes how a process forks, so it gets a process of its own.
PROGRAM = """
import jax, jax.numpy as jnp, numpy as np
import asyncpipe as ap

def first(dataset):
    return next(iter(dataset))

def check(batch, expected, dtype):
    assert type(batch) is np.ndarray and batch.flags.writeable, type(batch)
    assert (batch.tolist(), batch.dtype) == (expected, dtype), batch

grid = jnp.arange(6, dtype=jnp.int16).reshape(3, 2)
check(first(ap.from_slices(grid).batch(2)), [[0, 1], [2, 3]], np.int16)
check(first(ap.from_slices(grid).map(lambda row: row).batch(2)), [[0, 1], [2, 3]], np.int16)
check(first(ap.from_slices({"x": grid[:, 0]}).batch(1))["x"], [0], np.int16)
check(first(ap.from_items([jnp.float32(1), jnp.float32(2)]).batch(2)), [1, 2], np.float32)
check(first(ap.from_items([jnp.ones(1), np.zeros(1, np.float32)]).batch(2)), [[1], [0]], np.float32)
check(first(ap.from_items([grid, grid]).rebatch(4)), [[0, 1], [2, 3], [4, 5], [0, 1]], np.int16)
check(first(ap.from_slices(jnp.ones(2, jnp.bfloat16)).batch(2)), [1, 1], jnp.bfloat16)

for dtype in jnp.float32, jnp.bfloat16:
    ragged = ap.from_items([jnp.ones(1, dtype), jnp.ones(2, dtype)])
    check(first(ragged.padded_batch(2, padding_values=-1)), [[1, -1], [1, 1]], dtype)
    check(first(ragged.batch_by_size(3, collate="pad")), [[1, 0], [1, 1]], dtype)

assert isinstance(first(ap.from_slices(grid)), jax.Array)
keys = first(ap.from_items([jax.random.key(0), jax.random.key(1)]).batch(2))
assert type(keys) is list and len(keys) == 2
try:
    first(ragged.batch(2))
except ValueError as error:
    print(error)
"""


def test_jax_arrays_are_batched(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "has shape (1,) in element 0 and (2,) in element 1" in done.stdout
