"""The folder that one pipeline's cache uses, through all its rounds. Every method blocks."""

import contextlib
from pathlib import Path

from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe._io.storage import Storage
from asyncpipe._ops.cache.changes import change
from asyncpipe._ops.cache.folder import Folder
from asyncpipe._ops.cache.identity import Findings, Identifier, Identity

_CHEAP_NOTE = 0.001


class CacheLocation:
    """Finds the folder once, so that all rounds of one pass agree on it."""

    def __init__(self, parent: Path, identifier: Identifier) -> None:
        self._parent = parent
        self._identifier = identifier
        self._found: tuple[Folder, Identity, Findings] | None = None
        self._ration = SnapshotThrottle(_CHEAP_NOTE)

    def locate(self, storage: Storage) -> Folder:
        """Call it before the other methods."""
        if self._found is None:
            identity, findings = self._identifier.identify(storage)
            self._found = Folder(Path(storage.session.folder, self._parent), identity.digest), identity, findings
        return self._found[0]

    def prepare(self, inner: bool) -> tuple[Path, str] | None:
        """Make the folder. If it is new and takes the place of another, gives that one and the reason."""
        assert self._found is not None
        folder, identity, _ = self._found
        replaced = None if folder.path.exists() else change(identity, folder.neighbours(), inner)
        folder.prepare(identity.plain())
        return replaced

    @property
    def wants_a_note(self) -> bool:
        """Whether `note_changes` has anything to do, and can be afforded. This does not block."""
        return self._found is not None and bool(self._found[2].changing) and self._ration.is_due

    def note_changes(self) -> None:
        """Call it just after upstream has run. Once a pass is left alone, a change may be the program's own edit."""
        assert self._found is not None
        with contextlib.suppress(RuntimeError):  # a call that is under way has resized a container
            self._ration.take(self._found[2].changing.record_changes)

    def publish(self, last: str) -> None:
        assert self._found is not None
        folder, _, findings = self._found
        folder.publish(last)
        self._identifier.absolve(findings.prints)
