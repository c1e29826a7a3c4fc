"""The grouping, mixing and pacing operators refuse bad arguments when they are built, by name."""

import threading

import pytest

import asyncpipe as ap

ds = ap.range(9)


@pytest.mark.parametrize(
    ("build", "error", "name"),
    [
        (lambda: ds.batch(2, timeout=0), ValueError, "timeout"),
        (lambda: ds.batch(2, timeout="1"), TypeError, "timeout"),
        (lambda: ds.batch(2, timeout=1).shard(2, 0), ValueError, "timing"),
        (lambda: ds.padded_batch(0), ValueError, "batch_size"),
        (lambda: ds.padded_batch(2, padded_shapes={"x": [1.5]}), TypeError, "padded_shapes"),
        (lambda: ds.padded_batch(2, padded_shapes=-2), ValueError, "padded_shapes"),
        (lambda: ds.padded_batch(2, padding_values=object()), TypeError, "padding_values"),
        (lambda: ds.rebatch(0), ValueError, "batch_size"),
        (lambda: ds.rebatch(2, drop_remainder="no"), TypeError, "drop_remainder"),
        (lambda: ds.window(0), ValueError, "size"),
        (lambda: ds.window(2, 0), ValueError, "shift"),
        (lambda: ds.window(2, stride=1.0), TypeError, "stride"),
        (lambda: ds.group_by_window("x", 2), TypeError, "key"),
        (lambda: ds.group_by_window(str, 0), ValueError, "window_size"),
        (lambda: ds.bucket_by_sequence_length(3, [1, 1]), TypeError, "bucket_boundaries"),
        (lambda: ds.bucket_by_sequence_length([3, 3], [1, 1, 1]), ValueError, "bucket_boundaries"),
        (lambda: ds.bucket_by_sequence_length([3], [1]), ValueError, "bucket_batch_sizes"),
        (lambda: ds.bucket_by_sequence_length([3], [1, 0]), ValueError, "bucket_batch_sizes"),
        (lambda: ds.bucket_by_sequence_length([3], [1, 1], length=3), TypeError, "length"),
        (lambda: ds.batch_by_size(0), ValueError, "max_size"),
        (lambda: ds.batch_by_size(9, size=9), TypeError, "size"),
        (lambda: ds.batch_by_size(9, collate=9), TypeError, "collate"),
        (lambda: ds.pack(0), ValueError, "length"),
        (lambda: ds.pack(4, num_bins=0), ValueError, "num_bins"),
        (lambda: ds.pack(4, padding_value="0"), TypeError, "padding_value"),
        (lambda: ds.scan(lambda state, x: x, 0), TypeError, "fn"),
        (lambda: ds.scan(threading.Lock(), max), TypeError, "initial_state"),
        (lambda: ds.take_while(True), TypeError, "fn"),
        (lambda: ds.unique("id"), TypeError, "key"),
        (lambda: ds.unique(name=3), TypeError, "name"),
        (lambda: ds.split(), ValueError, "weights"),
        (lambda: ds.split(0, 0), ValueError, "weights"),
        (lambda: ds.split(2, -1), ValueError, "weights"),
        (lambda: ds.split([8, 2]), TypeError, "weights"),
        (lambda: ds.split(1, 1, seed=None), TypeError, "seed"),
        (lambda: ds.throttle(0), ValueError, "rate"),
        (lambda: ds.throttle(1, burst=0), ValueError, "burst"),
        (lambda: ap.choose_from_datasets([], [0]), ValueError, "datasets"),
        (lambda: ap.choose_from_datasets(ds, [0]), TypeError, "datasets"),
        (lambda: ap.choose_from_datasets([[1]], [0]), TypeError, "datasets"),
        (lambda: ap.choose_from_datasets([ds], [1]), ValueError, "choices"),
        (lambda: ap.choose_from_datasets([ds], [0.0]), TypeError, "choices"),
        (lambda: ap.choose_from_datasets([ds], iter([0])), TypeError, "choices"),
        (lambda: ap.sample_from_datasets([ds, ds], [1]), ValueError, "weights"),
        (lambda: ap.sample_from_datasets([ds, ds], [1, float("nan")]), ValueError, "weights"),
        (lambda: ap.sample_from_datasets([ds], ap.count()), TypeError, "weights"),
        (lambda: ap.sample_from_datasets([ds], seed="0"), TypeError, "seed"),
        (lambda: ap.sample_from_datasets([ds], stop_on_empty_dataset=1), TypeError, "stop_on_empty_dataset"),
    ],
)
def test_a_bad_argument_is_named(build, error, name):
    with pytest.raises(error, match=name):
        build()
