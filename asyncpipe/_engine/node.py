"""Nodes: the describing half of an operator. A dataset is an immutable tree of them, and opening it builds stages."""

from __future__ import annotations

import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, SupportsIndex, TypeVar

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.randomness import Seeding, fresh_seed
from asyncpipe._engine.session import Options, Session
from asyncpipe._engine.stage import Stage
from asyncpipe._engine.stage_group import StageInfo

T = TypeVar("T")

Cardinality = int | float | None  # A count, `math.inf`, or None if it is unknown.

MAX_NESTING = 32  # The most nodes or stages in a chain that call each other. Any more could overflow Python's stack.
_DEFAULT_OPTIONS = Options()
_RECURSIVE_METHODS = "cardinality", "endless", "rows"
_answers: contextvars.ContextVar[dict[tuple[Node, str], Any] | None] = contextvars.ContextVar("answers", default=None)
_counts: contextvars.ContextVar[dict[Node, int] | None] = contextvars.ContextVar("counts", default=None)


class ShardId(NamedTuple):
    """Which of how many shards a rank reads. It is immutable."""

    num_shards: int
    rank: int


class FileSet(NamedTuple):
    """The files that a source reads or lists. It is immutable."""

    patterns: tuple[str, ...]
    storage_options: Mapping[str, Any]
    format: Any = None  # The `Format` that finds and reads them, or None if the source only lists them.


def _without_deep_recursion(method: Callable[[Node], T]) -> Callable[[Node], T]:
    """For a method that asks the same of the node's inputs.

    At intervals along a long chain, a node first has those further upstream answer, from the source on. Their answers
    are kept only for that one question, since a source's length may change.
    """

    @functools.wraps(method)
    def ask(node: Node) -> T:
        if node.nesting:
            return method(node)
        answers = _answers.get()
        if answers is None:
            context = contextvars.copy_context()
            context.run(_answers.set, {})
            return context.run(ask, node)
        name = method.__name__
        if (node, name) not in answers:
            unanswered = list(node.inputs)
            for upstream in unanswered:  # The list grows as we go.
                if (upstream, name) not in answers:
                    unanswered += upstream.inputs
            for upstream in reversed(unanswered):
                if not upstream.nesting:
                    getattr(upstream, name)()
            answers[node, name] = method(node)
        answer: T = answers[node, name]
        return answer

    return ask


