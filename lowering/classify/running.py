"""Running maxima, minima and products, which TFLite has no operation for.

`max{k <= i} x[k]` as it stands needs a value for each pair (i, k). By doubling it needs none:
after step s, element i holds the maximum of the 2^s elements that end at i.
"""

from __future__ import annotations

from collections.abc import Callable

from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.linear import linear, minus, shifted
from lowering.formula.core.logic import in_range, without
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import opened, substitute
from lowering.formula.core.scalar import identity, select
from lowering.formula.core.terms import Term, extent, integer
from lowering.graph.ir import Tensor

ValueOf = Callable[[Term], Labelled]
_KINDS = {
    "max": "MAXIMUM",
    "min": "MINIMUM",
    "mul": "MUL",
    "or": "LOGICAL_OR",
    "and": "LOGICAL_AND",
}
_MOST_PAIRS = 64 * 64  # up to here, one reduction over all pairs is the smaller graph


def running(lowerer: Lowerer, term: Binder, value_of: ValueOf) -> Labelled | None:
    """The reduction over k <= i + c, or k >= i + c, of a body that does not mention i."""
    op, (axes, (guard, body)) = term.name, opened(term)
    for test in conjuncts(guard) if len(axes) == 1 and op in _KINDS else ():
        offset, coefficients = linear(test.args[0]) if test.op == "ge0" else (0, {})
        sign, rest = coefficients.pop(axes[0], 0), without(guard, test)
        if abs(sign) != 1 or [abs(k) for k in coefficients.values()] != [1]:
            continue
        (edge,), (axis,) = coefficients, axes
        is_long = extent(axis) * extent(edge) > _MOST_PAIRS
        if edge.op == "var" and edge not in rest.free | body.free and is_long:
            each = select(rest, body, identity(op, body.kind))
            if coefficients[edge] == sign:  # k runs against i
                each = substitute(each, {axis: minus(integer(extent(axis) - 1), axis)})
                offset, sign = offset + sign * (extent(axis) - 1), -sign
            return _scanned(lowerer, value_of, op, each, axis, edge, -sign * offset, sign > 0)
    return None


def _scanned(
    lowerer: Lowerer,
    value_of: ValueOf,
    op: str,
    each: Term,
    axis: Term,
    edge: Term,
    offset: int,
    is_reversed: bool,
) -> Labelled:
    """Output i takes the elements up to, or in reverse from, element i + offset."""
    layout, builder, count, size = lowerer.layout, lowerer.builder, extent(axis), extent(edge)
    first, end = min(offset, 0), max(count, size + offset)
    position = lowerer.stand_in(edge, end - first)
    source = shifted(position, first)
    padded = select(
        in_range(source, count), substitute(each, {axis: source}), identity(op, each.kind)
    )
    value = value_of(lowerer.simplify(padded))
    order = value.axes if position in value.axes else (*value.axes, position)
    tensor, at = layout.around(Labelled(layout.spread(value, order), order), position)

    def part(whole: Tensor, start: int, length: int) -> Tensor:
        begin = [start if n == at else 0 for n in range(whole.rank)]
        return builder.op(
            "SLICE", whole, begin, [*whole.shape[:at], length, *whole.shape[at + 1 :]]
        )

    length, gap = extent(position), 1
    while gap < length:
        ends = part(tensor, 0, length - gap), part(tensor, gap, length - gap)
        parts = [
            part(tensor, length - gap if is_reversed else 0, gap),
            builder.op(_KINDS[op], *ends),
        ]
        tensor = builder.op("CONCATENATION", *parts[:: -1 if is_reversed else 1], axis=at)
        gap *= 2
    return Labelled(
        part(tensor, offset - first, size), tuple(edge if a is position else a for a in order)
    )
