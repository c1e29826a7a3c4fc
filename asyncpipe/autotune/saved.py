"""The file that holds a model: versioned, checksummed JSON, with the nodes in a flat list."""

import contextlib
import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

from asyncpipe.autotune import nodes
from asyncpipe.autotune.nodes import Interleave, Node, Parameter
from asyncpipe.errors import DataError

_FORMAT = "asyncpipe-model"
_VERSION = 1
_KINDS: dict[str, type[Node]] = {
    "source": nodes.Source,
    "known_ratio": nodes.KnownRatio,
    "unknown_ratio": nodes.UnknownRatio,
    "async_known_ratio": nodes.AsyncKnownRatio,
    "interleave": nodes.Interleave,
    "async_interleave": nodes.AsyncInterleave,
    "unknown": nodes.Unknown,
}
_LINKS = ("inputs", "finished")


def kind_of(node: Node) -> str:
    return next(name for base in type(node).__mro__ for name, kind in _KINDS.items() if kind is base)


def encode_nodes(root: Node) -> list[dict[str, Any]]:
    order = [root]
    for node in order:
        order += node.inputs + (node.finished if isinstance(node, Interleave) else [])
    places = {node: place for place, node in enumerate(order)}
    return [_encode_node(node, places) for node in order]


def _encode_node(node: Node, places: dict[Node, int]) -> dict[str, Any]:
    kind = kind_of(node)
    record: dict[str, Any] = {"kind": kind}
    for field in dataclasses.fields(_KINDS[kind]):
        value = getattr(node, field.name)
        if field.name in _LINKS:
            value = [places[source] for source in value]
        record[field.name] = dataclasses.asdict(value) if isinstance(value, Parameter) else value
    return record


def decode_nodes(records: list[dict[str, Any]]) -> Node:
    built: dict[int, Node] = {}
    for place in reversed(range(len(records))):
        fields = dict(records[place])
        for name, value in fields.items():
            if name in _LINKS:
                fields[name] = [built.pop(source) for source in value]
            elif isinstance(value, dict):
                fields[name] = Parameter(**value)
        built[place] = _KINDS[fields.pop("kind")](**fields)
    return built[0]


def write(path: Path, body: dict[str, Any]) -> None:
    """A reader finds the old file or the new one, never a part."""
    text = json.dumps({"format": _FORMAT, "version": _VERSION, "checksum": _checksum(body), "model": body}, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        draft.write_text(text + "\n", encoding="ascii")
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def read(path: Path) -> Any:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is not complete JSON") from error
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise DataError(f"{path} is not an asyncpipe model; give a file that model_dir= or Model.save wrote")
    version = document.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise DataError(
            f"{path} was written by a newer asyncpipe (model format {version}, this one reads {_VERSION}); "
            "upgrade asyncpipe, or delete the file"
        )
    if version != _VERSION or document.get("checksum") != _checksum(document.get("model")):
        raise damaged(path, "its version or checksum is wrong")
    return document["model"]


def damaged(path: Path, why: str) -> DataError:
    return DataError(f"the model in {path} is damaged: {why}; delete the file, and the next run writes a new one")


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
