"""The grouping and mixing operators over plain lists, in which ERROR stands for a failed element."""

from bisect import bisect_right

from tests.support.helpers import ERROR, Boom
from tests.support.pipelines import attempt


def windows(values, size, shift, stride, drop):
    span = (size - 1) * stride + 1
    out = []
    seen = 0
    for start in range(0, len(values), shift):
        window = values[start : start + span : stride]
        if drop and len(window) < size:
            # A remainder is not dropped silently if it holds a failure that no window has shown.
            return [*out, ERROR] if ERROR in values[max(seen, start) :] else out
        out.append(ERROR if ERROR in window else window)
        seen = start + span
    return out


def groups(values, key, size_of):
    out = []
    unfinished = {}
    for value in values:
        if (found := attempt(key, value)) == ERROR:
            out.append(ERROR)
            continue
        unfinished.setdefault(found, []).append(value)
        if len(unfinished[found]) == size_of(found):
            out.append(unfinished.pop(found))
    return out + [unfinished[key] for key in sorted(unfinished)]


def buckets(sequences, length, boundaries, sizes):
    found = groups(sequences, lambda sequence: bisect_right(boundaries, length(sequence)), sizes.__getitem__)
    return [attempt(padded, group) for group in found]


def padded(sequences):
    return [sequence + [0] * (max(map(len, sequences)) - len(sequence)) for sequence in sequences]


def batches_by_size(values, size, most):
    out = []
    batch = []
    for value in values:
        if attempt(size, value) == ERROR:
            out.append(ERROR)
        elif batch and sum(map(size, [*batch, value])) > most:
            out.append(batch)
            batch = [value]
        else:
            batch.append(value)
    return [*out, batch] if batch else out


def rebatched(batches, size, drop):
    out = []
    rows = []
    for batch in batches:
        if batch == ERROR:
            out.append(ERROR)
            continue
        rows += batch
        while len(rows) >= size:
            out.append(rows[:size])
            rows = rows[size:]
    return [*out, rows] if rows and not drop else out


def packed(sequences, length, num_bins):
    """Each row as its values, segment ids and positions."""
    out = []
    bins = []
    for sequence in sequences:
        if sequence == ERROR:
            out.append(ERROR)
            continue
        for piece in (sequence[start : start + length] for start in range(0, len(sequence), length)):
            fitting = [index for index, pieces in enumerate(bins) if len(sum(pieces, piece)) <= length]
            if not fitting:
                if len(bins) == num_bins:
                    out.append(bins.pop(0))
                bins.append([])
            index = fitting[0] if fitting else -1
            bins[index].append(piece)
            if sum(map(len, bins[index])) == length:
                out.append(bins.pop(index))

    def row(pieces):
        cells = [(x, segment, at) for segment, piece in enumerate(pieces, 1) for at, x in enumerate(piece)]
        return [list(column) for column in zip(*cells, *[(0, 0, 0)] * (length - len(cells)), strict=True)]

    return [attempt(row, pieces) for pieces in out + bins]


def scanned(values, state, fn):
    out = []
    for value in values:
        try:
            state, output = (state, ERROR) if value == ERROR else fn(state, value)
        except Boom:
            output = ERROR
        out.append(output)
    return out


def taken_while(values, fn):
    out = []
    for value in values:
        if not (answer := attempt(fn, value)):
            break
        out.append(ERROR if answer == ERROR else value)
    return out


def uniques(values, key):
    keys = [attempt(key, value) for value in values]
    return [ERROR if k == ERROR else values[i] for i, k in enumerate(keys) if k == ERROR or k not in keys[:i]]


def chosen(parts, choices, stop):
    out = []
    rests = [list(part) for part in parts]
    empty = set()
    for choice in choices:
        if choice == ERROR:
            out.append(ERROR)
        elif rests[choice]:
            out.append(rests[choice].pop(0))
        else:
            empty.add(choice)
            if stop or len(empty) == len(parts):
                break
    return out
