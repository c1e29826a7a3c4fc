"""Brings batches to the device: `prepare` works ahead in the pipeline, and `hand_over` on the consumer's thread."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._engine.limits import AUTOTUNE
from asyncpipe._executors.serial import OnThread
from asyncpipe._executors.switch import Settings
from asyncpipe._ops.map.ordered import Map
from asyncpipe._util.threads import SerialThread
from asyncpipe.dataset import Dataset
from asyncpipe.torch.tensors import map_leaves, moves_itself, to_tensors, torch

_SCARCE_BUFFER = 2  # Batches that may wait in pinned or device memory, which the tuner's budget does not cover.


@dataclass(eq=False, repr=False)
class _Prepare(Map):
    """An immutable map that no state records, so that a state fits any device, and the bare dataset too."""

    excluded_from_state = True


def checked_device(device: Any) -> Any:
    """The device with its index, which for `"cuda"` is the calling thread's current one."""
    if device is None:
        return None
    if isinstance(device, bool) or not isinstance(device, (str, int, torch.device)):
        raise TypeError(f'device must be a torch.device, a name such as "cuda:0" or an index, not {device!r}')
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device={device!r} cannot be used here: {reason}") from error


class Transfer:
    """Converts, pins and moves a loader's batches. A batch is complete on its device when it is given.

    It never changes. `prepare` runs on one worker thread of the pipeline, and `hand_over` on the consumer's thread.
    """

    def __init__(self, device: Any, pin_memory: bool, convert: bool) -> None:
        self._device = device
        self._convert = convert
        self._pin = pin_memory and torch.cuda.is_available()
        self._stream = torch.cuda.Stream(device) if device is not None and device.type == "cuda" else None
        self._gpu = None  # The GPU that `prepare` works with, if any.
        if self._stream is not None:
            self._gpu = device
        elif self._pin:
            self._gpu = torch.cuda.current_device()

    def after(self, dataset: Dataset[Any], buffer_size: int | None, *, works_ahead: bool) -> Dataset[Any]:
        """`dataset` with the stages that prepare its batches, and a buffer if it `works_ahead`."""
        if self._gpu is not None:
            on_demand = Settings(executor=OnThread(SerialThread()))
            settings = Settings(parallelism=1, executor="thread", buffer_size=0) if works_ahead else on_demand
            name = "pin_memory" if self._stream is None else "to_device"
            dataset = Dataset(_Prepare(dataset._node, self.prepare, settings, name=name))
            buffer_size = buffer_size or _SCARCE_BUFFER
        elif self._convert:
            dataset = Dataset(_Prepare(dataset._node, to_tensors, Settings(), name="to_tensors"))
        return dataset.prefetch(buffer_size or AUTOTUNE) if works_ahead else dataset

    def prepare(self, batch: Any) -> Any:
        torch.cuda.set_device(self._gpu)  # Each thread starts on GPU 0, and would set up a context there.
        if self._convert:
            batch = to_tensors(batch)
        if self._pin:
            batch = map_leaves(_pinned, batch, lambda value: hasattr(type(value), "pin_memory"))
        if self._stream is None:
            return batch
        with torch.cuda.stream(self._stream):
            moved = map_leaves(self._copied, batch, moves_itself)
        # Waiting here holds up nobody. The step then needs no event, the source may be reused as soon as it is
        # dropped, and a failed copy is an error in its batch's place. A blocking event sleeps; a stream would spin.
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return moved

    def hand_over(self, batch: Any) -> Any:
        return batch if self._device is None else map_leaves(self._handed_over, batch, moves_itself)

    def _copied(self, value: Any) -> Any:
        return value.to(self._device, non_blocking=True) if _is_dense(value) else value

    def _handed_over(self, value: Any) -> Any:
        if self._stream is not None and _is_dense(value):
            # It was allocated on the side stream, which would reuse its memory as soon as Python drops it, while
            # the step's kernels are still queued.
            value.record_stream(torch.cuda.current_stream(self._device))
            return value
        # What cannot be recorded is moved on the consumer's own stream, and so is all for other kinds of device.
        return value.to(self._device) if moves_itself(value) else value


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _pinned(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.pin_memory() if _is_dense(value) and value.device.type == "cpu" else value
    return value.pin_memory() if hasattr(type(value), "pin_memory") else value
