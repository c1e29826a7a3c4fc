"""`padded_batch`: a batch whose members are first padded to one shape."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._elements.padding import collate_padded
from asyncpipe._ops.batch import Batch


@dataclass(eq=False, repr=False)
class PaddedBatch(Batch):
    kind = "padded_batch"

    padded_shapes: Any
    padding_values: Any

    def stack(self, elements: list[Any]) -> Any:
        return collate_padded(elements, self.padded_shapes, self.padding_values)

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"padded_shapes": self.padded_shapes, "padding_values": self.padding_values}
