"""How the values of tensors are held in NumPy arrays."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from lowering.graph.ir import Quantization, Tensor

SAMPLED_ELEMENTS = 64
# The types that NumPy lacks.
_BITS = {"int2": 2, "int4": 4, "uint4": 4, "bfloat16": 16}


def storage(dtype: str) -> np.dtype:
    """The NumPy type that holds one element."""
    return np.dtype("int8" if dtype == "int4" else dtype)


def byte_size(tensor: Tensor) -> int:
    """Types with no fixed size, such as strings, count one byte for each element."""
    if tensor.dtype in _BITS:
        return (tensor.size * _BITS[tensor.dtype] + 7) // 8
    return tensor.size * (np.dtype(tensor.dtype).itemsize if tensor.dtype in np.sctypeDict else 1)


def integer_range(dtype: str) -> tuple[int, int]:
    if dtype == "int4":
        return -8, 7
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def dequantize(stored: np.ndarray, quantization: Quantization) -> np.ndarray:
    scales, zero_points = _aligned(quantization, stored.ndim)
    return ((stored.astype(np.int64) - zero_points) * scales).astype(np.float32)


def quantize(real: np.ndarray, quantization: Quantization, dtype: str) -> np.ndarray:
    """Rounds half away from zero and saturates, as the interpreter's reference kernels do."""
    scales, zero_points = _aligned(quantization, real.ndim)
    steps = np.nan_to_num(real / scales)
    rounded = np.trunc(steps + np.copysign(0.5, steps)) + zero_points
    return np.asarray(np.clip(rounded, *integer_range(dtype))).astype(storage(dtype))


def _aligned(quantization: Quantization, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points, shaped to broadcast against the tensor."""
    scales = np.asarray(quantization.scales, np.float32)
    if quantization.block:
        return np.repeat(scales, quantization.block, axis=-1), np.zeros((), np.int64)
    shape = [-1 if axis == quantization.axis and scales.size > 1 else 1 for axis in range(rank)]
    zero_points = np.broadcast_to(np.ravel(quantization.zero_points), scales.size)
    return scales.reshape(shape), zero_points.reshape(shape)


def is_per_channel(tensor: Tensor) -> bool:
    return tensor.quantization is not None and np.size(tensor.quantization.scales) > 1


def quantization_key(quantization: Quantization | None) -> Hashable:
    """Equal exactly when two quantizations mean the same."""
    if quantization is None:
        return None
    scales = np.asarray(quantization.scales, np.float32)
    zero_points = np.asarray(quantization.zero_points, np.int64)
    axis = quantization.axis if scales.size > 1 else 0
    return scales.tobytes(), zero_points.tobytes(), axis, quantization.block


def fingerprint(array: np.ndarray) -> Hashable:
    """Equal for arrays of equal contents, and cheap: it reads only a sample of a large one."""
    step = array.size // SAMPLED_ELEMENTS
    sample = array if step <= 1 else array.flat[np.arange(0, array.size, step | 1)]
    return array.dtype.str, array.size, sample.tobytes()


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether arrays of one type and size hold the same bits in row-major order."""
    if first is second:
        return True
    bits = f"u{first.itemsize}" if first.itemsize <= 8 else first.dtype
    return np.array_equal(first.view(bits), second.view(bits).reshape(first.shape))
