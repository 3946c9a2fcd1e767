"""Reductions other than float sums."""

from __future__ import annotations

import functools

from lowering.classify.context import Lowerer
from lowering.classify.elementwise import integers
from lowering.classify.movement.scatters import scatter_sum
from lowering.classify.running import running
from lowering.classify.summing.pools import max_pool
from lowering.classify.summing.scans import prefix_sum
from lowering.classify.summing.sums import lower_sum
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core import bits
from lowering.formula.core.index import modulo
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import bounds, within
from lowering.formula.core.rewrite import opened, reduction
from lowering.formula.core.scalar import apply, identity, select
from lowering.formula.core.terms import TRUE, Term, variable

_PER_BIT = {"bit_or": "max", "bit_and": "min", "bit_xor": "add"}


def lower_reduction(lowerer: Lowerer, term: Binder) -> Labelled:
    op = term.name
    if term.kind == "float" and op in ("add", "mean"):
        return lower_sum(lowerer, term)
    axes, (guard, body) = opened(term)
    if op in _PER_BIT:
        return lowerer.value(_bit_by_bit(op, axes, select(guard, body, identity(op, "int"))))
    if term.kind == "int" and op == "add":
        if found := prefix_sum(lowerer, axes, guard, body) or scatter_sum(
            lowerer, axes, guard, body
        ):
            return found
        if integers.is_dot_product(term) and within(bounds(term), integers.EXACT_IN_FLOAT):
            return lowerer.layout.cast(integers.dot_product(lowerer, term), "int32")
        if integers.is_dot_product(term) and (
            found := integers.dot_product_by_bytes(lowerer, term)
        ):
            return found
    is_compared = term.kind == "int" and op != "mul"
    value_of = functools.partial(integers.wide, lowerer) if is_compared else lowerer.reframed
    if found := running(lowerer, term, value_of):
        return lowerer.layout.cast(found, "int32") if is_compared else found
    if term.kind == "float" and op == "max" and (found := max_pool(lowerer, axes, guard, body)):
        return found
    if (
        term.kind == "float"
        and op == "min"
        and (found := max_pool(lowerer, axes, guard, apply("neg", body)))
    ):
        return lowerer.layout.apply("NEG", found)
    masked = select(guard, body, identity(op, term.kind))
    if term.kind == "int" and op in ("min", "max"):
        (value,), shift = integers.ordered(lowerer, (masked,))
        return integers.restored(lowerer, lowerer.layout.reduce(op, value, axes), shift)
    return lowerer.layout.reduce(op, lowerer.reframed(masked), axes)


def _bit_by_bit(op: str, axes: list[Term], body: Term) -> Term:
    bit = variable(32)
    combined = reduction(_PER_BIT[op], axes, TRUE, bits.field(body, bit, 1))
    return reduction("add", (bit,), TRUE, bits.shift_left(modulo(combined, 2), bit))
