"""Tables of addresses that are affine but for cyclic shifts, as those of shifted windows are.

In go the addresses that a load reads, in order; out come the shifts, and the affine tables on
either side of them. `[2, 3, 0, 1, 6, 7, 4, 5]` is the cells 0 to 7 as rows of four, each turned by
two. The shifts may come before a transposition, as when an image is cut into windows, or after it.
"""

from __future__ import annotations

import numpy as np

from grammar.frozen import frozen
from lowering.formula.core.linear import linear
from lowering.formula.core.terms import Term, variable
from lowering.formula.indices.tabulate import box_of, fitted

_MOST_AXES = 6  # as TRANSPOSE takes


@frozen
class Strided:
    """The cells at `index`, which is affine, for each point of `axes`."""

    axes: list[Term]
    index: Term


@frozen
class Rotation:
    """`before`, in `shape`, with each axis rolled up by its shift, and then `after`."""

    before: Strided
    shape: list[int]
    shifts: list[int]
    after: Strided


def as_rotation(addresses: np.ndarray) -> Rotation | None:
    in_order = np.arange(len(addresses))
    shape, shifts, unrolled = _unrolled(addresses)
    before, after = _strided(unrolled), _strided(in_order)
    if before and after and len(shape) <= _MOST_AXES:
        return Rotation(before, shape, shifts, after)
    cells, readers = np.unique(addresses, return_index=True)
    if len(cells) < len(addresses) or not (before := _strided(cells)):
        return None
    shape, shifts, unrolled = _unrolled(readers)
    backwards = [-shift % size for shift, size in zip(shifts, shape, strict=True)]
    after = _strided(unrolled.argsort())
    return Rotation(before, shape, backwards, after) if after and len(shape) <= _MOST_AXES else None


def _unrolled(values: np.ndarray) -> tuple[list[int], list[int], np.ndarray]:
    """A shape, the place of the least value on each axis, and `values` rolled to start there."""
    shape = box_of(values[:, None])
    shifts = np.array(np.unravel_index(values.argmin(), shape))
    return (
        shape,
        shifts.tolist(),
        np.roll(values.reshape(shape), -shifts, range(len(shape))).ravel(),
    )


def _strided(values: np.ndarray) -> Strided | None:
    shape = box_of(values[:, None])
    if len(shape) > _MOST_AXES:
        return None
    axes = [variable(size) for size in shape]
    index = fitted(values.reshape(shape), axes)
    return Strided(axes, index) if all(atom.op == "var" for atom in linear(index)[1]) else None
