"""Maxima and sums over windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lowering.classify.convolutions import image_of, per_dimension
from lowering.classify.labelled import Labelled
from lowering.classify.selects import box_of, restricted
from lowering.classify.windows import Window, find_windows, load_dimensions, unfolded
from lowering.formula.algebra import product
from lowering.formula.evaluate import Evaluator, grid
from lowering.formula.linear import combine, linear, volume
from lowering.formula.rewrite import reduction, substitute
from lowering.formula.scalar import select
from lowering.formula.terms import REAL_ONE, REAL_ZERO, TRUE, Term, by_age, extent, real

if TYPE_CHECKING:
    from lowering.classify.lowerer import Lowerer

LOWEST = real(float(np.finfo(np.float32).min))


def _windows(lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term) -> list[Window]:
    windows = find_windows(lowerer, guard, value, (guard.free | value.free).difference(taps), taps)
    is_plain = len(windows) == len(taps) and all(abs(window.dilation) == 1 for window in windows)
    return windows if is_plain else []


def _with_channels(
    lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term
) -> dict[Term, tuple[Term, Term]]:
    """Columns and channels that were merged into one axis: a tap then steps over a whole pixel."""
    for found in load_dimensions(lowerer, guard, value):
        coefficients = linear(found[-1].index)[1]
        merged = [
            axis
            for axis, k in coefficients.items()
            if k == 1 and axis not in taps and axis.op == "var"
        ]
        steps = [abs(k) for axis, k in coefficients.items() if axis in taps]
        if (
            merged
            and len(steps) == 1
            and 1 < steps[0] < extent(merged[0])
            and extent(merged[0]) % steps[0] == 0
        ):
            return {
                merged[0]: (
                    lowerer.stand_in(merged[0], extent(merged[0]) // steps[0]),
                    lowerer.stand_in(merged[0], steps[0]),
                )
            }
    return {}


def _pooled(
    lowerer: Lowerer,
    kind: str,
    windows: list[Window],
    positions: list[Term],
    source: Labelled,
    **options: Any,
) -> Labelled:
    others = [axis for axis in source.axes if axis not in positions]
    after = [
        axis
        for axis in others
        if all(
            source.axes.index(axis) > source.axes.index(p) for p in positions if p in source.axes
        )
    ]
    image = image_of(source, positions, after or others[-1:], ())
    for side, window in zip(
        ("h", "w"), per_dimension(image, dict(zip(positions, windows, strict=True))), strict=True
    ):
        options[f"stride_{side}"] = window.stride if window else 1
        options["filter_height" if side == "h" else "filter_width"] = (
            extent(window.tap) if window else 1
        )
    tensor = lowerer.builder.op(kind, lowerer.layout.grouped(source, image.dimensions), **options)
    return image.result(tensor, {p: w.output for p, w in zip(positions, windows, strict=True)}, ())


def _resplit(
    lowerer: Lowerer, op: str, taps: Sequence[Term], guard: Term, value: Term
) -> Labelled | None:
    for whole, parts in _with_channels(lowerer, taps, guard, value).items():
        split = {whole: combine(0, zip(parts, (extent(parts[1]), 1), strict=True))}
        guard, value = (lowerer.simplify(substitute(term, split)) for term in (guard, value))
        if _windows(lowerer, taps, guard, value):
            return lowerer.rejoined(
                lowerer.value(reduction(op, taps, guard, value)), {whole: parts}
            )
    return None


def max_pool(lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term) -> Labelled | None:
    windows = _windows(lowerer, taps, guard, value)
    if not windows:
        return _resplit(lowerer, "max", taps, guard, value)
    positions, guard, value = unfolded(lowerer, windows, guard, value)
    return _pooled(
        lowerer, "MAX_POOL_2D", windows, positions, lowerer.reframed(select(guard, value, LOWEST))
    )


def average_pool(
    lowerer: Lowerer, taps: Sequence[Term], guard: Term, value: Term, scale: Term
) -> tuple[Labelled, Term] | None:
    """The sum over a window as a pool, and what is left of `scale` to multiply it by."""
    windows = _windows(lowerer, taps, guard, value)
    if not windows:
        if guard is TRUE and (found := _resplit(lowerer, "mean", taps, guard, value)):
            return found, product(volume(taps), (scale,))
        return None
    positions, inside, moved = unfolded(lowerer, windows, guard, value)
    box, rest = box_of(inside)
    if (
        box
        and rest is TRUE
        and box.keys() <= set(positions)
        and all(
            _is_same(w, box.get(p, (0, w.length))) for w, p in zip(windows, positions, strict=True)
        )
    ):
        # SAME padding leaves the padded cells out of the divisor.
        left = product(1, (scale, reduction("add", taps, guard, REAL_ONE)))
        values = np.ravel(Evaluator(grid(by_age(left.free)))(left))
        short, unpadded = restricted(lowerer, moved, box)
        if np.allclose(values, values[0], 1e-6, 0) and all(
            axis.op == "var" for axis in short.values()
        ):
            axes = [short.get(position, position) for position in positions]
            return _pooled(
                lowerer,
                "AVERAGE_POOL_2D",
                windows,
                axes,
                lowerer.reframed(unpadded),
                padding="SAME",
            ), real(np.median(values))
    source = lowerer.reframed(select(inside, moved, REAL_ZERO))
    return _pooled(lowerer, "AVERAGE_POOL_2D", windows, positions, source), product(
        volume(taps), (scale,)
    )


def _is_same(window: Window, span: tuple[int, int]) -> bool:
    size = span[1] - span[0]
    return (
        -(-size // window.stride) == extent(window.output)
        and span[0] == (window.length - size) // 2
    )
