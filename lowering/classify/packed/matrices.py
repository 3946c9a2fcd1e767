"""A constant matrix that the kernel decodes, as small codes and the ops that widen them.

`scaling.py` finds what stays the same along a block, and `levels.py` a type for the rest:

    weight = (codes + shift) * scale + offset

Where it can, one DEQUANTIZE with a channel for each block does the shift and the scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.classify.packed.cells import run_length
from lowering.classify.packed.decoding import Line, Matrix, Runs, can_decode
from lowering.classify.packed.levels import Coding, coding_of
from lowering.classify.packed.scaling import Scaled, scaled_form
from lowering.classify.tensors.labelled import Axes, Labelled
from lowering.formula.core.linear import row_major, volume
from lowering.formula.core.nodes import Load, loads_of
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import Term, extent, variable
from lowering.graph.arrays import unit_grid
from lowering.graph.builder import Builder
from lowering.graph.ir import Quantization, Shape, Tensor
from lowering.graph.lazy import deferred, reshaped

SHORTEST_BLOCK, LONGEST_BLOCK = 8, 256
FEWEST_FOR_ANY_USE = 1 << 14
Step = tuple[str, np.ndarray]


@frozen
class Stored:
    """(codes + shift) * scale + offset, or with `coding.palette[codes]` in place of the codes.

    `codes` is [rows, blocks, length], and the others [rows, blocks, 1]; or, for blocks that run
    down the columns, [blocks, length, columns] and [blocks, 1, columns]. One that is the same
    everywhere is a scalar.
    """

    codes: np.ndarray
    coding: Coding
    shift: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    name: str

    @property
    def dtype(self) -> str:
        """int2 is not on every runtime, so `quantize/compact.py` decides on that."""
        is_nibble = self.coding.storage == "int8" and self.coding.bits <= 4
        return "int4" if is_nibble else self.coding.storage

    @property
    def steps(self) -> list[Step]:
        steps = ("ADD", self.shift, 0), ("MUL", self.scale, 1), ("ADD", self.offset, 0)
        return [(kind, values) for kind, values, idle in steps if (values != idle).any()]

    @property
    def is_by_row(self) -> bool:
        return all(each.shape[-1:] in ((), (1,)) for each in (self.shift, self.scale, self.offset))

    def quantized(self) -> tuple[Quantization, list[Step]]:
        """The grid of integer codes, a channel for each block, and the steps that it leaves."""
        shift, scale, steps = self.shift, self.scale, self.steps
        is_whole = (shift == np.rint(shift)).all() and shift.min() > -128 and shift.max() <= 128
        # XNNPACK takes int8 only with positive scales.
        is_usable = self.dtype == "int4" or scale.min() >= np.finfo(np.float32).tiny
        if not is_whole or shift.ndim and not (is_usable and self.is_by_row):
            return unit_grid(), steps
        left = replace(self, shift=np.zeros(()))
        if is_usable and self.is_by_row:
            left = replace(left, scale=np.ones(()))
        else:
            scale = np.ones((), np.float32)
        scale, zero_points = np.broadcast_arrays(scale.ravel(), -shift.ravel().astype(np.int64))
        return Quantization(scale, zero_points), left.steps

    def palette_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Bytes that hold as many codes as fit, and the values for each of the 256 bytes."""
        palette, bits, (*outer, length) = self.coding.palette, self.coding.bits, self.codes.shape
        assert palette is not None
        shifts = np.arange(math.gcd(8 // bits, length), dtype=np.uint8) * np.uint8(bits)
        table = palette.take(np.arange(256)[:, None] >> shifts & (1 << bits) - 1, mode="clip")
        shape = (*outer, length // len(shifts))
        return deferred(_joined_codes, self.codes, shifts, shape=shape, dtype="uint8"), table


def _joined_codes(codes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    lanes = (codes[..., n :: len(shifts)] << shift for n, shift in enumerate(shifts))
    return sum(lanes, np.zeros((), np.uint8))


def is_packed(lowerer: Lowerer, term: Term) -> bool:
    """Is it a constant that is made of more than float32 numbers?"""
    is_narrow = lowerer.reads_codes(term) or any(x.cell.width == 16 for x in loads_of(term))
    return is_narrow and lowerer.is_constant(term) and can_decode(term)


def with_matrix(
    lowerer: Lowerer,
    term: Term,
    rows: Axes,
    columns: Axes,
    use: Callable[..., Any],
    *operands: Tensor,
) -> Any:
    """`use(builder, matrix, *operands)`, for a constant `term`.

    `use` runs again for each step that repeats with other weights, so it must keep no tensor.
    """
    weights = {load.cell.array.name: lowerer.weight(load) for load in loads_of(term)}
    names = list(weights)

    def look(builder: Builder, *tensors: Tensor) -> Any:
        raw: Any = {name: tensor.data for name, tensor in zip(names, tensors, strict=False)}
        matrix = Matrix(term, Line.along(rows), Line.along(columns), raw)
        return use(builder, matrix, *tensors[len(names) :])

    return lowerer.builder.derive(look, *weights.values(), *operands)


def packed_weights(
    lowerer: Lowerer, term: Term, rows: Axes, columns: Axes, shape: Shape
) -> Tensor | None:
    """The matrix in `shape`, if it has an exact form that is smaller than float32."""
    builder = lowerer.builder
    if isinstance(term, Load) and term.cell.width == 16 and term.free == {*rows, *columns}:
        halves = lowerer.layout.grouped(lowerer.cells(term), (rows, columns))  # with no copy
        return builder.op("DEQUANTIZE", builder.reshape(halves, shape))

    def weights(builder: Builder, matrix: Matrix) -> Tensor | None:
        found = stored(matrix)
        return widened(builder, found, shape) if found else None

    return with_matrix(lowerer, term, rows, columns, weights) if is_packed(lowerer, term) else None


def packed_blocks(lowerer: Lowerer, term: Term, axes: Axes) -> Labelled | None:
    """A large constant for any use, such as a later step's, if it has a scale for each block."""
    if term.kind != "float" or term.free != set(axes) or volume(axes) < FEWEST_FOR_ANY_USE:
        return None
    if not (lowerer.reads_codes(term) and is_packed(lowerer, term)):
        return None
    # Any rows will do that hold whole blocks.
    at = max(n for n in range(len(axes)) if volume(axes[n:]) >= LONGEST_BLOCK)
    length = extent(axes[at])
    length = math.gcd(length, 16 * LONGEST_BLOCK) if length > 64 * LONGEST_BLOCK else length
    outer, inner = variable(extent(axes[at]) // length), variable(length)
    term = lowerer.simplify(substitute(term, {axes[at]: row_major((outer, inner))}))
    rows, columns = (*axes[:at], outer), (inner, *axes[at + 1 :])

    def weights(builder: Builder, matrix: Matrix) -> Tensor | None:
        found = stored(matrix)
        if not found or not found.scale.ndim or found.codes.shape[2] > LONGEST_BLOCK:
            return None
        return widened(builder, found, matrix.shape)

    tensor = with_matrix(lowerer, term, rows, columns, weights)
    return tensor and Labelled(tensor, axes)


def block_form(matrix: Matrix, line: Line) -> tuple[Scaled, int]:
    """The form with blocks along `line`, and their length, or 0 for all of the line."""
    runs = Runs(line, matrix.weights)
    form = scaled_form(matrix.term, lambda part: not 0 < runs.length(part) < SHORTEST_BLOCK)
    return form, runs.length(*form.coarse_parts)


def stored(matrix: Matrix) -> Stored | None:
    """None if float32 is the only exact form."""
    columns = len(matrix.columns)
    if columns < SHORTEST_BLOCK:
        return None
    for line in (matrix.columns, matrix.rows):
        form, length = block_form(matrix, line)
        length = math.gcd(length, len(line))
        if form.is_coarse or not form.has_weights_outside_level or length < SHORTEST_BLOCK:
            continue
        if found := _stored(matrix, form, length, is_by_row=line is matrix.columns):
            return found
    return _stored(matrix, Scaled(matrix.term), columns, is_by_row=True)


def _stored(matrix: Matrix, form: Scaled, length: int, is_by_row: bool) -> Stored | None:
    levels, (rows, columns) = replace(matrix, term=form.level), matrix.shape
    if (coding := coding_of(levels)) is None:
        return None
    if is_by_row:
        blocks = replace(matrix, columns=matrix.columns[::length])
    else:
        blocks = replace(matrix, rows=matrix.rows[::length])
    parts = [_part(replace(blocks, term=term)) for term in form.coarse_parts]
    if is_by_row:  # a select may have made the blocks look shorter than they are
        same = math.gcd(columns // length, *(run_length(part) for part in parts if part.ndim))
        shape = rows, columns // (length * same), length * same
        parts = [part[:, ::same, None].copy() if part.ndim else part for part in parts]
    else:
        shape = rows // length, length, columns
        parts = [part[:, None] if part.ndim else part for part in parts]
    (shift, scale, offset), step = parts, np.float32(coding.step)
    with np.errstate(all="ignore"):
        shift, scale = np.asarray(shift / step + np.float32(coding.shift)), np.asarray(scale * step)
    # A block that the kernel skips may hold anything, and zero times that is not zero.
    if not all(np.isfinite(part).all() for part in (shift, scale, offset)):
        return None
    names = (load.cell.array.name for load in loads_of(form.level))
    name = max(names, key=lambda name: matrix.weights[name].size, default="")
    codes = reshaped(levels.lazy(coding.codes, coding.storage), shape)
    return Stored(codes, coding, shift, scale, offset, name)


def _part(blocks: Matrix) -> np.ndarray:
    if not blocks.term.free:
        blocks = replace(blocks, rows=blocks.rows[:1], columns=blocks.columns[:1])
    values = blocks.values()
    return np.array(values.flat[0]) if (values == values.flat[0]).all() else values


def widened(builder: Builder, stored: Stored, shape: Shape) -> Tensor:
    steps, (first, second, third) = stored.steps, stored.codes.shape
    blocks = (first * second, third) if stored.is_by_row else stored.codes.shape
    if stored.coding.palette is not None:
        packed, table = stored.palette_pairs()
        # Without a DEQUANTIZE in the way, the look-up would be folded.
        indices = builder.op("DEQUANTIZE", builder.constant(packed, unit_grid(), name=stored.name))
        weights = builder.op("GATHER", table, builder.op("CAST", indices, dtype="int32"))
    else:
        grid, steps = (None, steps) if stored.dtype == "float16" else stored.quantized()
        is_whole = not steps and (not grid or grid.scales.size == 1 or second == 1)
        codes = reshaped(stored.codes, shape if is_whole else blocks)
        weights = builder.op("DEQUANTIZE", builder.constant(codes, grid, stored.dtype, stored.name))
    for kind, values in steps:
        values = values.reshape(-1, 1) if values.ndim and stored.is_by_row else values
        weights = builder.op(kind, builder.reshape(weights, blocks), values)
    return builder.reshape(weights, shape)
