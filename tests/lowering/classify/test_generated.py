"""Kernels as the generators of WebGPU frameworks write them."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.command import floats
from tests.support.compiled import each


def unrolled(width, lanes, size, stride, combine, skipped=()):
    """Each invocation has `lanes` pixels of a row, and each tap only the checks that can fail.

    `combine` is given the load and the tap. The (lane, tap) pairs in `skipped` are left out.
    """
    groups, pad = -(-width // stride) // lanes, size // 2
    body = f"let row = i / {groups}; let p = i32(i % {groups}) * {lanes * stride};"
    for lane in range(lanes):
        body += f"var a{lane} = start();"
        for tap in (tap for tap in range(size) if (lane, tap) not in skipped):
            first = lane * stride + tap - pad
            last = first + (groups - 1) * lanes * stride
            tests = [f"p >= {-first}"] * (first < 0) + [f"p < {width - first}"] * (last >= width)
            step = combine(f"a{lane}", f"x[i32(row) * {width} + p + {first}]", tap)
            body += f"if ({' && '.join(tests) or 'true'}) {{ a{lane} = {step}; }}"
        body += f"y[i * {lanes} + {lane}] = max(a{lane} + b[row], 0);"
    return 5 * groups, body


def windows(x, size, stride, fill):
    padded = np.pad(x, [(0, 0), (size // 2,) * 2], constant_values=fill)
    return sliding_window_view(padded, size, 1)[:, ::stride]


def weighted(total, x, tap):
    return f"{total} + {x} * w[{tap}]"


SHAPES = [(16, 4, 3, 1), (8, 4, 3, 1), (4, 4, 3, 1), (12, 3, 5, 1), (16, 4, 3, 2), (32, 4, 7, 2)]
FROM_ZERO = "fn start() -> f32 { return 0; }"


@pytest.mark.parametrize("width, lanes, size, stride", [*SHAPES, (4, 2, 5, 1)])
def test_lanes_with_their_own_bounds_checks_are_one_convolution(width, lanes, size, stride):
    model = each(*unrolled(width, lanes, size, stride, weighted), "x w b y!", more=FROM_ZERO)
    x, w, b = floats(5, width), floats(size), floats(5)
    assert model.is_native and [op for op in model.arithmetic if op != "PAD"] == ["CONV_2D", "ADD"]
    model.check(np.maximum(windows(x, size, stride, 0) @ w + b[:, None], 0), x=x, w=w, b=b)


@pytest.mark.parametrize("width, lanes, size, stride", SHAPES)
def test_lanes_with_their_own_bounds_checks_are_one_pool(width, lanes, size, stride):
    count, body = unrolled(width, lanes, size, stride, lambda a, x, _: f"max({a}, {x})")
    model = each(count, body, "x b y!", more="fn start() -> f32 { return -3.4028234e38; }")
    x, b = floats(5, width), floats(5)
    assert model.is_native and model.ops.count("MAX_POOL_2D") == 1 and len(model.arithmetic) <= 4
    model.check(np.maximum(windows(x, size, stride, -np.inf).max(-1) + b[:, None], 0), x=x, b=b)


@pytest.mark.parametrize("skipped", [(0, 0), (1, 2), (3, 1)])
def test_a_lane_that_lacks_a_tap_keeps_lacking_it(skipped):
    model = each(*unrolled(16, 4, 3, 1, weighted, [skipped]), "x w b y!", more=FROM_ZERO)
    x, w, b = floats(5, 16), floats(3), floats(5)
    taps = windows(x, 3, 1, 0).copy()
    taps[:, skipped[0] :: 4, skipped[1]] = 0
    model.check(np.maximum(taps @ w + b[:, None], 0), x=x, w=w, b=b)


@pytest.mark.parametrize("second, joins", [(24, True), (23, False)])
def test_a_sum_of_parts_that_do_not_overlap_is_a_concatenation(second, joins):
    model = each(
        24 + 12,
        "var sum = 0.0; if (i < 24) { sum += x[i / 2]; }"
        f"if (i >= {second}) {{ sum += z[i - {second}]; }} y[i] = sum;",
        "x z y!",
        shapes={"z": [36 - second]},
    )
    x, z = floats(12), floats(36 - second)
    assert ("CONCATENATION" in model.ops and "ADD" not in model.ops) == joins
    model.check(np.pad(x.repeat(2), (0, 12)) + np.pad(z, (second, 0)), x=x, z=z)


POWER = """let a = x[i]; let e = n[0];
    let sign = select(sign(a), 1.0, round(abs(e) % 2) != 1);
    y[i] = select(sign * pow(abs(a), e), 1.0, e == 0);"""


@pytest.mark.parametrize("exponent", [0, 2, 3])
def test_a_weight_of_one_element_decides_the_tests_on_it(exponent):
    model, x = each(10, POWER, "x n y!", weights={"n": np.float32([exponent])}), floats(10)
    assert not {"POW", "SELECT_V2"} & set(model.ops)
    model.check(x**exponent, **({"x": x} if model.inputs else {}))


def update(body, count=12, **feeds):
    """The model of a write to a cache of 84 numbers, and what it makes of that cache."""
    model = each(count, body, "x n:u32 y!", shapes={"y": [84]}, inout=["y"])
    assert "DYNAMIC_UPDATE_SLICE" in model.ops
    return model, model(y=floats(84), **feeds)["y"].ravel()


@pytest.mark.parametrize("heads, rows", [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_rows_at_a_position_from_a_buffer_update_a_slice(heads, rows):
    width, x = 12 // heads, floats(heads, rows, 12 // heads)
    body = f"y[(i / {rows * width} * 7 + n[0]) * {width} + i % {rows * width}] = x[i];"
    model, cache = update(body, x.size, x=x, n=np.int32([5]))
    expected = floats(84).reshape(heads, 7, width)
    expected[:, 5 : 5 + rows] = x
    assert set(model.arithmetic) <= {"DYNAMIC_UPDATE_SLICE", "PAD", "MUL"}
    np.testing.assert_array_equal(cache, expected.ravel())


@pytest.mark.parametrize("position", [2, 5, 7, -1])
@pytest.mark.parametrize(
    "body, rows",
    [
        ("if (n[0] < 7) { y[n[0] * 12 + i] = x[i]; }", 7),
        ("if (n[0] < 4) { y[n[0] * 12 + i] = x[i]; }", 4),
        ("for (var r = 0u; r < 7; r++) { if (r == n[0]) { y[r * 12 + i] = x[i]; } }", 7),
    ],
)
def test_a_position_that_the_kernel_checks_may_be_anything(body, rows, position):
    _, cache = update(body, x=floats(12), n=np.int32([position]))
    expected = floats(84).reshape(7, 12)
    if 0 <= position < rows:
        expected[position] = floats(12)
    np.testing.assert_array_equal(cache, expected.ravel())


@pytest.mark.parametrize("size, stride", [(4, 2), (3, 2), (5, 3)])
def test_lanes_over_an_image_with_gaps_are_one_transposed_convolution(size, stride):
    """Each lane has only the taps that meet a pixel, and only the checks that can fail."""
    body, lanes = "let p = i32(i) * 2;", 2 * stride
    for lane in range(lanes):
        body += f"var a{lane} = 0.0; for (var c = 0; c < 8; c++) {{"
        for tap in (tap for tap in range(size) if (lane + 1 - tap) % stride == 0):
            at = (lane + 1 - tap) // stride
            test = f"p >= {-at}" if at < 0 else f"p < {10 - at}" if at > 1 else "true"
            body += f"if ({test}) {{ a{lane} += x[c * 10 + p + {at}] * w[c * {size} + {tap}]; }}"
        body += f"}} y[i * {lanes} + {lane}] = a{lane};"
    x, w = floats(8, 10), floats(8, size)
    model, stuffed = each(5, body, "x w y!", weights={"w": w}), np.kron(x, np.eye(stride)[0])
    assert model.is_native and model.ops.count("TRANSPOSE_CONV") == 1 and len(model.arithmetic) < 3
    model.check(sum(map(np.convolve, stuffed, w))[1 : 1 + 10 * stride], x=x)


def test_lanes_whose_results_are_summed_are_one_convolution():
    _, lanes = unrolled(7, 7, 5, 1, weighted)
    lanes = lanes.replace("let row = i / 1; let p = i32(i % 1) * 7;", "let p = 0;")
    lanes = re.sub(r"y\[i \* 7 \+ \d\] =", "sum +=", lanes)
    loop = f"for (var r = 0u; r < 5; r++) {{ let row = 5 * i + r; {lanes} }}"
    body = f"var sum = 0.0; {loop} y[i] = sum;"
    model, x, w, b = each(3, body, "x w b y!", more=FROM_ZERO), floats(15, 7), floats(5), floats(15)
    assert [op for op in model.arithmetic if op != "PAD"] == ["CONV_2D", "ADD", "SUM"]
    y = np.maximum(windows(x, 5, 1, 0) @ w + b[:, None], 0)
    model.check(y.reshape(3, -1).sum(1), x=x, w=w, b=b)


def test_lanes_with_their_own_part_of_a_border_are_one_pad():
    _, lanes = unrolled(12, 4, 3, 1, weighted)
    lanes = lanes.replace("max(a0 + b[row], 0)", "select(max(a0 + b[row], 0), -9.0, p == 0)")
    lanes = lanes.replace("max(a3 + b[row], 0)", "select(max(a3 + b[row], 0), -9.0, p == 8)")
    model, x, w, b = (
        each(15, lanes, "x w b y!", more=FROM_ZERO),
        floats(5, 12),
        floats(3),
        floats(5),
    )
    assert model.arithmetic == ["CONV_2D", "ADD", "PADV2"]
    y = np.maximum(windows(x, 3, 1, 0) @ w + b[:, None], 0)
    y[:, [0, -1]] = -9
    model.check(y, x=x, w=w, b=b)


@pytest.mark.parametrize("top, is_clamp", [(6, True), (-6, False)])
def test_a_difference_of_two_ramps_is_a_clamp(top, is_clamp):
    model, x = each(50, f"y[i] = max(x[i], 0) - max(x[i] - ({top}), 0);"), 5 * floats(50)
    assert (model.arithmetic == ["RELU6"]) == is_clamp
    model.check(np.maximum(x, 0) - np.maximum(x - top, 0), x=x)


def test_a_sigmoid_in_two_halves_is_one_after_a_bias():
    halves = "select(1 - 1 / (1 + exp(v)), 1 / (1 + exp(-v)), v >= 0)"
    x, b = 3 * floats(12), floats(12)
    model = each(12, f"let v = x[i] + b[i]; y[i] = {halves};", "x b y!", weights={"b": b})
    assert model.arithmetic == ["ADD", "LOGISTIC"]
    model.check(1 / (1 + np.exp(-x - b)), x=x)
