"""Floats that are stored as bytes, as the channels of a packed pixel are."""

from __future__ import annotations

import math

from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import Const, Term, located, real
from lowering.formula.floats.algebra import factors, product
from lowering.formula.floats.float_ranges import interval_of

_SLACK = 0.01  # far above the rounding of a sum of bytes, in any order


def before_truncation(value: Term) -> Term | None:
    """The float that one cast makes `value` of, if that is surely an unsigned byte."""
    if value.op != "to_int":
        return None
    level = value.args[0].args[0] if value.args[0].op == "floor" else value.args[0]
    low, high = interval_of(level)
    return _scaled_once(_unclamped(level)) if low >= 0 and high < 256 else None


def _unclamped(term: Term) -> Term:
    """A mean of bytes is a byte."""
    if term.op not in ("min", "max") or not isinstance(limit := term.args[1], Const):
        return term
    inner = _unclamped(term.args[0])
    low, high = interval_of(inner)
    is_idle = high + _SLACK <= limit.value if term.op == "min" else low - _SLACK >= limit.value
    return inner if is_idle else located(apply(term.op, inner, limit), term.span)


def _scaled_once(term: Term) -> Term:
    """0.5 + 255 * (sum * (1 / 255) / 9), with one factor.

    The kernel rounds each term of that sum, and the model does not. So ties fall either way.
    """
    if term.op != "add" or term.args[0] is not real(0.5):
        return term
    scale, above, below = factors(innermost := term.args[1])
    if below or len(above) != 1 or not is_reduction(above[0], "add") or innermost is above[0]:
        return term
    while above[0] not in innermost.args:
        innermost = next(arg for arg in innermost.args if arg.is_data or arg.args)
    numbers = (arg.value for arg in innermost.args if isinstance(arg, Const))
    if not any(math.isclose(number, 1 / 255, rel_tol=1e-6) for number in numbers):
        return term
    return located(apply("add", term.args[0], product(scale, above)), term.span)
