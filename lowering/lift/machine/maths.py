"""The built-in functions that have no effect, in terms of the few operations of formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from grammar.diagnostics import Unsupported
from grammar.ir import Builtin
from grammar.types import F16, I32, Scalar, scalar_type
from lowering.formula.core import bits
from lowering.formula.core.index import extreme, multiply
from lowering.formula.core.linear import combine, minus, plus, scaled, shifted
from lowering.formula.core.logic import all_of, any_of, is_zero
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import reduction
from lowering.formula.core.scalar import apply, join, join_all, select, subtract, to_int
from lowering.formula.core.terms import (
    ONE,
    REAL_ONE,
    REAL_ZERO,
    TRUE,
    ZERO,
    Integer,
    Term,
    integer,
    real,
    variable,
)
from lowering.lift.machine.operators import dot, exact, transpose, truncate
from lowering.lift.machine.values import Value, as_term, as_tuple, lanewise, leaves

_add, _mul, _over = (functools.partial(apply, op) for op in ("add", "mul", "divide"))


def _clamp(value: Term, low: float, high: float) -> Term:
    return apply("min", apply("max", value, real(low)), real(high))


def _smoothstep(low: Term, high: Term, value: Term) -> Term:
    ramp = _clamp(_over(subtract(value, low), subtract(high, low)), 0, 1)
    return _mul(_mul(ramp, ramp), subtract(real(3), _mul(real(2), ramp)))


def _hyperbolic(sign: float, value: Term) -> Term:
    mirrored = _mul(real(sign), apply("exp", apply("neg", value)))
    return _mul(real(0.5), _add(apply("exp", value), mirrored))


def _area(offset: float, value: Term) -> Term:
    return apply("log", _add(value, apply("sqrt", _add(_mul(value, value), real(offset)))))


def _cosine_from_sine(value: Term) -> Term:
    return apply("sqrt", _mul(subtract(REAL_ONE, value), _add(REAL_ONE, value)))


_SAME_NAME = (
    "abs", "sign", "floor", "ceil", "round", "sqrt", "exp", "exp2", "log", "log2", "pow", "sin",
    "cos", "tanh", "atan2", "min", "max",
)  # fmt: skip
_FLOAT: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(apply, name) for name in _SAME_NAME},
    "inverseSqrt": lambda x: apply("rsqrt", x),
    "trunc": truncate,
    "fract": lambda x: subtract(x, apply("floor", x)),
    "saturate": lambda x: _clamp(x, 0, 1),
    "clamp": lambda x, low, high: apply("min", apply("max", x, low), high),
    "fma": lambda x, y, z: _add(_mul(x, y), z),
    "mix": lambda x, y, t: _add(_mul(x, subtract(REAL_ONE, t)), _mul(y, t)),
    "step": lambda edge, x: select(apply("le", edge, x), REAL_ONE, REAL_ZERO),
    "smoothstep": _smoothstep,
    "degrees": lambda x: _mul(x, real(180 / math.pi)),
    "radians": lambda x: _mul(x, real(math.pi / 180)),
    "tan": lambda x: _over(apply("sin", x), apply("cos", x)),
    "atan": lambda x: apply("atan2", x, REAL_ONE),
    "asin": lambda x: apply("atan2", x, _cosine_from_sine(x)),
    "acos": lambda x: apply("atan2", _cosine_from_sine(x), x),
    "sinh": functools.partial(_hyperbolic, -1),
    "cosh": functools.partial(_hyperbolic, 1),
    "asinh": lambda x: _mul(apply("sign", x), _area(1, apply("abs", x))),
    "acosh": functools.partial(_area, -1),
    "atanh": lambda x: _mul(
        real(0.5), apply("log", _over(_add(REAL_ONE, x), subtract(REAL_ONE, x)))
    ),
    "quantizeToF16": bits.rounded_to_half,
}


def _over_bits(op: str, word: Term, value: Callable[[Term], Term], otherwise: int) -> Term:
    """`value` of each set bit's position, combined by `op` with `otherwise`."""
    position = variable(32)
    is_set = is_zero(shifted(bits.field(word, position, 1), -1))
    body = select(is_set, value(position), integer(otherwise))
    return reduction(op, (position,), TRUE, body)


def _extract(signed: bool, facts: Facts, word: Term, offset: Term, count: Term) -> Term:
    offset = extreme("min", offset, integer(32), facts)
    count = extreme("min", count, minus(integer(32), offset), facts)
    if isinstance(count, Integer):
        return bits.field(word, offset, count.value, signed, facts) if count.value else ZERO
    raised = bits.shift_left(word, bits.field(combine(32, ((offset, -1), (count, -1))), ZERO, 5))
    lowered = bits.shift_right(raised, bits.field(minus(integer(32), count), ZERO, 5), signed)
    return select(is_zero(count), ZERO, lowered)


