"""The folder that one pipeline's cache uses, through all its rounds. Every method blocks."""

from pathlib import Path

from asyncpipe.ops.cache.changes import change
from asyncpipe.ops.cache.identity import Identifier, Identity
from asyncpipe.sources.files.halt import Halt
from asyncpipe.storage.fingerprint import Fingerprint
from asyncpipe.storage.folder import Folder


class Site:
    def __init__(self, parent: Path, identifier: Identifier) -> None:
        self._parent = parent
        self._identifier = identifier
        self._found: tuple[Folder, Identity, list[Fingerprint]] | None = None

    def locate(self, halt: Halt) -> Folder:
        """Call it before the other methods."""
        if self._found is None:
            identity, prints = self._identifier.identify(halt)
            self._found = Folder(self._parent.absolute(), identity.digest), identity, prints
        return self._found[0]

    def prepare(self, inner: bool) -> tuple[Path, str] | None:
        """Make the folder. If it is new and takes the place of another, gives that one and the reason."""
        assert self._found is not None
        folder, identity, _ = self._found
        replaced = None if folder.path.exists() else change(identity, folder.neighbours(), inner)
        folder.prepare(identity.plain())
        return replaced

    def publish(self, last: str) -> None:
        assert self._found is not None
        folder, _, prints = self._found
        folder.publish(last)
        self._identifier.absolve(prints)
