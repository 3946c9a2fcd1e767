"""Which elements a reduction combines, or a broadcast repeats, in a form that ignores reshapes."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from lowering.graph.ir import Op, Shape
from lowering.graph.shapes import with_rank
from lowering.graph.strides import merged_runs

# The merged axes of the larger tensor, each with whether the smaller one lacks it. A sum over the
# last two axes of [2, 3, 4, 5] has [(6, False), (20, True)], and so has a broadcast of its result.
Runs = list[tuple[int, bool]]


def runs_along(shape: Shape, axes: Collection[int]) -> Runs:
    marked = {axis % len(shape) for axis in axes}
    return merged_runs((extent, axis in marked) for axis, extent in enumerate(shape))


def reduced_runs(reduction: Op) -> Runs:
    return runs_along(reduction.operands[0].shape, reduction.integers(1))


def repeated_runs(small: Shape, large: Shape) -> Runs:
    return merged_runs(zip(large, (n == 1 for n in with_rank(small, len(large))), strict=True))


def extents_of(runs: Iterable[tuple[int, bool]]) -> Shape:
    return tuple(extent for extent, _ in runs)


def composed(outer: Runs, inner: Runs) -> Runs | None:
    """The runs of two stages, where the smaller tensor of `outer` is the larger one of `inner`."""
    pending = inner[::-1]
    pieces: Runs = []
    for extent, is_lacking in outer:
        if is_lacking:
            pieces.append((extent, True))
            continue
        while extent > 1:
            length, label = pending.pop()
            piece = min(extent, length)
            if max(extent, length) % piece:
                return None
            if piece < length:
                pending.append((length // piece, label))
            pieces.append((piece, label))
            extent //= piece
    return merged_runs(pieces)
