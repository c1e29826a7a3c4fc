"""Which upstream a file cache belongs to, in parts, so that a warning can say what changed. All of it blocks."""

import os
import reprlib
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from asyncpipe._engine.node import DatasetBase, Node, OneToOne
from asyncpipe._fingerprint.digest import Fingerprint, fingerprints
from asyncpipe._fingerprint.mutable_inputs import MutableInputs
from asyncpipe._fingerprint.mutations import Mutations
from asyncpipe._formats.base import listing_or_error
from asyncpipe._io.paths import File, is_url, redact
from asyncpipe._io.storage import Storage, expand, look_up
from asyncpipe._sources.rewinding import is_one_shot

_NAMED_FILES = 1000  # with more, a warning does not say which one changed


class Part(NamedTuple):
    """One thing that decides the elements."""

    stage: int
    label: str
    text: str | None  # how to show it, if it can be shown
    digest: bytes
    details: dict[str, bytes]


class Identity(NamedTuple):
    """Plain values, stored in the cache's folder."""

    kinds: list[str]
    names: list[str]
    parts: list[Part]

    @property
    def digest(self) -> bytes:
        return _digest([self.kinds, [(part.stage, part.label, part.digest) for part in self.parts]])

    def plain(self) -> list[Any]:
        return [self.kinds, self.names, [list(part) for part in self.parts]]


class Findings(NamedTuple):
    """The functions and the contents of an upstream, at one moment."""

    prints: list[Fingerprint]  # one for each ingredient
    changing: MutableInputs
    inner: list[Node]  # of the datasets that the functions refer to


class Identifier:
    """Works out the identity of one cache node, afresh for each pass."""

    def __init__(self, upstream: Node, version: Any) -> None:
        self._nodes = _stages(upstream)
        self._version = version
        self._ingredients = [(at, *pair) for at, node in enumerate(self._nodes) for pair in _ingredients(node).items()]
        self._aliases: dict[tuple[int, bytes | None], Fingerprint] = {}

    def identify(self, storage: Storage) -> tuple[Identity, Findings]:
        """The identity now, and what `absolve` needs."""
        prints, changing, inner = findings = self._find()
        for index, (_, _, value) in enumerate(self._ingredients):
            if is_one_shot(value):  # reading uses it up, so the first sight of it holds for good
                prints[index] = self._aliases.setdefault((index, None), prints[index])
            prints[index] = self._aliases.get((index, prints[index].digest), prints[index])
        last = len(self._nodes)
        parts = [Part(last, "version", reprlib.repr(self._version), _digest(self._version), {})]
        for at, node in enumerate(self._nodes):
            parts += [Part(at, key, reprlib.repr(value), _digest(value), {}) for key, value in _arguments(node).items()]
            parts += _file_parts(at, _files([node], storage))
        parts += _file_parts(last, _files(inner, storage))
        parts += [Part(at, key, None, *found) for (at, key, _), found in zip(self._ingredients, prints, strict=True)]
        parts += _changing_parts(last, changing.digests)
        kinds = [f"{node.kind}/{len(node.inputs)}" for node in self._nodes]
        return Identity(kinds, [node.name for node in self._nodes], parts), findings

    def absolve(self, before: list[Fingerprint]) -> None:
        """After a complete pass: what it changed itself, such as rows that a map edits in place, is no change."""
        for index, (old, new) in enumerate(zip(before, self._find().prints, strict=True)):
            if old.digest != new.digest:
                self._aliases[index, new.digest] = old

    def _find(self) -> Findings:
        try:
            return self._look()
        except RuntimeError:  # the loop's thread resized a container under us
            return self._look()

    def _look(self) -> Findings:
        inner: dict[Node, None] = {}

        def stand_in(value: Any) -> Any:
            if not isinstance(value, DatasetBase):
                return None
            nodes = _stages(value._node)
            inner.update(dict.fromkeys(nodes))
            return [(node.kind, _arguments(node), _ingredients(node)) for node in nodes]

        values = [value for _, _, value in self._ingredients]
        scratch = Mutations()
        prints = fingerprints(values, stand_in, scratch)
        changing = MutableInputs(values, scratch, stand_in)
        return Findings(prints, changing, list(inner))


def _stages(root: Node) -> list[Node]:
    return [node for node in root.walk() if not node.excluded_from_state]


def _arguments(node: Node) -> dict[str, Any]:
    # `enumerate().shard()` and `shard().enumerate()` are the same tree but for this.
    beneath = node.moved_selections if isinstance(node, OneToOne) else 0
    return node.arguments() | ({"the number of shards and shuffles after it": beneath} if beneath else {})


def _ingredients(node: Node) -> dict[str, Any]:
    found = dict(node.fingerprint_inputs())
    if hasattr(node, "format"):
        found["format"] = node.format
    return found


def _digest(value: Any) -> bytes:
    return fingerprints([value])[0].digest


def _changing_parts(stage: int, digests: list[tuple[str, bytes]]) -> list[Part]:
    """There is none unless such a value holds something, so all other caches keep the identity of release 0.1.0."""
    label = "a value that a function both reads and changes"
    details = {name: _digest(sorted(digest for other, digest in digests if other == name)) for name in dict(digests)}
    return [Part(stage, label, None, _digest(sorted(digest for _, digest in digests)), details)] if digests else []


def _files(nodes: Sequence[Any], local: Storage) -> list[File]:
    files: list[File] = []
    for node in nodes:
        if hasattr(node, "patterns"):
            files += _listed(node, Storage(local.session, node.storage_options, local.cancel_token))
        for value in node.fingerprint_inputs().values():
            if type(value) in (list, tuple) and value and _is_local_file(value[0], local):
                files += filter(
                    None, look_up([os.fspath(path) for path in value if _is_local_file(path, local)], local)
                )
    return files


def _is_local_file(value: Any, local: Storage) -> bool:
    return isinstance(value, str | PurePath) and not is_url(str(value)) and os.path.isfile(local.absolute(str(value)))


def _listed(node: Any, storage: Storage) -> list[File]:
    if hasattr(node, "format"):
        listings = node.format.files(node.patterns, storage)
    else:
        listings = [listing_or_error(expand, pattern, storage) for pattern in node.patterns]
    files: list[File] = []
    for pattern, listing in zip(node.patterns, listings, strict=True):
        if isinstance(listing, Exception) and not isinstance(listing, FileNotFoundError):
            raise listing
        files += [File(pattern)] if isinstance(listing, Exception) else listing  # upstream reports it, in its turn
    unseen = [file.path for file in files if file.version is None and is_url(file.path)]
    found = dict(zip(unseen, look_up(unseen, storage), strict=True))
    return [found.get(file.path) or file for file in files]


def _file_parts(stage: int, files: list[File]) -> list[Part]:
    facts = [(redact(file.path), file.size, file.version) for file in files]  # a URL's signature changes daily
    details = {f"the file {path}": repr(rest).encode() for path, *rest in facts} if len(facts) <= _NAMED_FILES else {}
    return [Part(stage, "the files", None, _digest(facts), details)] if facts else []
