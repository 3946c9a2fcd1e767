"""A row of a packed table, chosen by data, is looked up while it is still packed.

    y[j] = (table.u4[64 * token[0] + j] - 8) * scales[2 * token[0] + j // 32]

With an axis in place of `token[0]` this is a constant matrix, which is stored just as a product
would store it, so a tied embedding shares its bytes. Only the chosen rows are then widened.
"""

from __future__ import annotations

import bisect
import functools

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.movement.views import clamped_index
from lowering.classify.packed.decoding import Matrix
from lowering.classify.packed.matrices import Stored, is_packed, stored, with_matrix
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.linear import combine, linear, scaled, shifted, volume
from lowering.formula.core.logic import less
from lowering.formula.core.nodes import Field, Lin, Load, loads_of
from lowering.formula.core.ranges import bounds, within
from lowering.formula.core.rewrite import transform
from lowering.formula.core.terms import FALSE, ZERO, Integer, Term, integer, variable, walk
from lowering.graph.arrays import unit_grid
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor
from lowering.graph.lazy import reshaped

FEWEST_ELEMENTS = 1 << 14
"""A smaller table is int8 under a GATHER, which more devices take than EMBEDDING_LOOKUP."""
_MOST_RESERVED_IDS = 16  # as in `table[id - 2]`


def looked_up(lowerer: Lowerer, term: Term) -> Labelled | None:
    if isinstance(term, Load) or lowerer.is_constant(term) or not lowerer.reads_codes(term):
        return None
    has_scales = sum(bool(lowerer.constant_bits(x)) for x in loads_of(term)) > 1
    if has_scales and term.op == "mul" and any(x.op == "const" for x in term.args):
        return None  # a factor on the rows stays out of the scales, which a product may share
    row = _row(lowerer, term)
    if row is None or (numbers := _rows(lowerer, term, row)) is None:
        return None
    if (defaults := _defaults(lowerer, term, row, numbers)) is None:
        return None
    rows = len(numbers)
    axis, columns = variable(rows), lowerer.layout.in_order(term.free - row.free)
    table, row = _with(lowerer, term, row, shifted(axis, numbers[0])), shifted(row, -numbers[0])
    if axis not in table.free or not is_packed(lowerer, table):
        return None
    if lowerer.is_masked or defaults:
        row = clamped_index(row, rows - 1)
    chosen = lowerer.value(row)
    values = with_matrix(lowerer, table, (axis,), columns, _rows_of, chosen.tensor)
    if values and not within(bounds(row), (0, rows - 1)):
        name = max(loads_of(table), key=lowerer.constant_bits).cell.array.name
        lowerer.promise(f"indices into `{name}` that come from data are in range")
    if not values:
        return None
    found = Labelled(values, (*chosen.axes, *columns))
    for case in defaults:
        found = lowerer.layout.apply("SELECT_V2", *map(lowerer.masked.value, case), found)
    return found


def _defaults(
    lowerer: Lowerer, term: Term, row: Term, numbers: range
) -> list[tuple[Term, Term]] | None:
    """(test, value) for the ids on either side of `numbers` that a guard keeps from the table.

    Nothing is promised of those. None means that the guard lets only some of a side through.
    """
    found, facts = [], lowerer.simplify.no_facts
    for side in (less(row, integer(numbers[0])), less(integer(numbers[-1]), row)):
        if side is FALSE or _surely_reads(term, row):
            continue
        value = lowerer.simplify(term, facts.given(side))
        if row not in walk(value):
            found.append((side, value))
        elif not _surely_reads(value, row):
            return None
    return found


