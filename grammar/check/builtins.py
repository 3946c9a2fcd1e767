"""The signatures of the built-in functions (specification section 17)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from grammar import ir
from grammar.check.conversions import (
    SCALARS,
    common_scalar,
    concretize,
    describe,
    to_scalar,
    try_coerce,
)
from grammar.check.properties import is_constructible, is_override_sized, lay_out
from grammar.constants.fold import fold
from grammar.constants.functions import CONSTANT_FUNCTIONS
from grammar.constants.numbers import (
    ABSTRACT_INT,
    FLOATS,
    NUMBERS,
    RANGES,
    flatten,
    scalar_of,
    with_scalar,
)
from grammar.diagnostics import InvalidSource, Span
from grammar.frozen import frozen
from grammar.types import (
    BOOL,
    F16,
    F32,
    I32,
    U32,
    Array,
    Atomic,
    Matrix,
    Pointer,
    Scalar,
    Struct,
    Type,
    Vector,
    is_byte_buffer,
    size_of,
)

Arguments = Sequence[ir.Expression]
Typed = tuple[Type | None, Arguments]
"""The type of a call's result, and its converted arguments."""

_SIGNED = tuple(scalar for scalar in NUMBERS if scalar != U32)
_BITS = (I32, U32)

# In a signature, T is a scalar or a vector, V a vector and M a matrix, and S is their scalar type,
# one of those in the first column. `bools` and `i32s` have the shape of T.
_TABLE: tuple[tuple[tuple[Scalar, ...], str, str], ...] = (
    (FLOATS, "T -> T", """acos acosh asin asinh atan atanh ceil cos cosh degrees exp exp2 floor
        fract inverseSqrt log log2 radians round saturate sin sinh sqrt tan tanh trunc"""),
    (FLOATS, "T T -> T", "atan2 pow step"),
    (FLOATS, "T T T -> T", "fma mix smoothstep"),
    (FLOATS, "V V S -> V", "mix refract"),
    (FLOATS, "T -> S", "length"),
    (FLOATS, "T T -> S", "distance"),
    (FLOATS, "V -> V", "normalize"),
    (FLOATS, "V V -> V", "reflect"),
    (FLOATS, "V V V -> V", "faceForward"),
    (FLOATS, "vec3 vec3 -> vec3", "cross"),
    (FLOATS, "T i32s -> T", "ldexp"),
    (FLOATS, "square -> S", "determinant"),
    (FLOATS, "M -> transposed", "transpose"),
    ((F32, F16), "T -> frexp", "frexp"),
    ((F32, F16), "T -> modf", "modf"),
    ((F32,), "T -> T", "quantizeToF16"),
    (NUMBERS, "T -> T", "abs"),
    (NUMBERS, "T T -> T", "max min"),
    (NUMBERS, "T T T -> T", "clamp"),
    (NUMBERS, "V V -> S", "dot"),
    (_SIGNED, "T -> T", "sign"),
    (SCALARS, "T T bool -> T", "select"),
    (SCALARS, "V V bools -> V", "select"),
    ((BOOL,), "T -> bool", "all any"),
    (_BITS, "T -> T", """countLeadingZeros countOneBits countTrailingZeros firstLeadingBit
        firstTrailingBit reverseBits subgroupAnd subgroupOr subgroupXor"""),
    (_BITS, "T u32 u32 -> T", "extractBits"),
    (_BITS, "T T u32 u32 -> T", "insertBits"),
    ((), "u32 u32 -> u32", "dot4U8Packed"),
    ((), "u32 u32 -> i32", "dot4I8Packed"),
    ((), "vec4f -> u32", "pack4x8snorm pack4x8unorm"),
    ((), "vec4i -> u32", "pack4xI8 pack4xI8Clamp"),
    ((), "vec4u -> u32", "pack4xU8 pack4xU8Clamp"),
    ((), "vec2f -> u32", "pack2x16snorm pack2x16unorm pack2x16float"),
    ((), "u32 -> vec4f", "unpack4x8snorm unpack4x8unorm"),
    ((), "u32 -> vec4i", "unpack4xI8"),
    ((), "u32 -> vec4u", "unpack4xU8"),
    ((), "u32 -> vec2f", "unpack2x16snorm unpack2x16unorm unpack2x16float"),
    ((), "-> nothing", "workgroupBarrier storageBarrier subgroupBarrier textureBarrier"),
    (NUMBERS, "T -> T", """subgroupAdd subgroupExclusiveAdd subgroupInclusiveAdd subgroupMul
        subgroupExclusiveMul subgroupInclusiveMul subgroupMax subgroupMin subgroupBroadcastFirst
        quadSwapDiagonal quadSwapX quadSwapY"""),
    (NUMBERS, "T u32 -> T", """subgroupBroadcast subgroupShuffle subgroupShuffleDown
        subgroupShuffleUp subgroupShuffleXor quadBroadcast"""),
    (NUMBERS, "T i32 -> T", "subgroupBroadcast subgroupShuffle quadBroadcast"),
    ((), "bool -> bool", "subgroupAll subgroupAny"),
    ((), "bool -> vec4u", "subgroupBallot"),
    ((), "-> bool", "subgroupElect"),
)  # fmt: skip
_FIXED: dict[str, Type | None] = {
    "nothing": None,
    "bool": BOOL,
    "i32": I32,
    "u32": U32,
    "vec2f": Vector(F32, 2),
    "vec4f": Vector(F32, 4),
    "vec4i": Vector(I32, 4),
    "vec4u": Vector(U32, 4),
}
_ATOMIC_OPERANDS = {"atomicLoad": 0, "atomicCompareExchangeWeak": 2} | {
    f"atomic{name}": 1
    for name in ("Store", "Add", "Sub", "Max", "Min", "And", "Or", "Xor", "Exchange")
}
_ON_POINTERS = {
    "arrayLength": "a pointer to a run-time sized array, as in `arrayLength(&data)`",
    "workgroupUniformLoad": "a pointer to workgroup memory",
    **{
        name: f"a pointer to an atomic, and {count} value(s) of its type"
        for name, count in _ATOMIC_OPERANDS.items()
    },
}


