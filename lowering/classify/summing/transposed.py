"""Transposed convolutions, where input u adds to output `stride * u + k - crop` for each tap k."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.classify.movement.windows import Window, window_of
from lowering.classify.summing.convolutions import filter_of, image_of
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.linear import combine, volume
from lowering.formula.core.logic import index_tests, without
from lowering.formula.core.nodes import Div
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import guarded, select
from lowering.formula.core.terms import REAL_ZERO, Term, extent, walk
from lowering.formula.indices.tabulate import table_of


@frozen
class _Spread:
    output: Term
    tap: Term
    source: Term
    stride: int
    crop: int
    is_flipped: bool


def _spread(
    lowerer: Lowerer, guard: Term, window: Window, stride: int
) -> tuple[_Spread, Term] | None:
    """The spread that the guard's tests on the window's axes describe, and its other tests."""
    output, tap, sign = window.output, window.tap, window.dilation
    own = index_tests(guard, (output, tap))
    holds = table_of(own, (output, tap))
    offsets = np.arange(extent(output))[:, None] - np.arange(extent(tap))[::-sign]
    if not holds.any():
        return None
    first, last = int(offsets[holds].min()), int(offsets[holds].max())
    if (holds != (offsets >= first) & (offsets <= last) & ((offsets - first) % stride == 0)).any():
        return None
    source = lowerer.stand_in(output, (last - first) // stride + 1)
    return _Spread(output, tap, source, stride, -first, sign > 0), without(guard, own)


def transposed_convolution(
    lowerer: Lowerer, summed: Sequence[Term], data: Term, weights: Term
) -> Labelled | None:
    guard, value = guarded(data, REAL_ZERO)
    outputs, spreads = data.free - weights.free, list[_Spread]()
    for division in [term for term in walk(data) if isinstance(term, Div)]:
        window = window_of(division.args[0], outputs, summed)
        if window is None or any(spread.output is window.output for spread in spreads):
            continue
        is_dense = window.stride == abs(window.dilation) == 1
        if is_dense and (found := _spread(lowerer, guard, window, division.divisor)):
            spreads.append(found[0])
            guard = found[1]
    if not 0 < len(spreads) <= 2 or (data.free & weights.free).difference(summed):
        return None
    term = select(guard, value, REAL_ZERO)
    for spread in spreads:
        ramp = (
            combine(extent(spread.tap) - 1, ((spread.tap, -1),))
            if spread.is_flipped
            else spread.tap
        )
        term = substitute(
            term,
            {spread.output: combine(-spread.crop, ((spread.source, spread.stride), (ramp, 1)))},
        )
        weights = substitute(weights, {spread.tap: ramp})
    term = lowerer.simplify(term)
    if any(spread.tap in term.free or spread.source.op != "var" for spread in spreads):
        return None
    return _emit(
        lowerer,
        lowerer.reframed(term),
        spreads,
        summed,
        lowerer.simplify(weights),
        weights.free - data.free,
    )


def _emit(
    lowerer: Lowerer,
    source: Labelled,
    spreads: list[_Spread],
    summed: Sequence[Term],
    weights: Term,
    own: frozenset[Term],
) -> Labelled:
    builder, features = lowerer.builder, lowerer.layout.in_order(own)
    by_source = {spread.source: spread for spread in spreads}
    positions = sorted(
        by_source, key=lambda axis: source.axes.index(axis) if axis in source.axes else -1
    )
    image = image_of(
        source, positions, (), [axis for axis in summed if all(axis is not s.tap for s in spreads)]
    )
    along = image.per_side(by_source)
    kernel = filter_of(
        lowerer, weights, (features, *((s.tap,) if s else () for s in along), image.channels)
    )
    full = [volume(axes) for axes in image.dimensions[:3]] + [volume(features)]
    wanted, starts = list(full), [0, 0, 0, 0]
    for n, spread in enumerate(along, 1):
        if spread:
            full[n], wanted[n], starts[n] = (
                spread.stride * (full[n] - 1) + extent(spread.tap),
                extent(spread.output),
                spread.crop,
            )
    is_same = all(
        -(-wanted[n] // s.stride) == extent(s.source) and s.crop == max(full[n] - wanted[n], 0) // 2
        for n, s in enumerate(along, 1)
        if s
    )
    down, across = (spread.stride if spread else 1 for spread in along)
    operands = kernel, lowerer.layout.grouped(source, image.dimensions), np.zeros(full[3], "f")
    shape, padding = (wanted, "SAME") if is_same else (full, "VALID")
    tensor = builder.op(
        "TRANSPOSE_CONV", shape, *operands, padding=padding, stride_h=down, stride_w=across
    )
    if not is_same:
        pads = [
            [max(-start, 0), max(start + size - whole, 0)]
            for start, size, whole in zip(starts, wanted, full, strict=True)
        ]
        tensor = builder.op("PAD", tensor, pads) if np.any(pads) else tensor
        if list(tensor.shape) != wanted:
            tensor = builder.op("SLICE", tensor, [max(start, 0) for start in starts], wanted)
    return image.result(tensor, {spread.source: spread.output for spread in spreads}, features)
