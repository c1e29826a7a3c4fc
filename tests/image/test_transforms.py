"""Sizes, crops and their randomness."""

import pickle
import sys
import threading
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image

import asyncpipe as ap
from asyncpipe import image
from asyncpipe.image.transforms import _random_box
from tests.image.samples import assert_is_own_array, difference, encode, photo

PHOTO = photo(403, 605)
JPEG = encode(PHOTO, quality=95)
PNG = encode(PHOTO, "PNG", compress_level=1)


@pytest.mark.parametrize("data", [JPEG, PNG], ids=["jpeg", "png"])
@pytest.mark.parametrize(
    ("size", "shape"),
    [(300, (300, 300)), (np.int64(500), (500, 500))]
    + [(shape, shape) for shape in [(403, 605), (100, 150), (20, 30), (64, 64), (500, 40), (40, 700)]],
)
def test_decode_resizes_as_pillow_does(data, size, shape):
    result = image.decode(data, size)
    assert difference(result, PHOTO.resize(shape[::-1], Image.BILINEAR)) < 2
    assert_is_own_array(result)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (image.decode, (403, 605)),
        (partial(image.decode, size=202), (403, 605)),
        (partial(image.decode, size=201), (202, 303)),
        (partial(image.decode, size=100), (101, 152)),
        (partial(image.decode, size=(10, 300)), (202, 303)),
        (partial(image.decode, size=5), (51, 76)),
        (partial(image.center_crop, size=10), (403, 605)),
        (partial(image.center_crop, size=10, resize=100), (101, 152)),
        (partial(image.random_resized_crop, rng=np.random.default_rng(0), size=50, scale=(0.1, 0.1)), (202, 303)),
    ],
)
def test_a_jpeg_is_decoded_at_the_smallest_scale_that_suffices(function, shape, monkeypatch):
    decoded = []
    imdecode = cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: decoded.append(imdecode(*arguments)) or decoded[-1])
    function(JPEG)
    assert [pixels.shape[:2] for pixels in decoded] == [shape]


@pytest.mark.parametrize("format", ["JPEG", "BMP"])
@pytest.mark.parametrize("size", [(111, 111), (61, 61), (13, 13), (400, 47)])
def test_fine_stripes_shrink_to_grey(format, size):
    stripes = np.tile(np.array([0, 255], np.uint8), (300, 150))
    result = image.decode(encode(Image.fromarray(stripes), format), size)
    assert np.abs(result.astype(int) - 128).max() < 40


def test_center_crop_takes_the_middle():
    np.testing.assert_array_equal(image.center_crop(PNG, (101, 202)), np.asarray(PHOTO)[151:252, 202:404])
    np.testing.assert_array_equal(
        image.center_crop(JPEG, 80, resize=100), image.decode(JPEG, (100, 150))[10:90, 35:115]
    )
    np.testing.assert_array_equal(image.center_crop(JPEG, 8, resize=(8, 12)), image.decode(JPEG, (8, 12))[:, 2:10])


def test_center_crop_pads_a_small_picture_with_black():
    expected = np.pad(np.asarray(PHOTO)[:, 53:552], [(48, 48), (0, 0), (0, 0)])
    np.testing.assert_array_equal(image.center_crop(PNG, 499), expected)


@pytest.mark.parametrize("size", [(8, 8), (40, 60), (224, 224)])
def test_a_random_crop_shows_its_box_at_any_scale_of_decoding(size):
    flips = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        top, left, height, width = _random_box(403, 605, rng, (0.08, 1), (3 / 4, 4 / 3))
        expected = np.asarray(PHOTO.crop((left, top, left + width, top + height)).resize(size[::-1], Image.BILINEAR))
        plain = image.random_resized_crop(JPEG, np.random.default_rng(seed), size, flip=False)
        assert difference(plain, expected) < 1.5 + 30 / size[0]  # The edges are rounded to whole decoded pixels.
        result = image.random_resized_crop(JPEG, np.random.default_rng(seed), size)
        flipped = rng.random() < 0.5
        np.testing.assert_array_equal(result, plain[:, ::-1] if flipped else plain)
        assert_is_own_array(result)
        flips += flipped
    assert 5 < flips < 25


