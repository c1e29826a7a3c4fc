"""Values that a function both reads and changes: settings that it completes, memos, vocabularies, lazy models.

A fingerprint leaves out all that functions change, which is right for a log or a counter that no result depends on. The
values here must count too, but as the program set them and not as a pass has left them. So this process remembers, for
each one, the digest that a pass left it with and the digest that it had before. A value that is found as a pass left it
counts as it was before. One that is found in any other condition counts as it is found, which rebuilds the cache.
"""

import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import xxhash

from asyncpipe._fingerprint.bytecode import (
    WRITE_ONLY_METHODS,
    Dependency,
    Path,
    Step,
    StepKind,
    accesses_of,
    format_path,
)
from asyncpipe._fingerprint.digest import Hasher, Mode, Substitute
from asyncpipe._fingerprint.mutations import Mutations, mutating_method, resolve_builtin_method
from asyncpipe._fingerprint.resolve import (
    MISSING,
    Arguments,
    BoundFunction,
    innermost_callable,
    is_user_code,
    is_user_function,
    location_of,
    owner_id,
    unwrap,
)

_NUMBERS = (bool, int, float)


class _Input(NamedTuple):
    """An immutable description of a value that results may depend on, by which it can be found again later."""

    label: str
    owner: Any  # Where the path starts: a module's variables, an argument or a closure. It outlives the pass.
    path: Path
    current_value: Callable[[], Any]
    is_mutated: bool  # Functions change the value itself. Otherwise they may change something within it.
    compared_to_none: bool = False  # The function tells 0 from None, so 0 does not mean "unset".

    @property
    def key(self) -> tuple[Path, bool]:
        """What tells it from the owner's other inputs."""
        return self.path, self.compared_to_none


class _Change(NamedTuple):
    """The immutable digests of an input before and after passes changed it. None means that it held nothing."""

    before: bytes | None
    after: bytes | None


class _History(NamedTuple):
    """What passes have done to the inputs of one owner. It is shared by all the threads of the process."""

    owner: Any  # A weak reference that removes this entry, or else the owner itself, so that its id is not reused.
    changes: dict[tuple[Path, bool], _Change]  # By `_Input.key`.


_histories: dict[int, _History] = {}  # By the owner's id.


class MutableInputs:
    """The values that some functions change and that their results may depend on. It is false if there are none.

    Its digests are fixed when it is made. Making it and `record_changes` hash data, so run them off the event loop.
    """

    def __init__(self, values: Sequence[Any], mutations: Mutations, substitute: Substitute) -> None:
        """Take the arguments that `fingerprints` has just been called with."""
        self._mutations = mutations
        self._substitute = substitute
        self._originals: list[tuple[_Input, bytes | None]] = []
        if not mutations.containers and not mutations.assigned:
            return
        seen = set()
        for found in _find_inputs(values, mutations):
            identity = id(found.owner), found.key
            if identity in seen:
                continue
            seen.add(identity)
            if found.is_mutated or _MutatedPartsFinder(mutations, substitute, found.current_value()).may_change:
                self._originals.append((found, self._original_digest(found)))

    def __bool__(self) -> bool:
        return bool(self._originals)

    @property
    def digests(self) -> list[tuple[str, bytes]]:
        """The label and digest of each input that held something before any pass of this process changed it."""
        return [(found.label, digest) for found, digest in self._originals if digest is not None]

    def record_changes(self) -> None:
        """Call this when the functions have just run: remember the values as they have left them."""
        for found, original in self._originals:
            _history_of(found.owner).changes[found.key] = _Change(original, self._current_digest(found))

    def _original_digest(self, found: _Input) -> bytes | None:
        current = self._current_digest(found)
        history = _histories.get(id(found.owner))
        change = None if history is None else history.changes.get(found.key)
        if change is not None and change.after == current:
            return change.before
        return current

    def _current_digest(self, found: _Input) -> bytes | None:
        """The digest of those parts of the input that fingerprints leave out, or None if they hold nothing."""
        value = found.current_value()
        is_meaningful_number = found.compared_to_none and type(value) in _NUMBERS
        if not found.is_mutated:
            parts = _MutatedPartsFinder(self._mutations, self._substitute, value).parts
        elif _is_unset(found.path[-1].kind, value) and not is_meaningful_number:
            parts = []
        else:
            parts = [value]
        if not parts:
            return None
        hasher = _CompleteHasher(self._mutations, self._substitute)
        return xxhash.xxh3_128_digest(b"".join(sorted(map(hasher.digest, parts))))


def _history_of(owner: Any) -> _History:
    key = id(owner)
    if key not in _histories:
        try:
            reference = weakref.ref(owner, lambda _: _histories.pop(key, None))
        except TypeError:  # A dict or a list cannot be referred to weakly.
            reference = owner
        _histories[key] = _History(reference, {})
    return _histories[key]


def _is_unset(kind: StepKind, value: Any) -> bool:
    """A variable or an attribute that holds None or 0 is no setting: it is a model yet to be loaded, or a count."""
    if value is MISSING:
        return True
    is_blank = value is None or (type(value) in _NUMBERS and not value)
    return is_blank and kind is not StepKind.ITEM


def _looks_like_clock_reading(value: Any) -> bool:
    """For a location that a function sets from a clock: whether it holds a reading, and not a time that was chosen."""
    return type(value) is float and not value.is_integer()


