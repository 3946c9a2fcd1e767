"""Float terms seen as sums and as products.

`factors` and `addends` flatten a term as the real numbers allow, which is good for matching it.
A term that is built again from their results may round worse than the kernel did, so
`with_factors` and `without_addends` edit it in place, and keep its grouping.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable
from typing import TypeGuard

import numpy as np

from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import REAL_ONE, REAL_ZERO, Const, Term, located, node, real

SENTINEL = float(np.float32(1e30))
LOWEST = node(Const, "float", float(np.finfo(np.float32).min))
_MOST_MOVED = 2.0**24
_MOST_FACTORS = 64
IsWhole = Callable[[Term], bool]


def is_sentinel(term: Term, op: str = "max") -> TypeGuard[Const]:
    """A constant so far out that it stands for an infinity."""
    if not isinstance(term, Const) or term.kind != "float":
        return False
    return term.value <= -SENTINEL if op == "max" else term.value >= SENTINEL


def is_moderate(scale: float) -> bool:
    """May this factor move within a product? A larger one may be what keeps a value in range."""
    return 1 / _MOST_MOVED <= abs(scale) <= _MOST_MOVED


def factors(term: Term, is_whole: IsWhole | None = None) -> tuple[float, list[Term], list[Term]]:
    """(coefficient, numerators, denominators) of `term` as one flat product.

    Constants that are not moderate, alone or together, stay among the factors. An operand for
    which `is_whole` holds is not taken apart.
    """
    sign, scale, is_movable = 1.0, 1.0, True
    found: dict[int, list[Term]] = {1: [], -1: []}
    stack = [(term, 1)]
    while stack:
        part, power = stack.pop()
        if is_whole and part is not term and is_whole(part):
            found[power].append(part)
        elif part.op == "neg":
            sign = -sign
            stack.append((part.args[0], power))
        elif part.op in ("mul", "divide"):
            if len(stack) + len(found[1]) + len(found[-1]) > _MOST_FACTORS:
                return 1.0, [term], []
            second_power = power if part.op == "mul" else -power
            stack += [(part.args[1], second_power), (part.args[0], power)]
        else:
            found[power].append(part)
            if isinstance(part, Const) and (is_movable := is_movable and is_moderate(part.value)):
                scale *= part.value**power
    if not is_movable or not is_moderate(scale):
        return sign, found[1], found[-1]
    above, below = (
        [part for part in found[power] if not isinstance(part, Const)] for power in (1, -1)
    )
    return sign * scale, above, below


def with_factors(
    term: Term, change: Callable[[Term], Term] = lambda x: x, is_whole: IsWhole | None = None
) -> Term:
    """`term` less its coefficient, grouped as it was, with `change` applied to each factor."""
    _, above, below = factors(term, is_whole)
    leaves = {*above, *below}

    def rebuilt(part: Term) -> Term:
        if part in leaves:
            return change(part)
        if part.op == "const":
            return REAL_ONE
        if part.op == "neg":
            return rebuilt(part.args[0])
        left, right = map(rebuilt, part.args)
        if part.op == "mul" and right.op == "divide" and right.args[0] is REAL_ONE:
            is_new = right is not part.args[1]  # not a reciprocal that the kernel wrote
            if is_new:
                return located(apply("divide", left, right.args[1]), part.span)
        return located(apply(part.op, left, right), part.span)

    return rebuilt(term)


def product(coefficient: float, above: Iterable[Term], below: Iterable[Term] = ()) -> Term:
    total = functools.reduce(lambda left, right: _joined("mul", left, right), above, REAL_ONE)
    for divisor in below:
        total = _joined("divide", total, divisor)
    if coefficient == -1:
        return located(apply("neg", total), total.span)
    return _joined("mul", total, real(coefficient))


def _joined(op: str, left: Term, right: Term) -> Term:
    return located(apply(op, left, right), left.span or right.span)


def addends(term: Term) -> tuple[float, dict[Term, float]]:
    """(constant, weight of each other term) of `term` as one flat sum. Opposite terms cancel."""
    return _addends(term, {})


def _scaled_part(term: Term) -> tuple[float, Term]:
    coefficient, above, below = factors(term)
    if len(above) == 1 and not below:
        return coefficient, above[0]
    return coefficient, with_factors(term) if coefficient != 1 else term


def _addends(
    term: Term, done: dict[Term, tuple[float, dict[Term, float]]]
) -> tuple[float, dict[Term, float]]:
    if term in done:
        return done[term]
    if isinstance(term, Const):
        return term.value, {}
    coefficient, inner = _scaled_part(term)
    if inner.op != "add":
        return 0.0, {inner: coefficient}
    offset, weights = 0.0, dict[Term, float]()
    for part in inner.args:
        part_offset, part_weights = _addends(part, done)
        offset += coefficient * part_offset
        for atom, weight in part_weights.items():
            weights[atom] = weights.get(atom, 0.0) + coefficient * weight
    done[term] = offset, {atom: weight for atom, weight in weights.items() if weight}
    return done[term]


def with_addends(term: Term, change: Callable[[Term], Term]) -> Term:
    """`term`, grouped as it was, with `change` applied to each term that `addends` gives."""

    @functools.cache
    def rebuilt(part: Term) -> Term:
        if part.op == "const":
            return part
        coefficient, inner = _scaled_part(part)
        new = apply("add", *map(rebuilt, inner.args)) if inner.op == "add" else change(inner)
        return part if new is inner else located(product(coefficient, (new,)), part.span)

    return rebuilt(term)


def without_addends(term: Term, dropped: Container[Term]) -> Term:
    return with_addends(term, lambda part: REAL_ZERO if part in dropped else part)
