"""One step of constant folding, shared by the checker and by `specialize`."""

import math
import operator
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from grammar import ir
from grammar.constants import functions, numbers
from grammar.constants.functions import CONSTANT_FUNCTIONS, dot, transpose
from grammar.constants.numbers import NoValue, flatten, lanewise, scalar_of
from grammar.diagnostics import InvalidSource
from grammar.types import BOOL, I32, Array, Matrix, Scalar, Struct, Type, Vector, scalar_type
from grammar.walk import children

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul,
    "&": operator.and_, "&&": operator.and_, "|": operator.or_, "||": operator.or_,
    "^": operator.xor, "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_PREFIXES: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    "!": operator.not_,
    "~": operator.invert,
}


class ConstantError(InvalidSource):
    """A well-typed expression whose constant operands give it no value."""


def fold(node: ir.Expression) -> ir.Expression:
    """The value of `node` if all of its operands are literals, or else `node`."""
    operands = children(node)
    values = [operand.value for operand in operands if isinstance(operand, ir.Literal)]
    if not values or len(values) < len(operands) or not is_foldable(node):
        return node
    try:
        value = _evaluate(node, values)
    except NoValue as error:
        raise ConstantError(f"in this constant expression, {error}", node.span) from None
    except (ArithmeticError, ValueError):
        raise ConstantError("this constant expression has no finite value", node.span) from None
    return node if value is None else ir.Literal(node.type, node.span, value)


def is_foldable(node: object) -> bool:
    """Whether `node` is an operation that is constant when its operands are."""
    if isinstance(node, ir.Builtin):
        return node.name in CONSTANT_FUNCTIONS
    return isinstance(
        node, ir.Unary | ir.Binary | ir.Convert | ir.Construct | ir.Index | ir.Field | ir.Swizzle
    )


def short_circuits(op: str, left: ir.Expression) -> bool:
    """Whether `left op right` is `left`, whatever `right` is."""
    return op in ("&&", "||") and isinstance(left, ir.Literal) and left.value is (op == "||")


def zero(type_: Type) -> Any:
    if isinstance(type_, Vector | Matrix | Array):
        return (zero(type_.element),) * (type_.count or 0)
    if isinstance(type_, Struct):
        return tuple(zero(member.type) for member in type_.members)
    return False if type_ == BOOL else 0.0 if type_ in numbers.FLOATS else 0


def _evaluate(node: ir.Expression, values: list[Any]) -> Any:
    """None leaves the operation to run time."""
    match node:
        case ir.Construct():
            return constructed(node.type, values)
        case ir.Index():
            if not 0 <= values[1] < len(values[0]):
                raise NoValue(f"index {values[1]} is outside 0..{len(values[0]) - 1}")
            return values[0][values[1]]
        case ir.Field():
            return values[0][node.index]
        case ir.Swizzle():
            return tuple(values[0][lane] for lane in node.lanes)
        case ir.Builtin(name="bitcast"):
            return _bitcast(values[0], scalar_type(node.arguments[0].type), scalar_type(node.type))
        case ir.Unary(op="-") if scalar_of(node.type) in numbers.FLOATS:
            return lanewise(operator.neg, values[0])
    if not all(map(math.isfinite, flatten(tuple(values)))):
        return None
    return _round(_compute(node, values), node.type)


def _compute(node: ir.Expression, values: list[Any]) -> Any:
    match node:
        case ir.Convert():
            source, target = scalar_type(node.operand.type), scalar_type(node.type)
            return lanewise(partial(numbers.convert, source=source, target=target), values[0])
        case ir.Unary():
            return lanewise(_PREFIXES[node.op], values[0])
        case ir.Binary():
            return _binary(node, *values)
    assert isinstance(node, ir.Builtin)
    return functions.call(node.name, values, signed=scalar_of(node.type) == I32)


def _round(value: Any, type_: Type | None) -> Any:
    if isinstance(type_, Struct):
        return tuple(map(_round, value, (member.type for member in type_.members)))
    return lanewise(numbers.wrap, value, scalar_of(type_))


def constructed(type_: Type | None, parts: list[Any]) -> Any:
    """The value of `type_(parts)`, as nested tuples of whatever its scalars are."""
    if not isinstance(type_, Vector | Matrix):
        return tuple(parts)
    scalars = tuple(flatten(tuple(parts)))
    if isinstance(type_, Vector):
        return scalars * type_.count if len(scalars) == 1 else scalars
    rows = type_.element.count
    return tuple(scalars[start : start + rows] for start in range(0, len(scalars), rows))


def _bitcast(value: Any, source: Scalar, target: Scalar) -> Any:
    """An infinity is a value, since kernels seed a maximum with one. A NaN would lose its bits."""
    data = b"".join(struct.pack("<" + numbers.PACKING[source], lane) for lane in flatten(value))
    lanes = tuple(lane for (lane,) in struct.iter_unpack("<" + numbers.PACKING[target], data))
    if any(map(math.isnan, lanes)):
        return None
    return lanes if len(lanes) > 1 else lanes[0]


def _binary(node: ir.Binary, left: Any, right: Any) -> Any:
    if node.op in ("/", "%"):
        return lanewise(partial(_divide, node.op, scalar_type(node.type)), left, right)
    if node.op in ("<<", ">>"):
        return lanewise(partial(_shift, node.op, scalar_type(node.type)), left, right)
    match node.op, node.left.type, node.right.type:
        case "*", Matrix(), Matrix():
            return tuple(tuple(dot(row, column) for row in transpose(left)) for column in right)
        case "*", Matrix(), Vector():
            return tuple(dot(row, right) for row in transpose(left))
        case "*", Vector(), Matrix():
            return tuple(dot(left, column) for column in right)
    return lanewise(_OPERATORS[node.op], left, right)


def _divide(op: str, scalar: Scalar, left: Any, right: Any) -> Any:
    if right == 0:
        raise NoValue("the divisor is zero")
    if scalar in numbers.FLOATS:
        return left / right if op == "/" else math.fmod(left, right)
    quotient = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    numbers.represent(quotient, scalar)
    return quotient if op == "/" else left - quotient * right


def _shift(op: str, scalar: Scalar, value: int, count: int) -> Any:
    if count >= 32 and scalar != numbers.ABSTRACT_INT:
        raise NoValue(f"{scalar} cannot be shifted by {count} bits")
    return value >> count if op == ">>" else numbers.represent(value << min(count, 64), scalar)
