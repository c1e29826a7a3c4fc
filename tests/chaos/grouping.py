"""Steps of random pipelines for the grouping, selecting and mixing operators."""

import numpy as np

import asyncpipe as ap
from tests.ops import references
from tests.support import pipelines
from tests.support.helpers import ERROR
from tests.support.pipelines import EXACT, SHUFFLED, SLOPPY, attempt, draw, failing


def digest(value):
    return pipelines.digest([7, *np.ravel(list(value.values()) if isinstance(value, dict) else value)])


def tokens(x):
    return [x + 1 + offset for offset in range(x * 5 % 8)]


def each(fn, values):
    return [attempt(fn, value) for value in values]


def grouped(plan, text, step, expected, members):
    """After a known order the groups are compared. After any other, their `members` are."""
    if plan.order == EXACT:
        return plan.then(text, lambda ds, speed: step(ds, speed).map(digest), each(digest, expected))
    flat = [x for group in expected for x in ([ERROR] if group == ERROR else members(group))]
    return plan.then(f"{text}.flat", lambda ds, speed: step(ds, speed).flat_map(members), flat)


def unpadded(batch):
    return [int(x) for x in np.ravel(batch) if x]


def add_group_by_window(rnd, plan, depth):
    keys, size = rnd.randint(1, 4), rnd.randint(1, 5)
    key, text = failing(rnd, lambda x: x // 2 % keys)
    expected = references.groups(plan.expected, key, lambda _: size)
    text = f"group_by_window({keys}, {size}, {text})"
    return grouped(plan, text, lambda ds, speed: ds.group_by_window(speed.function(key), size), expected, list)


def add_buckets(rnd, plan, depth):
    boundaries = sorted(rnd.sample(range(8), rnd.randint(0, 2)))
    sizes = [rnd.randint(1, 4) for _ in range(len(boundaries) + 1)]

    def step(ds, speed):
        return ds.map(tokens).bucket_by_sequence_length(boundaries, sizes, length=speed.function(len))

    expected = references.buckets(each(tokens, plan.expected), len, boundaries, sizes)
    return grouped(plan, f"buckets({boundaries}, {sizes})", step, expected, unpadded)


def add_batch_by_size(rnd, plan, depth):
    most = rnd.randint(1, 9)
    size, text = failing(rnd, lambda x: x % 5)

    def step(ds, speed):
        collate = speed.random.choice([list, None, speed.function(tuple)])
        return ds.batch_by_size(most, size=speed.function(size), collate=collate)

    expected = references.batches_by_size(plan.expected, size, most)
    return grouped(plan, f"batch_by_size({most}, {text})", step, expected, lambda batch: list(map(int, batch)))


def add_pack(rnd, plan, depth):
    length, method, as_dicts = rnd.choice([1, 3, 6, 11]), rnd.choice(["first_fit", "concatenate"]), rnd.random() < 0.5
    bins = rnd.randint(1, 3) if method == "first_fit" else 1

    def element(x):
        return {"values": tokens(x), "negated": [-token for token in tokens(x)]} if as_dicts else tokens(x)

    def columns(row):
        assert not as_dicts or (row["negated"] == -row["values"]).all(), "the fields were packed differently"
        return [row["values"], row["segment_ids"], row["positions"]]

    def step(ds, speed):
        return ds.map(element).pack(length, num_bins=bins, method=method).map(columns)

    sequences = each(tokens, plan.expected)
    expected = references.packed(sequences if method == "first_fit" else cut(sequences, length), length, bins)
    text = f"pack({length}, {bins}, {method}{', dicts' * as_dicts})"
    return grouped(plan, text, step, expected, lambda row: unpadded(row[0]))


def cut(sequences, length):
    """The pieces between the ends of sequences and of rows. First fit packs those as "concatenate" does."""
    pieces, room = [], length
    for rest in sequences:
        if rest == ERROR:
            pieces.append(ERROR)
            continue
        while rest:
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(rest[:room]) or length
    return pieces


def add_rebatch(rnd, plan, depth):
    size, drop = rnd.choice([1, 2, 5, 12]), plan.order == EXACT and rnd.random() < 0.4
    expected = references.rebatched(each(tokens, plan.expected), size, drop)
    text = f"rebatch({size}, {drop})"
    return grouped(plan, text, lambda ds, _: ds.map(tokens).rebatch(size, drop_remainder=drop), expected, list)


def add_window(rnd, plan, depth):
    size, shift, stride, drop = rnd.randint(1, 4), rnd.randint(1, 5), rnd.randint(1, 3), rnd.random() < 0.5
    if ERROR in plan.expected:
        stride = 1  # whether a failure between a window's elements fails it depends on the kind of failure
    if plan.order != EXACT:
        if ERROR in plan.expected:
            return plan
        shift, stride, drop = size, 1, False
    expected = references.windows(plan.expected, size, shift, stride, drop)
    text = f"window({size}, {shift}, {stride}, {drop})"
    return grouped(plan, text, lambda ds, _: ds.window(size, shift, stride, drop_remainder=drop), expected, list)


def add_padded_batch(rnd, plan, depth):
    size = rnd.randint(1, 4)
    if plan.order != EXACT and ERROR in plan.expected:
        return plan
    expected = each(references.padded, references.windows(each(tokens, plan.expected), size, size, 1, False))
    return grouped(plan, f"padded_batch({size})", lambda ds, _: ds.map(tokens).padded_batch(size), expected, unpadded)


def add_timed_batch(rnd, plan, depth):
    size = rnd.randint(1, 5)
    if ERROR in plan.expected:
        return plan

    def step(ds, speed):
        return ds.batch(size, collate=speed.function(list), timeout=speed.random.choice([1e-9, 1e-4, 1])).unbatch()

    return plan.then(f"timed_batch({size})", step, plan.expected, shardable=False)


def add_scan(rnd, plan, depth):
    fn, text = failing(rnd, lambda x: x)
    by_position = plan.order == EXACT

    def add(state, x):
        state.append(fn(x))
        return state, sum(state) if by_position else x

    def step(ds, speed):
        return ds.scan([], speed.function(add))

    return plan.then(f"scan({text})", step, references.scanned(plan.expected, [], add))


def add_take_while(rnd, plan, depth):
    last = rnd.choice([-1, *plan.expected]) if plan.order == EXACT else -1
    fn, text = failing(rnd, lambda x: x != last)
    expected = references.taken_while(plan.expected, fn)
    return plan.then(f"take_while({last}, {text})", lambda ds, speed: ds.take_while(speed.function(fn)), expected)


def add_unique(rnd, plan, depth):
    modulus = rnd.choice([3, 11]) if plan.order == EXACT else 10**12
    key, text = failing(rnd, lambda x: x % modulus)
    expected = references.uniques(plan.expected, key)
    return plan.then(f"unique({modulus}, {text})", lambda ds, speed: ds.unique(speed.function(key)), expected)


def add_split(rnd, plan, depth):
    if plan.order != EXACT or not plan.shardable or "split" in plan.text:
        return plan
    index, seed = rnd.randrange(2), rnd.randrange(9)
    expected = [plan.expected[position] for position in ap.range(len(plan.expected)).split(2, 1, seed=seed)[index]]
    return plan.then(f"split({seed})[{index}]", lambda ds, _: ds.split(2, 1, seed=seed)[index], expected)


def add_throttle(rnd, plan, depth):
    return plan.then("throttle()", lambda ds, speed: ds.throttle(1e9, burst=speed.random.choice([1, 4])), plan.expected)


def add_choose(rnd, plan, depth):
    if depth >= 2:
        return plan
    others = [draw(rnd, depth + 1, rnd.randint(0, 2), longest=15) for _ in range(rnd.randint(0, 2))]
    parts, stop = [plan, *others], rnd.random() < 0.5
    choices = [rnd.randrange(len(parts)) for _ in range(rnd.randrange(30))]
    if (order := max(part.order for part in parts)) != EXACT:
        choices, stop = choices + [index for index, part in enumerate(parts) for _ in part.expected], False
    choice, text = failing(rnd, choices.__getitem__)
    if order != EXACT:
        choice, text = choices.__getitem__, ""

    def step(ds, speed):
        datasets, indexes = [ds, *(other.build(speed) for other in others)], ap.range(len(choices))
        return ap.choose_from_datasets(datasets, indexes.map(speed.function(choice)), stop_on_empty_dataset=stop)

    expected = references.chosen([part.expected for part in parts], each(choice, range(len(choices))), stop)
    text = f"choose([{'; '.join(other.text for other in others)}], {choices}, {text}, {stop})"
    return plan.then(text, step, expected, order, shardable=all(part.shardable for part in parts))


def add_sample(rnd, plan, depth):
    if depth >= 2:
        return plan
    others = [draw(rnd, depth + 1, rnd.randint(0, 2), longest=15) for _ in range(rnd.randint(1, 2))]
    weights, seed = [rnd.choice([0.001, 1, 3]) for _ in range(len(others) + 1)], rnd.randrange(9)
    # Weights that differ from one build to the next are like timing: each element must still come once.
    order = max(rnd.choice([SHUFFLED, SLOPPY]), *(other.order for other in others))

    def step(ds, speed):
        shares = speed.random.sample(weights, len(weights)) if order == SLOPPY else weights
        return ap.sample_from_datasets([ds, *(other.build(speed) for other in others)], shares, seed=seed)

    expected = [x for part in (plan, *others) for x in part.expected]
    text = f"sample([{'; '.join(other.text for other in others)}], {weights}, {order})"
    return plan.then(text, step, expected, order, shardable=all(other.shardable for other in others))


GROUPING = [add for name, add in list(globals().items()) if name.startswith("add_")]
