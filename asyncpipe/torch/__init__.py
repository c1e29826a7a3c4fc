"""Pipelines in PyTorch training loops."""

from asyncpipe.torch.loader import Loader
from asyncpipe.torch.ranks import gather_state

__all__ = ["Loader", "gather_state"]
