"""The states of the random generators of Python, NumPy and torch, as values that the codec can store."""

import random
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
