"""Constant weights that the kernel unpacks stay small: quantized tensors, then DEQUANTIZE."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lowering.classify.labelled import Axes, Labelled
from lowering.formula.algebra import factors, product
from lowering.formula.linear import volume
from lowering.formula.ranges import bounds
from lowering.formula.scalar import apply
from lowering.formula.terms import REAL_ONE, REAL_ZERO, Term
from lowering.graph.ir import Quantization, Shape, Tensor

if TYPE_CHECKING:
    from lowering.classify.lowerer import Lowerer

_SHORTEST_BLOCK = 8


@dataclass(frozen=True)
class Packed:
    """codes * scale + offset, where the codes are small integers and the rest varies less."""

    codes: Term
    scale: Term = REAL_ONE
    offset: Term = REAL_ZERO


def packed_form(term: Term) -> Packed | None:
    if term.op == "to_float" and term.is_data:
        low, high = bounds(term.args[0])
        return Packed(term.args[0]) if high - low < 512 else None
    if term.op == "add":
        for main, other in (term.args, term.args[::-1]):
            if other.free < main.free and (found := packed_form(main)):
                return Packed(found.codes, found.scale, apply("add", found.offset, other))
    elif term.op in ("mul", "divide", "neg"):
        coefficient, above, below = factors(term)
        main = max(above, key=lambda factor: volume(factor.free), default=REAL_ONE)
        others = [factor for factor in above if factor is not main]
        if (
            above.count(main) == 1
            and all(f.free < main.free for f in (*others, *below))
            and (found := packed_form(main))
        ):
            scale = product(coefficient, others, below)
            return Packed(
                found.codes, apply("mul", found.scale, scale), apply("mul", found.offset, scale)
            )
    return None


def packed_weights(
    lowerer: Lowerer, term: Term, rows: Axes, columns: Axes, shape: Shape
) -> Tensor | None:
    """The matrix, if it can be kept at the size that it has in the kernel's buffer."""
    layout, builder = lowerer.layout, lowerer.builder
    if term.op == "load" and term.attr.width == 16 and term.free == {*rows, *columns}:
        return builder.op(
            "DEQUANTIZE",
            builder.reshape(layout.grouped(lowerer.cells(term), (rows, columns)), shape),
        )
    form = packed_form(term)
    if form is None:
        return None
    varying = form.scale.free | form.offset.free
    split = max((n + 1 for n, axis in enumerate(columns) if axis in varying), default=0)
    runs, block = (*rows, *columns[:split]), columns[split:]
    if volume(block) < _SHORTEST_BLOCK:
        return None
    narrow = form.codes.op == "load"
    codes = _values(
        lowerer, lowerer.cells(form.codes) if narrow else lowerer.reframed(form.codes), runs, block
    )
    scales, offsets = (
        _values(lowerer, lowerer.reframed(t), runs, ()) for t in (form.scale, form.offset)
    )
    stored = _stored(codes, scales.copy(), offsets)
    if stored is None:
        return None
    codes, scales, offsets, dtype = stored
    signs = np.sign(scales) if dtype == "int8" else np.ones_like(scales)
    if (signs <= 0).any():  # XNNPACK takes only positive scales
        scales = np.where(signs == 0, 1, np.abs(scales)).astype(np.float32)
    shared = (scales == scales[0]).all()
    quantization = Quantization(
        scales[: 1 if shared else None, 0], np.zeros(1 if shared else len(scales), np.int64)
    )
    weights = builder.op(
        "DEQUANTIZE",
        builder.constant(
            codes if split else codes.reshape(shape),
            quantization,
            dtype,
            name=lowerer.name_of(form.codes),
        ),
    )
    if (signs <= 0).any() or offsets.any():
        weights = builder.reshape(weights, codes.shape)
    if (signs <= 0).any():
        weights = builder.op("MUL", weights, signs)
    if offsets.any():
        weights = builder.op("ADD", weights, offsets)
    return builder.reshape(weights, shape)


def _values(lowerer: Lowerer, value: Labelled, runs: Axes, block: Axes) -> np.ndarray:
    order = (*runs, *block)
    data = lowerer.layout.permuted(value, order).data
    assert data is not None
    sizes = [volume((axis,)) for axis in order]
    own = [size if axis in value.axes else 1 for axis, size in zip(order, sizes, strict=True)]
    return np.broadcast_to(data.reshape(own), sizes).reshape(volume(runs), volume(block))


def _stored(
    codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, str] | None:
    """Signed codes with no zero point, their scales, what is left to add, and their type."""
    low, high = int(codes.min()), int(codes.max())
    if high - low > 255 or not np.isfinite(scales).all():
        return None
    half = 8 if high - low < 16 else 128
    shift = min(max(0, -half - low), half - 1 - high)
    nonzero = np.flatnonzero(scales)
    wanted = (
        round(float(offsets[nonzero[0], 0] / scales[nonzero[0], 0]))
        if nonzero.size and np.isfinite(offsets).all()
        else 0
    )
    if (
        np.allclose(offsets, wanted * scales, 1e-6, 0)
        and -128 <= low + wanted
        and high + wanted < 128
    ):
        shift, offsets = wanted, np.zeros_like(offsets)
    else:
        offsets = offsets - np.float32(shift) * scales
    signed = codes.astype(np.int8) + np.array(shift).astype(np.int8)
    if low + shift >= -8 and high + shift < 8:
        return signed, scales, offsets, "int4"
    flips = (scales[:, 0] < 0) & (signed.min(axis=1) > -128)
    signed[flips], scales[flips] = -signed[flips], -scales[flips]
    return signed, scales, offsets, "int8"
