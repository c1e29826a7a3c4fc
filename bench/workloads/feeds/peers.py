"""What several feeds' peers share."""

import numpy as np

from workloads.feeds.passes import Passes


def single_threaded_arrow():
    """More threads would only add to the CPU time."""
    import pyarrow

    pyarrow.set_cpu_count(1)
    return pyarrow


def to_numpy(batch):
    """The columns of an Arrow batch, as read-only views. Equally long lists become a matrix."""
    import pyarrow

    def convert(column):
        if pyarrow.types.is_list(column.type):
            return column.flatten().to_numpy().reshape(len(column), -1)
        return column.to_numpy()

    return dict(zip(batch.schema.names, map(convert, batch.columns), strict=True))


def arrow_batches(path, size):
    import pyarrow.parquet as pq

    single_threaded_arrow()
    with pq.ParquetFile(path) as file:
        yield from map(to_numpy, file.iter_batches(size, use_threads=False))


def sliced(blocks, size):
    """Cuts dicts of columns into batches. Only a batch that spans two blocks is a copy."""
    rest = {}
    for block in blocks:
        length, start = len(next(iter(block.values()))), 0
        if rest:
            start = size - len(next(iter(rest.values())))
            rest = {name: np.concatenate([rest[name], column[:start]]) for name, column in block.items()}
            if start > length:
                continue
            yield rest
        while start + size <= length:
            yield {name: column[start : start + size] for name, column in block.items()}
            start += size
        rest = {name: column[start:] for name, column in block.items()} if start < length else {}
    if rest:
        yield rest


def streaming_dataset(format, files, **options):
    import datasets

    return datasets.load_dataset(format, data_files=files, split="train", streaming=True, **options)


def streamed_parquet(corpus, size, format):
    """Batches from `datasets`, in its NumPy format, or as Arrow tables that are converted by hand."""

    def convert(table):
        return to_numpy(table.combine_chunks().to_batches()[0])

    single_threaded_arrow()
    ds = streaming_dataset("parquet", str(corpus.path)).with_format(format)
    return Passes(lambda: map(convert, ds.iter(size)) if format == "arrow" else ds.iter(size))


def document_features():
    """Given these, `datasets` does not read ahead to find the types."""
    from datasets import Features, List, Value

    text = Value("string")
    meta = {"language": text, "score": Value("float64"), "words": Value("int64"), "tags": List(text)}
    return Features({"id": Value("int64"), "url": text, "text": text, "meta": meta})
