"""Photographs as the network's input."""

import numpy as np
from PIL import Image, ImageOps

from examples.resnet18.network import SIDE

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def network_input(photo: Image.Image) -> np.ndarray:
    """The central square, scaled and normalized as ImageNet's were: [1, 3, SIDE, SIDE]."""
    square = ImageOps.fit(photo.convert("RGB"), (SIDE, SIDE), Image.Resampling.BICUBIC)
    pixels = (np.asarray(square) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)
