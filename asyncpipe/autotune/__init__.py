"""The performance model behind `AUTOTUNE`, and its two optimisers.

A running pipeline builds and optimises such a model by itself. Use this module to look at one that `model_dir=` saved,
or to ask what another budget would buy. Times are in seconds.

>>> from asyncpipe.autotune import AsyncKnownRatio, Model, Parameter, Source
>>> files = Source("read", elements=100, processing_time=0.01)
>>> decode = AsyncKnownRatio("decode", [files], parallelism=Parameter(), elements=100, processing_time=2.0)
>>> Model(decode).optimize("gradient_descent", cpu_budget=4).settings
{'decode.parallelism': 4}
"""

from asyncpipe.autotune.model import Model, Result
from asyncpipe.autotune.nodes import (
    AsyncInterleave,
    AsyncKnownRatio,
    Interleave,
    KnownRatio,
    Node,
    Parameter,
    Source,
    Unknown,
    UnknownRatio,
)
from asyncpipe.autotune.waiting import wait_time

__all__ = [
    "AsyncInterleave",
    "AsyncKnownRatio",
    "Interleave",
    "KnownRatio",
    "Model",
    "Node",
    "Parameter",
    "Result",
    "Source",
    "Unknown",
    "UnknownRatio",
    "wait_time",
]
