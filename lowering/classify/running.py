"""Reductions over a prefix or a suffix. A sum is a CUMSUM, but TFLite has no other scan.

`max{k <= i} x[k]` as it stands needs a value for each pair (i, k). By doubling it needs none:
after step s, element i holds the maximum of the 2^s elements that end at i.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import KINDS, Labelled
from lowering.classify.tensors.strides import fitted_range
from lowering.formula.core.linear import linear, minus, shifted
from lowering.formula.core.logic import in_range, without
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import opened, substitute
from lowering.formula.core.scalar import identity, select
from lowering.formula.core.terms import Term, extent, integer
from lowering.graph.ir import Tensor

ValueOf = Callable[[Term], Labelled]
_MOST_PAIRS = 64 * 64  # up to here, one reduction over all pairs is the smaller graph


@frozen
class _Prefix:
    """Output `edge` takes `each` at the points of `axis` up to, or from, `edge + offset`."""

    each: Term
    axis: Term
    edge: Term
    offset: int
    is_reversed: bool


def _prefix(op: str, axes: Sequence[Term], guard: Term, body: Term) -> _Prefix | None:
    """A reduction over k <= i + c, or k >= i + c, of a body that does not mention i."""
    for test in conjuncts(guard) if len(axes) == 1 else ():
        offset, coefficients = linear(test.args[0]) if test.op == "ge0" else (0, {})
        sign, rest = coefficients.pop(axes[0], 0), without(guard, test)
        if abs(sign) != 1 or [abs(k) for k in coefficients.values()] != [1]:
            continue
        (edge,), (axis,) = coefficients, axes
        runs_against = coefficients[edge] == sign
        if edge.op != "var" or edge in rest.free | body.free or runs_against and op == "add":
            continue
        each = select(rest, body, identity(op, body.kind))
        if runs_against:
            each = substitute(each, {axis: minus(integer(extent(axis) - 1), axis)})
            offset, sign = offset + sign * (extent(axis) - 1), -sign
        return _Prefix(each, axis, edge, -sign * offset, sign > 0)
    return None


def prefix_sum(lowerer: Lowerer, axes: Sequence[Term], guard: Term, body: Term) -> Labelled | None:
    if (found := _prefix("add", axes, guard, body)) is None:
        return None
    edge, offset, reverse = found.edge, found.offset, found.is_reversed
    count, size, layout = extent(found.axis), extent(edge), lowerer.layout
    exclusive = count in (size - 1, size) and offset == (count + 1 - size if reverse else -1)
    first = 0 if reverse or exclusive else min(0, -offset)
    length = size if exclusive else max(size, count - offset) if reverse else size - first
    position = edge if length == size else lowerer.stand_in(edge, length)
    source = shifted(position, (offset - 1) * reverse if exclusive else first + offset)
    term = substitute(found.each, {found.axis: source})
    if exclusive:  # the one summand that does not exist is the one that is left out
        value = lowerer.masked.reframed(lowerer.simplify(term))
    else:
        padded = select(in_range(source, count), term, identity("add", term.kind))
        value = lowerer.reframed(lowerer.simplify(padded))
    tensor, at, order = layout.around(value, position)
    tensor = lowerer.builder.op("CUMSUM", tensor, at, exclusive=exclusive, reverse=reverse)
    tensor = fitted_range(lowerer.builder, tensor, -first, size - first, at)
    return Labelled(tensor, tuple(edge if a is position else a for a in order))


def running(lowerer: Lowerer, term: Binder, value_of: ValueOf) -> Labelled | None:
    op, (axes, (guard, body)), builder = term.name, opened(term), lowerer.builder
    found = _prefix(op, axes, guard, body) if op in KINDS else None
    if found is None or extent(found.axis) * extent(found.edge) <= _MOST_PAIRS:
        return None
    count, size, offset = extent(found.axis), extent(found.edge), found.offset
    first, end = min(offset, 0), max(count, size + offset)
    position = lowerer.stand_in(found.edge, end - first)
    source = shifted(position, first)
    each = substitute(found.each, {found.axis: source})
    padded = lowerer.simplify(select(in_range(source, count), each, identity(op, each.kind)))
    tensor, at, order = lowerer.layout.around(value_of(padded), position)

    def part(whole: Tensor, start: int, length: int) -> Tensor:
        return fitted_range(builder, whole, start, start + length, at)

    length, gap = extent(position), 1
    while gap < length:
        ends = part(tensor, 0, length - gap), part(tensor, gap, length - gap)
        parts = [
            part(tensor, (length - gap) * found.is_reversed, gap),
            builder.op(KINDS[op], *ends),
        ]
        tensor = builder.op("CONCATENATION", *parts[:: -1 if found.is_reversed else 1], axis=at)
        gap *= 2
    order = tuple(found.edge if axis is position else axis for axis in order)
    return Labelled(part(tensor, offset - first, size), order)
