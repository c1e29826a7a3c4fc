"""Total processing time: the work in one output element, with no parallelism and no waiting at buffers."""

from typing import NamedTuple

from asyncpipe.autotune.nodes import Interleave, Node, Unknown

_TRUSTED = 30  # elements before an input's own estimate stands alone, and samples before the prior is used


class Work(NamedTuple):
    """Seconds per element: in all, on a core, and holding the GIL."""

    time: float = 0.0
    cpu: float = 0.0
    gil: float = 0.0

    def plus(self, other: "Work", weight: float) -> "Work":
        return Work(self.time + weight * other.time, self.cpu + weight * other.cpu, self.gil + weight * other.gil)


_NONE = Work()


def own_work(node: Node) -> Work:
    if not node.elements or isinstance(node, Unknown):
        return _NONE
    cpu = node.processing_time if node.cpu_time is None else node.cpu_time
    return Work(node.self_time, cpu / node.elements, node.gil_time / node.elements)


def total_work(root: Node) -> Work:
    totals: dict[Node, Work] = {}
    for node in reversed(list(root.walk())):
        total = own_work(node)
        if isinstance(node, Interleave):
            _blend_young_inputs(node, totals)
        for source, weight, _ in node._feeds():
            total = total.plus(totals[source], weight)
        totals[node] = total
    return totals[root] if root.tunable else _NONE


def _blend_young_inputs(node: Interleave, totals: dict[Node, Work]) -> None:
    """An input's first elements say little, so lean on the inputs that came before it."""
    known, samples = _NONE, 0
    for inner in node.finished:
        if inner.tunable and inner.elements >= _TRUSTED:
            known, samples = known.plus(total_work(inner), inner.copies), samples + inner.copies
    for inner in node.inputs[1:]:
        if not inner.tunable:
            continue
        if inner.elements >= _TRUSTED:
            known, samples = known.plus(totals[inner], inner.copies), samples + inner.copies
        elif samples >= _TRUSTED:
            prior = 0.5 ** (inner.elements + 1)
            totals[inner] = _NONE.plus(totals[inner], 1 - prior).plus(known, prior / samples)
