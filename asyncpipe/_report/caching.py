"""Advice on caches: where one would pay, and those that cannot do what their user probably wants."""

from collections.abc import Iterator
from typing import NamedTuple

from asyncpipe._engine.node import Node, beneath_one_to_one
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.bottleneck import PassProfile
from asyncpipe._tuner.description import Cost, StageFacts
from asyncpipe._util.units import show_bytes

_PLACES = 6  # So many places are tried, from the bottleneck on.
_WORTHWHILE_GAIN = 1.5
_NEARLY_AS_GOOD = 0.9  # Of the places with this share of the best gain, the one with the least data is advised.
_GREAT_GAIN = 20  # Beyond this, the figure would rest on the guesses below alone.
# What reading one element from a cache takes: a fixed time, and from disk also a time for its bytes.
_READING_SECONDS = 1e-6
_DISK_BYTES_A_SECOND = 500e6


class _Operator(NamedTuple):
    """An immutable pair of a node and its group, which is None if the pass never opened the node."""

    node: Node
    group: StageGroup | None


def _input_of(reader: StageGroup | None, role: int, node: Node) -> _Operator:
    while node.has_no_stage:
        node = node.inputs[0]
    return _Operator(node, None if reader is None else reader.children.get((role, node.kind)))


class _Place(NamedTuple):
    """An immutable account of a cache that could follow one operator."""

    name: str  # The operator's.
    size: float  # In bytes.
    size_is_known: bool  # Otherwise it is that of the elements so far.
    in_memory: bool
    gain: float

    def sentence(self) -> str:
        cache = "cache()" if self.in_memory else "cache(path)"
        holds = f"{'about' if self.size_is_known else 'at least'} {show_bytes(self.size)}"
        gain = f"over {_GREAT_GAIN}" if self.gain >= _GREAT_GAIN else f"about {self.gain:.1f}"
        return (
            f"If {self.name} gives the same elements in every epoch, a {cache} after it would hold {holds} "
            f"{'in memory' if self.in_memory else 'on disk'}, and make later epochs {gain} times as fast."
        )


def where_a_cache_would_pay(root: Node, profile: PassProfile, bottleneck: StageGroup) -> Iterator[str]:
    """The best place at or after the bottleneck, if there is one at which a cache would be right and would gain."""
    path = _path_to(root, profile.consumer, bottleneck)
    if any(node.stores_elements or node.stops_early for node, _ in path[_PLACES:]):
        return
    places: list[_Place] = []
    for node, group in path[:_PLACES]:
        if node.stores_elements:
            return
        if node.stops_early:  # A cache before it would never complete.
            places.clear()
        if group in profile.description.stages and not node.only_buffers and _may_be_cached(node, group):
            places.append(_place(node, group, profile))
    best_gain = max((place.gain for place in places), default=0.0)
    if best_gain >= _WORTHWHILE_GAIN:
        good = [place for place in places if place.gain >= _NEARLY_AS_GOOD * best_gain]
        yield min(good, key=lambda place: place.size).sentence()


def _path_to(root: Node, consumer: StageGroup, wanted: StageGroup) -> list[_Operator]:
    """The operators from the one that is `wanted`, or has it in an inner dataset, to the last."""
    operators = [_input_of(consumer, 0, root)]
    readers = [-1]  # For each of them, the index of the one that reads it.
    for index, (node, group) in enumerate(operators):
        if group is None:
            continue
        if group is wanted or any(wanted in last.walk() for last in group.inner_datasets()):
            path = []
            while index >= 0:
                path.append(operators[index])
                index = readers[index]
            return path
        operators += [_input_of(group, role, source) for role, source in enumerate(node.inputs)]
        readers += [index] * len(node.inputs)
    return []


def _may_be_cached(node: Node, group: StageGroup) -> bool:
    if node.hidden or node.endless() or group.metrics.errors or not group.metrics.elements:
        return False
    is_random = any(source.random for source in node.walk()) or any(part.info.random for part in group.walk())
    return not is_random and not any(source.repeats for source in node.walk())


def _place(node: Node, group: StageGroup, profile: PassProfile) -> _Place:
    metrics = group.metrics
    count = node.cardinality()
    if count is None and metrics.ended_stages:
        count = metrics.elements / (metrics.ended_stages + metrics.open_stages / 2)  # A `repeat` reads it in rounds.
    element_bytes = metrics.bytes / metrics.elements
    size = element_bytes * (metrics.elements if count is None else count)
    in_memory = count is not None and size < profile.budgets.ram
    seconds = _READING_SECONDS + (0.0 if in_memory else element_bytes / _DISK_BYTES_A_SECOND)
    source = StageFacts(profile.description.stages[group].elements, Cost(seconds, seconds), [], [], {})
    gain = profile.gain(profile.description.changed(group, source))
    return _Place(node.name, size, count is not None, in_memory, min(gain, _GREAT_GAIN))


def misplaced_caches(root: Node, consumer: StageGroup) -> Iterator[str]:
    # Each operator is paired with those downstream of it that may stop early.
    pending: list[tuple[_Operator, list[_Operator]]] = [(_input_of(consumer, 0, root), [])]
    while pending:
        operator, takes = pending.pop()
        node, group = operator
        if node.stores_elements:
            yield from filter(None, [_never_completes(operator, takes), _freezes_randomness(operator)])
        if node.stops_early:
            takes = [*takes, operator]
        pending += [(_input_of(group, role, source), takes) for role, source in enumerate(node.inputs)]


def _never_completes(cache: _Operator, takes: list[_Operator]) -> str | None:
    node, group = cache
    never = f"{node.name} never completes"
    if node.inputs[0].endless():
        return f"{never}, since its input is endless, and it grows without bound. Put it before the repeat, or a take."
    if group is None or not group.children:  # A cache that is complete does not open its input.
        return None
    metrics = group.metrics
    if metrics.errors:
        return f"{never} while an element before it fails. Mend the failure, or put ignore_errors before the cache."
    if metrics.ended_stages or metrics.elements == node.cardinality():
        return None
    for take in takes:
        if _stops_before_end(take, node):
            name = take.node.name
            return f"{never}, since {name} stops reading before its end. Put the cache after {name}."
    return None


def _stops_before_end(take: _Operator, cache: Node) -> bool:
    """Whether `take` is known to stop before the end of `cache`, which has not ended, or has stopped already."""
    node, group = take
    count: int | None = node.arguments().get("count")
    available = cache.cardinality()
    if count is not None and available is not None and beneath_one_to_one(node.inputs[0]) is cache:
        return count < available
    return group is not None and (group.metrics.ended_stages > 0 or group.metrics.elements == count)


def _freezes_randomness(cache: _Operator) -> str | None:
    node, group = cache
    upstream = list(node.inputs[0].walk())
    names = [source.name for source in upstream if source.random]
    if group is not None:  # Inner datasets are not in the tree of nodes, and are known only by their groups.
        names += [part.name for child in list(group.children.values()) for part in child.walk() if part.info.random]
    meant_to_repeat = {
        source.name for source in upstream if source.arguments().get("reshuffle_each_iteration") is False
    }
    frozen = [name for name in dict.fromkeys(names) if name not in meant_to_repeat]
    if not frozen:
        return None
    return (
        f"{node.name} freezes the random values of {', '.join(frozen)}: every epoch repeats the first. "
        f"Put {'it' if len(frozen) == 1 else 'them'} after the cache."
    )
