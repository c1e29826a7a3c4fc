"""Batches that worker processes have built in place."""

from typing import Any


def assembled(rows: list[Any]) -> Any:
    return None
