"""The job's random crop by each library's own decoder, and the check of pixels that differ a little between them.

Ours draws its boxes from a generator that is seeded with the sample's number. The peers look up the same boxes, which
are found beforehand by cropping a picture of coordinates.
"""

import functools
import io

import numpy as np
from PIL import Image

from workloads import photos
from workloads.common import check

SIDE, WIDTH, HEIGHT, STRIDE = 224, 500, 375, 8
SQUARES = {"scale": (0.1875, 0.75), "ratio": (1.0, 1.0)}  # from half of the height to all of it, as in the Pillow rows
# The mean difference, in levels of 255, between an image's thumbnail and Pillow's. Over the 2,000 samples, the decoders
# stay under 3.2, and the next crop of the same photograph is never that close.
TOLERANCE = 4


def by_asyncpipe(data, number):
    from asyncpipe import image

    return image.random_resized_crop(data, np.random.default_rng(number), SIDE, **SQUARES)


def by_pillow(data, box):
    x, y, side, flip = box
    with Image.open(io.BytesIO(data)) as image:
        crop = np.asarray(image.resize((SIDE, SIDE), Image.BILINEAR, (x, y, x + side, y + side)))
    return crop[:, ::-1] if flip else crop


def by_opencv(data, box):
    import cv2

    x, y, side, flip = box
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    crop = cv2.resize(image[y : y + side, x : x + side], (SIDE, SIDE))
    return cv2.flip(crop, 1) if flip else crop


def by_spdl(data, box):
    """It needs FFmpeg's shared libraries."""
    import spdl.io

    x, y, side, flip = box
    steps = f"crop={side}:{side}:{x}:{y}:exact=1,{'hflip,' * flip}scale={SIDE}:{SIDE}:flags=fast_bilinear,format=rgb24"
    return spdl.io.to_numpy(spdl.io.load_image(data, filter_desc=steps))


def by_tensorflow(data, box):
    """It decodes only the box."""
    import tensorflow as tf

    x, y, side, flip = tf.unstack(box)
    crop = tf.io.decode_and_crop_jpeg(data, [y, x, side, side], channels=3, fancy_upscaling=False)
    crop = tf.cast(tf.image.resize(crop, (SIDE, SIDE)), tf.uint8)
    return tf.cond(flip > 0, lambda: tf.reverse(crop, [1]), lambda: crop)


@functools.cache
def coordinates():
    """A PNG in which red is half of x, and green half of y."""
    y, x = np.mgrid[:HEIGHT, :WIDTH] // 2
    file = io.BytesIO()
    Image.fromarray(np.dstack([x, y, 0 * x]).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def drawn_box(number):
    """The left, top, side and flip that ours draws for a sample."""
    crop = by_asyncpipe(coordinates(), number)
    xs, ys = 2 * crop[0, :, 0].astype(float) + 0.5, 2 * crop[:, 0, 1].astype(float) + 0.5
    step = np.polyfit(np.arange(SIDE), xs, 1)[0]
    side = min(round(abs(step) * SIDE), HEIGHT)
    x, y = (round(values.mean() - (side - 1) / 2) for values in (xs, ys))
    return min(max(x, 0), WIDTH - side), min(max(y, 0), HEIGHT - side), side, int(step < 0)


def samples(images):
    """What is kept of a batch on the clock."""
    return images[:, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE].copy()


def thumbnails(sampled):
    """Means of 7 x 7 areas, in which the differences between filters cancel out."""
    return sampled.reshape(len(sampled), 7, 4, 7, 4, 3).mean(axis=(2, 4)).reshape(len(sampled), -1)


def write_references(count, path):
    boxes = [drawn_box(number) for number in range(count)]
    kept = []
    for number, box in enumerate(boxes):
        with open(photos.path(number), "rb") as file:
            kept.append(samples(by_pillow(file.read(), box)[None]))
    np.savez(path, boxes=np.array(boxes, np.int32), thumbnails=thumbnails(np.concatenate(kept)))


def references_hold(path):
    return path.exists() and all(
        tuple(box) == drawn_box(number) for number, box in enumerate(np.load(path)["boxes"][:8])
    )


def check_pixels(sampled, references):
    errors = np.abs(thumbnails(sampled) - references).mean(axis=1)
    check(errors.max() < TOLERANCE, f"an image differs from Pillow's by {errors.max():.1f} levels on average")
