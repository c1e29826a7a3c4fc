"""What changed between the upstream of an older cache and this one, in words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncpipe._ops.cache.identity import Identity, Part

_NAMED_CHANGES = 4


def change(identity: Identity, neighbours: list[tuple[Path, Any]], inner: bool) -> tuple[Path, str] | None:
    """The cache that this one most likely replaces, and what changed. Other ranks' caches are not replaced.

    Nor, for a cache in an `inner` dataset, are those of the other inputs.
    """
    best: tuple[Path, list[str]] | None = None
    for path, stored in neighbours:
        try:
            old = Identity(stored[0], stored[1], [Part(*part) for part in stored[2]])
            changes = list(_changes(old, identity))
            if _rank(old) != _rank(identity) or (inner and old.kinds == identity.kinds and _fed_apart(old, identity)):
                continue
        except (TypeError, LookupError, AttributeError):  # another release wrote it
            changes = []
        changes = changes or ["it was stored by another release"]
        if best is None or len(changes) < len(best[1]):
            best = path, changes
    if best is None:
        return None
    more = len(best[1]) - _NAMED_CHANGES
    return best[0], "; ".join(best[1][:_NAMED_CHANGES]) + (f"; and {more} more" if more > 0 else "")


def _rank(identity: Identity) -> list[bytes]:
    selectors = {at for at, kind in enumerate(identity.kinds) if kind.startswith(("shard/", "split/"))}
    return [part.digest for part in identity.parts if part.stage in selectors and part.label == "index"]


def _fed_apart(old: Identity, new: Identity) -> bool:
    def steady(identity: Identity) -> list[Any]:
        code = [pair for part in identity.parts for pair in part.details.items() if pair[0].startswith("the code")]
        return [identity.parts[0], code]

    return steady(old) == steady(new)


def _changes(old: Identity, new: Identity) -> Iterator[str]:
    if old.kinds != new.kinds:
        # Counted once for each stage that differs, so that a pipeline with the same stages is the closer match.
        yield f"its stages were {', '.join(old.names)} and are now {', '.join(new.names)}"
        yield from (f"{name} is new" for name in new.names if name not in old.names)
        yield from (f"{name} is gone" for name in old.names if name not in new.names)
        return
    before, after = ({(part.stage, part.label): part for part in identity.parts} for identity in (old, new))
    for key in {**before, **after}:
        was, now = before.get(key), after.get(key)
        where = f"{new.names[key[0]]}: " if key[0] < len(new.names) else ""
        if was is None or now is None:
            yield f"{where}{key[1]} changed"
        elif was.digest != now.digest:
            yield from (where + text for text in _part_changes(was, now))


def _part_changes(was: Part, now: Part) -> list[str]:
    if was.text != now.text:
        return [f"{now.label} was {was.text} and is now {now.text}"]
    changed = [f"{name} changed" for name, digest in now.details.items() if was.details.get(name, digest) != digest]
    new = [f"{name} is new" for name in now.details if name not in was.details and was.details]
    gone = [f"{name} is gone" for name in was.details if name not in now.details and now.details]
    return changed or new + gone or [f"{now.label} changed"]
