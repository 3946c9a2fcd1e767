import math

import numpy as np
import pytest

from grammar import ir
from grammar.constants.functions import CONSTANT_FUNCTIONS
from grammar.constants.numbers import flatten
from grammar.diagnostics import InvalidSource
from grammar.types import F32, scalars_of
from tests.support.wgsl import entry_of, kernel, refusal


def value_of(expression):
    (statement,) = entry_of(f"let x = {expression};", "enable f16;").function.body
    assert isinstance(statement.value, ir.Literal)
    return statement.value


@pytest.mark.parametrize(
    ("expression", "type_", "value"),
    [
        ("7 / 2 + 0.5", "f32", 3.5),
        ("-7 / 2", "i32", -3),
        ("-7 % 2", "i32", -1),
        ("1 + 2u", "u32", 3),
        ("0u - 1u", "u32", 2**32 - 1),
        ("2147483647i + 1i", "i32", -(2**31)),
        ("-2147483648", "i32", -(2**31)),
        ("(1 << 40) >> 38", "i32", 4),
        ("16777217.0 - 16777216.0", "f32", 1.0),
        ("16777217f - 16777216f", "f32", 0.0),
        ("0.1h", "f16", float(np.float16(0.1))),
        ("3.4028235e38", "f32", float(np.finfo(np.float32).max)),
        ("0x1.8p1f + .5 + 1. + 1e1 + 0x.8", "f32", 15.0),
        ("0x1f", "i32", 31),
        ("0x1e+2", "i32", 32),
        ("u32(-1i)", "u32", 2**32 - 1),
        ("i32(-2.9)", "i32", -2),
        ("u32(-2.9f)", "u32", 0),
        ("i32(1e20f)", "i32", 2147483520),
        ("f32(true) + f32(bool(2))", "f32", 2.0),
        ("-bitcast<f32>(0x7f800000u)", "f32", -math.inf),
        ("bitcast<vec2h>(0x40003c00u)", "vec2<f16>", (1.0, 2.0)),
        ("vec4(vec2(1, 2).yx, 3u, 4)", "vec4<u32>", (2, 1, 3, 4)),
        ("array(1, 2.5)[0]", "f32", 1.0),
        ("array<vec2i, 2>()", "array<vec2<i32>, 2>", ((0, 0), (0, 0))),
        ("mat2x3(1, 2, 3, 4, 5, 6)[1]", "vec3<f32>", (4.0, 5.0, 6.0)),
        ("false && 1 / 0 == 0", "bool", False),
        ("1 + 2 * 3 << 1 | 1", "i32", 15),
        ("5--3", "i32", 8),
    ],
)
def test_value_and_type(expression, type_, value):
    literal = value_of(expression)
    assert (str(literal.type), repr(literal.value)) == (type_, repr(value))


@pytest.mark.parametrize(
    "expression",
    [
        *("1 / 0", "1.0 / 0.0", "1u % 0u", "1e39f", "1e38f * 10", "f16(70000)", "u32(-1)"),
        *("2147483648", "4294967296u", "9223372036854775807 + 1", "1u << 32u", "2u << 31u"),
        *("log(0.0)", "sqrt(-1.0)", "exp(1e3)", "normalize(vec2(0.0))", "clamp(1, 3, 2)"),
        *("extractBits(1u, 30, 3)", "array(1, 2)[2]", "vec2(1)[-1]", "pack2x16float(vec2(1e6))"),
    ],
)
def test_no_value(expression):
    assert refusal(kernel(f"let x = {expression};", "enable f16;"), InvalidSource).span.line == 3


