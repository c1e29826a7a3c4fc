"""The loader of the `Trainer`'s evaluations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from asyncpipe._runtime.consumer import Consumer
from asyncpipe.huggingface.prepared import PreparedLoader
from asyncpipe.huggingface.shares import Rows, rows_of, without_padding
from asyncpipe.torch.group import from_all_ranks


class EvaluationLoader(PreparedLoader):
    """Gives each sample once over all ranks, so that no padding counts in a batch's loss.

    Every step gathers, so a rank that has ended repeats a batch until the others have, and its results are dropped.
    """

    dataset = None  # The `Trainer` would take a pipeline's length for a number of samples.
    samples = 0  # That this rank has given, without those repeats.
    batch_rows = 0  # In the batch that was given last.

    def _marked(self, batches: Iterator[Any], consumer: Consumer) -> Iterator[Any]:
        own = super()._marked(batches, consumer)
        batch = next(own, None)
        has_batch = from_all_ranks(batch is not None)
        if not any(has_batch):
            return
        is_repeat = batch is None
        if not all(has_batch):
            borrowed = from_all_ranks(batch)[has_batch.index(True)]
            batch = borrowed if is_repeat else batch
        while True:
            rows = rows_of(batch, self._loader, consumer, is_last=False)._replace(real=0) if is_repeat else self._rows()
            if 0 < rows.real < rows.size:
                batch = without_padding(batch, rows)
                rows = rows._replace(size=rows.real)
            self._rows = partial(Rows, *rows)
            self.samples += rows.real
            self.batch_rows = rows.size
            is_repeat = is_repeat or self.end_of_dataloader  # From the next step on.
            self.end_of_dataloader = all(from_all_ranks(is_repeat))
            yield batch
            if self.end_of_dataloader:
                return
            if not is_repeat:
                batch = next(own)
