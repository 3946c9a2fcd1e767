"""The value of a term at many points at once, in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lowering.formula.core.nodes import Binder, Div, Field, Lin, Lookup, Signed
from lowering.formula.core.ranges import INT32, UINT32, range_of_bits
from lowering.formula.core.terms import Const, Kind, Operation, Term, extent


def _quotient(dividend: Any, divisor: Any) -> Any:
    divisor = np.where((divisor == 0) | (divisor == -1) & (dividend == INT32[0]), 1, divisor)
    return np.abs(dividend) // np.abs(divisor) * np.sign(dividend) * np.sign(divisor)


def _reinterpret(value: Any, source: Any, target: Any) -> Any:
    return np.asarray(value).astype(source).view(target)


def _int64(value: int) -> np.int64:
    """A hash may outgrow any width before it is wrapped, and then only its low bits matter."""
    return np.int64((value + 2**63) % 2**64 - 2**63)


def _low_bits(value: Any, width: int, signed: bool) -> Any:
    bits, sign = np.asarray(value, np.int64) & (1 << width) - 1, 1 << width - 1
    return (bits ^ sign) - sign if signed else bits


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "neg": np.negative,
    "divide": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "pow": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "atan2": np.arctan2,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "not": np.logical_not,
    "and": lambda *parts: functools.reduce(np.logical_and, parts),
    "or": lambda *parts: functools.reduce(np.logical_or, parts),
    "ge0": lambda x: x >= 0,
    "eq0": lambda x: x == 0,
    "select": np.where,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": lambda x, count: x << (count & 31),
    "shift_right": lambda x, count: x >> (count & 31),
    "quotient": _quotient,
    "remainder": lambda x, y: np.where(y == 0, 0, x - y * _quotient(x, y)) * (y != -1),
    "float_bits": lambda x: _reinterpret(x, np.float32, np.int32).astype(np.int64),
    "from_bits": lambda x: _reinterpret(x, np.uint32, np.float32),
    "half_bits": lambda x: _reinterpret(x, np.float16, np.uint16).astype(np.int64),
    "from_half": lambda x: _reinterpret(x, np.uint16, np.float16).astype(np.float32),
}
_COMBINERS = OPERATIONS | {"and": np.logical_and, "or": np.logical_or}
DataSource = Callable[[Term, Sequence[Any]], Any]


def identity_value(op: str, kind: Kind) -> Any:
    """What a reduction gives over no point."""
    if op in ("min", "max"):
        low, high = (-np.inf, np.inf) if kind == "float" else (INT32[0], UINT32[1])
        return high if op == "min" else low
    return {"mul": 1, "and": True, "or": False, "bit_and": -1}.get(op, 0)


def grid(axes: Sequence[Term]) -> dict[Term, np.ndarray]:
    """Every point of `axes`, as arrays that broadcast against each other."""
    ranges = np.indices([extent(axis) for axis in axes], dtype=np.int64, sparse=True)
    return dict(zip(axes, ranges, strict=True))


class Evaluator:
    """`values` gives arrays for variables, or for any term. `source` gives loads and unknowns."""

    def __init__(
        self, values: Mapping[Term, Any], source: DataSource | None = None, real: Any = np.float32
    ) -> None:
        self._known = dict(values)
        self._given, self._source, self._real = values, source, real

    def __call__(self, term: Term) -> Any:
        if not term.args:
            return self._value(term)
        with np.errstate(all="ignore"):
            return self._value(term)

    def _value(self, term: Term) -> Any:
        found = self._known.get(term)
        if found is None:
            found = self._known[term] = self._compute(term)
        return found

    def _compute(self, term: Term) -> Any:
        op = term.op
        if isinstance(term, Const):
            return {"float": self._real, "int": _int64, "bool": np.bool_}[term.kind](term.value)
        if op == "reduce" and isinstance(term, Binder):
            return self._reduce(term)
        args = [self._value(arg) for arg in term.args]
        match term:
            case Lin():
                # Small operands first: each is then added to as few elements as can be.
                parts = sorted(zip(args, term.factors, strict=True), key=lambda p: np.size(p[0]))
                return sum((x * _int64(k) if k != 1 else x for x, k in parts), _int64(term.offset))
            case Div():
                return args[0] // term.divisor
            case Signed(op="wrap"):
                return _low_bits(args[0], 32, term.signed)
            case Field():
                return _low_bits(args[0] >> (args[1] & 31), term.width, term.signed)
            case Lookup():
                return term.table.values.take(args[0], mode="clip")
            case Operation(op="to_float"):
                return np.asarray(args[0]).astype(self._real)
            case Signed(op="to_int"):
                whole = np.nan_to_num(np.asarray(args[0], np.float64))
                return np.clip(whole, *range_of_bits(32, term.signed)).astype(np.int64)
        if op in OPERATIONS:
            return OPERATIONS[op](*args)
        if self._source is None:
            raise ValueError(f"a term of kind {op} has no value at compile time")
        return self._source(term, args)

    def _reduce(self, term: Binder) -> Any:
        op, variables, (guard, body) = term.name, term.variables, term.args
        rank = max((np.ndim(value) for value in self._given.values()), default=0)
        points = {
            var: values.reshape(values.shape + (1,) * rank)
            for var, values in grid(variables).items()
        }
        inner = Evaluator({**self._given, **points}, self._source, self._real)
        values = np.asarray(inner._value(body))
        nothing = np.asarray(identity_value(op, term.kind), values.dtype)
        values = np.where(inner._value(guard), values, nothing)
        shape = np.broadcast_shapes(values.shape, *(p.shape for p in points.values()))
        combiner: Any = _COMBINERS[op]
        return combiner.reduce(np.broadcast_to(values, shape), axis=tuple(range(len(variables))))


def fold(term: Term) -> Any:
    """The value of a term that has no variable."""
    return Evaluator({})(term)
