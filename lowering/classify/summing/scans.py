"""Sums over a prefix or a suffix."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import Labelled
from lowering.classify.tensors.strides import fitted_range
from lowering.formula.core.linear import linear, shifted
from lowering.formula.core.logic import all_of, in_range, without
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import identity, select
from lowering.formula.core.terms import Term, extent


def prefix_sum(lowerer: Lowerer, axes: Sequence[Term], guard: Term, body: Term) -> Labelled | None:
    """The sum over k <= i + c, or k >= i + c, of a body that does not mention i."""
    for test in conjuncts(guard) if len(axes) == 1 else ():
        offset, coefficients = linear(test.args[0]) if test.op == "ge0" else (0, {})
        sign, rest = coefficients.pop(axes[0], 0), without(guard, test)
        if abs(sign) == 1 and list(coefficients.values()) == [-sign]:
            (edge,) = coefficients
            if edge.op == "var" and edge not in rest.free | body.free:
                summand = select(rest, body, identity("add", body.kind))
                return _cumulative(lowerer, summand, axes[0], edge, -sign * offset, sign > 0)
    return None


def _cumulative(
    lowerer: Lowerer, summand: Term, axis: Term, edge: Term, offset: int, reverse: bool
) -> Labelled:
    """Output i sums up to, or in reverse from, summand i + offset."""
    count, size = extent(axis), extent(edge)
    exclusive = count in (size - 1, size) and offset == (count + 1 - size if reverse else -1)
    first = 0 if reverse or exclusive else min(0, -offset)
    length = size if exclusive else max(size, count - offset) if reverse else size - first
    position = edge if length == size else lowerer.stand_in(edge, length)
    source = shifted(position, (offset - 1) * reverse if exclusive else first + offset)
    term = substitute(summand, {axis: source})
    if exclusive:  # the one summand that does not exist is the one that is left out
        value = lowerer.masked.reframed(lowerer.simplify(term))
    else:
        value = lowerer.reframed(
            lowerer.simplify(
                select(all_of(in_range(source, count)), term, identity("add", term.kind))
            )
        )
    layout = lowerer.layout
    order = value.axes if position in value.axes else (*value.axes, position)
    if length != size:
        order = (*(a for a in order if a is not position), position)
    tensor, dimension = layout.around(Labelled(layout.spread(value, order), order), position)
    tensor = lowerer.builder.op("CUMSUM", tensor, dimension, exclusive=exclusive, reverse=reverse)
    if length != size:
        tensor = fitted_range(lowerer.builder, tensor, -first, size - first)
    return Labelled(tensor, tuple(edge if a is position else a for a in order))
