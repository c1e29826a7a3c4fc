"""Opening an encoded image: JPEG with OpenCV, which is faster, and the other formats with Pillow.

OpenCV cannot tell an image's size without decoding it, and Pillow reads a JPEG's header slowly and under the GIL. So
the markers of a JPEG are walked here.
"""

import io
import re
import struct
from typing import Any, NamedTuple, TypeAlias

import cv2
import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from asyncpipe.errors import DataError

if not hasattr(cv2, "IMREAD_COLOR_RGB"):
    raise ImportError(f"asyncpipe.image needs OpenCV 4.11 or later, not {cv2.__version__}; upgrade it with pip")

Pixels: TypeAlias = npt.NDArray[np.uint8]

_PILLOW_FORMATS = ("PNG", "WEBP", "BMP", "GIF", "TIFF")  # Some of its other formats run outside programs.

_START_OF_JPEG = b"\xff\xd8\xff"
_END_OF_JPEG = b"\xff\xd9"
_END_OF_SCAN = re.compile(b"\xff[^\x00\xd0-\xd7\xff]")  # Any marker but a restart.
_SEGMENT = re.compile(b"\xff[^\x00\x01\xd0-\xd8\xff]..", re.DOTALL)  # A marker that has a length, and that length.
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN_MARKER = 0xDA
_EXIF_MARKER = 0xE1
_FILLER_COLORS = ([128] * 3, [64] * 3, [65] * 3)  # What libjpeg paints where data has run out. Two are for CMYK.

# By the factor of reduction. The flags that are named for grey are the bare bits that choose the scale.
_JPEG_FLAGS = {
    8: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | cv2.IMREAD_REDUCED_GRAYSCALE_2,
    1: cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION,
}


class Turn(NamedTuple):
    """The immutable steps that make stored pixels upright."""

    transposes: bool = False
    flip_code: int | None = None  # OpenCV's code for the flip that follows.

    def apply(self, pixels: Pixels) -> Pixels:
        if self.transposes:
            pixels = cv2.transpose(pixels)
        if self.flip_code is not None:
            pixels = cv2.flip(pixels, self.flip_code)
        return pixels


_NO_TURN = Turn()
_TURNS = {  # By EXIF orientation.
    2: Turn(False, 1),
    3: Turn(False, -1),
    4: Turn(False, 0),
    5: Turn(True, None),
    6: Turn(True, 1),
    7: Turn(True, -1),
    8: Turn(True, 0),
}


class Picture:
    """An opened image, which belongs to one call. Its size is that of the upright picture, and within `max_pixels`."""

    height: int
    width: int

    def pixels(self, max_reduction: float) -> Pixels:
        """The upright RGB pixels, shrunk by at most that factor where this saves work. Ask only once."""
        raise NotImplementedError


def open_picture(data: bytes, max_pixels: int) -> Picture:
    if data.startswith(_START_OF_JPEG):
        return _Jpeg(data, max_pixels)
    if not data:
        raise DataError("the image is empty: its data has no bytes")
    return _PillowPicture(data, max_pixels)


