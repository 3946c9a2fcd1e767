"""Integer arithmetic. A tensor is int32, and equal to its term modulo 2^32.

TFLite has almost no unsigned operations, so where the order of values matters they are moved into
int32's range, and failing that computed in int64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from grammar.diagnostics import Unsupported
from lowering.classify.context import Lowerer
from lowering.classify.running import running
from lowering.classify.tensors.labelled import KINDS, Labelled
from lowering.formula.core import bits
from lowering.formula.core.index import WORD, as_int32, extreme, lookup, multiply, wrap
from lowering.formula.core.linear import (
    affine,
    combine,
    data_part,
    linear,
    minus,
    plus,
    scaled,
    shifted,
)
from lowering.formula.core.logic import all_of, any_of, equal, is_zero, less, negate
from lowering.formula.core.nodes import Binder, Div, Field, Lin, Load, Signed, is_reduction
from lowering.formula.core.ranges import (
    EXACT_IN_FLOAT,
    INFINITY_BITS,
    INT32,
    UINT32,
    bounds,
    within,
)
from lowering.formula.core.rewrite import opened, reduction
from lowering.formula.core.scalar import apply, identity, select
from lowering.formula.core.terms import (
    FALSE,
    ONE,
    REAL_ZERO,
    ZERO,
    Integer,
    Operation,
    Term,
    integer,
    node,
    real,
    variable,
)


def _number(lowerer: Lowerer, value: int, dtype: str = "int32") -> Labelled:
    return lowerer.layout.scalar(as_int32(value) if dtype == "int32" else value, dtype)


def window(*terms: Term) -> int | None:
    """What to add to each of `terms` to bring them all into int32's range, if anything does."""
    low, high = min(bounds(t)[0] for t in terms), max(bounds(t)[1] for t in terms)
    return 0 if within((low, high), INT32) else INT32[0] - low if high - low < WORD else None


def wide(lowerer: Lowerer, term: Term) -> Labelled:
    """The value itself, as int64."""
    layout = lowerer.layout
    if (shift := window(term)) is not None:
        value = layout.cast(lowerer.value(shifted(term, shift)), "int64")
        return layout.apply("SUB", value, _number(lowerer, shift, "int64")) if shift else value
    if isinstance(term, Lin):
        offset, coefficients = linear(term)
        parts = (
            layout.apply("MUL", wide(lowerer, a), _number(lowerer, k, "int64"))
            for a, k in coefficients.items()
        )
        return functools.reduce(
            functools.partial(layout.apply, "ADD"), parts, _number(lowerer, offset, "int64")
        )
    if term.op == "select":
        return layout.apply(
            "SELECT_V2",
            lowerer.value(term.args[0]),
            *(wide(lowerer.masked, t) for t in term.args[1:]),
        )
    if term.op in ("min", "max", "mul"):
        return layout.apply(KINDS[term.op], *(wide(lowerer, t) for t in term.args))
    if isinstance(term, Binder) and term.name in ("min", "max", "add"):
        if found := running(lowerer, term, functools.partial(wide, lowerer)):
            return found
        axes, (guard, body) = opened(term)
        masked = select(guard, body, identity(term.name, "int"))
        return layout.reduce(term.name, wide(lowerer, masked), axes)
    raise Unsupported("unrecognized pattern: an integer that may need more than 32 bits", term.span)


def ordered(lowerer: Lowerer, terms: Sequence[Term]) -> tuple[list[Labelled], int]:
    """Tensors that compare as `terms` do, and what was added to each."""
    shift = window(*terms)
    if shift is None:
        return [wide(lowerer, term) for term in terms], 0
    return [lowerer.value(shifted(term, shift)) for term in terms], shift


def restored(lowerer: Lowerer, value: Labelled, shift: int) -> Labelled:
    value = lowerer.layout.cast(value, "int32")
    return lowerer.layout.apply("SUB", value, _number(lowerer, shift)) if shift else value


