"""Images for training: a folder as a dataset, and functions from encoded bytes to arrays. It needs the extra `image`.

The functions read JPEG, PNG, WebP, BMP, GIF and TIFF. Each returns a new, writable, C-contiguous `uint8` RGB array of
shape (height, width, 3). The picture is first turned upright as its EXIF orientation says, so sizes and crops refer to
what a viewer shows. They release the GIL while they decode and resize. Data that is cut short, is no image, or has more
than `max_pixels` raises `DataError`.
"""

from asyncpipe._util import extras

extras.require("cv2", "asyncpipe.image", "opencv-python-headless", "pillow")
extras.require("PIL", "asyncpipe.image", "pillow")

from asyncpipe.image.folder import list_folder  # noqa: E402
from asyncpipe.image.transforms import center_crop, decode, random_resized_crop  # noqa: E402

__all__ = ["center_crop", "decode", "list_folder", "random_resized_crop"]
