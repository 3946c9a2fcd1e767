"""An idiom gives the same graph as one kernel, and cut into dispatches at any places.

A program is a list of stages, `name[count] = expression of i`. A stage that is cut off gets a
dispatch and a buffer of its own. Any other is a function, which its readers call.
"""

import itertools
import math
import re

import numpy as np
import pytest

import nxpu
from tests.support.command import Model, floats
from tests.support.kernels import entry, kernel
from tests.support.references import assert_matches, gelu, sigmoid, softmax

LOOPS = {"sum": ("0.0", "t + {}"), "max": ("-1e30", "max(t, {})")}
STAGE = re.compile(r"(\w+)\[(\d+)\] = (?:(sum|max)\{(.+?)\} )?(.+)")


def source(stages, cuts, inputs):
    """`sum{k < 7u} e` and `max{...} e` are loops. `x(j)` is element j of a stage or an input."""
    functions = [f"fn {name}(i: u32) -> f32 {{ return {name}_[i]; }}" for name in inputs]
    buffers, entries = [f"{name}_" for name in inputs], []
    for position, stage in enumerate(stages):
        name, count, loop, test, value = STAGE.fullmatch(stage).groups()
        body = f"let t = {value};"
        if loop:
            seed, step = LOOPS[loop]
            body = f"var t = {seed}; for (var k = 0u; {test}; k++) {{ t = {step.format(value)}; }}"
        if position in cuts or stage is stages[-1]:
            buffers.append(f"{name}_!")
            entries.append(f"if (i >= {count}u) {{ return; }} {body} {name}_[i] = t;")
            body = f"let t = {name}_[i];"
        functions.append(f"fn {name}(i: u32) -> f32 {{ {body} return t; }}")
    declarations = kernel("", "", " ".join(buffers), more="\n".join(functions))
    steps = [entry(f"s{n}", body, "256") for n, body in enumerate(entries)]
    return "\n".join([declarations, *steps]), len(steps)


def compiled(stages, cuts, inputs):
    text, count = source(stages, cuts, inputs)
    names = [f"s{n}" for n in range(count)]
    result = nxpu.compile(
        nxpu.Source(text),
        entries=names,
        dispatch=dict.fromkeys(names, [1]),
        shapes={f"{name}_": array.shape for name, array in inputs.items()},
        verify="none",
    )
    return Model(result.model)


PROGRAMS = {}
X, GAIN, BIAS = 3 * floats(5, 7), floats(7, seed=1), floats(7, seed=2)
Q, K, V = floats(5, 3), floats(5, 3, seed=1), floats(5, 4, seed=2)


def program(name, ops, expected, *stages, **inputs):
    PROGRAMS[name] = sorted(ops.split()), expected, stages, inputs or {"x": X}


def powers(rate="", of="x", width=7, test="k < 7u", power="{}"):
    """The stages up to `e`, the powers, and `z`, their sums."""
    at, size = f"i * {width}u + k", 5 * width
    return (
        f"m[5] = max{{{test}}} {of}({at})",
        f"d[{size}] = ({of}(i) - m(i / {width}u)){rate}",
        f"e[{size}] = {power.format('exp(d(i))')}",
        f"z[5] = sum{{{test}}} e({at})",
    )


