"""The public functions from encoded bytes to arrays: their arguments, and the geometry of resizing and cropping."""

import math
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import cv2
import numpy as np

from asyncpipe import _checks as checks
from asyncpipe.image.pictures import Picture, Pixels, check_pixel_count, open_picture

Data: TypeAlias = bytes | bytearray | memoryview | Pixels
Size: TypeAlias = int | Sequence[int]

_MAX_PIXELS = 80_000_000  # This takes 240 MB as RGB, and lies below the count at which Pillow warns.
_CROP_ATTEMPTS = 10


def decode(data: Data, size: Size | None = None, *, max_pixels: int = _MAX_PIXELS) -> Pixels:
    """The whole picture, at its own size or at `size`.

    Args:
        data: The bytes of an image file.
        size: (height, width), or the side of a square. The proportions are not kept.
        max_pixels: A larger image, or a larger result, raises `DataError` before it is allocated.

    >>> import cv2
    >>> from asyncpipe import image
    >>> data = cv2.imencode(".jpg", np.zeros((300, 400, 3), np.uint8))[1].tobytes()
    >>> image.decode(data).shape, image.decode(data, 60).shape, image.decode(data, (30, 40)).shape
    ((300, 400, 3), (60, 60, 3), (30, 40, 3))
    """
    wanted = None if size is None else _check_shape(size)
    return _whole(_open(data, max_pixels), wanted, max_pixels)


def center_crop(data: Data, size: Size, *, resize: Size | None = None, max_pixels: int = _MAX_PIXELS) -> Pixels:
    """The middle of the picture, which is first resized if you ask. One smaller than `size` gets a black border.

    Args:
        data: The bytes of an image file.
        size: (height, width), or the side of a square.
        resize: The length of the shorter side before the crop, or (height, width). With None, nothing is scaled.
        max_pixels: As for `decode`.

    >>> import cv2
    >>> from asyncpipe import image
    >>> data = cv2.imencode(".jpg", np.zeros((300, 400, 3), np.uint8))[1].tobytes()
    >>> image.center_crop(data, 224, resize=256).shape
    (224, 224, 3)
    """
    height, width = _check_shape(size)
    wanted = None if resize is None else _check_size("resize", resize)
    picture = _open(data, max_pixels)
    check_pixel_count("the crop", height, width, max_pixels)
    pixels = _whole(picture, wanted, max_pixels)
    rows, result_rows = _middle(pixels.shape[0], height)
    columns, result_columns = _middle(pixels.shape[1], width)
    result = np.zeros((height, width, 3), np.uint8)
    result[result_rows, result_columns] = pixels[rows, columns]
    return result


def random_resized_crop(
    data: Data,
    rng: np.random.Generator,
    size: Size,
    *,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    flip: bool = True,
    max_pixels: int = _MAX_PIXELS,
) -> Pixels:
    """A random part of the picture, resized to `size`, with the distribution of torchvision's `RandomResizedCrop`.

    If ten draws in turn do not fit into the picture, it takes the largest part in the middle that `ratio` allows.

    Args:
        data: The bytes of an image file.
        rng: The generator that `random_map` passes. Nothing else is random.
        size: (height, width), or the side of a square.
        scale: The least and the greatest share of the picture's area. It is drawn uniformly.
        ratio: The least and the greatest width over height. Its logarithm is drawn uniformly.
        flip: Whether to mirror half of the results from left to right.
        max_pixels: As for `decode`.

    >>> import cv2
    >>> from asyncpipe import image
    >>> files = ap.from_items([cv2.imencode(".jpg", np.zeros((300, 400, 3), np.uint8))[1].tobytes()] * 2)
    >>> crops = files.random_map(lambda data, rng: image.random_resized_crop(data, rng, 224), seed=0)
    >>> [batch.shape for batch in crops.batch(2)]
    [(2, 224, 224, 3)]
    """
    if not isinstance(rng, np.random.Generator):
        raise TypeError(
            f"rng must be a numpy.random.Generator, not {type(rng).__name__}; "
            "use the one that random_map passes, or numpy.random.default_rng(seed)"
        )
    height, width = _check_shape(size)
    scale = _check_bounds("scale", scale, zero=True)
    ratio = _check_bounds("ratio", ratio, zero=False)
    if not 0 < scale[1] <= 1:
        raise ValueError(f"scale is a share of the picture's area, so it must end above 0 and at most at 1: {scale}")
    flip = checks.flag("flip", flip)
    picture = _open(data, max_pixels)
    check_pixel_count("the crop", height, width, max_pixels)

    top, left, crop_height, crop_width = _random_box(picture.height, picture.width, rng, scale, ratio)
    pixels = picture.pixels(min(crop_height / height, crop_width / width))
    rows = _scaled_span(top, crop_height, pixels.shape[0] / picture.height)
    columns = _scaled_span(left, crop_width, pixels.shape[1] / picture.width)
    result = _resized(pixels[rows, columns], height, width)
    if flip and rng.random() < 0.5:
        cv2.flip(result, 1, result)
    return result