def _find_inputs(values: Sequence[Any], mutations: Mutations) -> Iterator[_Input]:
    """Every value that results may depend on, whether it changes or not. The same one may come more than once."""
    for value in values:
        if not _gives_nothing_unseen(value):
            yield _whole_value("the source's contents", value)
    # Both this loop and the digests that the caller takes between its items add to `mutations.functions`.
    done = 0
    while pending := list(mutations.functions.values())[done:]:
        done += len(pending)
        for bound in pending:
            for callee, arguments in bound.callees():
                target, arguments = unwrap(callee, arguments)
                if is_user_function(target):
                    mutations.add_function(BoundFunction(target, arguments))
            for value in bound.unnamed_arguments().values():
                yield _whole_value(f"an argument of {bound.name}", value)
            for dependency in accesses_of(bound.function.__code__).dependencies:
                if found := _input_of(bound, dependency, mutations):
                    yield found


def _whole_value(label: str, value: Any) -> _Input:
    return _Input(label, value, (), lambda: value, is_mutated=False)


def _gives_nothing_unseen(value: Any) -> bool:
    """Whether calling or indexing `value` returns nothing, or runs the user's code, whose own reads are examined."""
    if isinstance(value, types.BuiltinMethodType):
        return mutating_method(resolve_builtin_method(value)) in WRITE_ONLY_METHODS
    methods = (getattr(type(value), name, None) for name in ("__getitem__", "__iter__", "__aiter__"))
    return is_user_function(innermost_callable(value)) or any(map(is_user_function, methods))


def _input_of(bound: BoundFunction, dependency: Dependency, mutations: Mutations) -> _Input | None:
    """The value that a read depends on. None if it gets nothing out of it, or if another function's reads cover it."""
    resolved = bound.resolve(dependency.path)
    method = mutating_method(resolved)
    if method and (method in WRITE_ONLY_METHODS or dependency.result_unused):
        return None
    if dependency.passed_to is not None and not resolved.remaining and not mutations.affects(resolved):
        callee = bound.resolve(dependency.passed_to)
        if not callee.remaining and is_user_function(innermost_callable(callee.value)):
            return None  # The callee is examined with this argument bound, which shows what it reads of it.

    path = _mutated_prefix(bound, dependency.path, mutations)
    is_mutated = path is not None
    if path is None:
        if resolved.value is MISSING:
            return None
        is_indexed = bool(resolved.remaining) and resolved.remaining[0].kind is not StepKind.ATTRIBUTE
        is_called = (dependency.called and not resolved.remaining) or inspect.isroutine(resolved.value)
        if (is_indexed or is_called) and _gives_nothing_unseen(resolved.value):
            return None
        path = dependency.path[: len(dependency.path) - len(resolved.remaining)]

    variable = path[0]
    if variable.kind is StepKind.GLOBAL:
        owner = bound.function.__globals__
    else:
        owner = bound.parameters.get(variable.key, bound.function)
    label = f"{format_path(path)} in {bound.name}"
    current_value = partial(_value_at, bound, path, mutations)
    return _Input(label, owner, path, current_value, is_mutated, dependency.compared_to_none)


def _mutated_prefix(bound: BoundFunction, path: Path, mutations: Mutations) -> Path | None:
    """The shortest start of `path` that leads to something that functions change, or are yet to create."""
    for length in range(1, len(path) + 1):
        prefix = path[:length]
        resolved = bound.resolve(prefix)
        if resolved.remaining:
            return prefix if mutations.will_create(resolved) else None
        if id(resolved.value) in mutations.containers:
            return prefix
        if resolved.locations and resolved.locations[-1] in mutations.assigned:
            return prefix
    return None


def _value_at(bound: BoundFunction, path: Path, mutations: Mutations) -> Any:
    """The value at `path` now. A timestamp counts as MISSING, since it differs in every run."""
    value, locations, remaining = bound.resolve(path)
    if remaining:
        return MISSING
    if locations and locations[-1] in mutations.timestamps and _looks_like_clock_reading(value):
        return MISSING
    return value


class _MutatedPartsFinder(Hasher):
    """Finds, as it is made, the parts of one value that its fingerprint leaves out. One thread uses it.

    It does not look into the user's functions or into classes, and adds nothing to the `Mutations`.
    """

    def __init__(self, mutations: Mutations, substitute: Substitute, value: Any) -> None:
        super().__init__(mutations, substitute, Mode.SEARCH)
        self.parts: list[Any] = []
        self.may_change = False  # It can be true with no parts, if a function is yet to assign an attribute.
        self.digest(value)

    def digest(self, value: Any) -> bytes:
        if id(value) in self._changing_ids:
            self.may_change = True
        if id(value) in self._mutations.containers:
            self.parts.append(value)
        return super().digest(value)

    def digest_members(self, owner: Any, kind: StepKind, members: Mapping[Any, Any]) -> bytes:
        if owner_id(owner) in self._changing_ids:
            for key, value in members.items():
                location = location_of(owner, Step(kind, key))
                if location not in self._mutations.assigned or _is_unset(kind, value):
                    continue
                if location not in self._mutations.timestamps or not _looks_like_clock_reading(value):
                    self.parts.append((key, value))
        return super().digest_members(owner, kind, members)

    def digest_function(self, function: types.FunctionType, arguments: Arguments) -> bytes:
        return b"" if is_user_code(function) else super().digest_function(function, arguments)

    def digest_class(self, cls: type) -> bytes:
        return b""


class _CompleteHasher(Hasher):
    """Hashes data with nothing left out, on one thread. Functions and classes in the data get their usual digests."""

    def __init__(self, mutations: Mutations, substitute: Substitute) -> None:
        super().__init__(Mutations(), substitute, Mode.HASH)
        self._usual = Hasher(mutations, substitute, Mode.HASH)

    def digest_function(self, function: types.FunctionType, arguments: Arguments) -> bytes:
        return self._usual.digest_function(function, arguments)

    def digest_class(self, cls: type) -> bytes:
        return self._usual.digest_class(cls)
