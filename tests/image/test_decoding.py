"""Formats, orientation, limits and damage. Pillow is the reference."""

import io
import struct
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import asyncpipe as ap
from asyncpipe import image
from tests.image.samples import assert_is_own_array, difference, encode, photo

FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"]
FUNCTIONS = [
    image.decode,
    partial(image.decode, size=16),
    partial(image.center_crop, size=16),
    partial(image.random_resized_crop, rng=np.random.default_rng(0), size=16),
]
KINDS = [
    *[("JPEG", mode, {"progressive": steps}) for mode in ("RGB", "L", "CMYK") for steps in (False, True)],
    ("JPEG", "RGB", {"subsampling": 0}),
    ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (9, 9))]}),
    *[("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
    ("PNG", "P", {"transparency": bytes(range(200))}),
    ("WEBP", "RGB", {}),
    ("WEBP", "RGBA", {"lossless": True}),
    *[("BMP", mode, {}) for mode in ("RGB", "P", "1")],
    ("GIF", "P", {"transparency": 3}),
    *[(name, "RGB", {"save_all": True, "append_images": [Image.new("RGB", (131, 97))]}) for name in ("GIF", "WEBP")],
    *[("TIFF", mode, {"compression": "tiff_lzw"}) for mode in ("RGB", "RGBA", "L", "P", "CMYK")],
]


@pytest.mark.parametrize(("format", "mode", "options"), KINDS)
def test_every_kind_of_image_has_pillows_pixels(format, mode, options, capfd):
    picture = photo().convert(mode)
    if mode.endswith("A"):
        picture.putalpha(100)
    data = encode(picture, format, **options)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))[..., :3]
    assert np.abs(image.decode(data).astype(int) - expected).max() <= (2 if format in ("JPEG", "MPO") else 0)
    for function in FUNCTIONS:
        assert_is_own_array(function(data))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_scaled_and_not_clipped(suffix, channels):
    values = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels), np.uint16)
    decoded = image.decode(cv2.imencode(suffix, values)[1].tobytes())
    np.testing.assert_array_equal(decoded, np.broadcast_to(values[..., ::-1] >> 8, (5, 7, 3)))