def _insert(facts: Facts, word: Term, fresh: Term, offset: Term, count: Term) -> Term:
    offset = extreme("min", offset, integer(32), facts)
    count = extreme("min", count, minus(integer(32), offset), facts)
    change = minus(
        _extract(False, facts, fresh, ZERO, count), _extract(False, facts, word, offset, count)
    )
    return plus(word, bits.shift_left(change, bits.field(offset, ZERO, 5, False, facts)))


def _integer_function(name: str, scalar: Scalar, facts: Facts) -> Callable[..., Term] | None:
    def value(term: Term) -> Term:
        return exact(term, scalar, facts)

    def unsigned(term: Term) -> Term:
        return bits.field(term, ZERO, 32, False, facts)

    def clamp(x: Term, low: Term, high: Term) -> Term:
        return extreme("min", extreme("max", value(x), value(low), facts), value(high), facts)

    def leading(x: Term) -> Term:
        return _over_bits("max", x, lambda at: at, -1)

    functions: dict[str, Callable[..., Term]] = {
        "min": lambda x, y: extreme("min", value(x), value(y), facts),
        "max": lambda x, y: extreme("max", value(x), value(y), facts),
        "clamp": clamp,
        "abs": lambda x: extreme("max", value(x), scaled(value(x), -1), facts),
        "sign": lambda x: clamp(x, integer(-1), ONE),
        "countOneBits": lambda x: _over_bits("add", x, lambda _: ONE, 0),
        "countTrailingZeros": lambda x: _over_bits("min", x, lambda at: at, 32),
        "countLeadingZeros": lambda x: minus(integer(31), leading(x)),
        "firstTrailingBit": lambda x: select(
            is_zero(value(x)), integer(-1), _over_bits("min", x, lambda at: at, 32)
        ),
        "firstLeadingBit": lambda x: leading(
            extreme("max", value(x), combine(-1, ((value(x), -1),)))
        ),
        "reverseBits": lambda x: combine(
            0, ((bits.field(x, integer(n), 1, False, facts), 1 << 31 - n) for n in range(32))
        ),
        "extractBits": lambda x, at, n: _extract(
            scalar == I32, facts, x, unsigned(at), unsigned(n)
        ),
        "insertBits": lambda x, y, at, n: _insert(facts, x, y, unsigned(at), unsigned(n)),
    }
    return functions.get(name)


def _fields(word: Value, width: int, signed: bool) -> tuple[Term, ...]:
    return tuple(
        bits.field(as_term(word), integer(at), width, signed) for at in range(0, 32, width)
    )


def _packed(parts: list[Term]) -> Term:
    width = 32 // len(parts)
    return combine(0, ((bits.field(x, ZERO, width), 1 << n * width) for n, x in enumerate(parts)))


def _unpack(form: str, word: Value) -> Value:
    width = 8 if form.startswith("4") else 16
    if form.endswith("float"):
        return tuple(bits.reinterpret("from_half", part) for part in _fields(word, 16, False))
    signed = "I8" in form or "snorm" in form
    parts = _fields(word, width, signed)
    if "norm" not in form:
        return parts
    most = (1 << width - signed) - 1
    return tuple(
        _over(apply("to_float", extreme("max", x, integer(-most))), real(most)) for x in parts
    )


