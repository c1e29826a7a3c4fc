"""Shared memory with no name in any file system, so that it goes with the last process however that ends."""

import contextlib
import importlib
import mmap
import os
import sys

Address = tuple[int | str, int]  # an inherited descriptor, or a tag on Windows; and the size
Span = tuple[int, int]  # an offset and a length

# A worker's status page holds two doubles. RUNNING is the number of the call that it is making, minus that number while
# it unpickles the call's chunk, or 0. SINCE is when that began, by `time.monotonic`, which all processes share.
RUNNING, SINCE = 0, 1
STATUS_BYTES = 16

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


class Shared:
    """New shared memory. Its pages cost nothing until they are committed or touched."""

    def __init__(self, size: int) -> None:
        self.descriptor = -1
        self._alias: mmap.mmap | None = None  # stays shared once parts of `map` are not
        if sys.platform == "win32":
            self.address: Address = (f"asyncpipe-{os.urandom(12).hex()}", size)
            self.map = attach(self.address)
            return
        self.descriptor = _anonymous_file()
        try:
            os.ftruncate(self.descriptor, size)
            self.map = _map(self.descriptor, size)
        except BaseException:
            self.close_descriptor()
            raise
        self.address = (self.descriptor, size)

    def commit(self, offset: int, size: int) -> None:
        """Raise `OSError` now if the memory is not to be had. Touching it would be a bus error."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, offset, size)

    def discard(self, offset: int, size: int) -> None:
        """Give the pages back to the system."""
        advice = getattr(mmap, "MADV_REMOVE", None) or getattr(mmap, "MADV_FREE", None)
        if advice is not None:
            with contextlib.suppress(OSError):
                (self._alias or self.map).madvise(advice, offset, size)
                if self._alias is not None:
                    self.map.madvise(mmap.MADV_DONTNEED, offset, size)

    def make_private(self, offset: int, size: int) -> bool:
        """Keep this process's writes to itself from now on, without copying. False where that cannot be done."""
        if sys.platform != "linux" or self.descriptor < 0:
            return False
        try:
            self._alias = self._alias or _map(self.descriptor, len(self.map))
            _map_over(self.map, self.descriptor, mmap.MAP_PRIVATE, offset, size)
        except OSError:
            return False
        return True

    def close_descriptor(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def attach(address: Address) -> mmap.mmap:
    handle, size = address
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=str(handle))
    try:
        return mmap.mmap(int(handle), size)
    finally:
        os.close(int(handle))


def _map(descriptor: int, size: int) -> mmap.mmap:
    """`mmap` keeps a copy of the descriptor, which every array over the memory would then hold open."""
    if sys.version_info >= (3, 13):
        return mmap.mmap(descriptor, size, trackfd=False)
    memory = mmap.mmap(-1, size)
    _map_over(memory, descriptor, mmap.MAP_SHARED, 0, size)
    return memory


def _map_over(memory: mmap.mmap, descriptor: int, sharing: int, offset: int, size: int) -> None:
    """Put a part of the file in the place of that part of `memory`, in one step."""
    import ctypes

    address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + offset
    remap = ctypes.CDLL(None, use_errno=True).mmap
    remap.restype = ctypes.c_void_p
    remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    if remap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "shared memory cannot be mapped")


def _anonymous_file() -> int:
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("asyncpipe")  # not bounded by the size of /dev/shm
    with contextlib.suppress(ImportError, OSError):
        # `multiprocessing.shared_memory` wraps the same calls, but starts a process to track the name.
        posix = importlib.import_module("_posixshmem")
        name = f"/ap-{os.urandom(8).hex()}"
        descriptor: int = posix.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=0o600)
        posix.shm_unlink(name)
        return descriptor
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
