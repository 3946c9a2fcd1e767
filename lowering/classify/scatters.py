"""Stores and sums at places that depend on data. SCATTER_ND starts from zeros and adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lowering.classify.labelled import Axes, Labelled
from lowering.formula.arrays import Scattered
from lowering.formula.linear import (
    coefficient_of,
    combine,
    exact_quotient,
    linear,
    plus,
    row_major,
    scaled,
    volume,
)
from lowering.formula.logic import all_of, in_range, without
from lowering.formula.ranges import conjuncts
from lowering.formula.scalar import identity, select
from lowering.formula.terms import REAL_ONE, ZERO, Term, extent
from lowering.graph.ir import Tensor

if TYPE_CHECKING:
    from lowering.classify.lowerer import Lowerer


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
        rest = combine(0, ((row, 1), (inner[0], -1)))
        outer = exact_quotient(rest, extent(inner[0]))
        if outer is None or inner[0] in outer.free or array.length % volume((inner[0], *columns)):
            break
        row, columns = outer, (inner[0], *columns)
        axes.remove(inner[0])
    rows, writers, builder = array.length // volume(columns), tuple(axes), lowerer.builder
    if address.is_data:
        lowerer.promise(
            f"indices into `{array.name}` that come from data are in range and distinct"
        )
    else:
        lowerer.miss(
            "store/static-index", "SCATTER_ND", f"the index into `{array.name}` is not affine"
        )
    is_uniform = value.free.isdisjoint(writers)  # then writers may well meet
    fresh = (
        lowerer.layout.grouped(lowerer.reframed(value), ((), columns), broadcasts=True)
        if is_uniform
        else _scatter(lowerer, writers, guard, row, value, columns, rows)
    )
    old = lowerer.prepared(array.base.value)
    if not is_uniform and old.op == "const" and not old.attr:
        return fresh
    counts = _scatter(lowerer, writers, guard, row, REAL_ONE, (), rows)
    written = builder.op("GREATER", builder.reshape(counts, (rows, 1)), 0.0)
    base = builder.reshape(lowerer.array(array.base), (rows, volume(columns)))
    return builder.op(
        "SELECT_V2", written, fresh if is_uniform else builder.reshape(fresh, base.shape), base
    )
