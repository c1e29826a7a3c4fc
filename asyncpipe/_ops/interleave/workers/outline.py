"""A node that is known by its description only, because the real one is in another process."""

from dataclasses import dataclass, field
from typing import Any

from asyncpipe._engine.node import Node


@dataclass(eq=False, repr=False)
class Outline(Node):
    kind: str = "outline"  # type: ignore[misc]
    hidden: bool = False  # type: ignore[misc]
    given: dict[str, Any] = field(default_factory=dict)

    def arguments(self) -> dict[str, Any]:
        return self.given
