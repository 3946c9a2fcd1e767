"""The types of unary and binary operators (specification sections 8.6 to 8.9)."""

from grammar import ir
from grammar.check.conversions import (
    SCALARS,
    coerce,
    common_scalar,
    concretize,
    to_scalar,
    type_of,
)
from grammar.constants.fold import ConstantError, fold
from grammar.constants.numbers import FLOATS, INTEGERS, NUMBERS, flatten, scalar_of, with_scalar
from grammar.diagnostics import InvalidSource, Span
from grammar.types import BOOL, U32, Matrix, Scalar, Type, Vector

_ARITHMETIC = ("+", "-", "*", "/", "%")
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_OPERANDS: dict[str, tuple[Scalar, ...]] = {
    **dict.fromkeys(_ARITHMETIC + _COMPARISONS, NUMBERS),
    **dict.fromkeys(("==", "!="), SCALARS),
    **dict.fromkeys(("&", "|"), (*INTEGERS, BOOL)),
    **dict.fromkeys(("&&", "||"), (BOOL,)),
    "^": INTEGERS,
}
_PREFIX_OPERANDS = {"-": tuple(one for one in NUMBERS if one != U32), "!": (BOOL,), "~": INTEGERS}


def unary(op: str, operand: ir.Expression, span: Span) -> ir.Expression:
    type_ = operand.type
    if not isinstance(type_, Scalar | Vector) or scalar_of(type_) not in _PREFIX_OPERANDS[op]:
        raise InvalidSource(f"type mismatch: `{op}` cannot take {type_}", span)
    return fold(ir.Unary(type_, span, op, operand))


def binary(op: str, left: ir.Expression, right: ir.Expression, span: Span) -> ir.Expression:
    if op in ("<<", ">>"):
        return _shift(op, left, right, span)
    has_matrix = isinstance(left.type, Matrix) or isinstance(right.type, Matrix)
    scalar = common_scalar((left, right), FLOATS if has_matrix else _OPERANDS[op])
    shape = _result_shape(op, type_of(left), type_of(right))
    if scalar is None or shape is None:
        differ = shape is not None and common_scalar((left, right)) is None
        raise InvalidSource(
            f"type mismatch: `{op}` cannot take {left.type} and {right.type}",
            span,
            help="WGSL converts nothing implicitly: write the conversion, as in `f32(n)`"
            if differ
            else "",
        )
    left, right = to_scalar(left, scalar), to_scalar(right, scalar)
    if op in ("/", "%") and scalar in INTEGERS and 0 in _known_lanes(right):
        raise ConstantError("division by zero", span)
    type_ = with_scalar(shape, BOOL if op in _COMPARISONS else scalar)
    return fold(ir.Binary(type_, span, op, left, right))


def _result_shape(op: str, left: Type, right: Type) -> Type | None:
    """A type with the shape of the result, whatever its scalars."""
    match left, right:
        case Scalar(), Scalar():
            return left
        case Vector(), Vector() if left.count == right.count and op not in ("&&", "||"):
            return left
        case (Vector(), Scalar()) | (Scalar(), Vector()) if op in _ARITHMETIC:
            return left if isinstance(left, Vector) else right
        case Matrix(), Matrix() if op in ("+", "-"):
            return left if with_scalar(left, BOOL) == with_scalar(right, BOOL) else None
    return _product_shape(left, right) if op == "*" else None


def _product_shape(left: Type, right: Type) -> Type | None:
    match left, right:
        case Matrix(), Scalar():
            return left
        case Scalar(), Matrix():
            return right
        case Matrix(), Vector() if left.count == right.count:
            return left.element
        case Vector(), Matrix() if left.count == right.element.count:
            return Vector(left.element, right.count)
        case Matrix(), Matrix() if left.count == right.element.count:
            return Matrix(left.element, right.count)
    return None


def _shift(op: str, left: ir.Expression, right: ir.Expression, span: Span) -> ir.Expression:
    if not isinstance(left.type, Scalar | Vector) or scalar_of(left.type) not in INTEGERS:
        raise InvalidSource(f"type mismatch: `{op}` cannot shift {left.type}", span)
    right = coerce(right, with_scalar(left.type, U32), "the number of bits")
    if not isinstance(right, ir.Literal):
        left = concretize(left)
    elif not isinstance(left, ir.Literal) and max(_known_lanes(right)) >= 32:
        raise ConstantError(f"{left.type} cannot be shifted by 32 bits or more", span)
    return fold(ir.Binary(left.type, span, op, left, right))


def _known_lanes(value: ir.Expression) -> list[int]:
    return flatten(value.value) if isinstance(value, ir.Literal) else []