def _surely_reads(term: Term, row: Term) -> bool:
    """Does some element of `term` load at an address that has `row` in it, whatever `row` is?"""

    @functools.cache
    def reads(part: Term) -> bool:
        if isinstance(part, Load):
            return part is not row and row in walk(part)
        if part.op == "select":
            test, *branches = part.args
            return reads(test) or (all if row in walk(test) else any)(map(reads, branches))
        return part.is_data and part.op not in ("and", "or") and any(map(reads, part.args))

    return reads(term)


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
    """The one integer through which `term` depends on data, with any clamp or mask on it."""

    def is_fed(part: Term) -> bool:
        return isinstance(part, Load) and not lowerer.constant_bits(part)

    # Its own address may come from data too, as in `tokens[position]`.
    fed = list(filter(is_fed, walk(term, into=lambda part: not is_fed(part))))
    if len(fed) != 1 or fed[0].kind != "int":
        return None
    own = fed[0].free

    def outermost(*ops: str) -> list[Term]:
        def is_row(part: Term) -> bool:
            is_own = part.kind == "int" and part.free <= own and not lowerer.is_constant(part)
            return part in fed or is_own and part.op in ops and not lowerer.reads_codes(part)

        return list(filter(is_row, walk(term, into=lambda part: not is_row(part))))

    found = outermost("min", "max", "field")
    found = found if len(found) == 1 else outermost("min", "max")
    if len(found) != 1 or not own <= term.free:
        return None
    rest = _with(lowerer, term, found[0], ZERO)
    return found[0] if lowerer.is_constant(rest) and rest.free == term.free - own else None


def _with(lowerer: Lowerer, term: Term, row: Term, other: Term) -> Term:
    return lowerer.simplify(transform(term, {row: other}.get))


def _rows(lowerer: Lowerer, term: Term, row: Term) -> range | None:
    """Every value that `row` may have: the caller promises that loads stay in their buffers."""
    sure = set(walk(term, into=lambda part: part.op not in ("select", "and", "or")))
    moving = [x for x in loads_of(term) if lowerer.constant_bits(x) and row in walk(x)]
    addresses = {load: _without_remainders(load.args[0]) for load in moving}
    floors = {load: _rising_floor(addresses[load], row) for load in moving}

    def is_inside(number: int) -> bool:
        def may_fit(load: Load) -> bool:
            start = bounds(transform(floors[load], {row: integer(number)}.get))[0]
            is_before = start < 0 and number < 0 and floors[load] is addresses[load]
            return start < lowerer.constant_bits(load) and not is_before

        return all(may_fit(load) for load in moving if load in sure) and any(map(may_fit, moving))

    def count(direction: int, most: int) -> int:
        """Of the rows from `first` on. Near ones are tried first: far off, addresses wrap."""
        end = 1
        while end < most and is_inside(first + direction * end):
            end *= 2
        rows = range(first, first + direction * min(end, most), direction)
        return bisect.bisect(rows, False, end // 2, key=lambda number: not is_inside(number))

    low, high = bounds(row)
    most = sum({x.cell.array: lowerer.constant_bits(x) for x in moving}.values())
    most = 2 * most // volume(term.free - row.free)  # more would only be the same rows again
    first = next(filter(is_inside, range(_MOST_RESERVED_IDS)), -1)
    if first < 0:
        return None
    before, after = count(-1, min(first + 1 - low, most)), count(1, min(high + 1 - first, most))
    rows = range(first + 1 - max(before, 1), first + after)
    return rows if 1 < len(rows) < most else None


def _without_remainders(address: Term) -> Term:
    """In `x - 4 * (x // 4)` the wrap of x makes no difference, and hides that its row cancels."""
    coefficients = linear(address)[1]
    divided = (atom.args[0] for atom, k in coefficients.items() if atom.op == "div" and k < 0)
    wraps = {x: x.args[0] for x in divided if x.op == "wrap" and x in coefficients}
    return transform(address, wraps.get)


def _rising_floor(address: Term, row: Term) -> Term:
    """`address`, with each part that may fall as `row` rises at its least."""
    offset, coefficients = linear(address)
    parts = (
        (atom if _rises(scaled(atom, k), row) else integer(bounds(atom)[k < 0]), k)
        for atom, k in coefficients.items()
    )
    return combine(offset, parts)


def _rises(index: Term, row: Term) -> bool:
    """Or stays the same."""
    if index is row or row not in walk(index):
        return True
    if isinstance(index, Lin):
        parts = linear(index)[1].items()
        return all(_rises(atom, row) if k > 0 else row not in walk(atom) for atom, k in parts)
    match index:
        case Field(args=(word, Integer(value=shift))):  # `word >> shift` keeps all the high bits
            return shift + index.width == 32 and _rises(word, row)
    return index.op in ("div", "wrap") and _rises(index.args[0], row)