def test_boxes_have_a_uniform_area_and_place_and_a_log_uniform_ratio():
    rng = np.random.default_rng(0)
    boxes = [_random_box(1000, 1200, rng, (0.1, 0.3), (1 / 2, 2)) for _ in range(4000)]
    top, left, height, width = np.transpose(boxes)
    levels = np.linspace(0, 1, 11)
    for uniform in [
        (height * width / 1_200_000 - 0.1) / 0.2,
        (np.log2(width / height) + 1) / 2,
        top / (1000 - height),
        left / (1200 - width),
    ]:
        np.testing.assert_allclose(np.quantile(uniform, levels), levels, atol=0.03)


def test_every_place_of_a_box_is_drawn():
    rng = np.random.default_rng(0)
    boxes = {_random_box(3, 3, rng, (4 / 9, 4 / 9), (1, 1)) for _ in range(100)}
    assert boxes == {(top, left, 2, 2) for top in (0, 1) for left in (0, 1)}


@pytest.mark.parametrize(
    ("height", "width", "box"), [(30, 900, (0, 430, 30, 40)), (900, 30, (430, 0, 40, 30)), (1, 90, (0, 44, 1, 1))]
)
def test_if_no_box_fits_the_middle_is_taken(height, width, box):
    assert _random_box(height, width, np.random.default_rng(0), (0.5, 1), (3 / 4, 4 / 3)) == box


def test_tiny_pictures_and_crops_work():
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (1, 40), (40, 1), (9, 17), (33, 31)]:
        data = encode(photo(height, width))
        for size in [1, 2, 5] * 20:
            assert image.random_resized_crop(data, rng, size, scale=(0, 1)).shape == (size, size, 3)


def test_threads_and_processes_give_the_same_crops():
    crop = partial(image.random_resized_crop, size=16)
    found = [
        np.stack(list(ap.from_items([JPEG] * 6).random_map(crop, 2, seed=0, executor=executor)))
        for executor in ("thread", "process")
    ]
    np.testing.assert_array_equal(*found)
    assert len({crop.tobytes() for crop in found[0]}) == 6
    for name in image.__all__:
        assert pickle.loads(pickle.dumps(getattr(image, name))) is getattr(image, name)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[("size", value, ValueError) for value in (0, (1, 2, 3), (5, -1))],
        *[("size", value, TypeError) for value in (None, 2.5, "8", True, (8, 8.0))],
        *[("scale", value, ValueError) for value in ((0.9, 0.1), (-1, 1), (0, 0), (8, 100), (0.1, float("nan")))],
        *[("ratio", value, ValueError) for value in ((0, 1), (2, 1))],
        ("scale", 0.5, TypeError),
        ("ratio", ("1", "2"), TypeError),
        ("rng", 0, TypeError),
        ("flip", 0.5, TypeError),
        ("max_pixels", 0, ValueError),
        ("max_pixels", None, TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name}"):
        image.random_resized_crop(JPEG, **{"rng": np.random.default_rng(0), "size": 8, name: value})


def test_a_bad_resize_is_named():
    with pytest.raises(ValueError, match="^resize"):
        image.center_crop(JPEG, 8, resize=0)


@pytest.mark.parametrize(("format", "decoder"), [("JPEG", "pixels"), ("PNG", "load")])
def test_another_thread_runs_while_a_picture_is_decoded_and_resized(format, decoder):
    """Threads are never switched by force here, so the other one finds this one only where it has released the GIL."""
    data = encode(photo(600, 800), format)
    caller, seen, done = threading.get_ident(), set(), threading.Event()

    def watch():
        while not done.wait(0.0001):
            seen.add(sys._current_frames()[caller].f_code.co_name)

    watcher, interval = threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for _ in range(2000):
            image.decode(data, 700)
            if seen >= {decoder, "_resized"}:
                break
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert seen >= {decoder, "_resized"}