@dataclass(eq=False, repr=False)
class Node:
    """One operator with its arguments. It never changes, so any number of passes and threads may share it.

    An operator must give a `kind`, `open` and, unless it is transparent, `state_schema`. It overrides the rest where
    the default is untrue of it. The engine and the other operators know it by these declarations alone.
    """

    kind: ClassVar[str]  # Its name in saved states, cache identities and the tuner's files, so it can never change.
    state_version: ClassVar[int] = 1  # The first version of the state format that can hold its marks.

    excluded_from_state: ClassVar[bool] = False  # It moves no data, so it may come and go between save and restore.
    hidden: ClassVar[bool] = False  # It is a part of another operator, and is left out of statistics.
    has_no_stage: ClassVar[bool] = False  # Opening it opens its input.
    maps: ClassVar[bool] = False  # It calls a function on each element, and could make those calls in parallel.
    only_buffers: ClassVar[bool] = False  # It reads ahead, and does no work of its own.
    opens_datasets: ClassVar[bool] = False  # A user's function gives it inner datasets, which may be random.
    stores_elements: ClassVar[bool] = False  # Later passes get what the first one read.
    limits_rate: ClassVar[bool] = False  # Its time is spent in holding elements back, at the user's wish.
    repeats: ClassVar[bool] = False  # It reads its input in rounds.
    stops_early: ClassVar[bool] = False  # It may end before its input does.
    declares_length: ClassVar[bool] = False  # Its cardinality is the user's word, and is checked only at the end.
    reads_iterable: ClassVar[bool] = False  # It reads a user's iterable, which may give other elements next time.
    has_index: ClassVar[bool] = False  # It is a source that an index gives random access and a length.
    keeps_index: ClassVar[bool] = False  # It only chooses and orders its input's positions. See `orders.py`.
    reads_in_lanes: ClassVar[bool] = False  # Evenly spaced positions of it are cheap to read, and scattered ones dear.
    # These five, and `needs_same_input`, are for `draining.py`.
    stops_itself: ClassVar[bool] = False  # It is a source whose stage raises `Drained`, once it has given what it took.
    outlasts_drain: ClassVar[bool] = False  # It has no input, but is no source: it gives the result of one call.
    flushes: ClassVar[bool] = False  # Its stage holds elements until its input ends, and follows `Flushes`.
    depends_on_positions: ClassVar[bool] = False  # It chooses or pairs its inputs' elements by their positions.
    needs_whole_input: ClassVar[bool] = False  # It would go wrong if it took a drain for the end of its input.

    name: str = field(kw_only=True)  # For messages and statistics.
    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)  # The order in the user's program.

    def __init_subclass__(cls) -> None:
        for name in _RECURSIVE_METHODS:
            if name in vars(cls):
                setattr(cls, name, _without_deep_recursion(vars(cls)[name]))

    def __post_init__(self) -> None:
        # How many nodes, itself included, lie between it and the nearest ones upstream where this is 0.
        self.nesting: int = (1 + max([input.nesting for input in self.inputs], default=0)) % MAX_NESTING
        # Whether its stage is a `FollowingStage`.
        self.indexed: bool = self.has_index or (self.keeps_index and self.inputs[0].indexed)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def open(self, context: Context, mark: Mark | None) -> Stage:
        """Build the stage, at the start or at `mark`. There may be no loop yet, so do no I/O and start no task."""
        raise NotImplementedError

    # Its state.

    def arguments(self) -> dict[str, Any]:
        """The arguments that move data, as plain values. A state fits only a pipeline where they are equal.

        The keys are part of the state format.
        """
        return {}

    @property
    def transparent(self) -> bool:
        """Whether its elements keep their input's positions, so that the input's mark serves as its own."""
        return False

    @property
    def skips_by_count(self) -> bool:
        """Whether a restore needs only the inputs of the elements that it has yet to give, and counts the others."""
        return self.transparent

    @property
    def reads_to_end(self) -> bool:
        """Whether it has used all of its inputs when it ends."""
        return len(self.inputs) == 1 and not self.stops_early

    def state_schema(self) -> Schema:
        """The schema of its marks' `state`, which is part of the state format."""
        raise NotImplementedError(f"{type(self).__name__} must declare state_schema(), or be transparent")

    def state_is_consistent(self, mark: Mark) -> bool:
        """Whether the numbers in a mark that fits the schema agree, where others would make a restore run away."""
        return True

    def mark_owner(self) -> Node:
        """The node whose mark serves as this one's."""
        node = self
        while node.transparent or node.has_no_stage:
            node = node.inputs[0]
        return node

    def needs_same_input(self, role: int) -> bool:
        """Whether that input must have just the elements, at just the positions, that it has without a drain."""
        return self.depends_on_positions or self.needs_whole_input or self.stops_early

    # What decides its elements.

    def functions(self) -> dict[str, Any]:
        """The user's functions that it calls. The keys are part of a cache's identity."""
        return {}

    def fingerprint_inputs(self) -> dict[str, Any]:
        """All that decides its elements apart from `arguments`, for a cache's identity: functions and contents."""
        return self.functions()

    def file_sets(self) -> list[FileSet]:
        """The files that it reads or lists, whose sizes and versions are part of a cache's identity."""
        return []

    def randomness(self) -> Seeding | None:
        """Its seeding, if it draws random values."""
        return None

    @property
    def random(self) -> bool:
        return self.randomness() is not None

    def depends_on_timing(self) -> bool:
        """Whether the order or the grouping of its elements depends on how long things take."""
        return False

    def nondeterminism_reason(self) -> str | None:
        """Why two processes could see its elements at different positions, if they could."""
        return None

    def is_replayable(self) -> bool:
        """Whether reading it again from the start is known to give the same elements."""
        return True

    def repeated_order_warning(self) -> str | None:
        """What to tell a user who has made two passes in epoch 0, if they probably expected two orders."""
        return None

    def shard_id(self) -> ShardId | None:
        """Which shard it selects, if it is one."""
        return None

    # What is known of its elements.

    def cardinality(self) -> Cardinality:
        """It must not block, so it knows what an index says only under `cardinality_with_indexes`."""
        return None

    def count_by_index(self, session: Session) -> int:
        """If it `has_index`, its number of elements. This blocks, and builds the index if need be."""
        raise NotImplementedError

    def endless(self) -> bool:
        """Whether it never ends once it has given an element. This is known more often than the cardinality."""
        return self.cardinality() == math.inf

    @property
    def random_access(self) -> bool:
        """Whether its stage has `size`, and takes positions in any order in `gather`."""
        return False

    def is_in_memory(self) -> bool:
        """Whether it is a source that gives any run at once, and runs no code of the user's for it."""
        return False

    def rows(self) -> int | None:
        """How many rows every element has, if that is known."""
        return None

    def gives_paths(self) -> bool:
        """Whether it is a source whose elements look like the paths of files."""
        return False

    def makes_parallel_calls(self) -> bool:
        """Whether it is a one-to-one map that works ahead of its reader."""
        return False

    def parallel_inputs(self) -> int:
        """How many inner datasets it reads side by side, if it reads them in parallel."""
        return 0

    # The tree.

    def info(self) -> StageInfo:
        traits = self.hidden, self.random, self.maps, self.only_buffers, self.opens_datasets, self.stores_elements
        return StageInfo(
            self.name, self.kind, self.serial, *traits, self.limits_rate, self.skips_by_count, self.reads_to_end
        )

    def walk(self) -> Iterator[Node]:
        """The whole tree, with every node after its inputs."""
        order = []
        stack = [self]
        while stack:
            node = stack.pop()
            order.append(node)
            stack.extend(node.inputs)
        return reversed(order)


