"""SHIM"""

from asyncpipe._fingerprint.mutable_inputs import MutableInputs as Changing

__all__ = ["Changing"]
