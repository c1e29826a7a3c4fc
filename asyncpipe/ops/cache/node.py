"""The node of a cache, and what it remembers between passes."""

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.mark import Mark
from asyncpipe.engine.node import Cardinality, Unary
from asyncpipe.engine.session import Session
from asyncpipe.engine.stage import Stage
from asyncpipe.ops.cache.disk import DiskStore
from asyncpipe.ops.cache.identity import Identifier
from asyncpipe.ops.cache.memory import MemoryStore, Shelf
from asyncpipe.ops.cache.site import Site
from asyncpipe.ops.cache.stage import Caching
from asyncpipe.ops.cache.trace import Visit


class _Shared:
    """A copy that is sent to another process starts afresh."""

    def __init__(self) -> None:
        self.shelf = Shelf()
        self.identifier: Identifier | None = None
        # For each running pipeline, what its rounds share.
        self.visits: weakref.WeakKeyDictionary[Session, tuple[Visit, Shelf | Site]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, ()


@dataclass(eq=False, repr=False)
class Cache(Unary):
    kind = "cache"
    selects = True

    path: Path | None
    version: Any
    shared: _Shared = field(default_factory=_Shared)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        shared = self.shared
        if context.session not in shared.visits:
            shared.visits[context.session] = Visit(), self._place()
        visit, place = shared.visits[context.session]
        store = DiskStore(context, place) if isinstance(place, Site) else MemoryStore(shared.shelf, place)
        return Caching(context, self.input, store, visit, mark)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def ingredients(self) -> dict[str, Any]:
        return {"version": self.version}

    def _place(self) -> Shelf | Site:
        if self.path is None:
            return Shelf()
        self.shared.identifier = self.shared.identifier or Identifier(self.input, self.version)
        return Site(self.path, self.shared.identifier)