SHARE = "y[35] = e(i) / z(i / 7u)"
program("softmax", "SOFTMAX", softmax(X), *powers(), SHARE)
program("temperature", "SOFTMAX", softmax(X / 0.7), *powers(" / 0.7"), SHARE)
program(
    "reciprocal", "SOFTMAX", softmax(X), *powers(), "r[5] = 1.0 / z(i)", "y[35] = e(i) * r(i / 7u)"
)
program(
    "softmax of columns",
    "TRANSPOSE SOFTMAX TRANSPOSE",
    softmax(X, 0),
    "m[7] = max{k < 5u} x(k * 7u + i)",
    "e[35] = exp(x(i) - m(i % 7u))",
    "z[7] = sum{k < 5u} e(k * 7u + i)",
    "y[35] = e(i) / z(i % 7u)",
)
LOG = np.log(softmax(X))
program(
    "log-softmax", "LOG_SOFTMAX", LOG, *powers(), "l[5] = log(z(i))", "y[35] = d(i) - l(i / 7u)"
)
program(
    "log-sum-exp",
    "LOG_SOFTMAX",
    LOG,
    *powers(),
    "l[5] = m(i) + log(z(i))",
    "y[35] = x(i) - l(i / 7u)",
)
EMPTY = np.where(np.arange(5)[:, None] == 2, -np.inf, X).astype(np.float32)
for name, share in {
    "tested": "select(0.0, e(i) / z(i / 7u), z(i / 7u) > 0.0)",
    "floored": "e(i) / max(z(i / 7u), 1e-9)",
    "inverted": "e(i) * select(1.0 / z(i / 7u), 0.0, z(i / 7u) == 0.0)",
}.items():
    program(
        f"an empty row, {name}",
        "REDUCE_MAX GREATER_EQUAL SOFTMAX SELECT_V2",
        softmax(X) * np.isfinite(EMPTY),
        *powers(),
        f"y[35] = {share}",
        x=EMPTY,
    )
program(
    "a masked softmax",
    "SELECT_V2 SOFTMAX SELECT_V2",
    softmax(np.where(np.tri(5, 7, 2), X, -np.inf)),
    *powers(test="k <= i + 2u"),
    "y[35] = select(0.0, e(i) / z(i / 7u), i % 7u <= i / 7u + 2u)",
)

SCORES = ("p[25] = sum{k < 3u} q(i / 5u * 3u + k) * w(i % 5u * 3u + k)", "s[25] = p(i) * 0.6")
CAUSAL = softmax(np.where(np.tri(5), Q @ K.T * 0.6, -np.inf)) @ V
ATTENTION, QKV = "BATCH_MATMUL MUL SOFTMAX BATCH_MATMUL", {"q": Q, "w": K, "v": V}


def mixed(name, weights, test="k < 5u"):
    return f"{name}[20] = sum{{{test}}} {weights}(i / 4u * 5u + k) * v(k * 4u + i % 4u)"


program(
    "attention",
    ATTENTION,
    softmax(Q @ K.T * 0.6) @ V,
    *SCORES,
    *powers("", "s", 5, "k < 5u"),
    "a[25] = e(i) / z(i / 5u)",
    mixed("y", "a"),
    **QKV,
)
program(
    "causal attention, divided last",
    f"{ATTENTION} ADD",
    CAUSAL,
    *SCORES,
    *powers("", "s", 5, "k <= i"),
    mixed("o", "e", "k <= i / 4u"),
    "y[20] = o(i) / max(z(i / 4u), 1e-9)",
    **QKV,
)
program(
    "causal attention, with zeros",
    f"{ATTENTION} ADD",
    CAUSAL,
    *SCORES,
    *powers("", "s", 5, "k <= i", "select(0.0, {}, i % 5u <= i / 5u)"),
    "a[25] = e(i) / z(i / 5u)",
    mixed("y", "a", "k <= i / 4u"),
    **QKV,
)

CENTRED = X - X.mean(1, keepdims=True)
program(
    "layer norm",
    "MEAN SUB MUL MEAN ADD RSQRT MUL MUL ADD",
    CENTRED / np.sqrt(X.var(1, keepdims=True) + 1e-5) * GAIN + BIAS,
    "s[5] = sum{k < 7u} x(i * 7u + k)",
    "c[35] = x(i) - s(i / 7u) / 7.0",
    "q[35] = c(i) * c(i)",
    "v[5] = sum{k < 7u} q(i * 7u + k)",
    "r[5] = sqrt(v(i) / 7.0 + 1e-5)",
    "n[35] = c(i) / r(i / 7u)",
    "y[35] = n(i) * g(i % 7u) + b(i % 7u)",
    x=X,
    g=GAIN,
    b=BIAS,
)
program(
    "RMS norm",
    "MUL MEAN ADD RSQRT MUL MUL",
    X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-5) * GAIN,
    "q[35] = x(i) * x(i)",
    "v[5] = sum{k < 7u} q(i * 7u + k)",
    "r[5] = inverseSqrt(v(i) / 7.0 + 1e-5)",
    "n[35] = x(i) * r(i / 7u)",
    "y[35] = n(i) * g(i % 7u)",
    x=X,
    g=GAIN,
)


