"""A row of a packed table, chosen by data, is looked up while it is still packed.

    y[j] = (table.u4[64 * token[0] + j] - 8) * scales[2 * token[0] + j // 32]

With an axis in place of `token[0]` this is a constant matrix, which is stored just as a product
would store it, so a tied embedding shares its bytes. Only the chosen rows are then widened.
"""

from __future__ import annotations

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.packed.decoding import Matrix
from lowering.classify.packed.matrices import Stored, is_packed, stored, with_matrix
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.index import extreme
from lowering.formula.core.nodes import Load, Signed, loads_of
from lowering.formula.core.ranges import INT32, bounds, within
from lowering.formula.core.rewrite import transform
from lowering.formula.core.terms import ZERO, Term, integer, node, variable, walk
from lowering.graph.arrays import unit_grid
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor
from lowering.graph.lazy import reshaped

FEWEST_ELEMENTS = 1 << 14
"""A smaller table is int8 under a GATHER, which more devices take than EMBEDDING_LOOKUP."""
_ROWS_APART = 32  # so many rows take whole words, whatever their length


def looked_up(lowerer: Lowerer, term: Term) -> Labelled | None:
    if isinstance(term, Load) or lowerer.is_constant(term) or not lowerer.reads_codes(term):
        return None
    row = _row(lowerer, term)
    if row is None or (rows := _row_count(lowerer, term, row)) < 2:
        return None
    axis, columns = variable(rows), lowerer.layout.in_order(term.free - row.free)
    table = _with(lowerer, term, row, axis)
    if axis not in table.free or not is_packed(lowerer, table):
        return None
    if lowerer.is_masked:
        word = row if within(bounds(row), INT32) else node(Signed, (row,), "wrap", True)
        row = extreme("min", extreme("max", word, ZERO), integer(rows - 1))
    chosen = lowerer.value(row)
    values = with_matrix(lowerer, table, (axis,), columns, _rows_of, chosen.tensor)
    if values and not within(bounds(row), (0, rows - 1)):
        name = max(loads_of(table), key=lowerer.constant_bits).cell.array.name
        lowerer.promise(f"indices into `{name}` that come from data are in range")
    return Labelled(values, (*chosen.axes, *columns)) if values else None


def _rows_of(builder: Builder, matrix: Matrix, indices: Tensor) -> Tensor | None:
    table = stored(matrix)
    if table is None or not table.is_by_row:
        return None
    indices, (rows, blocks, length) = builder.reshape(indices, (indices.size,)), table.codes.shape
    steps = table.steps
    # EMBEDDING_LOOKUP ignores zero points, and starts each row at a whole byte.
    is_looked_up = table.coding.storage == "int8" and table.codes.size >= FEWEST_ELEMENTS
    if not is_looked_up or length % 2:
        values = _gathered(builder, table, indices)
    else:
        grid, steps = (unit_grid(), steps) if table.shift.any() else table.quantized()
        each, places = grid.scales.size // rows or 1, indices
        if each > 1:
            firsts = builder.reshape(builder.op("MUL", indices, each), (indices.size, 1))
            places = builder.op("ADD", firsts, np.arange(each, dtype=np.int32))
        codes = reshaped(table.codes, (rows * each, blocks * length // each))
        values = builder.op(
            "EMBEDDING_LOOKUP",
            builder.reshape(places, (places.size,)),
            builder.constant(codes, grid, table.dtype, table.name),
        )
    for kind, operand in steps:
        chosen = builder.op("GATHER", operand, indices) if operand.ndim else operand
        values = builder.op(kind, builder.reshape(values, (indices.size, blocks, length)), chosen)
    return values


def _gathered(builder: Builder, table: Stored, indices: Tensor) -> Tensor:
    codes, palette = (table.codes, None) if table.coding.palette is None else table.palette_pairs()
    rows = builder.op("GATHER", builder.constant(codes, name=table.name), indices)
    if palette is None:
        return builder.op("CAST", rows, dtype="float32")
    return builder.op("GATHER", palette, builder.op("CAST", rows, dtype="int32"))


def _row(lowerer: Lowerer, term: Term) -> Term | None:
    """The one integer through which `term` depends on data, with any clamp that is around it."""
    fed = [load for load in loads_of(term) if not lowerer.constant_bits(load)]
    if len(fed) != 1 or fed[0].kind != "int":
        return None
    own = fed[0].free

    def is_row(part: Term) -> bool:
        is_clamp = part.op in ("min", "max") and part.free <= own and not lowerer.is_constant(part)
        return part.kind == "int" and (part in fed or is_clamp)

    found = [part for part in walk(term, into=lambda part: not is_row(part)) if is_row(part)]
    if len(found) != 1 or not own <= term.free:
        return None
    rest = _with(lowerer, term, found[0], ZERO)
    return found[0] if lowerer.is_constant(rest) and rest.free == term.free - own else None


def _with(lowerer: Lowerer, term: Term, row: Term, other: Term) -> Term:
    return lowerer.simplify(_replaced(term, row, other))


def _replaced(term: Term, row: Term, other: Term) -> Term:
    return transform(term, lambda part: other if part is row else None)


def _row_count(lowerer: Lowerer, term: Term, row: Term) -> int:
    """How many rows start inside the buffers, or 0 if that is not known.

    The caller promises that a load stays in its buffer, but only where the kernel makes it.
    """
    sure = set(walk(term, into=lambda part: part.op not in ("select", "and", "or")))
    counts: dict[bool, list[int]] = {True: [], False: []}
    for load in loads_of(term):
        if not lowerer.constant_bits(load) or lowerer.is_constant(load):
            continue
        places = [_replaced(load.args[0], row, integer(n * _ROWS_APART)) for n in range(3)]
        if any(place.is_data for place in places):  # in a table of levels
            continue
        first, second, third = (bounds(place)[0] for place in places)
        if not 0 < second - first == third - second:
            return 0
        room = (lowerer.constant_bits(load) - first) * _ROWS_APART
        counts[load in sure].append(-(-room // (second - first)))
    return min(counts[True], default=max(counts[False], default=0))
