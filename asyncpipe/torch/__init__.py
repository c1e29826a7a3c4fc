"""Pipelines in PyTorch training loops."""

from asyncpipe.torch.loader import Loader

__all__ = ["Loader"]
