"""Stores and sums at places that depend on data. SCATTER_ND starts from zeros and adds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import Axes, Labelled
from lowering.formula.core import bits
from lowering.formula.core.arrays import Scattered
from lowering.formula.core.index import as_int32
from lowering.formula.core.linear import (
    coefficient_of,
    combine,
    exact_quotient,
    linear,
    plus,
    row_major,
    scaled,
    shifted,
    volume,
    without_atom,
)
from lowering.formula.core.logic import all_of, in_range, without
from lowering.formula.core.ranges import INT32, bounds, conjuncts
from lowering.formula.core.rewrite import transform
from lowering.formula.core.scalar import identity, select
from lowering.formula.core.terms import REAL_ONE, ZERO, Const, Term, extent, integer, variable
from lowering.graph.ir import Tensor


def _scatter(
    lowerer: Lowerer, writers: Axes, guard: Term, row: Term, value: Term, columns: Axes, rows: int
) -> Tensor:
    """A write whose guard fails adds zeros to row 0."""
    layout = lowerer.layout
    indices = layout.grouped(lowerer.reframed(select(guard, row, ZERO)), (writers, ()))
    groups = (writers, columns) if columns else (writers,)
    updates = lowerer.constant(
        lowerer.reframed(select(guard, value, identity("add", value.kind))), groups
    )
    return lowerer.builder.op(
        "SCATTER_ND", indices, updates, [rows, *([volume(columns)] if columns else [])]
    )


def scatter_sum(lowerer: Lowerer, axes: Sequence[Term], guard: Term, body: Term) -> Labelled | None:
    """The sum over those k whose index, read from data, is the output's: a histogram."""
    in_order = lowerer.layout.in_order
    for test in (test for test in conjuncts(guard) if test.op == "eq0"):
        rest = without(guard, test)
        for target, k in linear(test.args[0])[1].items():
            index = combine(0, ((target, 1), (test.args[0], -k)))
            if (
                target.op != "var"
                or target in axes
                or abs(k) != 1
                or target in index.free | rest.free | body.free
            ):
                continue
            if index.free.isdisjoint(axes):
                continue
            batch = in_order((index.free | rest.free).difference(axes))
            columns = in_order(body.free.difference(axes, batch))
            holds = all_of(rest, in_range(index, extent(target)))
            row = plus(scaled(row_major(batch), extent(target)), index)
            tensor = _scatter(
                lowerer, (*batch, *axes), holds, row, body, columns, volume((*batch, target))
            )
            return Labelled(tensor, (*batch, target, *columns))
    return None


def scattered(lowerer: Lowerer, array: Scattered) -> Tensor:
    guard, address, value = (
        lowerer.prepared(term) for term in (array.guard, array.address, array.value)
    )
    columns: Axes = ()
    row, axes = address, list(array.axes)
    while inner := [a for a in axes if coefficient_of(row, a) == 1 and a not in guard.free]:
        rest = without_atom(row, inner[0])
        outer = exact_quotient(rest, extent(inner[0]))
        if outer is None or inner[0] in outer.free or array.length % volume((inner[0], *columns)):
            break
        row, columns = outer, (inner[0], *columns)
        axes.remove(inner[0])
    rows, writers, builder = array.length // volume(columns), tuple(axes), lowerer.builder
    if address.is_data:
        lowerer.promise(f"indices into `{array.name}` that come from data are in range")
    else:
        lowerer.miss(
            "store/static-index", "SCATTER_ND", f"the index into `{array.name}` is not affine"
        )
    counts = builder.reshape(_scatter(lowerer, writers, guard, row, REAL_ONE, (), rows), (rows, 1))
    if own := _value_of_each_row(lowerer, value, row, writers, rows):
        groups = ((own[0],) if own[0].op == "var" else (), columns)
        fresh = lowerer.layout.grouped(lowerer.reframed(own[1]), groups, broadcasts=True)
    else:
        sums = functools.partial(_scatter, lowerer, writers, guard, row, columns=columns, rows=rows)
        fresh = _averaged(lowerer, sums, value, counts, volume(writers))
        old = lowerer.prepared(array.base.value)
        if isinstance(old, Const) and not old.value:
            return fresh
    base = builder.reshape(lowerer.array(array.base), (rows, volume(columns)))
    return builder.op("SELECT_V2", builder.op("GREATER", counts, 0.0), fresh, base)


def _value_of_each_row(
    lowerer: Lowerer, value: Term, row: Term, writers: Axes, rows: int
) -> tuple[Term, Term] | None:
    """(r, what any writer stores to row r), if that depends on nothing but the row."""
    if value.free.isdisjoint(writers):
        return ZERO, value
    offset, coefficients = linear(row)
    picks = [atom for atom, k in coefficients.items() if atom.is_data and k == 1]
    if len(picks) != 1 or len(coefficients) > 1:
        return None
    each = variable(rows)
    own = transform(value, {picks[0]: shifted(each, -offset)}.get)
    return (each, lowerer.simplify(own)) if own.free.isdisjoint(writers) else None


def _averaged(
    lowerer: Lowerer, sums: Callable[[Term], Tensor], value: Term, counts: Tensor, writers: int
) -> Tensor:
    """Writers that meet store one value, or they would race. It is their sum over their count."""
    op = lowerer.builder.op
    divisor = op("MAXIMUM", counts, 1.0)

    def mean(part: Term) -> Tensor:
        total = sums(part)
        total = lowerer.builder.reshape(total, (counts.size, total.size // counts.size))
        return op(
            "DIV", total, op("CAST", divisor, dtype="int32") if part.kind == "int" else divisor
        )

    if value.kind == "float" or max(map(abs, bounds(value))) * writers <= INT32[1]:
        return mean(value)
    # Fields that are narrow enough for their sums not to overflow.
    width = max(31 - writers.bit_length(), 1)
    fields = (
        op("MUL", mean(bits.field(value, integer(at), min(width, 32 - at))), as_int32(1 << at))
        for at in range(0, 32, width)
    )
    return functools.reduce(functools.partial(op, "ADD"), fields)
