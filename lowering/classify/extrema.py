"""The places of extremes: ARG_MAX and ARG_MIN, with any rule for ties, and TOPK_V2."""

from __future__ import annotations

from lowering.classify.context import Lowerer
from lowering.classify.elementwise import integers
from lowering.classify.movement.views import view
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.linear import minus, plus, row_major, scaled
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import bounds
from lowering.formula.core.rewrite import opened
from lowering.formula.core.scalar import identity, select
from lowering.formula.core.terms import TRUE, ZERO, Integer, Term, extent, integer
from lowering.formula.floats.float_ranges import may_be_mask
from lowering.formula.indices.counting import interval


def lower_argmax(lowerer: Lowerer, term: Binder) -> Labelled:
    if term.name == "sorted":
        return lower_sorted(lowerer, term)
    (axis,), (guard, body, *rank) = opened(term)
    layout, is_least = lowerer.layout, body.op == "neg"
    op, body = ("min", body.args[0]) if is_least else ("max", body)
    span = interval(axis, guard)
    is_prefix = term.name == "first" and span is not None and span.first is ZERO
    if body.kind == "int":
        (value,), _ = integers.ordered(lowerer, (select(guard, body, integer(bounds(body)[0])),))
    else:
        value = lowerer.reframed(select(guard, body, identity(op, "float")))
    # A point that takes no part may tie with one that does, and must then lose.
    may_tie = guard is not TRUE and not is_prefix and (body.kind == "int" or may_be_mask(body))
    if rank or may_tie:
        order = rank[0] if rank else axis if term.name == "first" else scaled(axis, -1)
        extreme = layout.reduce(op, value, (axis,))
        wins = layout.apply("LESS_EQUAL" if is_least else "GREATER_EQUAL", value, extreme)
        priority = select(guard, minus(integer(extent(axis)), order), ZERO)
        scores = layout.apply("SELECT_V2", wins, lowerer.reframed(priority), lowerer.value(ZERO))
        return _position(lowerer, "ARG_MAX", scores, axis)
    return _position(lowerer, f"ARG_{op.upper()}", value, axis, is_last=term.name == "last")


def _position(
    lowerer: Lowerer, kind: str, value: Labelled, axis: Term, is_last: bool = False
) -> Labelled:
    layout, builder = lowerer.layout, lowerer.builder
    tensor, dimension, order = layout.around(value, axis)
    if is_last:
        tensor = builder.op("REVERSE_V2", tensor, [dimension])
    rows = tuple(other for other in order if other is not axis)
    found = Labelled(builder.op(kind, tensor, dimension, dtype="int32"), rows)
    return (
        layout.apply("SUB", layout.scalar(extent(axis) - 1, "int32"), found) if is_last else found
    )


def lower_sorted(lowerer: Lowerer, term: Binder) -> Labelled:
    (axis,), (guard, body, place, count) = opened(term)
    assert isinstance(count, Integer)
    value = lowerer.reframed(select(guard, body, identity("max", "float")))
    rows = tuple(other for other in value.axes if other is not axis)
    tensor = lowerer.layout.grouped(value, [rows, (axis,)])
    found = lowerer.builder.ops("TOPK_V2", tensor, count.value)[term.kind == "int"]
    index = plus(scaled(row_major(rows), count.value), place)
    flat = lowerer.builder.reshape(found, (found.size,))
    return view(lowerer.masked, flat, index, lowerer.name_of(body))