def comparison(lowerer: Lowerer, term: Term) -> Labelled:
    """x >= 0 or x == 0, with the positive part of x on one side and the negative on the other."""
    if (test := _as_test_for_nan(term)) is not None:
        return lowerer.value(test)
    coefficients = linear(term.args[0])[1]
    left = affine(0, {a: k for a, k in coefficients.items() if k > 0 and a.is_data})
    right = affine(0, {a: -k for a, k in coefficients.items() if k < 0 and a.is_data})
    known = minus(term.args[0], data_part(term.args[0]))
    sides = (plus(left, known), right) if left is ZERO else (left, minus(right, known))
    if term.op == "eq0" and within(bounds(term.args[0]), (1 - WORD, WORD - 1)):
        return lowerer.layout.apply("EQUAL", *map(lowerer.value, sides))
    return lowerer.layout.apply(
        "EQUAL" if term.op == "eq0" else "GREATER_EQUAL", *ordered(lowerer, sides)[0]
    )


def _as_test_for_nan(test: Term) -> Term | None:
    """A float's bits, less the sign, against those of infinity: one comparison of floats."""
    offset, coefficients = linear(test.args[0])
    (size, k), *others = coefficients.items()
    if others or test.op != "ge0" or not isinstance(size, Field) or size.width != 31 or size.signed:
        return None
    least = -offset if k > 0 else offset + 1
    if size.args[1] is not ZERO or least not in (INFINITY_BITS, INFINITY_BITS + 1):
        return None
    x = bits.reinterpret("from_bits", size.args[0])
    is_below = apply("lt", apply("abs", x), real(math.inf))
    is_below = is_below if least == INFINITY_BITS else apply("eq", x, x)
    return negate(is_below) if k > 0 else is_below


def to_float(lowerer: Lowerer, term: Term) -> Labelled:
    layout = lowerer.layout
    if is_dot_product(term) and within(bounds(term), INT32):
        return dot_product(lowerer, term)
    if isinstance(term, Load) and term.cell.width < 32:
        return layout.cast(lowerer.cells(term), "float32")
    if (
        isinstance(term, Lin)
        and len(term.args) == 1
        and term.factors == (1,)
        and within(bounds(term.args[0]), EXACT_IN_FLOAT)
        and within(bounds(term), EXACT_IN_FLOAT)
    ):
        return lowerer.value(apply("add", apply("to_float", term.args[0]), real(term.offset)))
    if within(bounds(term), INT32):
        return layout.cast(lowerer.value(term), "float32")
    if within(bounds(term), UINT32):
        return layout.cast(layout.bitcast(lowerer.value(term), "uint32"), "float32")
    return layout.cast(wide(lowerer, term), "float32")


def arithmetic(lowerer: Lowerer, term: Term) -> Labelled:
    layout, args, value = lowerer.layout, term.args, lowerer.value
    match term.op:
        case "lin":
            return _affine(lowerer, term)
        case "wrap":
            return value(args[0])
        case "mul":
            return layout.apply("MUL", *map(value, args))
        case "min" | "max":
            operands, shift = ordered(lowerer, args)
            return restored(lowerer, layout.apply(KINDS[term.op], *operands), shift)
        case "div" if isinstance(term, Div):
            return _floor_divide(lowerer, args[0], term.divisor)
        case "quotient" | "remainder" if isinstance(term, Signed):
            return _divide(lowerer, term)
        case "field" if isinstance(term, Field):
            return _field(lowerer, args[0], args[1], term.width, term.signed)
        case "shift_right" if isinstance(term, Signed):
            return _shift_right(lowerer, value(args[0]), value(args[1]), term.signed)
        case "shift_left":
            power = _shift_right(
                lowerer, _number(lowerer, 2**31), value(minus(integer(31), args[1])), False
            )
            return layout.apply("MUL", value(args[0]), power)
        case "bit_xor":
            return layout.apply("BITWISE_XOR", *map(value, args))
        case "bit_and":
            return value(_conjunction(*args))
        case "bit_or":
            return value(minus(plus(*args), _conjunction(*args)))
        case "to_int" if isinstance(term, Signed) and term.signed:
            return layout.cast(value(args[0]), "int32")
        case "to_int":
            return layout.bitcast(
                layout.cast(value(apply("max", args[0], REAL_ZERO)), "uint32"), "int32"
            )
        case "float_bits":
            return layout.bitcast(value(args[0]), "int32")
    assert term.op == "half_bits", term.op
    return layout.cast(layout.bitcast(layout.cast(value(args[0]), "float16"), "uint16"), "int32")