FLOATS = ("vec3f(0.3, 0.55, 0.8)", "vec3f(1.25, 2.5, 3.5)", "vec3f(0.7, 1.9, -1.5)")
SIGNED = "vec4f(-2.5, -0.3, 0.6, 3.5)"
INTEGERS = ("vec4i(-77, 0, -1, 123456)", "vec4u(0xf0000100u, 0, 1, 0x12345678)")
MATRIX = "mat3x3f(2, 1, 0.5, -1, 3, 4, 0, 7, 1)"
NARROW = "mat2x3f(1, 2, 9, -4, 5, 6)"
OPERATIONS = [
    # Each row: expressions of a, b and c, and the values of those.
    ("acos(a) asin(a) atan(a) atanh(a) asinh(a) cos(a) cosh(a) sin(a) sinh(a) tan(a)", *FLOATS),
    ("tanh(a) exp(a) exp2(a) log(a) log2(a) sqrt(a) inverseSqrt(a) acosh(b) degrees(a)", *FLOATS),
    ("radians(a) length(a) normalize(a) atan2(a,c) pow(b,c) step(a,c) distance(a,b)", *FLOATS),
    ("dot(a,c) cross(a,c) reflect(a,c) fma(a,b,c) mix(a,b,c) mix(a,b,c.x) clamp(c,a,b)", *FLOATS),
    ("smoothstep(a,b,c) faceForward(a,b,c) refract(a,c,a.x) min(a,c) max(a,c) c%a c/a", *FLOATS),
    ("select(a,b,a<c) all(a<c) any(a<c) ldexp(a,vec3i(c)) vec3u(b) a*b.x-c", *FLOATS),
    ("abs(a) ceil(a) floor(a) round(a) trunc(a) fract(a) sign(a) saturate(a)", SIGNED),
    ("frexp(a).fract frexp(a).exp modf(a).fract modf(a).whole quantizeToF16(a.xw)", SIGNED),
    ("pack4x8snorm(a) pack4x8unorm(a) pack2x16snorm(a.yz) pack2x16unorm(a.yz)", SIGNED),
    ("pack2x16float(a.xw) bitcast<vec4i>(a)", SIGNED),
    *(
        (expressions, value, "5u", "9u")
        for value in INTEGERS
        for expressions in (
            "countLeadingZeros(a) countTrailingZeros(a) countOneBits(a) reverseBits(a) abs(a)",
            "firstLeadingBit(a) firstTrailingBit(a) extractBits(a,b,c) insertBits(a,a.wzyx,b,c)",
            "~a a>>vec4(b) a*a a/7 a^a.wzyx dot(a,a) vec4f(a) vec4i(a) vec4u(a)",
        )
    ),
    ("pack4xI8(a) pack4xI8Clamp(a) pack4xU8(b) pack4xU8Clamp(b) sign(a)", *INTEGERS),
    ("unpack4x8snorm(a) unpack4x8unorm(a) unpack2x16snorm(a) unpack2x16unorm(a)", "0x80c37f05u"),
    ("unpack2x16float(a) unpack4xI8(a) unpack4xU8(a)", "0xc0c33f05u"),
    ("dot4I8Packed(a,b) dot4U8Packed(a,b)", "0x80c37f05u", "0x02fe9103u"),
    ("determinant(a) (a*b)[1] b*c.xy c*b transpose(b)[2] (a*c.x-a)[2]", MATRIX, NARROW, FLOATS[2]),
]
CASES = [(one, arguments) for row, *arguments in OPERATIONS for one in row.split()]


def bind(keyword, arguments):
    return "".join(
        f"{keyword} {name} = {value};" for name, value in zip("abc", arguments, strict=False)
    )


def test_the_table_has_every_constant_function():
    called = {expression.replace("<", "(").partition("(")[0] for expression, _ in CASES}
    assert called >= CONSTANT_FUNCTIONS


def test_folding_agrees_with_a_device_at_run_time():
    compute = pytest.importorskip("wgpu.utils.compute")
    blocks, expected = [], []
    for expression, arguments in CASES:
        (statement,) = entry_of(f"{bind('const', arguments)} let x = {expression};").function.body
        literal = statement.value
        lanes = flatten(literal.value)
        stores = ""
        for lane, (_, scalar) in enumerate(scalars_of(literal.type)):
            value = f"x[{lane}]" if len(lanes) > 1 else "x"
            word = f"bitcast<u32>({value})" if scalar == F32 else f"u32({value})"
            stores += f"out[{len(expected)}] = {word};"
            expected.append((expression, arguments[0], scalar, lanes[lane]))
        # Never true, but the driver cannot know, so it does not fold the expression itself.
        hidden = f"{bind('var', arguments)} if arrayLength(&out) == 1 {{ a += a; }}"
        blocks.append(f"{{ {hidden} let x = {expression}; {stores} }}")
    output = "@group(0) @binding(0) var<storage, read_write> out: array<u32>;"
    shader = kernel("\n".join(blocks), output)
    words = np.array(compute.compute_with_buffers({}, {0: (len(expected), "I")}, shader, n=1)[0])
    for word, (expression, first, scalar, value) in zip(words, expected, strict=True):
        if scalar == F32:
            # WGSL lets a device's inverse trigonometry be this coarse.
            assert word.view(np.float32) == pytest.approx(value, rel=1e-3), expression
        else:
            assert word == value % 2**32, (expression, first)
