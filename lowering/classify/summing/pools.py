"""Maxima and sums over windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.movement.windows import Window, find_windows, load_dimensions
from lowering.classify.summing.convolutions import Unpadded, convolution, image_of, unpadded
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
        merged = [a for a, k in coefficients.items() if k == 1 and a not in taps and a.op == "var"]
        steps = [abs(k) for axis, k in coefficients.items() if axis in taps]
        if merged and len(steps) == 1 and 1 < steps[0] < extent(merged[0]):
            sizes = extent(merged[0]) // steps[0], steps[0]
            outer, inner = (lowerer.stand_in(merged[0], size) for size in sizes)
            split = Split(merged[0], outer, inner)
            return split if split.is_exact else None
    return None


def _pooled(lowerer: Lowerer, kind: str, bare: Unpadded, padding: str = "VALID") -> Labelled:
    others = [axis for axis in bare.value.axes if axis not in bare.windows]
    after = list(itertools.takewhile(lambda axis: axis in others, reversed(bare.value.axes)))
    channels = after or (others[-1:] if len(bare.windows) == 2 else [])
    image = image_of(bare.value, list(bare.windows), channels, ())
    down, across = (extent(window.tap) if window else 1 for window in image.per_side(bare.windows))
    return bare.windowed(
        lowerer, kind, image, filter_height=down, filter_width=across, padding=padding
    )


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
    return _pooled(lowerer, "MAX_POOL_2D", unpadded(lowerer, windows, guard, value, LOWEST))


def average_pool(
    lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term, scale: Term
) -> tuple[Labelled, Term] | None:
    """The sum over a window as a pool, and what is left of `scale` to multiply it by."""
    windows = _windows(lowerer, taps, guard, value)
    if not windows:
        if guard is TRUE and (found := _resplit(lowerer, "mean", taps, guard, value)):
            return found, product(volume(taps), (scale,))
        return None
    bare = unpadded(lowerer, windows, guard, value, REAL_ZERO)
    pads = [bare.pads.get(position, [0, 0]) for position in bare.windows]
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
            pooled = _pooled(lowerer, "AVERAGE_POOL_2D", replace(bare, pads={}), "SAME")
            return pooled, real(np.median(values))
    return _pooled(lowerer, "AVERAGE_POOL_2D", bare), product(volume(taps), (scale,))


def _is_same(window: Window, pads: list[int]) -> bool:
    size = window.length - sum(pads)
    return -(-size // window.stride) == extent(window.output) and pads[0] == sum(pads) // 2
