"""What asyncpipe's own functions and classes are called in a file cache's identity. Part of the cache's format.

Another library's function is known by its module's path and text. Ours cannot be, or an edit or a move in this package
would make every user's cache compute again. Each has a fixed name instead, and each function a fixed digest in place of
its module's text. The values are those of release 0.1.0, and never change.
"""

from typing import Any, NamedTuple

_PACKAGE = "asyncpipe"
_FORMATS = "asyncpipe.sources.files.formats"


class StableName(NamedTuple):
    """The immutable name of one of our functions or classes, and the digest that replaces that of its module's text."""

    name: str
    module_digest: bytes


class HasIdentityState:
    """The base of a class of ours whose attributes have changed since a release counted them in caches' identities."""

    def _identity_state(self) -> dict[str, Any]:
        """The released attributes in their order, and then whatever else decides its elements and is not a default."""
        raise NotImplementedError


class _Module(NamedTuple):
    """An immutable record of a module of release 0.1.0, whose path need not exist any more."""

    names: str  # Those that it defined, separated by spaces.
    digest: str = ""  # That of its text, in hex. Only a module with functions needs one.


_RELEASED = {
    "asyncpipe.constructors": _Module(
        "choose_from_datasets count from_items from_iterable from_slices range sample_from_datasets",
        "3baf11f88f2752e0e5a76874e0e4a6bc",
    ),
    "asyncpipe.readers": _Module(
        "list_files read_csv read_fixed_length read_jsonl read_parquet read_tar read_text read_tfrecord",
        "66c625061bba699779d0eedb51e4b209",
    ),
    "asyncpipe.remote": _Module("read_remote", "ba5f62c170126707b269b28a1efad524"),
    "asyncpipe.dataset": _Module("Dataset", "fec200dee3a83711630c85f39bbf90b6"),
    "asyncpipe.tfrecord": _Module(
        "Writer encode_example parse_example parse_sequence_example", "2be9b4c4b2034c6468ce92009adf5e35"
    ),
    "asyncpipe.ops.map.keyed": _Module("with_generator", "f468f68f132aa04ddc0e3e55852cff73"),
    "asyncpipe.autotune.waiting": _Module("wait_time", "bc8dc108130ff630dc04ae5143b41585"),
    "asyncpipe.service.app": _Module("make_app", "e1aa582496ada3f502e748caea78f246"),
    "asyncpipe.service.json_streams": _Module("stream_response", "8b524bb8671ad9a19348b3e4ea5670c9"),
    "asyncpipe.testing": _Module("assert_resumable", "5d602fa290c39235cb58e0bb1cb4a675"),
    "asyncpipe.autotune.model": _Module("Model Result"),
    "asyncpipe.autotune.nodes": _Module(
        "AsyncInterleave AsyncKnownRatio Interleave KnownRatio Node Parameter Source Unknown UnknownRatio"
    ),
    "asyncpipe.dask": _Module("DaskExecutor"),
    "asyncpipe.engine.limit": _Module("Autotune"),
    "asyncpipe.engine.meter": _Module("StageStats"),
    "asyncpipe.errors": _Module("CheckpointError DataError PipelineError PipelineWarning WorkerError"),
    "asyncpipe.executors.retry": _Module("Retry"),
    "asyncpipe.report.report": _Module("Report"),
    "asyncpipe.running.iterators": _Module("AsyncIterator Iterator"),
    "asyncpipe.torch.loader": _Module("Loader"),
    "asyncpipe.torch.epochs": _Module("Epochs Start"),
    "asyncpipe.torch.recipe": _Module("Recipe"),
    f"{_FORMATS}.csv.format": _Module("Csv"),
    f"{_FORMATS}.fixed": _Module("FixedLength"),
    f"{_FORMATS}.jsonl": _Module("JsonLines"),
    f"{_FORMATS}.parquet": _Module("Parquet"),
    f"{_FORMATS}.tar": _Module("Tar"),
    f"{_FORMATS}.text": _Module("Text"),
    f"{_FORMATS}.tfrecord": _Module("TFRecord"),
}
_RELEASED_PATHS = {name: path for path, module in _RELEASED.items() for name in module.names.split()}


def stable_name(thing: Any) -> StableName | None:
    """The fixed name of a function or a class of this package, or None for anything else.

    The look-up is by `__qualname__`, so what is listed above may move to another module but must keep its name. What is
    not listed is named without a module's path.

    >>> stable_name(ap.read_text).name, stable_name(len)
    ('asyncpipe.readers.read_text', None)
    """
    if str(getattr(thing, "__module__", "")).partition(".")[0] != _PACKAGE:
        return None
    name = thing.__qualname__
    path = _RELEASED_PATHS.get(name.partition(".")[0])
    if path is None:
        return StableName(f"{_PACKAGE}.{name}", b"")
    return StableName(f"{path}.{name}", bytes.fromhex(_RELEASED[path].digest))
