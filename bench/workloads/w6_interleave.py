"""W6 interleaved text: 64 files of 20,000 lines, cycle_length 8, block_length 1 -> batch(256)

Lines a second, as bytes, checked against the round-robin order. Grain reads only the first eight files.
"""

import contextlib
import functools

from harness.spec import Panel, Target, case
from workloads.common import batched, check, collect, import_grain
from workloads.texts import Texts, checksum, expected_checksum

CYCLE, BATCH = 8, 256
FULL, QUICK = Texts(64, 20_000), Texts(16, 320)


@contextlib.contextmanager
def prepared(quick):
    for texts in {QUICK, QUICK if quick else FULL}:
        texts.write()
    yield


def measure(fn, quick, files=None, **kwargs):
    texts = QUICK if quick else FULL
    files = files or texts.files
    batches, seconds = collect(fn(texts, files, **kwargs))
    n = files * texts.lines
    check([len(batch) for batch in batches] == [BATCH] * (n // BATCH), "the batches have the wrong sizes")
    got = functools.reduce(lambda so_far, batch: checksum(batch, so_far), batches, 0)
    check(got == expected_checksum(texts, CYCLE, files), "the lines are not those of a round robin")
    return {"lines/s": n / seconds, "n": n}


def asyncpipe_(texts, files, parallel):
    return texts.interleaved(CYCLE, files, parallel).batch(BATCH)


def lines(path):
    with open(path, "rb") as file:
        for line in file:
            yield line[:-1]


def round_robin(texts, files):
    def interleaved():
        waiting = map(lines, texts.paths[:files])
        slots = [next(waiting) for _ in range(CYCLE)]
        while slots:
            for i, slot in enumerate(slots):
                if (line := next(slot, None)) is None:
                    slots[i] = next(waiting, None)
                else:
                    yield line
            if None in slots:
                slots = [slot for slot in slots if slot]

    return batched(interleaved(), BATCH)


def tf_data(texts, files):
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    ds = tf.data.Dataset.from_tensor_slices(texts.paths[:files]).interleave(tf.data.TextLineDataset, CYCLE, 1)
    return ds.batch(BATCH).with_options(options).as_numpy_iterator()


def grain_(texts, files):
    grain = import_grain()

    class LineIterator(grain.DatasetIterator):  # Grain has no source of lines
        def __init__(self, path):
            super().__init__()
            self.path, self.lines, self.position = path, lines(path), 0

        def __next__(self):
            line = next(self.lines)
            self.position += 1
            return line

        def get_state(self):
            return {"position": self.position}

        def set_state(self, state):
            self.lines, self.position = lines(self.path), 0
            for _ in range(state["position"]):
                next(self)

    class Lines(grain.IterDataset):
        def __init__(self, path):
            super().__init__()
            self.path = path

        def __iter__(self):
            return LineIterator(self.path)

    inputs = [Lines(path) for path in texts.paths[:files]]
    ds = grain.experimental.InterleaveIterDataset(inputs, cycle_length=CYCLE, iter_buffer_size=256)
    return ds.batch(BATCH, batch_fn=list)


CASES = [
    FLOOR := case("floor", "round-robin generator", round_robin),
    OURS := case("asyncpipe", "AUTOTUNE", asyncpipe_, parallel=True),
    SEQUENTIAL := case("asyncpipe", "sequential", asyncpipe_, parallel=False),
    case("tf.data", "sequential, autotune off", tf_data).but(most_rounds=3),
    case("Grain", "buffers of 256", grain_, files=CYCLE).but(most_rounds=2),
]
TARGETS = [
    Target("Interleaved text files, AUTOTUNE: rate, over a round-robin generator", OURS, "lines/s", "≥", 1, over=FLOOR),
    Target("The same, without num_parallel_calls", SEQUENTIAL, "lines/s", "≥", 1, over=FLOOR),
]
PANELS = [Panel("W6 interleaved text files", "lines/s")]
