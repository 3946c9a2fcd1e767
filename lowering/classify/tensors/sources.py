"""The model's inputs and constants, as flat tensors of the cells that loads ask for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from grammar.diagnostics import BadInput
from grammar.types import round_up
from lowering.formula.core.arrays import Cell, Input
from lowering.formula.core.linear import common_divisor, linear
from lowering.formula.core.nodes import Load
from lowering.formula.core.ranges import Facts
from lowering.formula.core.terms import ZERO, Term, constant
from lowering.formula.formulas import Formulas
from lowering.formula.indices.dimensions import dimensions
from lowering.graph.builder import Builder
from lowering.graph.ir import Shape, Tensor
from lowering.graph.lazy import deferred


def dtype_of(kind: str, width: int, signed: bool = True) -> str:
    """The narrowest tensor type that holds such a cell. A u32 is an int32 with the same bits."""
    if kind == "float":
        return f"float{width}"
    return (
        "int32" if width == 32 else "uint8" if width < 8 else f"{'' if signed else 'u'}int{width}"
    )


def declared_dtype(array: Input) -> str:
    return {"f32": "float32", "f16": "float16"}.get(array.scalar.name, "int32")


def retyped(builder: Builder, tensor: Tensor, dtype: str) -> Tensor:
    """The same bytes, flat, as another type."""
    ratio = np.dtype(dtype).itemsize // np.dtype(tensor.dtype).itemsize
    if tensor.dtype != dtype:
        rows = builder.reshape(
            tensor, (tensor.size // ratio, ratio) if ratio > 1 else (tensor.size,)
        )
        tensor = builder.op("BITCAST", rows, dtype=dtype)
    return builder.reshape(tensor, (tensor.size,))


def as_cells(builder: Builder, tensor: Tensor, cell: Cell) -> Tensor:
    flat = retyped(builder, tensor, dtype_of(cell.kind, cell.width, cell.signed))
    if cell.width >= 8:  # almost no operation takes uint16
        return builder.op("CAST", flat, dtype="int32") if flat.dtype == "uint16" else flat
    op, size = builder.op, 1 << cell.width
    column = builder.reshape(op("CAST", flat, dtype="int32"), (flat.size, 1))
    lanes = op("FLOOR_DIV", column, [1 << at for at in range(0, 8, cell.width)])
    if cell.signed:
        lanes = op("SUB", op("FLOOR_MOD", op("ADD", lanes, size // 2), size), size // 2)
    else:
        lanes = op("FLOOR_MOD", lanes, size)
    return builder.reshape(lanes, (lanes.size,))


def _fields(raw: np.ndarray, width: int, dtype: str) -> np.ndarray:
    """One element for each `width` bits of the bytes `raw`, the lowest first."""
    for half in (4, 2, 1)[: 4 - width.bit_length()]:
        pairs = raw.astype("<u2")
        pairs |= pairs << 8 - half
        pairs &= 0x0101 * ((1 << half) - 1)
        raw = pairs.view(np.uint8)
    return (raw << 8 - width).view(dtype) >> 8 - width if dtype == "int8" else raw


def _constant_cells(cell: Cell, builder: Builder, weight: Tensor) -> Tensor:
    raw, dtype = weight.data, dtype_of(cell.kind, cell.width, cell.signed)
    assert raw is not None
    if cell.width >= 8:
        cells = raw[: raw.size - raw.size % np.dtype(dtype).itemsize].view(dtype)
    else:
        shape, dtype = (8 * raw.size // cell.width,), "int8" if cell.signed else "uint8"
        cells = deferred(_fields, raw, cell.width, dtype, shape=shape, dtype=dtype)
    return builder.constant(cells, name=weight.name)


def _is_low_end_of_word(load: Load) -> bool:
    """A mask or a shift count takes the low bits of a number. Packed data has other fields too."""
    return load.cell.width < 32 and common_divisor(load.args[0]) % 32 == 0


class Sources:
    """`loads` are all that the formulas make, each with what is known where it stands."""

    def __init__(
        self,
        builder: Builder,
        formulas: Formulas,
        loads: Sequence[tuple[Load, Facts]],
        constants: Mapping[str, Tensor],
        shapes: Mapping[str, Shape],
    ) -> None:
        self._builder, self._formulas, self._constants, self._shapes = (
            builder,
            formulas,
            constants,
            shapes,
        )
        self._loads: dict[object, list[tuple[Load, Facts]]] = {}
        for load, facts in loads:
            self._loads.setdefault(load.cell.array, []).append((load, facts))
        self._cells: dict[tuple[Input, str, int, bool], Tensor] = {}
        self.inputs: dict[Input, Tensor] = {}
        self.numbers: dict[str, bytes] = {}  # the weights whose values went into formulas

    def is_constant(self, array: object) -> bool:
        return isinstance(array, Input) and array.name in self._constants

    def number(self, load: Term) -> Term | None:
        """The value of a weight of one element, which a formula can use as it would a literal."""
        if not isinstance(load, Load):
            return None if load.is_data else load
        array, cell = load.cell.array, load.cell
        is_single = isinstance(array, Input) and self._formulas.touched.get(array) == (0, 4)
        if not is_single or not self.is_constant(array) or (cell.width, *load.args) != (32, ZERO):
            return None
        assert isinstance(array, Input)
        raw = self.weight(array).data
        assert raw is not None
        self.numbers[array.name] = word = np.asarray(raw[:4]).tobytes()
        dtype = "f4" if cell.kind == "float" else "i4" if cell.signed else "u4"
        return constant(np.frombuffer(word, dtype)[0], load.kind)

    def constant_bits(self, array: object) -> int:
        weight = self._constants.get(array.name) if isinstance(array, Input) else None
        return 0 if weight is None else 8 * weight.size

    def natural_size(self, array: Input) -> int:
        """In bytes: up to the end of the last row that is touched."""
        end, row = self._formulas.touched.get(array, (0, 0))[1], array.row
        for load, facts in self._loads.get(array, []) if end else []:
            found = dimensions(linear(load.args[0])[1], facts.about(load))
            corner = linear(load.args[0])[0] + sum(d.unit * d.high for d in found)
            is_cut_short = corner >= 8 * end and not load.args[0].is_data  # by a guard
            if (
                found
                and found[0].unit % (8 * array.row) == 0
                and found[0].unit <= 8 * end
                and not is_cut_short
            ):
                row = max(row, found[0].unit // 8)
        written = (o.byte_range[1] for o in self._formulas.outputs if o.buffer is array)
        last_written = next(written, 0)
        return last_written if last_written >= end else round_up(end, row)

    def size(self, array: Input) -> int:
        return array.size or self.natural_size(array)

    def cells(self, cell: Cell) -> Tensor:
        array = cell.array
        assert isinstance(array, Input)
        key = (array, cell.kind, cell.width, cell.signed or cell.width == 32)
        if key not in self._cells:
            if self.is_constant(array):
                as_stored = partial(_constant_cells, cell)
                self._cells[key] = self._builder.derive(as_stored, self.weight(array))
            else:
                self._cells[key] = as_cells(self._builder, self._input(array), cell)
        return self._cells[key]

    def weight(self, array: Input) -> Tensor:
        """The bytes of a constant."""
        raw, needed = self._constants[array.name], self._formulas.touched.get(array, (0, 0))[1]
        if raw.size < needed:
            message = f"`{array.name}` has {raw.size:,} bytes, but the kernel reads {needed:,}"
            raise BadInput(
                message, array.span, help="check the file, and the sizes that the kernel is given"
            )
        return raw

    def _input(self, array: Input) -> Tensor:
        if array not in self.inputs:
            dtype, shape = declared_dtype(array), self._shapes.get(array.name)
            loads = [load for load, _ in self._loads.get(array, [])]
            read_as = {dtype_of(x.cell.kind, x.cell.width, x.cell.signed) for x in loads}
            if (
                shape is None
                and dtype == "int32"
                and len(read_as) == 1
                and not read_as & {"int16", "uint16"}
                and not all(map(_is_low_end_of_word, loads))
            ):
                dtype = read_as.pop()
            if shape and math.prod(shape) == array.size:  # it counts bytes, as a texture's does
                dtype = "int8" if read_as == {"int8"} else "uint8"
            shape = shape or (self.size(array) // np.dtype(dtype).itemsize,)
            self.inputs[array] = self._builder.input(shape, dtype, array.name)
        return self.inputs[array]