def _pack(form: str, vector: Value, facts: Facts) -> Term:
    parts, signed = list(leaves(vector)), "I8" in form or "snorm" in form
    most = (1 << 32 // len(parts) - signed) - 1
    if form.endswith("float"):
        parts = [bits.reinterpret("half_bits", x) for x in parts]
    elif "norm" in form:
        # Clamped last and with room to spare, so that a mean of pixels needs no clamp at all.
        steps = (_add(real(0.5), _mul(real(most), x)) for x in parts)
        steps = (_clamp(x, -most * signed, most + 0.75) for x in steps)
        parts = [to_int(apply("floor", x) if signed else x, True) for x in steps]
    elif "Clamp" in form:
        whole = (bits.field(x, ZERO, 32, signed, facts) for x in parts)
        parts = [extreme("min", extreme("max", x, integer(-128)), integer(most)) for x in whole]
    return _packed(parts)


def _bitcast(source: Scalar, target: Scalar, value: Value) -> Value:
    if source == target:
        return value
    words = list(leaves(value))
    if source == F16:
        halves = [bits.reinterpret("half_bits", x) for x in words]
        words = [_packed(halves[n : n + 2]) for n in range(0, len(halves), 2)]
    elif source.is_float:
        words = [bits.reinterpret("float_bits", x) for x in words]
    if target == F16:
        words = [bits.reinterpret("from_half", x) for w in words for x in _fields(w, 16, False)]
    elif target.is_float:
        words = [bits.reinterpret("from_bits", x) for x in words]
    return tuple(words) if len(words) > 1 else words[0]


def _length(vector: Value) -> Term:
    return (
        apply("sqrt", dot(vector, vector))
        if isinstance(vector, tuple)
        else apply("abs", as_term(vector))
    )


def _determinant(columns: Value) -> Term:
    first, *others = (list(leaves(column)) for column in as_tuple(columns))
    if not others:
        return first[0]
    minors = (
        tuple((*column[:n], *column[n + 1 :]) for column in others) for n in range(len(first))
    )
    products = map(_mul, first, map(_determinant, minors))
    return join_all("add", (_mul(real((-1) ** n), x) for n, x in enumerate(products)))


def _cross(left: Value, right: Value) -> Value:
    a, b = list(leaves(left)), list(leaves(right))
    return tuple(subtract(_mul(a[n - 2], b[n - 1]), _mul(a[n - 1], b[n - 2])) for n in range(3))


def _refract(ray: Value, normal: Value, ratio: Term) -> Value:
    cosine = dot(normal, ray)
    k = subtract(REAL_ONE, _mul(_mul(ratio, ratio), subtract(REAL_ONE, _mul(cosine, cosine))))
    bend = _add(_mul(ratio, cosine), apply("sqrt", k))
    bent = lanewise(lambda x, n: subtract(_mul(ratio, x), _mul(bend, n)), ray, normal)
    return lanewise(lambda x: select(apply("lt", k, REAL_ZERO), REAL_ZERO, x), bent)


def _exponent(value: Term) -> Term:
    stored = bits.field(bits.reinterpret("float_bits", value), integer(23), 8)
    return select(apply("eq", value, REAL_ZERO), ZERO, shifted(stored, -126))


def _fraction(value: Term) -> Term:
    sign_and_mantissa = bits.bitwise(
        "bit_and", bits.reinterpret("float_bits", value), integer(0x807FFFFF)
    )
    normal = bits.reinterpret("from_bits", shifted(sign_and_mantissa, 126 << 23))
    return select(apply("eq", value, REAL_ZERO), REAL_ZERO, normal)


def _packed_dot(signed: bool, left: Value, right: Value) -> Term:
    return join_all("add", map(multiply, _fields(left, 8, signed), _fields(right, 8, signed)))


_WHOLE: dict[str, Callable[..., Value]] = {
    "dot": dot,
    "all": lambda x: all_of(*leaves(x)),
    "any": lambda x: any_of(*leaves(x)),
    "length": _length,
    "distance": lambda x, y: _length(lanewise(subtract, x, y)),
    "normalize": lambda x: lanewise(_over, x, _length(x)),
    "cross": _cross,
    "reflect": lambda x, n: lanewise(subtract, x, lanewise(_mul, _mul(real(2), dot(n, x)), n)),
    "refract": _refract,
    "faceForward": lambda x, y, z: lanewise(
        lambda v: select(apply("lt", dot(y, z), REAL_ZERO), v, apply("neg", v)), x
    ),
    "transpose": transpose,
    "determinant": _determinant,
    "modf": lambda x: (lanewise(lambda v: subtract(v, truncate(v)), x), lanewise(truncate, x)),
    "frexp": lambda x: (lanewise(_fraction, x), lanewise(_exponent, x)),
    "dot4I8Packed": functools.partial(_packed_dot, True),
    "dot4U8Packed": functools.partial(_packed_dot, False),
}


def call(builtin: Builtin, arguments: list[Value], facts: Facts) -> Value:
    name, scalar = builtin.name, scalar_type(builtin.arguments[0].type)
    if name in _WHOLE:
        return _WHOLE[name](*arguments)
    if name == "bitcast":
        return _bitcast(scalar, scalar_type(builtin.type), arguments[0])
    if name.startswith("unpack"):
        return _unpack(name.removeprefix("unpack"), arguments[0])
    if name.startswith("pack"):
        return _pack(name.removeprefix("pack"), arguments[0], facts)
    if name == "ldexp":
        power = lanewise(
            lambda n: apply("pow", real(2), apply("to_float", exact(n, I32, facts))), arguments[1]
        )
        return lanewise(functools.partial(join, "mul"), arguments[0], power)
    function = _FLOAT.get(name) if scalar.is_float else _integer_function(name, scalar, facts)
    if function is None:
        raise Unsupported(f"unrecognized pattern: `{name}` has no tensor form", builtin.span)
    return lanewise(function, *arguments)
