"""The bytes of a local file, pipe or device."""

import io
import os
import stat

from asyncpipe.errors import DataError

_DISCARD_BYTES = 1 << 20


class LocalFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._file = io.FileIO(path)
        status = os.fstat(self._file.fileno())
        self._size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._offset = 0

    def size(self) -> int | None:
        return self._size

    def read(self, count: int) -> bytes:
        data = self._file.read(count)
        self._offset += len(data)
        if not data and self._size and (size := os.fstat(self._file.fileno()).st_size) < self._size:
            raise DataError(
                f"{self._path}, byte {self._offset}: the file shrank from {self._size} to {size} bytes "
                "while it was being read; read it again once nothing writes to it"
            )
        return data

    def seek(self, offset: int) -> None:
        if self._size is not None or offset < self._offset:
            self._offset = self._file.seek(offset)
        while self._offset < offset and self.read(min(offset - self._offset, _DISCARD_BYTES)):
            pass

    def close(self) -> None:
        self._file.close()