@pytest.mark.parametrize("mode", ["I", "F"])
def test_values_without_a_range_are_refused(mode):
    with pytest.raises(ap.DataError, match="no set range"):
        image.decode(encode(Image.new(mode, (4, 4)), "TIFF"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_pictures_are_turned_upright_before_sizes_and_crops(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(photo(96, 128), format, exif=exif)
    upright = encode(ImageOps.exif_transpose(Image.open(io.BytesIO(encode(photo(96, 128), "PNG", exif=exif)))), "PNG")
    assert image.decode(data).shape == ((128, 96, 3) if 5 <= orientation <= 8 else (96, 128, 3))
    for function in [
        image.decode,
        partial(image.decode, size=24),
        partial(image.center_crop, size=(20, 30), resize=48),
        lambda data: image.random_resized_crop(data, np.random.default_rng(1), 30),
    ]:
        assert difference(function(data), function(upright)) < 4
        assert_is_own_array(function(data))


def test_broken_metadata_and_stray_bytes_leave_the_picture_as_it_is():
    data = encode(photo())
    tables = data.index(b"\xff\xdb")
    for changed in [
        encode(photo(), exif=b"Exif\0\0nonsense"),
        data[:tables] + b"stray\xff\xff" + data[tables:],
        data + b"a trailer",
    ]:
        np.testing.assert_array_equal(image.decode(changed), image.decode(data))


def with_thumbnail(jpeg):
    thumbnail = encode(photo(8, 8))
    return jpeg[:2] + b"\xff\xe2" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + jpeg[2:]


@pytest.mark.parametrize(
    "data", [*(encode(photo(), format) for format in FORMATS), with_thumbnail(encode(photo()))], ids=len
)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_max_pixels_is_exact(data, function):
    function(data, max_pixels=97 * 131)
    with pytest.raises(ap.DataError, match="97 pixels high and 131 wide.*max_pixels=12706"):
        function(data, max_pixels=97 * 131 - 1)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_size_is_refused_from_the_header(side):
    jpeg = bytearray(encode(photo()))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    png = bytearray(encode(photo(), "PNG"))
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    gif = bytearray(encode(photo(), "GIF"))
    struct.pack_into("<HH", gif, 6, side, side)
    bmp = bytearray(encode(photo(), "BMP"))
    struct.pack_into("<II", bmp, 18, side, side)
    for data in (jpeg, png, gif, bmp):
        with pytest.raises(ap.DataError, match="max_pixels"):
            image.decode(data, 8)


def tiled_tiff(tile_side):
    """A grey TIFF of 16 by 16 pixels, in one tile."""
    tile = zlib.compress(bytes(256)).ljust(32, b"\0")
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: tile_side, 323: tile_side, 324: 8, 325: len(tile)}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(tile)) + tile + struct.pack("<H", len(tags)) + directory + bytes(4)


def test_a_small_tiff_with_a_huge_tile_is_refused_from_the_header():
    assert image.decode(tiled_tiff(16)).shape == (16, 16, 3)
    with pytest.raises(ap.DataError, match="a tile of the image is 9008 pixels high.*max_pixels"):
        image.decode(tiled_tiff(9008))


@pytest.mark.parametrize("function", FUNCTIONS[1:])
def test_no_result_is_larger_than_max_pixels(function):
    data = encode(photo(8, 8))
    assert function(data, max_pixels=256).shape == (16, 16, 3)
    with pytest.raises(ap.DataError, match="16 pixels high and 16 wide.*max_pixels=255"):
        function(data, max_pixels=255)


def test_a_thin_strip_cannot_grow_past_max_pixels():
    with pytest.raises(ap.DataError, match="the resized image is 256 pixels high and 2560000 wide"):
        image.center_crop(encode(photo(1, 10_000), "PNG"), 224, resize=256)


@pytest.mark.parametrize(
    "data",
    [
        *(encode(photo(24, 32), format) for format in FORMATS),
        encode(photo(24, 32), progressive=True),
        with_thumbnail(encode(photo(24, 32))),
    ],
    ids=len,
)
def test_a_file_that_is_cut_anywhere_is_an_error(data, capfd):
    for length in range(1, len(data) - 4, 7):
        with pytest.raises(ap.DataError):
            image.decode(data[:length])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_pillows_leniency_does_not_reach_jpeg_and_png(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(photo(), format)
    with pytest.raises(ap.DataError, match="cut short"):
        image.decode(data[: len(data) // 2])


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_cut_jpeg_is_an_error_even_if_it_was_padded_or_given_an_end(function, mode):
    data = encode(photo().convert(mode), quality=95)
    half = data[: len(data) // 2]
    for rest in (bytes(50_000), b"\xff\xd9", data[-100:], b"\xff\xfe\x00\x02" + data[len(half) :]):
        with pytest.raises(ap.DataError, match="the JPEG is"):
            function(half + rest)


@pytest.mark.parametrize("grey", [64, 65, 128])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}])
def test_a_picture_that_really_ends_in_grey_is_no_error(grey, options, capfd):
    picture = photo()
    picture.paste((grey,) * 3, (0, 40, 131, 97))
    assert image.decode(encode(picture, quality=100, **options))[-1, -1].tolist() == [grey] * 3
    assert capfd.readouterr().err == ""


def test_a_changed_byte_of_a_png_is_an_error():
    data = encode(photo(8, 8), "PNG", compress_level=0)
    for offset in range(len(data) - 12):
        with pytest.raises(ap.DataError):
            image.decode(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])


@pytest.mark.parametrize("format", FORMATS)
def test_random_damage_gives_a_picture_or_a_data_error(format):
    rng = np.random.default_rng(0)
    data = np.frombuffer(encode(photo(24, 32), format), np.uint8)
    refused = 0
    for _ in range(150):
        damaged = data.copy()
        damaged[rng.integers(0, min(len(data), 300), 3)] = rng.integers(0, 256, 3)
        try:
            result = image.decode(damaged, max_pixels=10_000)
        except ap.DataError:
            refused += 1
        else:
            assert_is_own_array(result)
            assert result.size <= 30_000
    assert refused


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (b"<html>Not found", "not a JPEG.*<html>"), (encode(photo(), "PPM"), "not a JPEG")],
    ids=["empty", "text", "ppm"],
)
def test_what_is_no_image_is_a_data_error(data, message):
    with pytest.raises(ap.DataError, match=message):
        image.decode(data)


@pytest.mark.parametrize("wrap", [bytearray, memoryview, partial(np.frombuffer, dtype=np.uint8), np.bytes_])
def test_data_may_be_anything_like_bytes(wrap):
    data = encode(photo())
    np.testing.assert_array_equal(image.decode(wrap(data)), image.decode(data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("cat.jpg", "read_bytes"),
        (Path("cat.jpg"), "read_bytes"),
        ({"jpg": b""}, "keys \\['jpg'\\]"),
        (None, "not NoneType"),
        (np.zeros((4, 4, 3), np.uint8), "is it decoded"),
    ],
)
def test_other_data_is_a_type_error_that_says_what_to_do(data, message):
    with pytest.raises(TypeError, match=message):
        image.decode(data)


def test_opencv_is_loaded_only_for_this_module_and_its_absence_is_explained():
    code = (
        "import sys, asyncpipe; assert not {'cv2', 'PIL', 'asyncpipe.image'} & set(sys.modules); "
        "sys.modules['cv2'] = None; import asyncpipe.image"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.strip().endswith("-m pip install opencv-python-headless pillow")
