"""JPEG files of 500 x 375 pixels, cut from the photographs that come with scikit-image."""

import random
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

from harness.spec import scratch

FOLDER = scratch("images")
ORIGINALS = (
    "astronaut.png chelsea.png coffee.png hubble_deep_field.jpg ihc.png "
    "motorcycle_left.png motorcycle_right.png retina.jpg rocket.jpg"
)


def path(i):
    return f"{FOLDER}/{i:04}.jpg"


def write(n):
    missing = [i for i in range(n) if not Path(path(i)).exists()]
    if not missing:
        return
    data = Path(find_spec("skimage").origin).parent / "data"
    originals = [Image.open(data / name).convert("RGB") for name in ORIGINALS.split()]
    for i in missing:
        rng, draft = random.Random(i), FOLDER / "draft.jpg"
        photo = originals[i % len(originals)]
        w = min(photo.width, photo.height * 4 / 3 - 1) * rng.uniform(0.7, 1)
        h = w * 3 / 4
        x, y = rng.uniform(0, photo.width - w), rng.uniform(0, photo.height - h)
        photo.resize((500, 375), Image.BILINEAR, (x, y, x + w, y + h)).save(draft, quality=90)
        draft.replace(path(i))
