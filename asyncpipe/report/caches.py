"""Caches that cannot do what their user probably wants."""

from collections.abc import Iterator

from asyncpipe.engine.meter import Meter
from asyncpipe.engine.node import Node, foundation


def cache_advice(root: Node, consumer: Meter) -> list[str]:
    advice: list[str] = []
    pending: list[tuple[Node, int, Meter | None, list[tuple[Node, Meter | None]]]] = [(root, 0, consumer, [])]
    while pending:
        node, role, reader, takes = pending.pop()
        while node.stageless:
            node = node.inputs[0]
        meter = reader and reader.children.get((role, node.kind))
        if node.kind == "cache":
            advice += _faults(node, meter, takes)
        if node.kind in ("take", "take_while"):
            takes = [*takes, (node, meter)]
        pending += [(source, index, meter, takes) for index, source in enumerate(node.inputs)]
    return advice


def _faults(cache: Node, meter: Meter | None, takes: list[tuple[Node, Meter | None]]) -> Iterator[str]:
    (source,) = cache.inputs
    computing = meter is not None and bool(meter.children)  # its input was opened, so it was not complete
    never = f"{cache.name} never completes"
    if source.endless():
        yield f"{never}, since its input is endless, and it grows without bound. Put it before the repeat, or a take."
    elif meter is not None and computing and meter.errors:
        yield f"{never} while an element before it fails. Mend the failure, or put ignore_errors before the cache."
    elif meter is not None and computing and not meter.endings and meter.elements != cache.cardinality():
        for take, taken in takes:
            if _cuts_short(take, taken, cache):
                yield f"{never}, since {take.name} stops reading before its end. Put the cache after {take.name}."
                break
    beneath = [part for child in list(meter.children.values()) for part in child.walk()] if meter else []
    parts: list[Node | Meter] = [*source.walk(), *beneath]
    fixed = {node.name for node in source.walk() if node.arguments().get("reshuffle_each_iteration") is False}
    if random := list(dict.fromkeys(part.name for part in parts if part.random and part.name not in fixed)):
        yield (
            f"{cache.name} freezes the random values of {', '.join(random)}: every epoch repeats the first. "
            f"Put {'it' if len(random) == 1 else 'them'} after the cache."
        )


def _cuts_short(take: Node, meter: Meter | None, cache: Node) -> bool:
    count, total = take.arguments().get("count"), cache.cardinality()
    if count is not None and total is not None and foundation(take.inputs[0]) is cache:
        return bool(count < total)
    return meter is not None and (meter.endings > 0 or meter.elements == count)
