"""WGSL's operators and conversions on terms. Arithmetic in f16 is done in f32."""

from __future__ import annotations

import functools

from grammar.types import BOOL, F16, I32, Matrix, Scalar, Type, Vector, scalar_type
from lowering.formula.core import bits
from lowering.formula.core.index import in_ring, multiply, wrap
from lowering.formula.core.linear import combine, minus, plus, scaled
from lowering.formula.core.logic import all_of, any_of, choose, equal, is_zero, less, negate
from lowering.formula.core.ranges import Facts
from lowering.formula.core.scalar import apply, join, join_all, select, subtract, to_int
from lowering.formula.core.terms import ONE, REAL_ONE, REAL_ZERO, ZERO, Term
from lowering.lift.machine.values import Value, as_term, as_tuple, lanewise, leaves

_BITWISE = {"&": "bit_and", "|": "bit_or", "^": "bit_xor"}


def exact(term: Term, scalar: Scalar, facts: Facts) -> Term:
    """The value itself, for an operation that is not one of the ring modulo 2^32."""
    return wrap(term, scalar == I32, facts) if term.kind == "int" else term


def truncate(value: Term) -> Term:
    return apply("mul", apply("sign", value), apply("floor", apply("abs", value)))


def unary(op: str, value: Term) -> Term:
    if op == "!":
        return negate(value)
    if value.kind == "float":
        return apply("neg", value)
    return scaled(value, -1) if op == "-" else combine(-1, ((value, -1),))


def scalar_binary(op: str, scalar: Scalar, facts: Facts, left: Term, right: Term) -> Term:
    if op in (">", ">="):
        return scalar_binary(op.replace(">", "<"), scalar, facts, right, left)
    if op == "!=":
        return negate(scalar_binary("==", scalar, facts, left, right))
    if scalar == BOOL:
        if op == "==":
            return choose(left, right, negate(right))
        return (all_of if op == "&" else any_of)(left, right)
    if scalar.is_float:
        return _float_binary(op, left, right)
    if op in ("+", "-", "*"):
        return in_ring({"+": plus, "-": minus, "*": multiply}[op](left, right))
    if op in _BITWISE:
        return bits.bitwise(_BITWISE[op], left, right, facts)
    if op in ("<<", ">>"):
        count = bits.field(right, ZERO, 5, False, facts)
        if op == "<<":
            return bits.shift_left(left, count)
        return bits.shift_right(left, count, scalar == I32, facts)
    if op == "==":
        return (
            is_zero(wrap(minus(left, right), True, facts), facts)
            if not left.is_data and not right.is_data
            else equal(exact(left, scalar, facts), exact(right, scalar, facts), facts)
        )
    left, right = exact(left, scalar, facts), exact(right, scalar, facts)
    if op in ("/", "%"):
        return bits.divide(
            "quotient" if op == "/" else "remainder", left, right, scalar == I32, facts
        )
    return less(left, right, facts) if op == "<" else negate(less(right, left, facts))


def _float_binary(op: str, left: Term, right: Term) -> Term:
    if op == "-":
        return subtract(left, right)
    if op == "%":
        return subtract(left, apply("mul", right, truncate(apply("divide", left, right))))
    names = {"+": "add", "*": "mul", "/": "divide", "<": "lt", "<=": "le", "==": "eq"}
    return apply(names[op], left, right)


def dot(left: Value, right: Value) -> Term:
    return join_all(
        "add", (join("mul", x, y) for x, y in zip(leaves(left), leaves(right), strict=True))
    )


def transpose(matrix: Value) -> Value:
    return tuple(zip(*map(as_tuple, as_tuple(matrix)), strict=True))


def binary(
    op: str, types: tuple[Type | None, Type | None], left: Value, right: Value, facts: Facts
) -> Value:
    match op, *types:
        case "*", Matrix(), Vector():
            return tuple(dot(row, right) for row in as_tuple(transpose(left)))
        case "*", Vector(), Matrix():
            return tuple(dot(left, column) for column in as_tuple(right))
        case "*", Matrix(), Matrix():
            rows = as_tuple(transpose(left))
            return tuple(tuple(dot(row, column) for row in rows) for column in as_tuple(right))
    return lanewise(functools.partial(scalar_binary, op, scalar_type(types[0]), facts), left, right)


def convert(source: Scalar, target: Scalar, facts: Facts, value: Value) -> Term:
    term = as_term(value)
    if target == BOOL:
        nothing = REAL_ZERO if source.is_float else ZERO
        return term if source == BOOL else scalar_binary("!=", source, facts, term, nothing)
    if source == BOOL:
        return select(term, *((REAL_ONE, REAL_ZERO) if target.is_float else (ONE, ZERO)))
    if not target.is_float:
        return to_int(term, target == I32, facts) if source.is_float else term
    number = term if source.is_float else apply("to_float", exact(term, source, facts))
    return bits.rounded_to_half(number) if target == F16 != source else number
