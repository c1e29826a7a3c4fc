"""The identity of a file cache's upstream, which names the cache's folder.

An identity covers the stages, their arguments, their functions, the data that they hold, and the sizes and versions of
their files. It is kept in parts, so that a warning can say what has changed since an older cache was written.

What is hashed here, with its labels, its order and its Python types, is part of the cache's format. Any change to it
makes every user's cache compute again. Everything here may block, so it runs on threads.
"""

import os
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from asyncpipe._checkpoint.signature import signed_nodes
from asyncpipe._engine.node import DatasetBase, FileSet, Node, OneToOne
from asyncpipe._fingerprint.digest import Fingerprint, fingerprints
from asyncpipe._fingerprint.mutable_inputs import MutableInputs
from asyncpipe._fingerprint.mutations import Mutations
from asyncpipe._formats.base import listing_or_error
from asyncpipe._io.paths import File, is_url, redact
from asyncpipe._io.storage import Storage, expand, look_up
from asyncpipe._sources.from_iterable.opening import is_one_shot

_MAX_NAMED_FILES = 1000  # With more files than this, a warning does not say which one has changed.
_MAX_NAMED_CHANGES = 4

# An older cache has no nodes to ask, only the kinds and labels that it stored. These say which rank wrote it.
_RANK_KINDS = ("shard/", "split/", "from_partitions/")
_RANK_LABEL = "index"


class Part(NamedTuple):
    """The immutable digest of one thing that decides the elements."""

    stage: int  # An index into the identity's stages, or one past the last for what belongs to none of them.
    label: str
    text: str | None  # The value as a warning shows it, if it can be shown.
    digest: bytes
    details: dict[str, bytes]  # The digests of its pieces, by their names.


class Identity(NamedTuple):
    """An immutable description of an upstream. The cache's folder keeps it, with the fields in this order."""

    kinds: list[str]  # For each stage, its kind and its number of inputs.
    names: list[str]  # Only for warnings, as are a part's `text` and `details`.
    parts: list[Part]

    @property
    def digest(self) -> bytes:
        return _digest([self.kinds, [(part.stage, part.label, part.digest) for part in self.parts]])

    def to_plain(self) -> list[Any]:
        return [self.kinds, self.names, [list(part) for part in self.parts]]

    @staticmethod
    def from_plain(plain: Any) -> "Identity":
        return Identity(plain[0], plain[1], [Part(*part) for part in plain[2]])


class Analysis(NamedTuple):
    """What an upstream's functions and data were when one pass began. That pass's threads use it."""

    fingerprints: list[Fingerprint]  # One for each of the nodes' fingerprinted values.
    mutable_inputs: MutableInputs
    inner_nodes: list[Node]  # Those of the datasets that the functions refer to.


class _Value(NamedTuple):
    """An immutable reference to a function or to data of one stage."""

    stage: int
    label: str
    value: Any


