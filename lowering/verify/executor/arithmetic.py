"""WGSL's operators and conversions on leaves, at a chosen precision."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from grammar.frozen import frozen
from grammar.types import BOOL, F16, F32, I32, U32, Scalar
from lowering.verify.executor.faults import NOT_FINITE
from lowering.verify.executor.values import Leaf, Operation, causes_of, choose, plain, strict, taint

STORED: dict[Scalar, Any] = {
    BOOL: np.bool_,
    I32: np.int32,
    U32: np.uint32,
    F32: np.float32,
    F16: np.float16,
}

SATURATED = {I32: 2147483520.0, U32: 4294967040.0}
"""What too large an f32 is converted to."""

# A few times the largest error of one rounding, so that a disturbed run errs more than a real one.
DISTURBANCE = {F32: 8 * 2.0**-24, F16: 2 * 2.0**-11}
SMALLEST_NORMAL = 2.0**-126

_EXACT_OPERATORS: dict[str, Operation] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


@frozen
class Precision:
    """The types in which f32 and f16 are computed.

    With a `jitter`, every result that would be rounded is moved by a small pseudo-random share of
    itself, and one that would not be finite is tainted. `-jitter` moves each the other way,
    and flushes denormals.

    A run `on_hard_data` tells apart values that are only a few roundings apart, takes a sum of
    three or more terms to be as uncertain as any other order would make it, and lets 1 / 0 be
    infinity.
    """

    single: Any = np.float32
    half: Any = np.float16
    jitter: int = 0
    on_hard_data: bool = False

    def dtype(self, scalar: Scalar) -> Any:
        return self.single if scalar == F32 else self.half if scalar == F16 else STORED[scalar]

    def constant(self, value: Any, scalar: Scalar) -> Leaf:
        return self.dtype(scalar)(STORED[scalar](value))

    def rounded(
        self,
        function: Operation,
        scalar: Scalar,
        *,
        exact: bool = True,
        doubt: Operation | None = None,
        reordered: bool = False,
    ) -> Operation:
        """`function`, whose result rounds. Unless `exact`, even a representable one may be off.

        `doubt` gives a further absolute error, from the result and the operands.
        """
        if not self.jitter or not scalar.is_float:
            return function
        amplitude, unit = DISTURBANCE[scalar], np.sign(self.jitter) / 2**31
        is_sum = function in (operator.add, operator.sub)
        salt = np.uint32(abs(self.jitter) * 0x9E3779B1 % 2**32)

        def disturb(value: Any, *operands: Any) -> Leaf:
            # The share depends on the value alone, so that what is computed twice stays equal.
            lost = _absorbed(value, *operands) if is_sum else np.float64(0)
            bits = value.astype(np.float32).view(np.uint32)
            bits = (bits if self.on_hard_data else bits >> 9) + salt
            key = (bits + (lost.astype(np.float32).view(np.uint32) >> 9)) * np.uint32(0xCC9E2D51)
            share = ((key ^ (key >> 15)) * np.uint32(0x85EBCA6B)).view(np.int32) * unit
            stored = value.astype(STORED[scalar])
            reach = amplitude * abs(value)
            if reordered:
                left, right = map(abs, operands)
                reach = amplitude * np.maximum(left, right) * ((left != 0) & (right != 0))
            elif exact:
                share = share * ((stored != value) | (lost != 0))
            moved = value + share * (reach if doubt is None else reach + doubt(value, *operands))
            if self.jitter < 0:
                moved = moved * (abs(value) >= SMALLEST_NORMAL)
            finite = np.isfinite(stored)
            if np.count_nonzero(finite) == finite.size:
                return moved
            inherited = reduce(operator.or_, map(np.isinf, operands)) & np.isinf(value)
            if self.on_hard_data:
                inherited |= _is_pole(value, operands[-1])
            return taint(choose(finite, moved, value), (~finite & ~inherited) * NOT_FINITE)

        def apply(*leaves: Leaf) -> Leaf:
            result = function(*leaves)
            return taint(disturb(plain(result), *map(plain, leaves)), causes_of(result))

        return apply

    def accumulation(self, token: str, scalar: Scalar) -> Operation:
        """As `operator`, where an operand is itself a sum."""
        reordered = self.on_hard_data and token in ("+", "-")
        return self.rounded(_EXACT_OPERATORS[token], scalar, reordered=reordered)

    def floored_quotient(self) -> Operation:
        """An f32 division whose last digit decides a `floor`, and so must be the kernel's own."""
        dtype = self.single
        return strict(lambda a, b: (a / b).astype(np.float32).astype(dtype))

    def operator(self, token: str, scalar: Scalar) -> Operation:
        """A binary operator whose left operand is a `scalar`."""
        if token in ("+", "-", "*"):
            return self.rounded(_EXACT_OPERATORS[token], scalar)
        if token in _EXACT_OPERATORS:
            return _EXACT_OPERATORS[token]
        if not scalar.is_float:
            return strict(_INTEGER_OPERATORS[token, scalar])
        if token == "/":
            return self.rounded(operator.truediv, scalar, exact=False)
        real, truncate = Real(self, scalar), strict(np.trunc)
        return lambda a, b: real.sub(a, real.mul(b, truncate(real.div(a, b))))

    def conversion(self, source: Scalar, target: Scalar) -> Operation:
        dtype = self.dtype(target)
        if source.is_float and target in (I32, U32):
            return strict(lambda value: _saturate(value, source, target, bool(self.jitter)))
        if target == F16 and source != F16:
            return self.rounded(strict(lambda value: value.astype(np.float16).astype(dtype)), F16)
        return self.rounded(strict(lambda value: value.astype(dtype)), target)