def _affine(lowerer: Lowerer, term: Term) -> Labelled:
    layout = lowerer.layout
    offset, coefficients = linear(term)
    for atom, k in coefficients.items():  # x - m * (x // m) is one operation
        if isinstance(atom, Div) and k == -atom.divisor and _has_remainder_of_word(atom):
            rest = combine(0, ((term, 1), (atom.args[0], -1), (atom, -k)))
            if not rest.is_data:
                word = lowerer.value(atom.args[0])
                if WORD % atom.divisor and not within(bounds(atom.args[0]), INT32):
                    word = _signed_dividend(lowerer, word, atom.divisor)[0]
                remainder = layout.apply("FLOOR_MOD", word, _number(lowerer, -k))
                return (
                    remainder
                    if rest is ZERO
                    else layout.apply("ADD", remainder, lowerer.value(rest))
                )
    known = affine(offset, {a: k for a, k in coefficients.items() if not a.is_data})
    parts = sorted(
        ((a, k) for a, k in coefficients.items() if a.is_data), key=lambda part: part[1] < 0
    )
    total = None if parts[0][1] > 0 else lowerer.value(known)
    for atom, k in parts:
        part = lowerer.value(atom)
        if abs(k) != 1:
            part = layout.apply("MUL", part, _number(lowerer, abs(k)))
        total = part if total is None else layout.apply("ADD" if k > 0 else "SUB", total, part)
    assert total is not None
    return (
        layout.apply("ADD", total, lowerer.value(known))
        if known is not ZERO and parts[0][1] > 0
        else total
    )


def _has_remainder_of_word(division: Div) -> bool:
    """Does the int32 that holds the dividend tell its remainder?"""
    fits = any(within(bounds(division.args[0]), limits) for limits in (INT32, UINT32))
    return division.divisor <= INT32[1] and (fits or WORD % division.divisor == 0)


def _signed_dividend(lowerer: Lowerer, word: Labelled, divisor: int) -> tuple[Labelled, Labelled]:
    """An int32 y and a number q, such that the u32 `word` is y - q * divisor."""
    layout, sign = lowerer.layout, _shift_right(lowerer, word, _number(lowerer, 31), True)
    quotient, rest = (layout.apply("MUL", sign, _number(lowerer, n)) for n in divmod(WORD, divisor))
    return layout.apply("SUB", word, rest), quotient


def _shift_right(lowerer: Lowerer, word: Labelled, count: Labelled, signed: bool) -> Labelled:
    layout, dtype = lowerer.layout, "int32" if signed else "uint32"
    moved = layout.apply("RIGHT_SHIFT", layout.bitcast(word, dtype), layout.bitcast(count, dtype))
    return layout.bitcast(moved, "int32")


def _field(lowerer: Lowerer, word: Term, offset: Term, width: int, signed: bool) -> Labelled:
    layout, value = lowerer.layout, lowerer.value(word)
    if isinstance(offset, Integer) and offset.value + width == 32:
        return _shift_right(
            lowerer, value, lowerer.value(offset), signed or within(bounds(word), (0, INT32[1]))
        )
    if signed or width == 31:  # up to the top, and down again
        raised = bits.shift_left(word, minus(integer(32 - width), offset))
        return _shift_right(lowerer, lowerer.value(raised), _number(lowerer, 32 - width), signed)
    if offset is not ZERO:
        value = _shift_right(lowerer, value, lowerer.value(offset), True)
    return layout.apply("FLOOR_MOD", value, _number(lowerer, 1 << width))


def _conjunction(left: Term, right: Term) -> Term:
    """There is no AND: a + b == (a ^ b) + 2 * (a & b), on halves so that no bit is lost."""
    halves = [bits.field(x, ONE, 31) for x in (left, right)]
    doubled = minus(plus(*halves), node(Operation, tuple(halves), "bit_xor", "int"))
    return plus(doubled, multiply(bits.field(left, ZERO, 1), bits.field(right, ZERO, 1)))


def _floor_divide(lowerer: Lowerer, dividend: Term, divisor: int) -> Labelled:
    if within(bounds(dividend), INT32) and divisor <= INT32[1]:
        return lowerer.layout.apply("FLOOR_DIV", lowerer.value(dividend), _number(lowerer, divisor))
    whole = bounds(dividend)[0] // divisor
    natural = shifted(dividend, -whole * divisor)
    if not within(bounds(natural), UINT32):
        return lowerer.value(_divided_in_parts(dividend, divisor))
    if divisor & divisor - 1 and divisor <= INT32[1]:
        word, surplus = _signed_dividend(lowerer, lowerer.value(natural), divisor)
        quotient = lowerer.layout.apply("FLOOR_DIV", word, _number(lowerer, divisor))
        return restored(lowerer, lowerer.layout.apply("SUB", quotient, surplus), -whole)
    if divisor & divisor - 1:
        return lowerer.value(shifted(_unsigned_quotient(natural, integer(divisor)), whole))
    shift = divisor.bit_length() - 1
    return lowerer.value(shifted(node(Field, (natural, integer(shift)), 32 - shift, False), whole))


