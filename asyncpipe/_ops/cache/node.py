"""The node of a cache, and what it remembers between passes."""

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncpipe._checkpoint.marks import Mark, UserValue
from asyncpipe._checkpoint.schemas import Either, MarkOf, Schema, count, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.cache.disk import DiskStore
from asyncpipe._ops.cache.identity import Identifier
from asyncpipe._ops.cache.memory import MemorySlot, MemoryStore
from asyncpipe._ops.cache.notes import ORIGIN
from asyncpipe._ops.cache.site import CacheLocation
from asyncpipe._ops.cache.stage import Caching
from asyncpipe._ops.cache.trace import Visit


class _Shared:
    """A copy that is sent to another process starts afresh."""

    def __init__(self) -> None:
        self.shelf = MemorySlot()
        self.identifier: Identifier | None = None
        # For each running pipeline, what its rounds share.
        self.visits: weakref.WeakKeyDictionary[Session, tuple[Visit, MemorySlot | CacheLocation]] = (
            weakref.WeakKeyDictionary()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, ()


@dataclass(eq=False, repr=False)
class Cache(Unary):
    kind = "cache"
    selects = True
    stores_elements = True

    path: Path | None
    version: Any
    shared: _Shared = field(default_factory=_Shared)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        shared = self.shared
        if context.session not in shared.visits:
            shared.visits[context.session] = Visit(), self._place()
        visit, place = shared.visits[context.session]
        store = DiskStore(context, place) if isinstance(place, CacheLocation) else MemoryStore(shared.shelf, place)
        return Caching(context, self.input, store, visit, mark)

    def state_schema(self) -> Schema:
        way = Either(None, str, bytes, MarkOf(self.input))
        trace = optional(ORIGIN), bytes, str, bool, count, count, Either(None, -1, count), optional(bytes)
        return log_of((way, log_of((count, way)), trace, optional((UserValue, bytes, bool))))

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"version": self.version}

    def _place(self) -> MemorySlot | CacheLocation:
        if self.path is None:
            return MemorySlot()
        self.shared.identifier = self.shared.identifier or Identifier(self.input, self.version)
        return CacheLocation(self.path, self.shared.identifier)
