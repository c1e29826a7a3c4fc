"""The states of the random generators of Python, NumPy and torch, as values that the codec can store, and seeds."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncpipe.torch.tensors import torch

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def global_generators() -> dict[str, Any]:
    """By names that are part of the state format. The two modules have the methods of their generators."""
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def own_generators(sampler: Any) -> dict[str, Any]:
    """Those among the attributes of a sampler, and of the sampler that it wraps, by names such as ".generator"."""
    attributes = getattr(sampler, "__dict__", {})
    found = {
        f".{name}": value
        for name, value in attributes.items()
        if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
    }
    if (inner := attributes.get("sampler")) is not None and inner is not sampler:
        found |= {f".sampler{name}": value for name, value in own_generators(inner).items()}
    return found


def get_all() -> dict[str, Any]:
    """The states of the global generators, with that of the current GPU if it is in use."""
    cuda = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return get_states(global_generators()) | cuda


def set_all(states: dict[str, Any]) -> None:
    set_states(global_generators(), states)
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])


def get_states(generators: dict[str, Any]) -> dict[str, Any]:
    return {name: _get_state(generator) for name, generator in generators.items()}


def set_states(generators: dict[str, Any], states: dict[str, Any]) -> None:
    """Set each generator whose name `states` has."""
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.set_state(state)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def draw_seed(generator: Any) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


class SeedDraw:
    """Draws a loader's seed for its workers, in such a way that a sampler's order is the same with and without workers.

    The training thread draws, and the sampler's thread begins the sampler while that waits for the first batch.
    """

    def __init__(self) -> None:
        self._latest: tuple[Any, Any, Any] | None = None  # The generator, with its states before and after.

    def draw(self, generator: Any) -> int:
        before = generator.get_state()
        seed = draw_seed(generator)
        self._latest = generator, before, generator.get_state()
        return seed

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Take the latest draw back for a sampler that begins. If that draws nothing, it is made again."""
        latest, self._latest = self._latest, None
        if latest is None or not torch.equal(latest[0].get_state(), latest[2]):
            yield
            return
        generator, before, after = latest
        generator.set_state(before)
        yield
        if torch.equal(generator.get_state(), before):
            generator.set_state(after)