@frozen
class _Overload:
    scalars: tuple[Scalar, ...]
    parameters: tuple[str, ...]
    result: str

    def __str__(self) -> str:
        concrete = ", ".join(str(one) for one in self.scalars if "abstract" not in one.name)
        return f"({', '.join(self.parameters)})" + (f" of {concrete}" if concrete else "")


def _index_table() -> dict[str, list[_Overload]]:
    overloads: dict[str, list[_Overload]] = {}
    for scalars, signature, names in _TABLE:
        *parameters, _, result = signature.split()
        for name in names.split():
            overloads.setdefault(name, []).append(_Overload(scalars, tuple(parameters), result))
    return overloads


_OVERLOADS = _index_table()
BUILTIN_FUNCTIONS = frozenset([*_OVERLOADS, *_ON_POINTERS, "bitcast"])


def call_builtin(name: str, arguments: Arguments, span: Span) -> ir.Expression:
    if name == "subgroupBallot" and not arguments:
        arguments = [ir.Literal(BOOL, span, True)]  # wgpu's spelling
    if name == "textureBarrier":
        name = "storageBarrier"  # textures become storage buffers
    if name in _ON_POINTERS:
        typed = _match_pointer_function(name, arguments)
    else:
        matches = (_match(name, overload, arguments) for overload in _OVERLOADS[name])
        typed = next(filter(None, matches), None)
    if typed is None:
        wanted = _ON_POINTERS.get(name) or " or ".join(map(str, _OVERLOADS[name]))
        raise InvalidSource(
            f"type mismatch: `{name}` cannot take {describe(arguments)}",
            span,
            help=f"it takes {wanted}",
        )
    return fold(ir.Builtin(typed[0], span, name, tuple(typed[1])))


