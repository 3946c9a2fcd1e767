"""Constant weights that the kernel unpacks stay small: quantized tensors, then DEQUANTIZE."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import Axes, Labelled, Layout
from lowering.formula.core.linear import volume
from lowering.formula.core.nodes import Load
from lowering.formula.core.ranges import bounds
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import REAL_ONE, REAL_ZERO, Term
from lowering.formula.floats.algebra import factors, product
from lowering.graph.builder import Builder
from lowering.graph.ir import Quantization, Shape, Tensor
from lowering.graph.lazy import deferred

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
    if (halves := _half_precision(lowerer, term, rows, columns, shape)) is not None:
        return halves

    def widened(builder: Builder, stored: StoredMatrix) -> Tensor:
        weights = builder.op("DEQUANTIZE", stored.codes)
        for kind, operand in stored.corrections:
            weights = builder.op(kind, weights, operand)
        return builder.reshape(weights, shape)

    return with_stored_matrix(lowerer, term, rows, columns, widened, shape=shape)


class StoredMatrix(NamedTuple):
    """Quantized `codes`, a row for each run, and the ops that then finish each run's values."""

    codes: Tensor
    corrections: list[tuple[str, np.ndarray]]


def with_stored_matrix(
    lowerer: Lowerer,
    term: Term,
    rows: Axes,
    columns: Axes,
    use: Callable[..., Tensor | None],
    *operands: Tensor,
    shape: Shape | None = None,
) -> Tensor | None:
    """`use(builder, stored, *operands)`, if `term` is packed. The codes have `shape` if they can.

    `use` runs again for each step that repeats with other weights, so it must keep no tensor.
    """
    form = packed_form(term)
    if form is None:
        return None
    varying = form.scale.free | form.offset.free
    split = max((n + 1 for n, axis in enumerate(columns) if axis in varying), default=0)
    runs, block = (*rows, *columns[:split]), columns[split:]
    if volume(block) < _SHORTEST_BLOCK:
        return None
    parts = (
        lowerer.cells(form.codes) if isinstance(form.codes, Load) else lowerer.reframed(form.codes),
        lowerer.reframed(form.scale),
        lowerer.reframed(form.offset),
    )
    axes, name = [part.axes for part in parts], lowerer.name_of(form.codes)

    def matrix(builder: Builder, *tensors: Tensor) -> Tensor | None:
        layout, (codes, *others) = Layout(builder, {}), map(Labelled, tensors, axes)
        scales, offsets = (np.asarray(layout.values(each, (runs, ()))) for each in others)
        stored = _stored(layout.values(codes, (runs, block)), scales, offsets)
        if stored is None:
            return None
        quantized = _quantized(builder, stored, None if split else shape, name)
        return use(builder, quantized, *tensors[len(parts) :])

    return lowerer.builder.derive(matrix, *(part.tensor for part in parts), *operands)


def _quantized(builder: Builder, stored: _Stored, shape: Shape | None, name: str) -> StoredMatrix:
    # XNNPACK takes only positive scales.
    signs = np.sign(stored.scales) if stored.dtype == "int8" else np.ones_like(stored.scales)
    scales = np.where(signs == 0, np.float32(1), stored.scales * signs)[:, 0]
    scales = scales[:1] if (scales == scales[0]).all() else scales
    quantization = Quantization(scales, np.broadcast_to(np.int64(stored.zero_point), len(scales)))
    corrections = [("MUL", signs)] if (signs <= 0).any() else []
    if stored.offsets.any():
        corrections.append(("ADD", stored.offsets))
    codes = stored.codes.reshape(shape) if shape and not corrections else stored.codes
    return StoredMatrix(builder.constant(codes, quantization, stored.dtype, name), corrections)


def _half_precision(
    lowerer: Lowerer, term: Term, rows: Axes, columns: Axes, shape: Shape
) -> Tensor | None:
    """Weights stored as f16, times any scale that varies less."""
    layout, builder, axes = lowerer.layout, lowerer.builder, (*rows, *columns)
    coefficient, above, below = factors(term)
    main = next((factor for factor in above if factor.free == set(axes)), None)
    if main is None or not isinstance(main, Load) or main.cell.width != 16:
        return None
    above.remove(main)
    scale = product(coefficient, above, below)
    if not scale.free < main.free:
        return None
    stored = builder.reshape(layout.grouped(lowerer.cells(main), (rows, columns)), shape)
    weights = Labelled(builder.op("DEQUANTIZE", stored), axes)
    if scale is not REAL_ONE:
        weights = layout.apply("MUL", weights, lowerer.reframed(scale))
    return builder.reshape(layout.permuted(weights, axes), shape)


@dataclass(frozen=True)
class _Stored:
    """(codes - zero_point) * scales + offsets, with one row for each scale."""

    codes: np.ndarray
    dtype: str
    scales: np.ndarray
    offsets: np.ndarray
    zero_point: int = 0


def _stored(codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> _Stored | None:
    low, high = int(codes.min()), int(codes.max())
    if high - low > 255 or not np.isfinite(scales).all() or not np.isfinite(offsets).all():
        return None
    half, dtype = (8, "int4") if high - low < 16 else (128, "int8")
    largest = np.abs(scales).argmax()
    centre = round(float(offsets.flat[largest] / (scales.flat[largest] or 1)))
    is_centred = np.allclose(offsets, centre * scales, 1e-6, 0)
    shift = min(max(centre if is_centred else 0, -half - low), half - 1 - high)
    if is_centred and -half <= shift - centre < half:
        zero_point, offsets = shift - centre, np.zeros_like(offsets)
    else:
        zero_point, offsets = 0, offsets - np.float32(shift) * scales
    signed = deferred(_shifted, codes, shift, shape=codes.shape, dtype="int8")
    if dtype == "int8" and not zero_point and (scales < 0).any():
        flips = (scales < 0) & (signed.min(axis=1, keepdims=True) > -128)
        signs = np.where(flips, np.int8(-1), np.int8(1))
        signed = deferred(np.multiply, signed, signs, shape=codes.shape, dtype="int8")
        scales = scales * signs
    return _Stored(signed, dtype, scales, offsets, zero_point)


def _shifted(codes: np.ndarray, shift: int) -> np.ndarray:
    return np.add(codes, np.array(shift).astype(np.int8), dtype=np.int8, casting="unsafe")
