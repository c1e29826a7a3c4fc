"""The memory that a view keeps alive beyond its own bytes, as a small crop keeps its whole image.

That counts only if the view alone holds it. The rows of an array that the program keeps anyway cost nothing more.
"""

import functools
import gc
import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np

_OWN_REFERENCES = 2  # Those of a local variable or a container here, and of the call that counts them.
_REMEMBERED_BUFFERS = 16


def bytes_behind_buffers(groups: Iterable[tuple[list[Any], float]]) -> float:
    """What only these NumPy arrays and memory views keep alive, beyond their own bytes. Each group has a weight."""
    bases: dict[int, Any] = {}
    views_of: dict[int, dict[int, int]] = {}  # By the id of a base, the bytes of each view by its id.
    weights: dict[int, float] = {}
    for views, weight in groups:
        for view in views:
            if (key := id(_base_of(view))) != id(None):
                bases[key] = _base_of(view)
                views_of.setdefault(key, {})[id(view)] = view.nbytes
                weights[key] = weight
    total = 0.0
    for key, references in zip(bases, list(map(sys.getrefcount, bases.values())), strict=True):
        if references - _OWN_REFERENCES <= len(views_of[key]):
            total += weights[key] * max(0, _bytes_owned(bases[key]) - sum(views_of[key].values()))
    return total


def _base_of(value: Any) -> Any:
    """The object that has the data of `value`, or leads to it. None if there is no such object."""
    if isinstance(value, np.ndarray):
        return value.base
    if type(value).__name__ in ("memoryview", "managedbuffer"):  # The slices of a memory view share the second.
        return next(iter(gc.get_referents(value)), None)
    return None


def _bytes_owned(base: Any) -> int:
    """The size of the data at the end of a chain of bases, or 0 if something else holds a link of that chain."""
    while (chain := [_base_of(base)])[0] is not None:
        if max(map(sys.getrefcount, chain)) - _OWN_REFERENCES > 1:
            return 0
        base = chain[0]
    if isinstance(base, (bytes, bytearray)):
        return len(base)
    # Any other owner is a mapped file, or a library's buffer that may have other users.
    return base.nbytes if isinstance(base, np.ndarray) else 0


def tensor_bytes(tensor: Any) -> int:
    """The bytes of a torch tensor, or of its whole storage if nothing else uses that."""
    if tensor.is_sparse:
        return int(tensor._values().nbytes + tensor._indices().nbytes)
    size: int = tensor.nbytes
    if tensor._base is None:
        return size
    storage = tensor.untyped_storage()
    # A storage that cannot be resized is borrowed, from NumPy for example, and torch cannot tell who else uses it.
    is_sole_user = storage.nbytes() > size and storage.resizable() and _users(tensor) == _users_of_lone_view()
    return storage.nbytes() if is_sole_user else size


def _users(view: Any) -> tuple[int, int, int] | None:
    """Counts of the references to a view's base and storage. What they include varies with torch's version."""
    try:
        storage = view.untyped_storage()
        storage_users = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
        return sys.getrefcount(view._base), view._base._use_count(), storage_users
    except AttributeError:  # These counts are private.
        return None


@functools.cache
def _users_of_lone_view() -> tuple[int, ...]:
    return _users(sys.modules["torch"].empty(2, device="cpu")[:1]) or ()


class ArrowSlices:
    """Measures one stage's Arrow arrays and tables, with the buffers that they are slices of. It is for one thread.

    Arrow does not tell who else uses a buffer. So the first slice that is seen of one pays for it, and the others count
    only their own bytes. The very first buffer is presumed to be that of a table which the program keeps.
    """

    def __init__(self) -> None:
        self._payers: OrderedDict[int, int | None] = OrderedDict()  # By a buffer's address, the offset of that slice.

    def bytes_of(self, data: Any) -> int:
        size: int = data.nbytes
        whole: int = data.get_total_buffer_size()
        if whole <= 2 * size or not size:
            return size
        column = data.column(0) if hasattr(data, "column") else data
        array = column.chunk(0) if hasattr(column, "chunk") else column
        address = next((buffer.address for buffer in array.buffers() if buffer is not None), 0)
        payer = self._payers.setdefault(address, array.offset if self._payers else None)
        self._payers.move_to_end(address)
        if len(self._payers) > _REMEMBERED_BUFFERS:
            self._payers.popitem(last=False)
        return whole if payer == array.offset else size