AS_WRITTEN = Precision()
SINGLE = Precision(half=np.float32)
DOUBLE = Precision(np.float64, np.float64)


def disturbed(jitter: int, on_hard_data: bool = False) -> Precision:
    return Precision(np.float64, np.float64, jitter, on_hard_data)


class Real:
    """The basic operations on one scalar type, from which the compound ones are built."""

    def __init__(self, precision: Precision, scalar: Scalar) -> None:
        self.add, self.sub, self.mul, self.div = (precision.operator(op, scalar) for op in "+-*/")
        self.sqrt = precision.rounded(strict(np.sqrt), scalar)
        self._accumulate = precision.accumulation("+", scalar)
        self.number = precision.dtype(scalar)

    def dot(self, left: Sequence[Leaf], right: Sequence[Leaf]) -> Leaf:
        return reduce(self._accumulate if len(left) > 2 else self.add, map(self.mul, left, right))

    def product(self, left: list[Leaf], right: list[Leaf], depth: int) -> list[Leaf]:
        """Of two matrices stored by column, where `left` has `depth` columns."""
        rows = len(left) // depth
        return [
            self.dot(left[row::rows], right[start : start + depth])
            for start in range(0, len(right), depth)
            for row in range(rows)
        ]


def _is_pole(value: Any, divisor: Any) -> Any:
    """1 / 0. Minus infinity is left out: it may come of the sign of a zero, or of an underflow."""
    return (divisor == 0) & ~np.signbit(divisor) & np.isposinf(value)


def _absorbed(total: Any, left: Any, right: Any) -> Any:
    """The size of a term that even a float64 sum loses, as a score is lost in a mask of -1e30."""
    sizes = abs(left), abs(right)
    smaller = np.minimum(*sizes)
    return choose(smaller < abs(total) * 2.0**-50, smaller, np.float64(0))


def _saturate(value: Any, source: Scalar, target: Scalar, fully: bool) -> Any:
    """Towards zero, to the nearest integer that both types can hold, or `fully` that `target` can.

    WGSL asks for the first, and a model's CAST gives the second.
    """
    largest = float(np.iinfo(STORED[target]).max) if fully else SATURATED[target]
    top = 65504.0 if source == F16 else largest
    bottom = 0.0 if target == U32 else -65504.0 if source == F16 else -2147483648.0
    return np.fmin(np.fmax(value, bottom), top).astype(STORED[target])


def _divisor(value: Any) -> Any:
    """x / 0 is x and x % 0 is 0, as with a divisor of 1."""
    return value + (value == 0)


def _unsigned_remainder(a: Any, b: Any) -> Any:
    divisor = _divisor(b)
    return a - a // divisor * divisor  # NumPy vectorises // but not %


def _signed_quotient(a: Any, b: Any) -> Any:
    divisor = _divisor(b)
    magnitude = abs(a).view(np.uint32) // abs(divisor).view(np.uint32)
    sign = (a ^ divisor) >> 31
    return (magnitude.view(np.int32) ^ sign) - sign


_INTEGER_OPERATORS: dict[tuple[str, Scalar], Operation] = {
    ("/", U32): lambda a, b: a // _divisor(b),
    ("%", U32): _unsigned_remainder,
    ("/", I32): _signed_quotient,
    ("%", I32): lambda a, b: a - _signed_quotient(a, b) * _divisor(b),
    ("<<", U32): lambda a, b: a << (b & 31),
    (">>", U32): lambda a, b: a >> (b & 31),
    ("<<", I32): lambda a, b: a << (b & 31).view(np.int32),
    (">>", I32): lambda a, b: a >> (b & 31).view(np.int32),
}