def _divided_in_parts(dividend: Term, divisor: int) -> Term:
    """A sum that outgrows 32 bits: each atom is divided alone, and then their remainders."""
    offset, coefficients = linear(dividend)
    whole, rest = integer(offset // divisor), integer(offset % divisor)
    for atom, k in coefficients.items():
        quotient = node(Div, (atom,), divisor)
        whole = combine(0, ((whole, 1), (atom, k // divisor), (quotient, k % divisor)))
        rest = combine(0, ((rest, 1), (atom, k % divisor), (quotient, -divisor * (k % divisor))))
    if dividend.op != "lin" or not within(bounds(rest), UINT32):
        raise Unsupported(
            "unrecognized pattern: a division that may need more than 32 bits", dividend.span
        )
    return plus(whole, node(Div, (rest,), divisor))


def _unsigned_quotient(dividend: Term, divisor: Term) -> Term:
    """Divide half the dividend, which is a natural int32, and correct the last bit."""
    half = node(Field, (dividend, ONE), 31, False)
    small = extreme("min", divisor, integer(INT32[1]))
    rough = select(
        less(integer(INT32[1]), divisor),
        ZERO,
        scaled(bits.divide("quotient", half, small, True), 2),
    )
    rest = node(Signed, (minus(dividend, multiply(rough, divisor)),), "wrap", False)
    return plus(rough, select(less(rest, divisor), ZERO, ONE))


def _divide(lowerer: Lowerer, term: Signed) -> Labelled:
    """WGSL's x / 0 and INT_MIN / -1 are x, and their remainders 0. TFLite would stop at either."""
    # A guard may have shown that an operand does not wrap, which its own bounds do not show.
    dividend, divisor = (wrap(operand, term.signed) for operand in term.args)
    overflows = all_of(equal(dividend, integer(INT32[0])), equal(divisor, integer(-1)))
    safe: Term = node(
        Operation, (any_of(is_zero(divisor), overflows), ONE, divisor), "select", "int"
    )
    safe = divisor if safe.args[0] is FALSE and not lowerer.is_masked else safe
    layout = lowerer.layout
    if within(bounds(dividend), INT32) and within(bounds(divisor), INT32):
        quotient = layout.apply("DIV", lowerer.value(dividend), lowerer.value(safe))
    else:
        quotient = lowerer.value(_unsigned_quotient(dividend, extreme("max", divisor, ONE)))
    if term.op == "quotient":
        return quotient
    return layout.apply(
        "SUB", lowerer.value(dividend), layout.apply("MUL", quotient, lowerer.value(safe))
    )


def is_dot_product(term: Term) -> bool:
    return is_reduction(term, "add") and term.args[1].op == "mul"


def dot_product(lowerer: Lowerer, term: Term) -> Labelled:
    """As a float, since there is no integer matmul."""
    axes, (guard, body) = opened(term)
    product = apply("mul", *(apply("to_float", factor) for factor in body.args))
    return lowerer.value(reduction("add", axes, guard, product))


def dot_product_by_bytes(lowerer: Lowerer, term: Term) -> Labelled | None:
    """Small constant codes times any integers: sums over each byte of those are exact as floats.

    The result is right modulo 2^32, as that of any other integer term is.
    """
    axes, (guard, body) = opened(term)
    codes, inputs = body.args if lowerer.is_constant(body.args[0]) else body.args[::-1]
    is_matrix = lowerer.is_constant(codes) and bool(codes.free - inputs.free - set(axes))
    if not is_matrix or lowerer.is_constant(inputs) or not lowerer.reads_codes(codes):
        return None
    byte = variable(4)
    part = multiply(codes, bits.field(inputs, scaled(byte, 8), 8))
    if not within(bounds(sums := reduction("add", axes, guard, part)), EXACT_IN_FLOAT):
        return None
    places = lowerer.value(lookup(256 ** np.arange(4), byte))
    return lowerer.layout.reduce(
        "add", lowerer.layout.apply("MUL", lowerer.value(sums), places), [byte]
    )
