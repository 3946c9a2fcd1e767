"""Arithmetic, activations and their near misses."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each, integers
from tests.support.references import gelu, sigmoid

X = np.concatenate([np.linspace(-9, 9, 73), floats(27)]).astype(np.float32)


def function_of_v(expression):
    return each(len(X), f"let v = x[i]; y[i] = {expression};")


ACTIVATIONS = [
    ("RELU", "max(v, 0.0)", np.maximum(X, 0)),
    ("RELU", "select(0.0, v, v > 0.0)", np.maximum(X, 0)),
    ("RELU", "0.5 * (v + abs(v))", np.maximum(X, 0)),
    ("RELU6", "min(6.0, max(0.0, v))", X.clip(0, 6)),
    ("RELU_N1_TO_1", "clamp(v, -1.0, 1.0)", X.clip(-1, 1)),
    ("LEAKY_RELU", "select(0.1 * v, v, v >= 0.0)", np.maximum(X, 0.1 * X)),
    ("LEAKY_RELU", "max(v, v * 0.25)", np.maximum(X, 0.25 * X)),
    ("LOGISTIC", "1.0 / (1.0 + exp(-v))", sigmoid(X)),
    ("LOGISTIC", "0.5 + 0.5 * tanh(v / 2.0)", sigmoid(X)),
    ("TANH", "1.0 - 2.0 / (exp(2.0 * v) + 1.0)", np.tanh(X)),
    ("RELU", "v * step(0.0, v)", np.maximum(X, 0)),
    ("HARD_SWISH", "v * clamp(v + 3.0, 0.0, 6.0) / 6.0", X * (X + 3).clip(0, 6) / 6),
    ("ELU", "select(exp(v) - 1.0, v, v > 0.0)", np.where(X > 0, X, np.expm1(X))),
    ("GELU", "v / (1.0 + exp(-1.5957691216 * (v + 0.044715 * v * v * v)))", gelu(X)),
]

NEAR_MISSES = [
    ("RELU", "select(0.0, v, v > 0.01)", np.where(X > 0.01, X, 0)),
    ("RELU6", "clamp(v, 0.0, 6.01)", X.clip(0, 6.01)),
    ("RELU_N1_TO_1", "clamp(v, -1.0, 1.01)", X.clip(-1, 1.01)),
    ("LEAKY_RELU", "select(0.1 * v, v, v >= 1.0)", np.where(X >= 1, X, 0.1 * X)),
    ("LOGISTIC", "1.0 / (1.01 + exp(-v))", 1 / (1.01 + np.exp(-X))),
    ("RELU", "max(v + 8388608.0, 8388608.0) - 8388608.0", np.maximum(X + 2**23, 2**23) - 2**23),
    ("HARD_SWISH", "v * clamp(v + 3.0, 0.0, 6.0) / 6.1", X * (X + 3).clip(0, 6) / 6.1),
    ("ELU", "select(1.1 * (exp(v) - 1.0), v, v > 0.0)", np.where(X > 0, X, 1.1 * np.expm1(X))),
    ("GELU", "v / (1.0 + exp(-1.702 * v))", X * sigmoid(1.702 * X)),
]


@pytest.mark.parametrize(("op", "expression", "expected"), ACTIVATIONS)
def test_an_activation_is_one_op_however_it_is_spelled(op, expression, expected):
    model = function_of_v(expression)
    assert model.ops == [op]
    model.check(expected, x=X)


@pytest.mark.parametrize(("op", "expression", "expected"), NEAR_MISSES)
def test_a_function_close_to_an_activation_is_not_it(op, expression, expected):
    model = function_of_v(expression)
    assert model.ops != [op]
    model.check(expected, x=X)


SLOPES = np.resize(np.float32([0.1, 0.2, -0.3, 1.4]), 100)


@pytest.mark.parametrize(
    ("expression", "is_prelu", "expected"),
    [
        ("select(a * v, v, v > 0.0)", True, np.where(X > 0, X, SLOPES * X)),
        ("max(v, 0.0) + a * min(v, 0.0)", True, np.where(X > 0, X, SLOPES * X)),
        ("select(a * v, v, v < 0.0)", False, np.where(X < 0, X, SLOPES * X)),
        ("select(a * v, v, v > 0.5)", False, np.where(X > 0.5, X, SLOPES * X)),
    ],
)
def test_a_slope_for_each_channel(expression, is_prelu, expected):
    model = each(
        100, f"let a = array(0.1, 0.2, -0.3, 1.4)[i % 4u]; let v = x[i]; y[i] = {expression};"
    )
    assert (model.arithmetic == ["PRELU"]) == is_prelu
    model.check(expected, x=X)


GELU = "0.5 * v * (1.0 + tanh(0.7978845608 * (v + 0.044715 * v * v * v)))"


def test_a_gelu_that_is_cut_off_stays_zero_at_minus_infinity():
    body = f"let v = x[i]; y[i] = select({GELU}, 0.0, v < -10.0);"
    model = each(3, body)
    assert model.ops == ["MAXIMUM", "GELU"]
    model.check([0, 0, gelu(1.0)], x=[-np.inf, -1e30, 1])
    assert each(3, body, assume_finite=True).ops == ["GELU"]


def test_a_gelu_with_the_constants_of_f16():
    model = each(100, f"let v = x[i]; y[i] = {GELU};", "x:f16 y:f16!")
    assert model.arithmetic == ["CAST", "GELU", "CAST"]
    np.testing.assert_allclose(model(x=X)["y"], gelu(X), 2e-3, 1e-3)


def test_a_tiny_floor_is_no_relu():
    model = function_of_v("log(max(v, 1e-9))")
    assert "RELU" not in model.ops
    model.check(np.log(np.maximum(X, 1e-9)), x=X)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("select(max(v, 0.0), 0.0, v > 5000.0)", [0, 3, 0]),
        ("clamp(v, 0.0, 65504.0)", [0, 3, 65504]),
        ("select(max(v, 0.0), 7.0, v == -1e6)", [7, 3, 1e6]),
    ],
)
def test_a_function_that_differs_from_relu_only_far_out(expression, expected):
    model = each(3, f"let v = x[i]; y[i] = {expression};")
    assert model(x=[-1e6, 3, 1e6])["y"].tolist() == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("fract(v) + sign(v)", X - np.floor(X) + np.sign(X)),
        ("round(v) + 100.0 * trunc(v)", np.rint(X) + 100 * np.trunc(X)),
        ("v % 2.5", np.fmod(X, 2.5)),
        ("f32(i32(v)) + f32(u32(v))", np.trunc(X) + np.trunc(X).clip(0)),
        ("exp2(v) * log2(abs(v) + 1.0)", np.exp2(X) * np.log2(abs(X) + 1)),
        ("pow(abs(v), 1.5) - sin(v) * cos(v)", abs(X) ** 1.5 - np.sin(X) * np.cos(X)),
        ("atan2(v, 2.0) + step(1.0, v)", np.arctan2(X, 2) + (X >= 1)),
        ("f32(i) * v", np.arange(100) * X),
    ],
)
def test_float_built_ins(expression, expected):
    model = function_of_v(expression)
    assert model.is_native
    model.check(expected, x=X)


EDGES = [0, 1, 2, 7, 255, 2**16, 2**31 - 1, 2**31, 2**31 + 5, 2**32 - 7, 2**32 - 1]


def signed(value):
    return value - 2**32 * (value >> 31)


def quotient(a, b):
    return a if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("a * b + a - 3u", lambda a, b: a * b + a - 3),
        ("u32(a < b)", lambda a, b: a < b),
        ("u32(i32(a) < i32(b))", lambda a, b: signed(a) < signed(b)),
        ("min(a, b)", min),
        ("a / b", quotient),
        ("a % b", lambda a, b: a % b if b else 0),
        ("a / 7u + b % 10u", lambda a, b: a // 7 + b % 10),
        ("u32(i32(a) / i32(b))", lambda a, b: quotient(signed(a), signed(b))),
        ("u32(i32(a) % 4) + b", lambda a, b: signed(a) - 4 * quotient(signed(a), 4) + b),
        ("a >> b", lambda a, b: a >> b % 32),
        ("u32(i32(a) >> b)", lambda a, b: signed(a) >> b % 32),
        ("a << b", lambda a, b: a << b % 32),
        ("(a & b) + 3u * (a | b) + 5u * (a ^ b)", lambda a, b: (a & b) + 3 * (a | b) + 5 * (a ^ b)),
        ("countOneBits(a) + ~b", lambda a, b: a.bit_count() + ~b),
        ("countLeadingZeros(a ^ b)", lambda a, b: 32 - (a ^ b).bit_length()),
    ],
)
def test_integers_at_the_ends_of_their_range(expression, reference):
    count = len(EDGES)
    body = f"let a = x[i / {count}]; let b = z[i % {count}]; y[i] = {expression};"
    model = each(count**2, body, "x:u32 z:u32 y:u32!")
    words = np.array(EDGES, np.uint32)
    model.check([reference(a, b) % 2**32 for a in EDGES for b in EDGES], x=words, z=words)


def test_operands_broadcast_without_being_copied():
    model = each(105, "y[i] = x[i] * gain[i / 7 % 5] + bias[i % 7];", "x gain bias y!")
    assert model.arithmetic == ["MUL", "ADD"]
    x, gain, bias = floats(3, 5, 7), floats(5, 1), floats(7)
    model.check(x * gain + bias, x=x, gain=gain, bias=bias)


def test_half_precision_buffers_keep_their_type():
    model = each(20, "y[i] = x[i] * 2.0h + 1.0h;", "x:f16 y:f16!")
    x = integers(-50, 50, 20, dtype=np.float16)
    assert model(x=x)["y"].dtype == np.float16
    model.check(x * 2 + 1, x=x)


def test_a_buffer_updated_in_place_is_an_input_and_an_output():
    x, y = floats(20), floats(20, seed=1)
    each(20, "y[i] += 2.0 * x[i]; y[i] *= y[i];").check((y + 2 * x) ** 2, x=x, y=y)
