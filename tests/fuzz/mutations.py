"""Ways to spoil bytes and nested values."""

import copy

import asyncpipe as ap
from tests.support.helpers import Boom

EDGES = [b"\0", b"\xff", b"\x7f", b"\x80", b"\n", b"\r", b'"', b"[", b"\\", b"9", b"\xdd", b"\xc6"]
# No stored structure has a place for these.
ALIEN = [-0.5, {"alien": 1}, 2j]
# These are sound in some places.
STRAY = [None, True, False, "", "text", b"", b"bytes", [], [[]], [1], [2], [3], [1, 0, 0], [0, 0, None, 0], [3, None]]
HUGE = [1 << 31, 1 << 40, 1 << 62, 1 << 64, 10**30]


def spoil_bytes(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 1, 2, 6])):
        at, length = dice.randrange(len(data) + 1), dice.choice([1, 1, 2, 4, 8, 40])
        match dice.randrange(7):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << dice.randrange(8)
            case 2:
                data[at : at + length] = dice.choice(EDGES) * length
            case 3:
                data[at : at + dice.randrange(length + 1)] = dice.randbytes(dice.randrange(length + 1))
            case 4:
                start = dice.randrange(len(data) + 1)
                data[at:at] = data[start : start + length] * dice.choice([1, 1, 2000])
            case 5:
                data[at:at] = dice.choice(EDGES) * dice.choice([1, 3, 5000])
            case _:
                del data[at : dice.choice([at + length, len(data)])]
    return bytes(data)


def spoil_value(value, dice):
    """A copy with one change, and whether it is alien. Any other may be what some other pass would have stored."""
    top = [copy.deepcopy(value)]
    holder, key = dice.choice(list(_places(top)))
    old, way = holder[key], dice.randrange(6)
    if way < 2:
        holder[key] = copy.deepcopy(dice.choice(ALIEN))
        return top[0], True
    if way < 5 and type(old) is int:
        holder[key] = dice.choice([old + 1, old - 1, 0, -1, old + dice.randrange(40), dice.choice(HUGE)])
    elif way < 5 and type(old) is list and old:
        at = dice.randrange(len(old))
        old[at : at + 1] = dice.choice([[], [old[at]] * 2, [old[at], None]])
    elif way < 5 and type(old) is bytes:
        holder[key] = spoil_bytes(old, dice)
    else:
        holder[key] = copy.deepcopy(dice.choice(STRAY))
    return top[0], False


def _places(holder):
    for key in range(len(holder)) if type(holder) is list else holder if type(holder) is dict else ():
        yield holder, key
        yield from _places(holder[key])


async def drain(dataset, allowed=ap.PipelineError, **opening):
    """The outcomes of a pass, which must end. An error that is not `allowed` is raised."""
    found = []
    try:
        async with dataset.open(**opening) as iterator:
            while len(found) < 50_000:
                try:
                    found.append(await anext(iterator))
                except StopAsyncIteration:
                    return found
                except Boom as error:
                    found.append(repr(error))
                except allowed as error:
                    found.append(clear(error))
    except ap.CheckpointError as error:
        return [clear(error)]
    raise AssertionError("the pass does not end")


def clear(error):
    assert len(str(error)) < 3000, f"no person could read this message of {len(str(error))} characters"
    assert "MemoryError" not in str(error) and not isinstance(error.__cause__, MemoryError), error
    return error


def split(found):
    """The elements before the first error, and whether there is one."""
    first = next((at for at, item in enumerate(found) if isinstance(item, Exception)), len(found))
    return found[:first], first < len(found)
