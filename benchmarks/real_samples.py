"""Real inputs for the example networks: some to calibrate with, and others to measure on.

The photographs are those that scikit-image ships; its `data` module credits each. The text is
Ambrose Bierce's The Devil's Dictionary (1911, public domain), from Debian's `dict-devil`.
"""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from examples.common.program import Arrays
from examples.gpt2 import checkpoint
from examples.minilm import network, text
from examples.resnet18 import images

DICTIONARY = Path("/usr/share/dictd/devil.dict.dz")
CALIBRATED_PHOTOS = (data.astronaut, data.coffee, data.rocket, data.hubble_deep_field, data.camera)
OTHER_PHOTOS = (data.chelsea, data.immunohistochemistry, data.coins, data.brick, data.retina)
# The paragraphs before this one are the notice and the preface.
FIRST_ENTRY = 30


def crops(photos, count: int, seed: int) -> list[np.ndarray]:
    """`count` random squares of each photograph."""
    random, samples = np.random.default_rng(seed), []
    for pixels in (photo() for photo in photos):
        for _ in range(count):
            side = random.integers(224, min(pixels.shape[:2]))
            top, left = (random.integers(extent - side + 1) for extent in pixels.shape[:2])
            square = Image.fromarray(pixels[top : top + side, left : left + side])
            samples.append(images.network_input(square))
    return samples


def photographs(_: Path) -> tuple[Arrays, Arrays]:
    """Half of the fresh crops are of photographs that calibration never saw."""
    fresh = crops(CALIBRATED_PHOTOS, 30, seed=1) + crops(OTHER_PHOTOS, 30, seed=2)
    return {"image": np.stack(crops(CALIBRATED_PHOTOS, 8, seed=0))}, {"image": np.stack(fresh)}


def paragraphs(book: Path) -> list[str]:
    stored = book.read_bytes()
    whole = (gzip.decompress(stored) if book.suffix in (".dz", ".gz") else stored).decode()
    return [" ".join(part.split()) for part in whole.split("\n\n") if part.strip()][FIRST_ENTRY:]


def sentences(book: Path) -> tuple[Arrays, Arrays]:
    tokenizer = checkpoint.load_tokenizer(network.MODEL)
    chosen = np.random.default_rng(0).permutation(paragraphs(book))[:96]
    rows = [text.network_input(tokenizer, str(paragraph)) for paragraph in chosen]
    return _divided({key: np.stack([row[key] for row in rows]) for key in rows[0]}, 64)


def passages(book: Path) -> tuple[Arrays, Arrays]:
    ids = checkpoint.load_tokenizer(checkpoint.MODEL).encode(" ".join(paragraphs(book))).ids
    whole = np.int32(ids[: len(ids) - len(ids) % checkpoint.CONTEXT])
    rows = np.random.default_rng(0).permutation(whole.reshape(-1, checkpoint.CONTEXT))
    return _divided({"tokens": rows[:80]}, 64)


def _divided(arrays: Arrays, count: int) -> tuple[Arrays, Arrays]:
    return {k: x[:count] for k, x in arrays.items()}, {k: x[count:] for k, x in arrays.items()}