def check_pixel_count(what: str, height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise DataError(
            f"{what} is {height} pixels high and {width} wide, which is more than max_pixels={max_pixels}; "
            "raise max_pixels if you trust the image"
        )


class _Jpeg(Picture):
    """A JPEG that has a frame header, a scan and an end marker. It is not decoded until its pixels are asked for."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._data = data
        height, width, exif, self._scan_start = _read_jpeg_header(data)
        self._turn = _NO_TURN if exif is None else _turn_of(exif)
        self.height, self.width = (width, height) if self._turn.transposes else (height, width)
        check_pixel_count("the image", self.height, self.width, max_pixels)
        # Cameras append data after the end marker, so it need not come last.
        if data.rfind(_END_OF_JPEG, self._scan_start) < 0:
            raise DataError(f"the JPEG is cut short: its {len(data)} bytes have no end marker")

    def pixels(self, max_reduction: float) -> Pixels:
        reduction = 8 if max_reduction >= 8 else 4 if max_reduction >= 4 else 2 if max_reduction >= 2 else 1
        try:
            pixels: Pixels | None = cv2.imdecode(np.frombuffer(self._data, np.uint8), _JPEG_FLAGS[reduction])
        except cv2.error as error:
            raise DataError(f"the JPEG cannot be decoded: {error.err}") from None
        if pixels is None:
            raise DataError("the JPEG is damaged, or of a kind that OpenCV cannot decode, such as one of 12 bits")
        if pixels[-1, -1].tolist() in _FILLER_COLORS and self._runs_out_of_data():
            raise DataError("the JPEG is damaged: its data ends before its last pixel")
        return self._turn.apply(pixels)

    def _runs_out_of_data(self) -> bool:
        """Whether the first scan ends early, which libjpeg does not count as an error.

        A decoder ignores bytes that are added after a whole scan, and takes those after a short one for pixels.
        """
        end = _END_OF_SCAN.search(self._data, self._scan_start)
        assert end is not None  # There is an end marker.
        longer = self._data[: end.start()] + bytes(range(1, 255)) + self._data[end.start() :]
        try:
            return _thumbnail(self._data) != _thumbnail(longer)
        except (OSError, SyntaxError):  # Stray bytes that look like a marker have ended the scan.
            return True


def _thumbnail(jpeg: bytes) -> bytes:
    """Pillow decodes this, because OpenCV would complain of any added bytes on the standard error stream."""
    with JpegImageFile(io.BytesIO(jpeg)) as image:
        image.draft(None, (1, 1))
        return image.tobytes()


def _read_jpeg_header(data: bytes) -> tuple[int, int, bytes | None, int]:
    """The stored height and width, the EXIF segment if any, and the offset of the first scan.

    It must find the frame header that libjpeg will use, so it too takes the first, and passes over stray bytes.
    """
    size = None
    exif = None
    offset = 2
    while segment := _SEGMENT.search(data, offset):
        start = segment.end()
        marker = data[start - 3]
        offset = start - 2 + (data[start - 2] << 8 | data[start - 1])
        if marker == _SCAN_MARKER:
            if size is None or 0 in size:
                raise DataError("the JPEG is damaged: its header gives no size")
            return size[0], size[1], exif, offset
        if marker in _FRAME_MARKERS and size is None and start + 5 <= len(data):
            size = struct.unpack_from(">xHH", data, start)
        elif marker == _EXIF_MARKER and exif is None and data.startswith(b"Exif\0\0", start):
            exif = data[start:offset]
    raise DataError(f"the JPEG is cut short or damaged: its {len(data)} bytes end within its header")


def _turn_of(source: bytes | Image.Image) -> Turn:
    """The turn that an EXIF segment or an image asks for. As in a viewer, broken metadata asks for none."""
    try:
        if isinstance(source, bytes):
            exif = Image.Exif()
            exif.load(source)
        else:
            exif = source.getexif()
        return _TURNS.get(exif.get(ExifTags.Base.Orientation, 1), _NO_TURN)
    except Exception:
        return _NO_TURN


class _PillowPicture(Picture):
    """An image of another format than JPEG. It is decoded at once, since a PNG's orientation may follow its pixels."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        try:
            with _open_with_pillow(data) as image:
                check_pixel_count("the image", image.height, image.width, max_pixels)
                if image.format == "TIFF":  # A whole tile is allocated, even if it is larger than the image.
                    check_pixel_count("a tile of the image", *_tile_size(image), max_pixels)
                elif image.format == "PNG":
                    with _open_with_pillow(data) as unverified:
                        unverified.verify()  # Decoding does not compare the checksums of the pixels' chunks.
                image.load()  # This turns a TIFF upright, and removes its orientation.
                turn = _turn_of(image)
                self._pixels = turn.apply(_to_rgb(image))
        except (DataError, MemoryError):
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise DataError(
                f"the image is too large for Pillow: {error} "
                "If you trust it, raise both max_pixels and PIL.Image.MAX_IMAGE_PIXELS"
            ) from None
        except UnidentifiedImageError:
            raise DataError(
                "the data is not a JPEG, PNG, WebP, BMP, GIF or TIFF image, or its header is damaged: "
                f"its {len(data)} bytes start with {data[:16]!r}"
            ) from None
        except Exception as error:  # Pillow's readers raise errors of many types.
            raise DataError(f"the image is damaged or cut short: {error}") from error
        self.height, self.width = self._pixels.shape[:2]

    def pixels(self, max_reduction: float) -> Pixels:
        return self._pixels


def _open_with_pillow(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)


def _tile_size(tiff: Any) -> tuple[int, int]:
    return tiff.tag_v2.get(ExifTags.Base.TileLength, 0), tiff.tag_v2.get(ExifTags.Base.TileWidth, 0)


def _to_rgb(image: Image.Image) -> Pixels:
    """Like Pillow's conversion, it drops alpha. That conversion would clip deep grey to white, so this scales it."""
    if image.mode in ("I", "F"):
        raise DataError("the image has signed, 32-bit or floating-point values, which have no set range; use Pillow")
    if image.mode.startswith("I;16"):
        tiff_tags: Any = getattr(image, "tag_v2", {})
        bits = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        image = Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))
    image.info.pop("transparency", None)  # Or Pillow warns that it is lost.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
