"""A row of a packed table, chosen by data, is looked up while it is still packed.

    y[j] = (table.u4[64 * token[0] + j] - 8) * scales[2 * token[0] + j // 32]

With an axis in place of `token[0]` this is a constant matrix, which is stored just as a product
would store it, so a tied embedding shares its bytes. EMBEDDING_LOOKUP then widens only that row.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.summing.packed import StoredMatrix, packed_form, with_stored_matrix
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.index import extreme
from lowering.formula.core.linear import linear, volume
from lowering.formula.core.nodes import Load, Signed, loads_of
from lowering.formula.core.ranges import INT32, bounds, within
from lowering.formula.core.rewrite import transform
from lowering.formula.core.terms import ZERO, Term, integer, node, variable, walk
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor

FEWEST_ELEMENTS = 1 << 16
"""A smaller table is left to GATHER, which more devices take."""


def looked_up(lowerer: Lowerer, term: Term) -> Labelled | None:
    if lowerer.is_constant(term) or not (form := packed_form(term)):
        return None
    if not isinstance(form.codes, Load) or not lowerer.constant_bits(form.codes):
        return None
    row = _row(lowerer, term)
    if row is None or (rows := _row_count(lowerer, term, row)) < 2:
        return None
    axis, columns = variable(rows), lowerer.layout.in_order(term.free - row.free)
    if rows * volume(columns) < FEWEST_ELEMENTS:
        return None
    table = _with(lowerer, term, row, axis)
    if axis not in table.free:
        return None
    if lowerer.is_masked:
        word = row if within(bounds(row), INT32) else node(Signed, (row,), "wrap", True)
        row = extreme("min", extreme("max", word, ZERO), integer(rows - 1))
    chosen = lowerer.value(row)
    look_up = partial(_rows_of, rows)
    values = with_stored_matrix(lowerer, table, (axis,), columns, look_up, chosen.tensor)
    if values and not within(bounds(row), (0, rows - 1)):
        name = lowerer.name_of(form.codes)
        lowerer.promise(f"indices into `{name}` that come from data are in range")
    return Labelled(values, (*chosen.axes, *columns)) if values else None


def _rows_of(rows: int, builder: Builder, stored: StoredMatrix, indices: Tensor) -> Tensor | None:
    (runs, length), grid = stored.codes.shape, stored.codes.quantization
    # The interpreter ignores zero points here, and starts each row at a whole byte.
    if not grid or grid.zero_points.any() or (stored.codes.dtype == "int4" and length % 2):
        return None
    if (each := runs // rows) > 1:
        firsts = builder.reshape(builder.op("MUL", indices, each), (indices.size, 1))
        indices = builder.op("ADD", firsts, np.arange(each, dtype=np.int32))
    indices = builder.reshape(indices, (indices.size,))
    values = builder.op("EMBEDDING_LOOKUP", indices, stored.codes)
    for kind, operand in stored.corrections:
        values = builder.op(kind, values, builder.op("GATHER", operand, indices))
    return values


def _row(lowerer: Lowerer, term: Term) -> Term | None:
    """The one integer through which `term` depends on data, with any clamp that is around it."""
    fed = [load for load in loads_of(term) if not lowerer.constant_bits(load)]
    own = frozenset[Term]().union(*(load.free for load in fed))

    def is_row(part: Term) -> bool:
        is_clamp = part.op in ("min", "max") and part.free <= own and not lowerer.is_constant(part)
        return part.kind == "int" and (part in fed or is_clamp)

    found = [part for part in walk(term, into=lambda part: not is_row(part)) if is_row(part)]
    if len(found) != 1:
        return None
    rest = _with(lowerer, term, found[0], ZERO)
    return found[0] if lowerer.is_constant(rest) and rest.free == term.free - own else None


def _with(lowerer: Lowerer, term: Term, row: Term, other: Term) -> Term:
    return lowerer.simplify(transform(term, lambda part: other if part is row else None))


def _row_count(lowerer: Lowerer, term: Term, row: Term) -> int:
    """How many rows the buffers hold, if they hold whole ones and start with the first; or 0."""
    counts = set()
    for load in loads_of(_with(lowerer, term, row, pair := variable(2))):
        if pair in load.free:
            pitch = linear(load.args[0])[1].get(pair, 0)
            low, high = bounds(load.args[0])
            if not 0 <= low <= high - pitch < pitch:
                return 0
            count, spare = divmod(lowerer.constant_bits(load), pitch)
            counts.add(count if spare <= low else 0)
    return min(counts, default=0)
