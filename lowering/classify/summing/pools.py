"""Maxima and sums over windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.movement.windows import Window, find_windows, load_dimensions, unfolded
from lowering.classify.summing.convolutions import (
    Unpadded,
    convolution,
    image_of,
    per_dimension,
    unpadded,
)
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.linear import linear, shifted, volume
from lowering.formula.core.logic import all_of, in_range
from lowering.formula.core.rewrite import reduction
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import REAL_ONE, REAL_ZERO, TRUE, Term, by_age, extent, real
from lowering.formula.floats.algebra import LOWEST, product
from lowering.formula.indices.domain import Split
from lowering.formula.indices.tabulate import table_of


def _windows(lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term) -> list[Window]:
    windows = find_windows(lowerer, guard, value, (guard.free | value.free).difference(taps), taps)
    is_plain = len(windows) == len(taps) and all(abs(window.dilation) == 1 for window in windows)
    return windows if is_plain else []


def _channels(lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term) -> Split | None:
    """Columns and channels that were merged into one axis: a tap then steps over a whole pixel."""
    for found in filter(None, load_dimensions(lowerer, guard, value)):
        coefficients = linear(found[-1].index)[1]
        merged = [
            axis
            for axis, k in coefficients.items()
            if k == 1 and axis not in taps and axis.op == "var"
        ]
        steps = [abs(k) for axis, k in coefficients.items() if axis in taps]
        if merged and len(steps) == 1 and 1 < steps[0] < extent(merged[0]):
            sizes = extent(merged[0]) // steps[0], steps[0]
            split = Split(
                merged[0],
                lowerer.stand_in(merged[0], sizes[0]),
                lowerer.stand_in(merged[0], sizes[1]),
            )
            return split if split.is_exact else None
    return None


def _pooled(
    lowerer: Lowerer, kind: str, windows: list[Window], bare: Unpadded, fill: Term, **options: Any
) -> Labelled:
    source, positions = bare.value, bare.positions
    others = [axis for axis in source.axes if axis not in positions]
    after = [
        axis
        for axis in others
        if all(
            source.axes.index(axis) > source.axes.index(p) for p in positions if p in source.axes
        )
    ]
    image = image_of(source, positions, after or (others[-1:] if len(windows) == 2 else []), ())
    for side, window in zip(
        ("h", "w"), per_dimension(image, dict(zip(positions, windows, strict=True))), strict=True
    ):
        options[f"stride_{side}"] = window.stride if window else 1
        options["filter_height" if side == "h" else "filter_width"] = (
            extent(window.tap) if window else 1
        )
    tensor = lowerer.builder.op(kind, bare.padded(lowerer, image, fill), **options)
    return image.result(tensor, {p: w.output for p, w in zip(positions, windows, strict=True)}, ())


def _resplit(
    lowerer: Lowerer, op: str, taps: Sequence[Term], guard: Term, value: Term
) -> Labelled | None:
    if split := _channels(lowerer, taps, guard, value):
        guard, value = lowerer.simplify(split(guard)), lowerer.simplify(split(value))
        if _windows(lowerer, taps, guard, value):
            return lowerer.rejoined(lowerer.value(reduction(op, taps, guard, value)), split)
    return None


def sum_of_window(
    lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term
) -> Labelled | None:
    """A convolution with ones. A pool divides, so a whole sum might come back a little short."""
    if not _windows(lowerer, taps, guard, value) and (
        found := _resplit(lowerer, "add", taps, guard, value)
    ):
        return found
    return convolution(lowerer, taps, select(guard, value, REAL_ZERO), REAL_ONE)


def max_pool(lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term) -> Labelled | None:
    windows = _windows(lowerer, taps, guard, value)
    if not windows:
        return _resplit(lowerer, "max", taps, guard, value)
    bare = unpadded(lowerer, *unfolded(lowerer, windows, guard, value), LOWEST)
    return _pooled(lowerer, "MAX_POOL_2D", windows, bare, LOWEST)


def average_pool(
    lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term, scale: Term
) -> tuple[Labelled, Term] | None:
    """The sum over a window as a pool, and what is left of `scale` to multiply it by."""
    windows = _windows(lowerer, taps, guard, value)
    if not windows:
        if guard is TRUE and (found := _resplit(lowerer, "mean", taps, guard, value)):
            return found, product(volume(taps), (scale,))
        return None
    bare = unpadded(lowerer, *unfolded(lowerer, windows, guard, value), REAL_ZERO)
    pads = [bare.pads.get(position, [0, 0]) for position in bare.positions]
    if bare.pads and not guard.is_data and all(map(_is_same, windows, pads)):
        # SAME padding leaves the padded cells out of the divisor.
        inside = all_of(
            *(
                in_range(shifted(w.position, -p[0]), w.length - sum(p))
                for w, p in zip(windows, pads, strict=True)
            )
        )
        left = product(1, (scale, reduction("add", taps, inside, REAL_ONE)))
        values = np.ravel(table_of(left, by_age(left.free)))
        if np.allclose(values, values[0], 1e-6, 0):
            pooled = _pooled(
                lowerer,
                "AVERAGE_POOL_2D",
                windows,
                replace(bare, pads={}),
                REAL_ZERO,
                padding="SAME",
            )
            return pooled, real(np.median(values))
    return _pooled(lowerer, "AVERAGE_POOL_2D", windows, bare, REAL_ZERO), product(
        volume(taps), (scale,)
    )


def _is_same(window: Window, pads: list[int]) -> bool:
    size = window.length - sum(pads)
    return -(-size // window.stride) == extent(window.output) and pads[0] == sum(pads) // 2
