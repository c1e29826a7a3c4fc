"""Pictures for the tests, and ways to compare them."""

import io

import numpy as np
from PIL import Image


def photo(height=97, width=131):
    """Smooth, and different in every channel and under every turn."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    channels = [x, y, 0.5 + 0.5 * np.sin(7 * x + 3 * y)]
    return Image.fromarray((255 * np.stack(channels, axis=-1)).astype(np.uint8))


def encode(picture, format="JPEG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def difference(found, expected):
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    return np.abs(found.astype(int) - expected).mean()


def assert_is_own_array(array):
    assert (type(array), array.dtype, array.ndim, array.shape[2]) == (np.ndarray, np.uint8, 3, 3)
    assert array.flags.writeable and array.flags.c_contiguous and array.base is None
