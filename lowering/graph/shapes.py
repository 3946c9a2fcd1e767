"""Small questions about shapes."""

from __future__ import annotations

from itertools import dropwhile

from lowering.graph.ir import Shape


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def without_units(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def without_leading_units(shape: Shape) -> Shape:
    """The shortest shape that broadcasts as `shape` does."""
    return tuple(dropwhile(lambda extent: extent == 1, shape))


def last_two_swapped(rank: int) -> list[int]:
    """The permutation that transposes a stack of matrices."""
    return [*range(rank - 2), rank - 1, rank - 2]
