"""A tensor's need: for each element, the least length at which that element exists.

It is an array that broadcasts to the tensor. With a limit of 3, a tensor of [length, 64] has
[[1], [2], [3]], one of [length + 1] has [0, 1, 2, 3], and one of fixed size has only a 0.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from lowering.graph.ir import Shape

Need = np.ndarray


def fixed(rank: int) -> Need:
    return np.zeros((1,) * rank, np.int32)


def varies(need: Need, axes: Collection[int] | None = None) -> bool:
    return any(need.shape[axis] > 1 for axis in (range(need.ndim) if axes is None else axes))


def compact(need: Need) -> Need:
    """With an extent of 1 on each axis along which it stays the same."""
    for axis in range(need.ndim):
        first = need.take([0], axis)
        if need.shape[axis] > 1 and (need == first).all():
            need = first
    return need


def at_rank(need: Need, rank: int) -> Need:
    return need.reshape((1,) * (rank - need.ndim) + need.shape)


def ending_at(limit: int, shape: Shape, axis: int, row: int = 1) -> Need:
    """Of an axis that is full at the `limit`, and has `row` elements fewer for each one less."""
    from_end = np.arange(shape[axis], dtype=np.int32)[::-1]
    return (limit - from_end // row).reshape([-1 if a == axis else 1 for a in range(len(shape))])


def least(need: Need, axes: Collection[int]) -> Need:
    """Of the lines along `axes`, each of which exists once any element of it does."""
    rest = compact(need.min(tuple(axes), keepdims=True))
    return rest if varies(rest) else fixed(need.ndim)


def along(need: Need, axes: Collection[int]) -> Need:
    """The part of a need that depends on `axes`; all of it, if it does not come apart so."""
    own = need.min(tuple(set(range(need.ndim)) - set(axes)), keepdims=True)
    return own if (np.maximum(own, need.min(tuple(axes), keepdims=True)) == need).all() else need


def row_of(need: Need, axis: int, limit: int) -> int | None:
    """The `row` for which the axis is `ending_at` the limit. None if what is missing is inside."""
    own = along(need, [axis])
    if own.size != need.shape[axis] or not (row := int((own == limit).sum())):
        return None
    expected = np.maximum(ending_at(limit, need.shape, axis, row), own.min())
    return row if (own == expected).all() else None
