"""Caches that cannot do what their user probably wants."""

from collections.abc import Iterator

from asyncpipe._engine.node import Node, beneath_one_to_one
from asyncpipe._engine.stage_group import StageGroup


def cache_advice(root: Node, consumer: StageGroup) -> list[str]:
    advice: list[str] = []
    pending: list[tuple[Node, int, StageGroup | None, list[tuple[Node, StageGroup | None]]]] = [(root, 0, consumer, [])]
    while pending:
        node, role, reader, takes = pending.pop()
        while node.has_no_stage:
            node = node.inputs[0]
        metrics = reader and reader.children.get((role, node.kind))
        if node.stores_elements:
            advice += _faults(node, metrics, takes)
        if node.stops_early:
            takes = [*takes, (node, metrics)]
        pending += [(source, index, metrics, takes) for index, source in enumerate(node.inputs)]
    return advice


def _faults(cache: Node, metrics: StageGroup | None, takes: list[tuple[Node, StageGroup | None]]) -> Iterator[str]:
    (source,) = cache.inputs
    computing = metrics is not None and bool(metrics.children)  # its input was opened, so it was not complete
    never = f"{cache.name} never completes"
    if source.endless():
        yield f"{never}, since its input is endless, and it grows without bound. Put it before the repeat, or a take."
    elif metrics is not None and computing and metrics.metrics.errors:
        yield f"{never} while an element before it fails. Mend the failure, or put ignore_errors before the cache."
    elif (
        metrics is not None
        and computing
        and not metrics.metrics.ended_stages
        and metrics.metrics.elements != cache.cardinality()
    ):
        for take, taken in takes:
            if _cuts_short(take, taken, cache):
                yield f"{never}, since {take.name} stops reading before its end. Put the cache after {take.name}."
                break
    beneath = [part for child in list(metrics.children.values()) for part in child.walk()] if metrics else []
    parts = [node.info() for node in source.walk()] + [group.info for group in beneath]
    fixed = {node.name for node in source.walk() if node.arguments().get("reshuffle_each_iteration") is False}
    if random := list(dict.fromkeys(part.name for part in parts if part.random and part.name not in fixed)):
        yield (
            f"{cache.name} freezes the random values of {', '.join(random)}: every epoch repeats the first. "
            f"Put {'it' if len(random) == 1 else 'them'} after the cache."
        )


def _cuts_short(take: Node, metrics: StageGroup | None, cache: Node) -> bool:
    count, total = take.arguments().get("count"), cache.cardinality()
    if count is not None and total is not None and beneath_one_to_one(take.inputs[0]) is cache:
        return bool(count < total)
    return metrics is not None and (metrics.metrics.ended_stages > 0 or metrics.metrics.elements == count)
