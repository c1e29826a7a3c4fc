"""`padded_batch`: a batch whose members are first padded to one shape."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._elements.padding import collate_padded
from asyncpipe._ops.batch import Batch, Batching, Collation
from asyncpipe._ops.timed_batch import TimedBatch


@dataclass(eq=False, repr=False)
class _Padded(Batching):
    """The base of the immutable nodes whose collation pads."""

    padded_shapes: Any
    padding_values: Any

    def collation(self) -> Collation:
        return padded_collation(self.padded_shapes, self.padding_values)

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"padded_shapes": self.padded_shapes, "padding_values": self.padding_values}


@dataclass(eq=False, repr=False)
class PaddedBatch(_Padded, Batch):
    """The immutable node of `padded_batch`. It has the stage and the state of a `Batch`."""

    kind = "padded_batch"


@dataclass(eq=False, repr=False)
class TimedPaddedBatch(_Padded, TimedBatch):
    """The immutable node of `padded_batch(timeout=)`. It has the stage and the state of a `TimedBatch`."""

    kind = "timed padded batch"


def padded_collation(padded_shapes: Any, padding_values: Any) -> Collation:
    return Collation(lambda group: collate_padded(group, padded_shapes, padding_values), builtin=True)