def activation(name, ops, expected, *expressions, **inputs):
    """The expressions are the stages a, b, c and so on. `x` stands for `x(i)`."""
    names = [*"abcdefg"[: len(expressions) - 1], "y"]
    called = (re.sub(r"\b([a-gux])\b(?!\()", r"\1(i)", each) for each in expressions)
    stages = (f"{n}[35] = {value}" for n, value in zip(names, called, strict=True))
    program(name, ops, expected, *stages, **inputs)


CUBIC, UP = ("x * x * x", "x + 0.044715 * a"), floats(5, 7, seed=3)
activation("GELU by tanh", "GELU", gelu(X), *CUBIC, "tanh(0.7978845608 * b)", "0.5 * x * (1.0 + c)")
activation(
    "GELU by a sigmoid",
    "GELU",
    gelu(X),
    *CUBIC,
    "exp(-1.5957691216 * b)",
    "1.0 / (1.0 + c)",
    "x * d",
)
activation(
    "GELU by erf",
    "GELU",
    X / 2 * (1 + np.vectorize(math.erf)(X / math.sqrt(2))),
    "x * 0.70710678",
    "1.0 / (1.0 + 0.3275911 * abs(a))",
    "((1.061405429 * b - 1.453152027) * b + 1.421413741) * b - 0.284496736",
    "sign(a) * (1.0 - (c * b + 0.254829592) * b * exp(-a * a))",
    "0.5 * x * (1.0 + d)",
)
activation(
    "a gate of GELU",
    "GELU MUL",
    gelu(X) * UP,
    *CUBIC,
    "1.0 + tanh(0.7978845608 * b)",
    "u * 0.5 * x * c",
    x=X,
    u=UP,
)
activation("SiLU", "LOGISTIC MUL", X * sigmoid(X), "-x", "exp(a)", "1.0 + b", "x / c")
activation(
    "a stable sigmoid",
    "LOGISTIC",
    sigmoid(X),
    "exp(-abs(x))",
    "1.0 + a",
    "select(a / b, 1.0 / b, x >= 0.0)",
)
activation("tanh", "TANH", np.tanh(X), "exp(2.0 * x)", "2.0 / (a + 1.0)", "1.0 - b")
activation(
    "hard swish",
    "HARD_SWISH",
    X * (X + 3).clip(0, 6) / 6,
    "x + 3.0",
    "clamp(a, 0.0, 6.0)",
    "x * b",
    "c / 6.0",
)
ELU = np.where(X > 0, X, np.expm1(X))
activation("ELU", "ELU", ELU, "exp(x)", "a - 1.0", "select(b, x, x > 0.0)")
activation(
    "leaky ReLU",
    "LEAKY_RELU",
    np.maximum(X, 0.1 * X),
    "max(x, 0.0)",
    "min(x, 0.0)",
    "b * 0.1",
    "a + c",
)


def cuts_of(stages):
    """Each place alone, each pair of neighbours, all places, and all but one."""
    places = range(len(stages) - 1)
    few = [(), *((place,) for place in places), *itertools.pairwise(places)]
    many = [tuple(places), *itertools.combinations(places, len(places) - 1)]
    return list(dict.fromkeys([*few, *many]))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_graph_is_the_same_wherever_the_kernel_is_cut(name):
    ops, expected, stages, inputs = PROGRAMS[name]
    for cuts in cuts_of(stages):
        model = compiled(stages, cuts, inputs)
        assert sorted(op for op in model.ops if op != "RESHAPE") == ops, cuts
        (result,) = model(**{f"{key}_": array for key, array in inputs.items()}).values()
        assert_matches(result, expected)
