"""How the values of tensors are held in NumPy arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import numpy as np

from lowering.graph.ir import Quantization, Tensor
from lowering.graph.lazy import Lazy, sample

# The types that NumPy lacks.
_BITS = {"int2": 2, "int4": 4, "uint4": 4, "bfloat16": 16}
CODES_IN_A_BYTE = {"int2": 4, "int4": 2}
FEWEST_BYTES_FOR_AN_OP = 1 << 13


def storage(dtype: str) -> np.dtype:
    """The NumPy type that holds one element."""
    return np.dtype("int8" if dtype in CODES_IN_A_BYTE else dtype)


def byte_size(tensor: Tensor) -> int:
    """Types with no fixed size, such as strings, count one byte for each element."""
    if tensor.dtype in _BITS:
        return (tensor.size * _BITS[tensor.dtype] + 7) // 8
    return tensor.size * (np.dtype(tensor.dtype).itemsize if tensor.dtype in np.sctypeDict else 1)


def price_of_an_op(weights: int) -> float:
    """The bytes that one more op to widen so many weights must save: a quarter bit of each."""
    return max(FEWEST_BYTES_FOR_AN_OP, weights / 32)


def unit_grid(zero_point: int = 0) -> Quantization:
    return Quantization(np.ones(1, np.float32), np.full(1, zero_point, np.int64))


def integer_range(dtype: str) -> tuple[int, int]:
    if dtype in CODES_IN_A_BYTE:
        half = 1 << _BITS[dtype] - 1
        return -half, half - 1
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def dequantize(stored: np.ndarray, quantization: Quantization) -> np.ndarray:
    scales, zero_points = _aligned(quantization, stored.ndim)
    real: np.ndarray = stored.astype(np.float32 if stored.itemsize < 4 else np.float64)
    if zero_points.any():
        real -= zero_points
    real *= scales
    return real.astype(np.float32, copy=False)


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
    digest = hashlib.sha256(np.ascontiguousarray(quantization.scales, np.float32).data)
    if np.any(quantization.zero_points):
        digest.update(np.ascontiguousarray(quantization.zero_points, np.int64).data)
    count = np.size(quantization.scales)
    return digest.digest(), count, quantization.axis if count > 1 else 0, quantization.block


def fingerprint(array: np.ndarray) -> Hashable:
    """Equal for arrays of equal contents. It holds only a sample of a large one."""
    return array.dtype, array.size, sample(array).tobytes()


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether arrays of one type and size hold the same bits in row-major order."""
    if first is second:
        return True
    if isinstance(first, Lazy) and isinstance(second, Lazy) and first.key == second.key:
        return True
    bits = f"u{first.itemsize}" if first.itemsize <= 8 else first.dtype
    return np.array_equal(first.view(bits), second.view(bits).reshape(first.shape))
