"""The file that holds a model: versioned, checksummed JSON, with the nodes in a flat list. All of it blocks."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from asyncpipe._util.files import atomic_write
from asyncpipe.autotune import live, nodes
from asyncpipe.autotune.nodes import Interleave, Node, Parameter
from asyncpipe.errors import DataError

# Every name from here to `_KINDS`, and its order, is part of the stored format.
_FORMAT = "asyncpipe-model"
_VERSION = 2  # The newest. A file has the lowest version that holds all its kinds of node.

# The keys of the file's body.
CONSUMER_TIME = "consumer_time"
GOOD_ENOUGH = "good_enough"
RESULT = "result"
NOTES = "notes"
NODES = "nodes"

# A stored field has the name of a public attribute and constructor argument. One that is added to a class is not stored
# until it is listed here. Older releases refuse fields that they do not know, so that needs a new version.
_RESULT_FIELDS = ("algorithm", "cpu_budget", "ram_budget", "settings", "output_time", "buffered_bytes", "reason")
_PARAMETER_FIELDS = ("value", "minimum", "maximum", "tunable")
_NODE_FIELDS = (
    *("name", "inputs", "elements", "processing_time", "cpu_time", "gil_time", "bytes_consumed", "bytes_produced"),
    *("buffered_elements", "buffered_bytes", "tunable", "copies"),
)
_LINK_FIELDS = ("inputs", "finished")  # These hold nodes, which are stored as their indices in the list.
_KIND_KEY = "kind"


class _Kind(NamedTuple):
    """An immutable description of one stored kind of node."""

    cls: type[Node]
    extra_fields: tuple[str, ...] = ()  # They follow `_NODE_FIELDS`.
    version: int = 1


_KINDS = {
    "source": _Kind(nodes.Source, ("parallelism",)),
    "known_ratio": _Kind(nodes.KnownRatio, ("ratio",)),
    "unknown_ratio": _Kind(nodes.UnknownRatio),
    "async_known_ratio": _Kind(nodes.AsyncKnownRatio, ("ratio", "parallelism", "buffer_size", "elements_per_item")),
    "interleave": _Kind(nodes.Interleave, ("finished",)),
    "async_interleave": _Kind(nodes.AsyncInterleave, ("finished", "parallelism", "buffer_size")),
    "unknown": _Kind(nodes.Unknown),
    "step": _Kind(live.Step, ("ratios", "side_by_side"), version=2),
    "consumer": _Kind(live.Consumer, ("ratios", "side_by_side"), version=2),
    "calls": _Kind(live.Calls, ("parallelism",), version=2),
    "readers": _Kind(live.Readers, ("ratios", "side_by_side", "parallelism"), version=2),
    "buffer": _Kind(live.Buffer, ("ratios", "side_by_side", "buffer_size", "queues"), version=2),
}


def kind_of(node: Node) -> str:
    """The stored name of the node's class. For a user's subclass, it is that of the nearest base."""
    return next(name for base in type(node).__mro__ for name, kind in _KINDS.items() if kind.cls is base)


def encode_result(result: Any) -> dict[str, Any]:
    return {name: getattr(result, name) for name in _RESULT_FIELDS}


def encode_nodes(root: Node) -> list[dict[str, Any]]:
    """A record for each node, breadth first. The list is flat so that a deep pipeline cannot overflow JSON's stack."""
    ordered = [root]
    for node in ordered:  # The list grows as the loop runs.
        ordered += node.inputs
        if isinstance(node, Interleave):
            ordered += node.finished
    indices = {node: index for index, node in enumerate(ordered)}
    return [_encode_node(node, indices) for node in ordered]


def _encode_node(node: Node, indices: dict[Node, int]) -> dict[str, Any]:
    kind = kind_of(node)
    record: dict[str, Any] = {_KIND_KEY: kind}
    for name in (*_NODE_FIELDS, *_KINDS[kind].extra_fields):
        value = getattr(node, name)
        if name in _LINK_FIELDS:
            value = [indices[linked] for linked in value]
        elif isinstance(value, Parameter):
            value = {field: getattr(value, field) for field in _PARAMETER_FIELDS}
        record[name] = value
    return record


def decode_nodes(records: list[dict[str, Any]]) -> Node:
    """The root of the tree. Bad records raise `LookupError`, `TypeError` or `ValueError`."""
    # A node comes before its inputs, so build from the end. Each is taken only once, which rules out cycles.
    built: dict[int, Node] = {}
    for index in reversed(range(len(records))):
        fields = dict(records[index])
        for name, value in fields.items():
            if name in _LINK_FIELDS:
                fields[name] = [built.pop(linked) for linked in value]
            elif isinstance(value, dict):
                fields[name] = Parameter(**value)
        kind = _KINDS[fields.pop(_KIND_KEY)]
        built[index] = kind.cls(**fields)
    return built[0]


def write(path: Path, body: dict[str, Any]) -> None:
    """Write the file atomically, and make its folder if that is missing."""
    version = max(_KINDS[record[_KIND_KEY]].version for record in body[NODES])
    text = json.dumps({"format": _FORMAT, "version": version, "checksum": _checksum(body), "model": body}, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, encoding="ascii") as file:
        file.write(text + "\n")


def read(path: Path) -> Any:
    """The body that `write` was given. Raises `DataError` for a damaged file, a newer one or another kind of file."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damage_error(path, "it is not complete JSON") from error
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise DataError(f"{path} is not an asyncpipe model; give a file that model_dir= or Model.save wrote")
    version = document.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise DataError(
            f"{path} was written by a newer asyncpipe (model format {version}, this one reads {_VERSION}); "
            "upgrade asyncpipe, or delete the file"
        )
    if version not in range(1, _VERSION + 1) or document.get("checksum") != _checksum(document.get("model")):
        raise damage_error(path, "its version or checksum is wrong")
    return document["model"]


def damage_error(path: Path, reason: str) -> DataError:
    return DataError(f"the model in {path} is damaged: {reason}; delete the file, and the next run writes a new one")


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
