"""The key with which a server signs its tickets. It outlives the process, so that they hold after a restart."""

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path

VARIABLE = "ASYNCPIPE_SERVICE_KEY"
_BYTES = 32


def signing_key() -> bytes:
    if given := os.environ.get(VARIABLE):
        return hashlib.sha256(os.fsencode(given)).digest()
    try:
        return _stored(Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "asyncpipe")
    except (OSError, RuntimeError) as error:  # the second if there is no home folder
        logging.getLogger("asyncpipe.service").warning(
            "cannot keep a key (%s); set %s, so that clients resume quickly after a restart", error, VARIABLE
        )
        return os.urandom(_BYTES)


def _stored(folder: Path) -> bytes:
    path = folder / "service.key"
    if not path.exists():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as draft:  # readable by this user only
            draft.write(os.urandom(_BYTES))
            draft.flush()
            with contextlib.suppress(FileExistsError):  # another server has just made one
                os.link(draft.name, path)
    if len(key := path.read_bytes()) != _BYTES:
        raise OSError(f"{path} is damaged; delete it")
    return key