class Identifier:
    """Works out the identity of one cache's upstream, afresh for each pass. Any thread may use it.

    It remembers what earlier passes of this process have themselves done to the data, since that is no change.
    """

    def __init__(self, upstream: Node, version: Any) -> None:
        self._nodes = signed_nodes(upstream)
        self._version = version
        self._values = [
            _Value(stage, label, value)
            for stage, node in enumerate(self._nodes)
            for label, value in fingerprinted_values(node).items()
        ]
        # Both have a value's index in the key, and give the fingerprint that counts in place of its present one.
        self._first_seen: dict[int, Fingerprint] = {}
        self._before_own_changes: dict[tuple[int, bytes], Fingerprint] = {}

    def identify(self, storage: Storage) -> tuple[Identity, Analysis]:
        analysis = self._analyse()
        prints = [self._original(index, present) for index, present in enumerate(analysis.fingerprints)]
        no_stage = len(self._nodes)
        parts = [_shown_part(no_stage, "version", self._version)]
        for stage, node in enumerate(self._nodes):
            parts += [_shown_part(stage, label, value) for label, value in _arguments(node).items()]
            parts += _file_parts(stage, _files([node], storage))
        parts += _file_parts(no_stage, _files(analysis.inner_nodes, storage))
        for value, found in zip(self._values, prints, strict=True):
            parts.append(Part(value.stage, value.label, None, found.digest, found.details))
        parts += _mutable_input_parts(no_stage, analysis.mutable_inputs.digests)
        kinds = [f"{node.kind}/{len(node.inputs)}" for node in self._nodes]
        names = [node.name for node in self._nodes]
        return Identity(kinds, names, parts), analysis._replace(fingerprints=prints)

    def ignore_changes_since(self, start: Analysis) -> None:
        """A pass is complete. What it has changed itself, such as rows that a map edits in place, must not count."""
        for index, (old, new) in enumerate(zip(start.fingerprints, self._analyse().fingerprints, strict=True)):
            if old.digest != new.digest:
                self._before_own_changes[index, new.digest] = old

    def _original(self, index: int, present: Fingerprint) -> Fingerprint:
        """The fingerprint of a value as it was before our own passes changed it."""
        if is_one_shot(self._values[index].value):  # Reading uses it up, so its first fingerprint holds for good.
            present = self._first_seen.setdefault(index, present)
        return self._before_own_changes.get((index, present.digest), present)

    def _analyse(self) -> Analysis:
        try:
            return self._try_to_analyse()
        except RuntimeError:  # The loop's thread has resized a container while we went through it.
            return self._try_to_analyse()

    def _try_to_analyse(self) -> Analysis:
        inner_nodes: dict[Node, None] = {}

        def describe_dataset(value: Any) -> Any:
            """A dataset that a function refers to counts by what decides its elements, and not as an object."""
            if not isinstance(value, DatasetBase):
                return None
            nodes = signed_nodes(value._node)
            inner_nodes.update(dict.fromkeys(nodes))
            return [(node.kind, _arguments(node), fingerprinted_values(node)) for node in nodes]

        values = [value.value for value in self._values]
        mutations = Mutations()
        prints = fingerprints(values, describe_dataset, mutations)
        mutable_inputs = MutableInputs(values, mutations, describe_dataset)
        return Analysis(prints, mutable_inputs, list(inner_nodes))


# The parts.


def fingerprinted_values(node: Node) -> dict[str, Any]:
    """The functions, the data and the file format of `node`, by their labels."""
    values = dict(node.fingerprint_inputs())
    for index, file_set in enumerate(node.file_sets()):
        if file_set.format is not None:
            values[f"format {index + 1}" if index else "format"] = file_set.format
    return values


def _arguments(node: Node) -> dict[str, Any]:
    # A shard is moved upstream, so `enumerate().shard()` and `shard().enumerate()` differ only in this number.
    if isinstance(node, OneToOne) and node.moved_selections:
        return node.arguments() | {"the number of shards and shuffles after it": node.moved_selections}
    return node.arguments()


def _digest(value: Any) -> bytes:
    return fingerprints([value])[0].digest


def _shown_part(stage: int, label: str, value: Any) -> Part:
    return Part(stage, label, reprlib.repr(value), _digest(value), {})


def _mutable_input_parts(stage: int, digests: list[tuple[str, bytes]]) -> list[Part]:
    """There is no part unless such a value holds something, so other caches keep their identity of release 0.1.0."""
    if not digests:
        return []
    details = {name: _digest(sorted(digest for other, digest in digests if other == name)) for name in dict(digests)}
    whole = _digest(sorted(digest for _, digest in digests))
    return [Part(stage, "a value that a function both reads and changes", None, whole, details)]


def _file_parts(stage: int, files: list[File]) -> list[Part]:
    if not files:
        return []
    facts = [(redact(file.path), file.size, file.version) for file in files]  # A URL's signature may change daily.
    details = {}
    if len(facts) <= _MAX_NAMED_FILES:
        details = {f"the file {path}": repr([size, version]).encode() for path, size, version in facts}
    return [Part(stage, "the files", None, _digest(facts), details)]


def _files(nodes: Sequence[Node], local: Storage) -> list[File]:
    """The files that `nodes` read or list, and the local files in any list of paths that they hold."""
    files: list[File] = []
    for node in nodes:
        for file_set in node.file_sets():
            files += _list_files(file_set, Storage(local.session, file_set.storage_options, local.cancel_token))
        for value in node.fingerprint_inputs().values():
            if type(value) in (list, tuple) and value and _is_local_file(value[0], local):
                paths = [os.fspath(path) for path in value if _is_local_file(path, local)]
                files += filter(None, look_up(paths, local))
    return files


