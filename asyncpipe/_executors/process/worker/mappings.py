"""Pickles arrays and tensors that lie in shared mappings by reference, for a receiver on the same machine."""

import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

from asyncpipe._util.origins import portable


class _Call:
    """Pickles as the result of a call. One object stands for each mapping, so the receiver maps it once."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        self._reduction = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class SharedMappings:
    """Finds the reductions by which the receiver maps the memory that the sender has mapped. It serves one pickler.

    Where that cannot be done, as for a deleted file or a copy-on-write mapping, the answer is None: copy the data.
    """

    def __init__(self) -> None:
        self._calls: dict[int, _Call | None] = {}  # by the address of the mapping

    def reduce(self, value: Any) -> Any:
        if (numpy := sys.modules.get("numpy")) and type(value) in (numpy.ndarray, numpy.memmap):
            return self._reduce_array(value, numpy)
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            return self._reduce_tensor(value, torch)
        return None

    def _reduce_array(self, array: Any, numpy: Any) -> Any:
        whole = array
        while isinstance(whole.base, numpy.ndarray):
            whole = whole.base
        if type(whole) is not numpy.memmap or type(whole.base) is not mmap.mmap or not array.size:
            return None
        address = whole.ctypes.data
        if address not in self._calls:
            can_share = whole.mode != "c" and whole.filename and _is_still_named(address, whole.filename)
            mode = "r" if whole.mode == "r" else "r+"  # "w+" would empty the file
            arguments = str(whole.filename), "u1", mode, whole.offset, whole.nbytes
            self._calls[address] = _Call(numpy.memmap, *arguments) if can_share else None
        if (mapping := self._calls[address]) is None:
            return None
        layout = array.shape, array.dtype, array.ctypes.data - address, array.strides
        return _view_of_array, (mapping, type(array), *layout)

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not (is_plain and tensor.is_shared() and tensor.numel()) or tensor.requires_grad or vars(tensor):
            return None
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address not in self._calls:
            self._calls[address] = _shared_storage(storage, torch)
        if (mapping := self._calls[address]) is None:
            return None
        return _view_of_storage, (mapping, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _is_still_named(address: int, path: str) -> bool:
    """Whether `path` is still the file that is mapped at `address`. Only Linux tells if another has replaced it."""
    if sys.platform != "linux":
        return os.path.exists(path)
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, end = (int(bound, 16) for bound in line.partition(b" ")[0].split(b"-"))
            if start <= address < end:
                return line.endswith(b" %s\n" % os.fsencode(os.path.realpath(path)))
    return False


def _shared_storage(storage: Any, torch: Any) -> _Call | None:
    """These are the private methods by which `torch.multiprocessing` sends a storage."""
    if path := storage.filename:
        path = os.path.abspath(path)
        is_named = _is_still_named(storage.data_ptr(), path)
        return _Call(_storage_of_file, path, storage.nbytes(), None) if is_named else None
    if torch.multiprocessing.get_sharing_strategy() == "file_system":
        return _Call(_storage_of_handle, *storage._share_filename_cpu_())
    descriptor, size = storage._share_fd_cpu_()
    return _Call(_storage_of_file, f"/proc/{os.getpid()}/fd/{descriptor}", size, os.fstat(descriptor).st_ino)


@portable
def _storage_of_file(path: str, size: int, inode: int | None) -> Any:
    """`inode` only tells apart the pickles of two storages that have had one descriptor in turn."""
    return __import__("torch").UntypedStorage.from_file(path, True, size)


@portable
def _storage_of_handle(*handle: Any) -> Any:
    return __import__("torch").UntypedStorage._new_shared_filename_cpu(*handle)


@portable
def _view_of_storage(storage: Any, dtype: Any, *layout: Any) -> Any:
    return __import__("torch").empty(0, dtype=dtype).set_(storage, *layout)


@portable
def _view_of_array(mapping: Any, cls: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    view = __import__("numpy").ndarray.__new__(cls, shape, dtype, mapping, offset, strides)
    if cls is type(mapping):
        vars(view).update(vars(mapping))  # its file's name, and what `flush` needs
    return view