def _whole(picture: Picture, size: int | tuple[int, int] | None, max_pixels: int) -> Pixels:
    if size is None:
        return picture.pixels(1)
    if isinstance(size, int):
        shorter = min(picture.height, picture.width)
        size = (picture.height * size // shorter, picture.width * size // shorter)
    height, width = size
    check_pixel_count("the resized image", height, width, max_pixels)  # A thin strip can grow without bound.
    return _resized(picture.pixels(min(picture.height / height, picture.width / width)), height, width)


def _resized(pixels: Pixels, height: int, width: int) -> Pixels:
    """A new array of that size, to which every pixel contributes.

    Bilinear interpolation is OpenCV's quick method, but beyond a factor of 2 it would pass over pixels, and alias.
    """
    old_height, old_width = pixels.shape[:2]
    if old_height > 2 * height or old_width > 2 * width:
        # OpenCV averages areas only if neither side grows.
        pixels = cv2.resize(pixels, (min(width, old_width), min(height, old_height)), interpolation=cv2.INTER_AREA)
        if pixels.shape[:2] == (height, width):
            return pixels
    result: Pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    return result


def _middle(length: int, wanted: int) -> tuple[slice, slice]:
    """Along one side, the part of the picture that a central crop takes, and where that lies in the result."""
    if length < wanted:
        start = (wanted - length) // 2
        return slice(None), slice(start, start + length)
    start = round((length - wanted) / 2)  # This rounds as torchvision does.
    return slice(start, start + wanted), slice(None)


def _random_box(
    height: int, width: int, rng: np.random.Generator, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[int, int, int, int]:
    """The top, left, height and width of a crop. Of the generator's methods, it uses only the quickest."""
    random = rng.random
    for _ in range(_CROP_ATTEMPTS):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * random())
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** random()
        crop_height = round(math.sqrt(area / aspect))
        crop_width = round(math.sqrt(area * aspect))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            top = int((height - crop_height + 1) * random())
            left = int((width - crop_width + 1) * random())
            return top, left, crop_height, crop_width
    crop_height = max(1, min(height, round(width / ratio[0])))
    crop_width = max(1, min(width, round(height * ratio[1])))
    return (height - crop_height) // 2, (width - crop_width) // 2, crop_height, crop_width


def _scaled_span(start: int, length: int, factor: float) -> slice:
    """The nearest whole pixels of a picture that was decoded at a reduced scale. Halves round up at both ends."""
    return slice(int(start * factor + 0.5), int((start + length) * factor + 0.5))


def _open(data: Any, max_pixels: int) -> Picture:
    return open_picture(data if type(data) is bytes else _as_bytes(data), checks.integer("max_pixels", max_pixels, 1))


def _as_bytes(data: Any) -> bytes:
    kind = type(data).__name__
    if isinstance(data, str | os.PathLike):
        raise TypeError(f"data must be the bytes of an image file, not {kind}; pass pathlib.Path(path).read_bytes()")
    if isinstance(data, dict):
        raise TypeError(
            f"data must be the bytes of an image file, not a dict with the keys {list(data)!r:.100}; "
            'pass one field, such as sample["jpg"] or pathlib.Path(sample["path"]).read_bytes()'
        )
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"data must be the bytes of an image file, not {kind}") from None
    if view.ndim != 1 or view.itemsize != 1:
        raise TypeError(f"data must be the bytes of an image file, not an array of shape {view.shape}; is it decoded?")
    return view.tobytes()


def _check_size(name: str, size: Any) -> int | tuple[int, int]:
    wanted = "an integer or (height, width)"
    if not isinstance(size, (tuple, list)):
        return checks.integer(name, size, 1, wanted)
    if len(size) != 2:
        raise ValueError(f"{name} must be {wanted}, not {size!r:.60}")
    return checks.integer(f"{name}[0]", size[0], 1), checks.integer(f"{name}[1]", size[1], 1)


def _check_shape(size: Any) -> tuple[int, int]:
    checked = _check_size("size", size)
    return (checked, checked) if isinstance(checked, int) else checked


def _check_bounds(name: str, bounds: Any, *, zero: bool) -> tuple[float, float]:
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(f"{name} must be a pair of numbers, (least, greatest), not {bounds!r:.60}")
    least = checks.positive(name, bounds[0], zero=zero)
    greatest = checks.positive(name, bounds[1], zero=zero)
    if least > greatest:
        raise ValueError(f"{name} must be (least, greatest), in that order, not {bounds}")
    return least, greatest