@dataclass(eq=False, repr=False)
class Unary(Node):
    """An immutable node with one input."""

    selects: ClassVar[bool] = False  # It gives elements of its input, unchanged.
    ignores_values: ClassVar[bool] = False  # It selects, and never looks at the elements.

    input: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.input,)

    def endless(self) -> bool:
        return self.input.endless()

    def rows(self) -> int | None:
        return self.input.rows() if self.selects else None


@dataclass(eq=False, repr=False)
class OneToOne(Unary):
    """An immutable node that makes each element from the one input at its position, whatever the others are.

    So a shard or a permutation that follows it gives the same elements if it is moved upstream, and spares it work.
    """

    moved_selections: int = field(default=0, kw_only=True)  # How many were moved upstream of it.

    @property
    def transparent(self) -> bool:
        return True

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


@dataclass(eq=False, repr=False)
class WithOptions(OneToOne):
    """An immutable node that only carries options of the whole pipeline."""

    kind = "with_options"
    excluded_from_state = True
    has_no_stage = True
    selects = True
    ignores_values = True

    settings: Mapping[str, Any]


class DatasetBase:
    """The immutable base of `Dataset`, by which operators recognise a dataset that a user's function returns."""

    __slots__ = ("__weakref__", "_node")

    def __init__(self, node: Node) -> None:
        self._node = node

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A long chain goes as a list with inputs first, so that `pickle` and `deepcopy` need not recurse along it."""
        nodes = list(self._node.walk())
        return super().__reduce_ex__(protocol) if len(nodes) < MAX_NESTING else (_dataset_of, (type(self), nodes))


def _dataset_of(cls: type[DatasetBase], nodes: list[Node]) -> DatasetBase:
    return cls(nodes[-1])


def options_of(root: Node) -> Options:
    """The options of a pipeline. Where two calls name one option, the later wins."""
    settings: dict[str, Any] = {}
    for node in sorted([node for node in root.walk() if isinstance(node, WithOptions)], key=lambda node: node.serial):
        settings.update(node.settings)
    return Options(**settings) if settings else _DEFAULT_OPTIONS


def cardinality_with_indexes(root: Node, *, warns: bool) -> Cardinality:
    """The cardinality of `root`. It blocks to count the records of indexed readers, unless that would not settle it."""
    sources = [node for node in root.walk() if node.has_index]
    if not sources:
        return root.cardinality()
    context = contextvars.copy_context()
    context.run(_counts.set, dict.fromkeys(sources, 1))
    if context.run(root.cardinality) is None:
        return None
    session = Session(options_of(root), 0, 0, {})
    try:
        context.run(_counts.set, {node: node.count_by_index(session) for node in dict.fromkeys(sources)})
    finally:
        session.end()
    if warns:
        session.issue_warnings()
    return context.run(root.cardinality)


def counted(source: Node) -> int | None:
    """The cardinality of a source that `has_index`."""
    return (_counts.get() or {}).get(source)


def beneath_one_to_one(node: Node) -> Node:
    """The nearest node, `node` or one upstream of it, that is not one-to-one."""
    while isinstance(node, OneToOne):
        node = node.input
    return node


def select(node: Node, selection: Callable[[Node], Node]) -> Node:
    """Apply a shard or a permutation upstream of the one-to-one nodes, so that they compute only what is selected."""
    passed = []
    while isinstance(node, OneToOne):
        passed.append(node)
        node = node.input
    node = selection(node)
    for reader in reversed(passed):
        node = replace(reader, input=node, moved_selections=reader.moved_selections + 1)
    return node


def describe_chain(root: Node) -> str:
    """The stages' names, chained as the user wrote them."""
    pieces = []
    pending: list[Node | str] = [root]  # The next to be written is last.
    while pending:
        source = pending.pop()
        if isinstance(source, str):
            pieces.append(source)
            continue
        chain = []
        while len(source.inputs) == 1:
            chain.append(source)
            source = source.inputs[0]
        chain.sort(key=lambda node: node.serial)
        pieces.append(source.name)
        pending.append("".join(f".{node.name}" for node in chain if not node.hidden))
        if source.inputs:
            separated = [piece for input in reversed(source.inputs) for piece in (input, ", ")]
            pending += [")", *separated[:-1], "("]
    return "".join(pieces)


def shard_salt(root: Node) -> tuple[int, ...]:
    """The numbers and indexes of the shards in `root`, which set the random values of a job's ranks apart."""
    shards = [node.shard_id() for node in root.walk()]
    return tuple(number for shard in shards if shard and shard.num_shards > 1 for number in shard)


def seeding_after(*inputs: Node, seed: int | None, each_epoch: bool = True) -> Seeding:
    """The seeding of a new random node over `inputs`."""
    ordinal = sum(1 for root in inputs for node in root.walk() if node.random)
    salt = tuple(number for root in inputs for number in shard_salt(root))
    drawn = fresh_seed() if seed is None and not each_epoch else None
    return Seeding(seed, ordinal, salt, each_epoch, drawn)


def drawn_seedings(root: Node) -> list[Seeding]:
    """The seedings in `root` whose seed was drawn at build time, in the order in which a state keeps those seeds."""
    seedings = [node.randomness() for node in root.walk()]
    return [seeding for seeding in seedings if seeding is not None and seeding.drawn is not None]