def _is_local_file(value: Any, local: Storage) -> bool:
    return isinstance(value, str | PurePath) and not is_url(str(value)) and os.path.isfile(local.absolute(str(value)))


def _list_files(file_set: FileSet, storage: Storage) -> list[File]:
    if file_set.format is None:
        listings = [listing_or_error(expand, pattern, storage) for pattern in file_set.patterns]
    else:
        listings = file_set.format.files(file_set.patterns, storage)
    files: list[File] = []
    for pattern, listing in zip(file_set.patterns, listings, strict=True):
        if isinstance(listing, FileNotFoundError):
            files.append(File(pattern))  # The upstream reports that error when it gets to this pattern.
        elif isinstance(listing, Exception):
            raise listing
        else:
            files += listing
    unversioned = [file.path for file in files if file.version is None and is_url(file.path)]
    found = dict(zip(unversioned, look_up(unversioned, storage), strict=True))
    return [found.get(file.path) or file for file in files]


# Saying what has changed.


class Replaced(NamedTuple):
    """An immutable pointer to an older cache, with the reason why it no longer serves."""

    path: Path
    reason: str


def find_replaced(new: Identity, neighbours: list[tuple[Path, Any]], in_inner_dataset: bool) -> Replaced | None:
    """The neighbour that a new cache most likely replaces, which is the one with the fewest differences.

    It does not replace the caches of other ranks, nor, in an inner dataset, those of the other inputs.
    """
    candidates = []
    for path, stored in neighbours:
        try:
            old = Identity.from_plain(stored)
            changes = list(_changes(old, new))
            if _rank(old) != _rank(new) or (in_inner_dataset and _differ_only_in_input(old, new)):
                continue
        except (TypeError, LookupError, AttributeError):  # Another release has written it in another shape.
            changes = []
        candidates.append((path, changes or ["it was stored by another release"]))
    if not candidates:
        return None
    path, changes = min(candidates, key=lambda candidate: len(candidate[1]))
    reason = "; ".join(changes[:_MAX_NAMED_CHANGES])
    if len(changes) > _MAX_NAMED_CHANGES:
        reason += f"; and {len(changes) - _MAX_NAMED_CHANGES} more"
    return Replaced(path, reason)


def _rank(identity: Identity) -> list[bytes]:
    stages = {stage for stage, kind in enumerate(identity.kinds) if kind.startswith(_RANK_KINDS)}
    return [part.digest for part in identity.parts if part.stage in stages and part.label == _RANK_LABEL]


def _differ_only_in_input(old: Identity, new: Identity) -> bool:
    """Whether two inner datasets have the same stages, version and code, as those that one function makes do."""

    def version_and_code(identity: Identity) -> tuple[Part, list[tuple[str, bytes]]]:
        details = [detail for part in identity.parts for detail in part.details.items()]
        return identity.parts[0], [(name, digest) for name, digest in details if name.startswith("the code")]

    return old.kinds == new.kinds and version_and_code(old) == version_and_code(new)


def _changes(old: Identity, new: Identity) -> Iterator[str]:
    if old.kinds != new.kinds:
        # Each stage that differs counts as a change too, so that a cache with the same stages is the closer match.
        yield f"its stages were {', '.join(old.names)} and are now {', '.join(new.names)}"
        yield from (f"{name} is new" for name in new.names if name not in old.names)
        yield from (f"{name} is gone" for name in old.names if name not in new.names)
        return
    old_parts = {(part.stage, part.label): part for part in old.parts}
    new_parts = {(part.stage, part.label): part for part in new.parts}
    for stage, label in old_parts | new_parts:
        was = old_parts.get((stage, label))
        now = new_parts.get((stage, label))
        prefix = f"{new.names[stage]}: " if stage < len(new.names) else ""
        if was is None or now is None:
            yield f"{prefix}{label} changed"
        elif was.digest != now.digest:
            yield from (prefix + text for text in _part_changes(was, now))


def _part_changes(was: Part, now: Part) -> list[str]:
    if was.text != now.text:
        return [f"{now.label} was {was.text} and is now {now.text}"]
    changed = [f"{name} changed" for name, digest in now.details.items() if was.details.get(name, digest) != digest]
    added = [f"{name} is new" for name in now.details if name not in was.details and was.details]
    removed = [f"{name} is gone" for name in was.details if name not in now.details and now.details]
    return changed or added + removed or [f"{now.label} changed"]
