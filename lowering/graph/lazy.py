"""Large constants as recipes, so that a weight stays a view of its file until someone reads it.

    columns = deferred(np.transpose, weights, shape=(64, 4096), dtype=weights.dtype)
    scaled = deferred(np.multiply, columns, gains, shape=columns.shape, dtype=columns.dtype)
    np.asarray(scaled)  # runs both steps, and keeps nothing

A `Lazy` stands wherever an array does. Its shape, type and `key` cost nothing, and `reshape` and
`transpose` give another recipe. `min`, `max` and `sample` cost one reading, once. Anything else
reads it again each time: call `np.asarray` once for a look, and keep only what `deferred` returns.
"""

from __future__ import annotations

import ctypes
import hashlib
import math
import mmap
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

FEWEST_DEFERRED = 1 << 16
"""A constant of fewer elements is cheaper to hold than to make again."""
SAMPLED_ELEMENTS = 64

if TYPE_CHECKING:
    _ArrayLike = np.ndarray[Any, Any]
else:
    _ArrayLike = NDArrayOperatorsMixin


def deferred(
    function: Callable[..., np.ndarray],
    *operands: Any,
    shape: Sequence[int],
    dtype: np.dtype | str,
    meaning: object = None,
) -> np.ndarray:
    """`function(*operands)`: a recipe if it and an operand are large, and otherwise the values.

    `function` must not write to its operands. Those that are not arrays are compared by `repr`.
    So is the function, unless `meaning` says what it does.
    """
    arrays = [each for each in operands if isinstance(each, _ARRAYS)]
    if min(math.prod(shape), max((each.size for each in arrays), default=0)) >= FEWEST_DEFERRED:
        return Lazy(function, operands, tuple(shape), np.dtype(dtype), meaning or function)
    result = function(*(np.asarray(x) if isinstance(x, Lazy) else x for x in operands))
    # A view would keep all that was made for it.
    return result.copy() if any(isinstance(each, Lazy) for each in arrays) else result


class Lazy(_ArrayLike):
    """`function(*operands)`, not yet called. Recipes with one `key` have the same values."""

    def __init__(
        self,
        function: Callable[..., np.ndarray],
        operands: Sequence[Any],
        shape: tuple[int, ...],
        dtype: np.dtype,
        meaning: object,
    ) -> None:
        self.function, self.operands = function, operands
        size = math.prod(shape)
        vars(self).update(shape=shape, dtype=dtype, ndim=len(shape), size=size)
        vars(self).update(itemsize=dtype.itemsize, nbytes=size * dtype.itemsize)
        recipe = meaning, shape, dtype.str, *map(_identity, operands)
        self.key = hashlib.sha256(repr(recipe).encode()).digest()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:  # type: ignore[override]
        values = _Reading(self).values(self)
        return np.array(values, dtype) if copy else np.asarray(values, dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # NumPy probes for its protocols
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: Any) -> np.ndarray:  # type: ignore[override]
        return reshaped(self, np.broadcast_to(False, self.shape).reshape(*shape).shape)

    def transpose(self, *order: Any) -> np.ndarray:  # type: ignore[override]
        shape = np.broadcast_to(False, self.shape).transpose(*order).shape
        return deferred(np.ndarray.transpose, self, *order, shape=shape, dtype=self.dtype)

    def min(self, *axis: Any, **options: Any) -> Any:
        return np.asarray(self).min(*axis, **options) if axis or options else self._summary[0]

    def max(self, *axis: Any, **options: Any) -> Any:
        return np.asarray(self).max(*axis, **options) if axis or options else self._summary[1]

    @cached_property
    def _summary(self) -> tuple[Any, Any, np.ndarray]:
        values = np.asarray(self)
        return values.min(), values.max(), sample(values)


_ARRAYS = np.ndarray, Lazy


class _Reading:
    """Makes each part of a recipe once, and holds it until its last use."""

    def __init__(self, root: Lazy) -> None:
        self._uses, self._held = Counter[bytes](), dict[bytes, np.ndarray]()
        waiting = [root]
        while waiting:
            part = waiting.pop()
            self._uses[part.key] += 1
            if self._uses[part.key] == 1:
                waiting += [each for each in part.operands if isinstance(each, Lazy)]

    def values(self, part: Lazy) -> np.ndarray:
        if part.key not in self._held:
            operands = [self.values(x) if isinstance(x, Lazy) else x for x in part.operands]
            with np.errstate(all="ignore"):
                made = self._held[part.key] = part.function(*operands)
            assert (made.shape, made.dtype) == (part.shape, part.dtype)
            release(*operands)
        self._uses[part.key] -= 1
        return self._held[part.key] if self._uses[part.key] else self._held.pop(part.key)


def reshaped(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Unlike NumPy's, this never holds a copy of a large array."""
    if array.shape == tuple(shape):
        return array
    if not isinstance(array, Lazy) and array.flags.c_contiguous:
        return array.reshape(shape)
    return deferred(np.reshape, array, tuple(shape), shape=shape, dtype=array.dtype)


def sample(array: np.ndarray) -> np.ndarray:
    """All of a small array, or some elements from all over a large one."""
    if isinstance(array, Lazy):
        return array._summary[2]
    step = array.size // SAMPLED_ELEMENTS
    return array if step <= 1 else array.flat[np.arange(0, array.size, step | 1)]


def release(*arrays: object) -> None:
    """Gives back the pages of the read-only mapped files that these are views of.

    They come again when they are read. Without this, all of a file would soon be resident.
    """
    for owner in arrays:
        if getattr(owner, "nbytes", 0) < FEWEST_DEFERRED:
            continue
        while isinstance(owner, np.ndarray) and not isinstance(owner.base, mmap.mmap):
            owner = owner.base
        if isinstance(owner, np.memmap) and owner.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
            mapping: Any = owner.base
            mapping.madvise(mmap.MADV_DONTNEED)


def release_heap() -> None:
    """Gives back freed memory, of which glibc keeps hundreds of megabytes between live arrays."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _identity(operand: Any) -> object:
    """A large array is known by its address, which its recipe keeps from being used again."""
    if isinstance(operand, Lazy):
        return operand.key
    if not isinstance(operand, np.ndarray):
        return operand
    if operand.size >= FEWEST_DEFERRED:
        return operand.ctypes.data, operand.shape, operand.strides, operand.dtype.str
    return hashlib.sha256(operand.tobytes()).digest(), operand.shape, operand.dtype.str
