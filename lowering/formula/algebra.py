"""Float terms seen as sums and as products, over the real numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from lowering.formula.scalar import apply
from lowering.formula.terms import REAL_ONE, REAL_ZERO, Term, located, real, walk

SENTINEL = float(np.float32(1e30))
LOWEST = real(float(np.finfo(np.float32).min))
_BOUNDED = ("load", "const", "to_float", "table")
_FINITE_OPS = (
    "add", "mul", "neg", "abs", "min", "max", "floor", "round", "sign", "tanh", "sin", "cos",
    "select", "reduce", "softmax",
)  # fmt: skip


def is_sentinel(term: Term, op: str = "max") -> bool:
    """A seed so far out that it stands for an infinity."""
    if term.op != "const" or term.kind != "float":
        return False
    return term.attr <= -SENTINEL if op == "max" else term.attr >= SENTINEL


def factors(
    term: Term, is_whole: Callable[[Term], bool] | None = None
) -> tuple[float, list[Term], list[Term]]:
    """(coefficient, numerators, denominators) of `term` as one flat product.

    An operand for which `is_whole` holds is not taken apart.
    """
    coefficient = 1.0
    found: dict[int, list[Term]] = {1: [], -1: []}
    stack = [(term, 1)]
    while stack:
        part, power = stack.pop()
        if part.op == "const" and part.attr and math.isfinite(part.attr):
            coefficient *= part.attr**power
        elif is_whole and part is not term and is_whole(part):
            found[power].append(part)
        elif part.op == "neg":
            coefficient = -coefficient
            stack.append((part.args[0], power))
        elif part.op in ("mul", "divide") and len(stack) + len(found[1]) < 64:
            second_power = power if part.op == "mul" else -power
            stack += [(part.args[1], second_power), (part.args[0], power)]
        else:
            found[power].append(part)
    return coefficient, found[1], found[-1]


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


def _addends(
    term: Term, done: dict[Term, tuple[float, dict[Term, float]]]
) -> tuple[float, dict[Term, float]]:
    if term in done:
        return done[term]
    parts: list[tuple[Term, float]] = []
    if term.op == "const":
        return term.attr, {}
    if term.op == "add":
        parts = [(arg, 1.0) for arg in term.args]
    else:
        coefficient, above, below = factors(term)
        if below or len(above) != 1 or above[0].op != "add":
            return 0.0, {product(1, above, below) if coefficient != 1 else term: coefficient}
        parts = [(above[0], coefficient)]
    offset, weights = 0.0, dict[Term, float]()
    for part, scale in parts:
        part_offset, part_weights = _addends(part, done)
        offset += scale * part_offset
        for atom, weight in part_weights.items():
            weights[atom] = weights.get(atom, 0.0) + scale * weight
    done[term] = offset, {atom: weight for atom, weight in weights.items() if weight}
    return done[term]


def total(offset: float, weights: dict[Term, float]) -> Term:
    result = REAL_ZERO
    for atom, weight in weights.items():
        result = _joined("add", result, product(weight, (atom,)))
    return _joined("add", result, real(offset))


def is_finite(term: Term) -> bool:
    """Is the term finite at every index, also where the kernel would not have computed it?"""

    def leads_on(part: Term) -> bool:
        return part.kind == "float" and part.op not in _BOUNDED

    for part in walk(term, into=leads_on):
        is_scaling = part.op == "divide" and part.args[1].op == "const" and part.args[1].attr != 0
        if leads_on(part) and part.op not in _FINITE_OPS and not is_scaling:
            return False
    return True
