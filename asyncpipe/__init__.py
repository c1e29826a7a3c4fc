"""Streaming input pipelines for asyncio: parallel, self-tuning and exactly resumable.

>>> list(ap.range(6).map(lambda x: x * x).batch(3))
[array([0, 1, 4]), array([ 9, 16, 25])]
"""

import sys as _sys

from asyncpipe._engine.limits import AUTOTUNE, Autotune
from asyncpipe._engine.metrics import StageStats
from asyncpipe._executors.rate_limit import RateLimit
from asyncpipe._executors.retry import Retry
from asyncpipe._ops.operator import Operator
from asyncpipe._report.report import Report
from asyncpipe._runtime.iterators import AsyncIterator, Iterator
from asyncpipe._sinks.summary import WriteSummary
from asyncpipe.batcher import Batcher
from asyncpipe.constructors import (
    choose_from_datasets,
    count,
    from_cursor,
    from_items,
    from_iterable,
    from_partitions,
    from_queue,
    from_slices,
    merge,
    merge_states,
    range,
    sample_from_datasets,
    using,
)
from asyncpipe.dataset import Dataset
from asyncpipe.errors import CheckpointError, DataError, PipelineError, PipelineWarning, WorkerError
from asyncpipe.readers import (
    list_files,
    read_csv,
    read_fixed_length,
    read_jsonl,
    read_parquet,
    read_remote,
    read_tar,
    read_text,
    read_tfrecord,
)

__version__ = "0.2.0"

# A pickle names the module that defined a class, and users keep these values in their own checkpoints and configs.
_sys.modules[f"{__name__}.engine.limit"] = _sys.modules[Autotune.__module__]
_sys.modules[f"{__name__}.engine.meter"] = _sys.modules[StageStats.__module__]
_sys.modules[f"{__name__}.executors.retry"] = _sys.modules[Retry.__module__]

__all__ = [
    "AUTOTUNE",
    "AsyncIterator",
    "Autotune",
    "Batcher",
    "CheckpointError",
    "DataError",
    "Dataset",
    "Iterator",
    "Operator",
    "PipelineError",
    "PipelineWarning",
    "RateLimit",
    "Report",
    "Retry",
    "StageStats",
    "WorkerError",
    "WriteSummary",
    "choose_from_datasets",
    "count",
    "from_cursor",
    "from_items",
    "from_iterable",
    "from_partitions",
    "from_queue",
    "from_slices",
    "list_files",
    "merge",
    "merge_states",
    "range",
    "read_csv",
    "read_fixed_length",
    "read_jsonl",
    "read_parquet",
    "read_remote",
    "read_tar",
    "read_text",
    "read_tfrecord",
    "sample_from_datasets",
    "using",
]