def bitcast(target: Type, arguments: Arguments, span: Span) -> ir.Expression:
    if len(arguments) != 1:
        raise InvalidSource(f"`bitcast` takes 1 argument, not {len(arguments)}", span)
    value = arguments[0]
    if isinstance(value, ir.Literal) and scalar_of(value.type) == ABSTRACT_INT:
        value = to_scalar(value, I32 if max(flatten(value.value)) in RANGES[I32] else U32)
    value = concretize(value)
    sizes = [
        size_of(type_) if isinstance(type_, Scalar | Vector) and scalar_of(type_) != BOOL else None
        for type_ in (value.type, target)
    ]
    if sizes[0] is None or sizes[0] != sizes[1]:
        raise InvalidSource(f"type mismatch: cannot bitcast {value.type} to {target}", span)
    return value if value.type == target else fold(ir.Builtin(target, span, "bitcast", (value,)))


def _match(name: str, overload: _Overload, arguments: Arguments) -> Typed | None:
    if len(arguments) != len(overload.parameters):
        return None
    generic: Any = None
    if overload.scalars:
        pairs = zip(arguments, overload.parameters, strict=True)
        deciding = [value for value, word in pairs if word not in (*_FIXED, "bools", "i32s")]
        is_constant = name in CONSTANT_FUNCTIONS and all(
            isinstance(value, ir.Literal) for value in arguments
        )
        scalar = common_scalar(deciding, overload.scalars, concrete=not is_constant)
        if scalar is None or not _has_shape(arguments[0].type, overload.parameters[0]):
            return None
        generic = with_scalar(arguments[0].type, scalar)
    wanted = [_instantiate(word, generic) for word in overload.parameters]
    converted = [value for value in map(try_coerce, arguments, wanted) if value is not None]
    if len(converted) < len(arguments):
        return None
    return _instantiate(overload.result, generic), converted


def _has_shape(type_: Type | None, word: str) -> bool:
    match type_:
        case Scalar():
            return word == "T"
        case Vector():
            return word in ("T", "V", f"vec{type_.count}")
        case Matrix():
            return word == "M" or (word == "square" and type_.count == type_.element.count)
    return False


def _instantiate(word: str, generic: Any) -> Any:
    """The type that a word of a signature stands for, given that of the first argument."""
    match word:
        case "S":
            return scalar_of(generic)
        case "bools":
            return with_scalar(generic, BOOL)
        case "i32s":
            return with_scalar(generic, I32)
        case "transposed":
            return Matrix(Vector(generic.element.element, generic.count), generic.element.count)
        case "frexp":
            return _result_struct(word, fract=generic, exp=with_scalar(generic, I32))
        case "modf":
            return _result_struct(word, fract=generic, whole=generic)
    return _FIXED.get(word, generic)


def _result_struct(function: str, **members: Type) -> Struct:
    name = f"__{function}_result<{next(iter(members.values()))}>"
    return lay_out(name, [(member, type_, None, None) for member, type_ in members.items()])


def _match_pointer_function(name: str, arguments: Arguments) -> Typed | None:
    pointer = arguments[0].type if arguments else None
    if not isinstance(pointer, Pointer) or len(arguments) != 1 + _ATOMIC_OPERANDS.get(name, 0):
        return None
    target = pointer.target
    if name == "arrayLength":
        is_open = isinstance(target, Array) and not target.count and not is_override_sized(target)
        return (U32, arguments) if is_open and not is_byte_buffer(target) else None
    if name == "workgroupUniformLoad":
        loaded = target.element if isinstance(target, Atomic) else target
        is_loadable = pointer.space == "workgroup" and is_constructible(loaded)
        return (loaded, arguments) if is_loadable else None
    if not isinstance(target, Atomic):
        return None
    values = [value for one in arguments[1:] if (value := try_coerce(one, target.element))]
    if len(values) < len(arguments) - 1:
        return None
    result: Type | None = None if name == "atomicStore" else target.element
    if name == "atomicCompareExchangeWeak":
        result = _result_struct("atomic_compare_exchange", old_value=target.element, exchanged=BOOL)
    return result, [arguments[0], *values]
