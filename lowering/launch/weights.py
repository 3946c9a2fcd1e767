"""Users' arrays as the bytes of a buffer."""

from __future__ import annotations

import numpy as np

from grammar.diagnostics import BadInput
from grammar.types import Scalar
from lowering.launch.files.arrays import Stored
from lowering.launch.values import FORMATS


def buffer_bytes(name: str, stored: Stored, scalars: list[Scalar]) -> np.ndarray:
    """`stored` as the uint8 contents of the buffer `name`, which kernels read as `scalars`.

    Values are converted to the buffer's element type. Narrower values in an integer buffer are
    packed data, and keep their bytes; so does anything in a buffer of several types.
    """
    array = stored.values()
    if stored.is_bfloat16 and not all(scalar.is_float for scalar in scalars):
        array = (array.view("<u4") >> 16).astype("<u2")
    elif not stored.is_raw:
        array = _converted(array, scalars, f"`{name}` in {stored.origin}")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _converted(array: np.ndarray, scalars: list[Scalar], subject: str) -> np.ndarray:
    if len(scalars) != 1:
        if array.itemsize == 8:
            return _narrowed(array, np.dtype(f"<{array.dtype.kind}4"), subject)
        return array.astype(array.dtype.newbyteorder("<"), copy=False)
    dtype = np.dtype(FORMATS[scalars[0].name])
    if dtype.kind == "f":
        return _narrowed(array, dtype, subject)
    if array.dtype.kind != "b" and array.itemsize < 4:
        return array.astype(array.dtype.newbyteorder("<"), copy=False)
    if array.dtype.kind == "f":
        raise BadInput(
            f"{subject} holds {array.dtype.name} values, but the buffer holds {scalars[0]}",
            help="save it as integers, or give the buffer's bytes in a .bin file",
        )
    return _narrowed(array, dtype, subject)


def _narrowed(array: np.ndarray, dtype: np.dtype, subject: str) -> np.ndarray:
    if array.itemsize <= dtype.itemsize and array.dtype.kind == dtype.kind:
        return array.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if dtype.kind == "f":
        lost = np.isinf(result) & np.isfinite(array)
    else:
        # Either sign is taken: i32 and u32 are the same bits.
        lost = (array < -(1 << 31)) | (array >= 1 << 32) if array.itemsize == 8 else np.False_
    if lost.any():
        raise BadInput(f"{subject} holds {array[lost].flat[0]}, which is out of range for {dtype}")
    return result
