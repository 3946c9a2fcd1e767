"""Picture files as the samples of an input. Each is decoded only when it is wanted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.graph.ir import Tensor
from lowering.graph.shapes import without_units
from lowering.quantize.grid import is_real
from lowering.quantize.settings import Pictures, SampleArray

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SCALE_HELP = (
    "each value is (pixel * scale - mean) / std, for pixels from 0 to 255: give --picture-scale "
    "1/255 for values from 0 to 1, or 1 to leave them, and perhaps --picture-mean and --picture-std"
)


@frozen
class _Frame:
    height: int
    width: int
    channels: int
    is_planar: bool


@frozen
class _Picture:
    path: Path
    samples: _PictureSamples

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pictures, frame = self.samples.pictures, self.samples.frame
        pixels = _decoded(self.path, frame)
        if (pictures.layout or "").startswith("bgr") and frame.channels > 1:
            pixels[..., :3] = pixels[..., 2::-1].copy()
        scale = 1 if pictures.scale is None else pictures.scale
        values = (pixels * scale - np.array(pictures.mean)) / np.array(pictures.std)
        values = np.moveaxis(values, -1, 0) if frame.is_planar else values
        if self.samples.dtype.kind != "f":
            limits = np.iinfo(self.samples.dtype)
            values = np.rint(values).clip(limits.min, limits.max)
        return values.astype(self.samples.dtype).reshape(self.samples.shape[1:])


@frozen
class _PictureSamples:
    pictures: Pictures
    frame: _Frame
    shape: tuple[int, ...]
    dtype: np.dtype

    def __iter__(self) -> Iterator[Any]:
        return (_Picture(path, self) for path in self.pictures.files)


def with_pictures(
    arrays: Mapping[str, SampleArray], pictures: Pictures, inputs: Mapping[str, Tensor]
) -> dict[str, SampleArray]:
    """`arrays`, and the pictures for the one input that those leave without samples."""
    missing = [name for name in inputs if name not in arrays]
    if len(missing) > 1:
        raise BadInput(
            f"pictures feed one input, but {', '.join(f'`{n}`' for n in missing)} need samples",
            help="put NAME.npy beside them for each of the others, with a sample for each picture",
        )
    found = dict(arrays)
    for name in missing:
        tensor = inputs[name]
        frame = _frame(name, tensor, pictures)
        if pictures.scale is None and tensor.dtype != "uint8":
            message = (
                f"the pictures for `{name}` need --picture-scale, since pixels have no one scale"
            )
            raise BadInput(message, help=SCALE_HELP)
        for flag, values in (("--picture-mean", pictures.mean), ("--picture-std", pictures.std)):
            if len(values) not in (1, frame.channels):
                message = (
                    f"{flag} has {len(values)} numbers, but `{name}` has {frame.channels} channels"
                )
                raise BadInput(message)
        dtype = np.dtype("float32" if is_real(tensor) else tensor.dtype)
        found[name] = _PictureSamples(pictures, frame, (len(pictures.files), *tensor.shape), dtype)
    return found


def _frame(name: str, tensor: Tensor, pictures: Pictures) -> _Frame:
    """From the input's shape, as far as the flags leave it unsaid."""
    extents, fitting = without_units(tensor.shape), []
    if len(extents) == 2 and not pictures.size:
        fitting = [_Frame(*extents, 1, False)] * (min(extents) > max(MODES))
    elif len(extents) == 3:
        fitting = [_Frame(*extents, False), _Frame(*extents[1:], extents[0], True)]
        fitting = [frame for frame in fitting if frame.channels in MODES]
    if pictures.size:
        width, height = pictures.size
        channels, rest = divmod(tensor.size, width * height)
        sized = [frame for frame in fitting if (frame.width, frame.height) == pictures.size]
        if rest or channels not in MODES or (fitting and not sized):
            raise BadInput(
                f"pictures of --picture-size {width}x{height}, with 1, 3 or 4 channels, "
                f"do not fit `{name}`, which has the shape {list(tensor.shape)}"
            )
        orders = [False, True] if channels > 1 else [False]
        fitting = sized or [_Frame(height, width, channels, order) for order in orders]
    if not fitting:
        raise BadInput(
            f"the shape {list(tensor.shape)} of `{name}` does not tell the size of its pictures",
            help="give --picture-size WIDTHxHEIGHT, or the input's axes with --shape",
        )
    if pictures.layout and fitting[0].channels > 1:
        fitting = [f for f in fitting if f.is_planar == pictures.layout.endswith("first")]
        if not fitting:
            message = f"--picture-layout {pictures.layout} does not fit `{name}`"
            message += f", which has the shape {list(tensor.shape)}"
            raise BadInput(message)
    if len(fitting) > 1:
        raise BadInput(
            f"the shape of `{name}` does not tell where a picture's channels go",
            help="give --picture-layout rgb-last for RGBRGB..., or rgb-first for whole planes",
        )
    return fitting[0]


def _decoded(path: Path, frame: _Frame) -> np.ndarray:
    """The largest central part that has the frame's proportions: [height, width, channels]."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise BadInput(
            "reading pictures needs Pillow", help="install it with `pip install pillow`"
        ) from None
    size = frame.width, frame.height
    try:
        with Image.open(path) as stored:
            stored.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes quicker at a lower size
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I;16"):  # `convert` would saturate it at 255
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            picture = ImageOps.fit(picture.convert(MODES[frame.channels]), size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"cannot read the picture {path}: {error}") from None
    return np.array(picture, np.float32).reshape(frame.height, frame.width, frame.channels)
