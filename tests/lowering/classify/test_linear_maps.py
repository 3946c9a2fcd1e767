"""Small linear maps that are written out, and index arithmetic that avoids integer division."""

import numpy as np
import pytest

from tests.support.compiled import each, integers

PRODUCTS = {"FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D"}
TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
WINOGRAD_IN = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
WINOGRAD_OUT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def written_out(weights, values):
    signs = {1: "+ {}", -1: "- {}"}
    terms = (
        signs.get(w, f"+ ({w:f}) * {{}}").format(values[n]) for n, w in enumerate(weights) if w
    )
    return f"({' '.join(terms).removeprefix('+ ')})"


def assert_one_product(model, *others):
    assert model.is_native
    assert len(model.arithmetic) <= 1 + len(others), model.ops
    assert len([op for op in model.arithmetic if op not in others and op in PRODUCTS]) == 1


@pytest.mark.parametrize("source", ["3 * i + {}", "i + 35 * {}"])
@pytest.mark.parametrize("target", ["3 * i + {}", "i + 35 * {}"])
def test_a_colour_matrix_is_one_product(source, target):
    rgb = [f"x[{source.format(n)}]" for n in range(3)]
    stores = (f"y[{target.format(n)}] = {written_out(row, rgb)};" for n, row in enumerate(TO_YUV))
    model, x = each(35, " ".join(stores)), normal(35, 3)
    assert_one_product(model)
    y = x @ TO_YUV.T
    model.check(y if target[0] == "3" else y.T, x=x if source[0] == "3" else x.T.copy())


def test_shifts_a_clamp_and_a_constant_lane_stay_around_the_product():
    model = each(
        21,
        "let l = 1.164 * (x[3 * i] - 0.0625);"
        "let u = x[3 * i + 1] - 0.5; let v = x[3 * i + 2] - 0.5;"
        "y[4 * i] = saturate(l + 1.596 * v); y[4 * i + 1] = saturate(l - 0.392 * u - 0.813 * v);"
        "y[4 * i + 2] = saturate(l + 2.017 * u); y[4 * i + 3] = 1;",
    )
    x, matrix = normal(21, 3), [[1.164] * 3, [0, -0.392, 2.017], [1.596, -0.813, 0]]
    assert_one_product(model, "ADD", "MINIMUM", "SLICE", "PADV2")
    model.check(np.c_[((x - [0.0625, 0.5, 0.5]) @ matrix).clip(0, 1), np.ones(21)], x=x)


def test_packed_pixels_are_mixed_as_bytes():
    model = each(
        24,
        "let p = unpack4x8unorm(x[i]);"
        "y[i] = pack4x8unorm(vec4f(p.r - p.g, p.r + 2 * p.b - p.a, p.g + p.b, p.a));",
        "x:u32 y:u32!",
    )
    x = integers(0, 256, 24, 4, dtype=np.uint8)
    assert len(PRODUCTS.intersection(model.ops)) == 1 and len(model.arithmetic) <= 6
    matrix = [[1, 1, 0, 0], [-1, 0, 1, 0], [0, 2, 1, 0], [0, -1, 0, 1]]
    np.testing.assert_array_equal(model(x=x)["y"].ravel(), (x @ matrix).clip(0, 255).ravel())


@pytest.mark.parametrize("pad", [0, 1])
def test_winograds_input_transform_is_a_convolution(pad):
    height, width = 8 - 2 * pad, 12 - 2 * pad
    more = f"""fn at(c: u32, r: i32, k: i32) -> f32 {{
        if (r < 0 || r >= {height} || k < 0 || k >= {width}) {{ return 0; }}
        return x[c * {height * width} + u32(r * {width} + k)]; }}"""
    body = f"let c = i / 15; let r = i32(i / 5 % 3) * 2 - {pad}; let k = i32(i % 5) * 2 - {pad};"
    for a, row in enumerate(WINOGRAD_IN):
        for b in range(4):
            column = [f"at(c, r + {n}, k + {b})" for n in range(4)]
            body += f"let t{a}{b} = {written_out(row, column)};"
        for b, other in enumerate(WINOGRAD_IN):
            mixed = written_out(other, [f"t{a}{n}" for n in range(4)])
            body += f"y[{4 * a + b} * 30 + i] = {mixed};"
    model, x = each(30, body, more=more), normal(2, height, width)
    assert_one_product(model, *["PAD"] * pad)
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad)])
    tiles = np.lib.stride_tricks.sliding_window_view(padded, (4, 4), (1, 2))[:, ::2, ::2]
    model.check(np.einsum("am,crkmn,bn->abcrk", WINOGRAD_IN, tiles, WINOGRAD_IN), x=x)


def test_winograds_output_transform_keeps_its_bias_and_activation_outside():
    body = "let corner = i / 5 * 20 + i % 5 * 2;"
    for n, row in enumerate(np.kron(WINOGRAD_OUT, WINOGRAD_OUT)):
        mixed = written_out(row, [f"x[{30 * k} + i]" for k in range(16)])
        body += f"y[corner + {n // 2 * 10 + n % 2}] = max({mixed} + b[i / 15], 0);"
    model, x, b = each(30, body, "x b y!"), normal(4, 4, 2, 3, 5), normal(2)
    assert_one_product(model, "ADD")
    y = np.einsum("am,mncrk,bn->crakb", WINOGRAD_OUT, x, WINOGRAD_OUT).reshape(2, -1)
    model.check(np.maximum(y + b[:, None], 0), x=x, b=b)


def test_a_wavelet_with_overlapping_taps_is_a_convolution():
    low = np.array([0.483, 0.837, 0.224, -0.129])
    high, taps = low[::-1] * [1, -1, 1, -1], [f"x[2 * i + {k}]" for k in range(4)]
    model = each(19, f"y[i] = {written_out(low, taps)}; y[19 + i] = {written_out(high, taps)};")
    x = normal(40)
    assert_one_product(model)
    model.check(np.array([np.correlate(x, each)[::2] for each in (low, high)]), x=x)


def test_a_swizzle_is_not_a_product_so_a_nan_stays_in_its_lane():
    model = each(9, "let n = 3 * i; y[n] = -x[n + 2]; y[n + 1] = x[n]; y[n + 2] = x[n + 1];")
    x = normal(9, 3)
    x[4, 1] = np.nan
    np.testing.assert_array_equal(model(x=x)["y"].reshape(9, 3), x[:, [2, 0, 1]] * [-1, 1, 1])


def test_a_large_baseline_is_taken_away_before_the_values_are_mixed():
    model = each(
        9,
        "let a = x[2 * i] - 1e6; let b = x[2 * i + 1] - 1e6;"
        "y[2 * i] = 0.3 * a + 0.7 * b; y[2 * i + 1] = a - 0.9 * b;",
    )
    x = normal(9, 2) + np.float32(1e6)
    model.check((x - 1e6) @ [[0.3, 1], [0.7, -0.9]], x=x)


def test_a_whole_quotient_is_not_rounded_down():
    model = each(
        64,
        "let a = x[2 * i]; let b = x[2 * i + 1];"
        "y[2 * i] = floor((a + b) / 41); y[2 * i + 1] = floor((a - b) / 41);",
    )
    b = integers(0, 99, 64)
    x = np.float32(np.c_[41 * np.arange(64) - b, b])
    model.check(np.floor(x @ [[1, 1], [1, -1]] / 41), x=x)


QUOTIENTS = [
    "u32(f32(n) * (1.0 / 7))",
    "u32((f32(n) + 0.5) / 7)",
    "u32(floor(f32(n) / 7))",
    "u32((f32(n) - f32(n) % 7) / 7 + 0.5)",
    "u32(ceil((f32(n) + 1) / 7) - 1)",
    "(n * 9363) >> 16",
    "(((n * 18725) >> 16) >> 1)",
    "((((n * 9363) >> 16) + n) >> 3)",
]


@pytest.mark.parametrize("quotient", QUOTIENTS)
def test_a_window_found_without_division_is_a_convolution(quotient):
    model = each(
        35,
        "let r = seventh(i); let c = i - 7 * r; var sum = 0.0;"
        "for (var k = 0u; k < 49; k++) { let a = r + seventh(k); let b = c + k - 7 * seventh(k);"
        "if (a >= 3 && a < 8 && b >= 3 && b < 10) { sum += x[7 * a + b - 24] * w[k]; } }"
        "y[i] = sum;",
        "x w y!",
        more=f"fn seventh(n: u32) -> u32 {{ return {quotient}; }}",
    )
    x, w = normal(5, 7), normal(7, 7)
    assert_one_product(model)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 3), (7, 7))
    model.check(np.einsum("rcab,ab->rc", windows, w), x=x, w=w)


def test_coordinates_that_stay_floats_give_a_view():
    model = each(
        35,
        "let row = floor(f32(i) / 7); let column = f32(i) - 7 * row;"
        "if (column > 0.5) { y[u32(column * 5 + row)] = x[u32(row * 7 + column - 1)]; }"
        "else { y[u32(row)] = 0; }",
    )
    x = normal(5, 7)
    assert model.is_native and set(model.arithmetic) <= {"SLICE", "PAD"}
    model.check(
        np.pad(x[:, :6], [(0, 0), (1, 0)]).T, x=x.ravel()[: model.inputs["x"]["shape"].prod()]
    )


def test_a_reciprocal_that_is_too_coarse_is_no_division():
    model, x = each(200, "y[i] = x[u32(f32(i) * 0.142)];"), normal(29)
    model.check(x[np.uint32(np.arange(200, dtype="f") * np.float32(0.142))], x=x)


@pytest.mark.parametrize("shift", [2, -2])
def test_shifted_windows_are_views(shift):
    model = each(
        8 * 12 * 3,
        "let c = i % 3; let cell = i / 3 % 16; let window = i / 48;"
        f"let r = (window / 3 * 4 + cell / 4 + {shift % 8}) % 8;"
        f"let k = (window % 3 * 4 + cell % 4 + {shift % 12}) % 12; y[i] = x[(r * 12 + k) * 3 + c];",
    )
    x = normal(8, 12, 3)
    assert model.is_native and len(model.arithmetic) <= 6
    model.check(np.roll(x, -shift, (0, 1)).reshape(2, 4, 3, 4, 3).swapaxes(1, 2), x=x)


def test_shifted_windows_are_put_back_by_views():
    model = each(
        8 * 12 * 3,
        "let r = (i / 36 + 6) % 8; let k = (i / 3 % 12 + 10) % 12;"
        "y[i] = x[((r / 4 * 3 + k / 4) * 16 + r % 4 * 4 + k % 4) * 3 + i % 3];",
    )
    x = normal(2, 3, 4, 4, 3)
    assert model.is_native and len(model.arithmetic) <= 6
    model.check(np.roll(x.swapaxes(1, 2).reshape(8, 12, 3), 2, (0, 1)), x=x)


def test_shifted_windows_are_stored_by_views():
    model = each(
        8 * 12 * 3,
        "let cell = i / 3 % 16; let window = i / 48; let r = (window / 3 * 4 + cell / 4 + 2) % 8;"
        "let k = (window % 3 * 4 + cell % 4 + 2) % 12; y[(r * 12 + k) * 3 + i % 3] = x[i];",
    )
    x = normal(2, 3, 4, 4, 3)
    assert model.is_native and len(model.arithmetic) <= 6
    model.check(np.roll(x.swapaxes(1, 2).reshape(8, 12, 3), 2, (0, 1)), x=x)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_pixel_shuffle_through_floats_is_a_view(factor):
    model = each(
        2 * 20 * factor**2,
        f"const s = {factor}; let k = i % (5 * s); let r = i / (5 * s) % (4 * s);"
        "let a = u32(f32(r) / s); let b = u32(f32(k) / s);"
        "y[i] = x[((i / (20 * s * s) * s + r - a * s) * s + k - b * s) * 20 + a * 5 + b];",
    )
    x = normal(2, factor, factor, 4, 5)
    assert model.is_native and not model.arithmetic
    model.check(x.transpose(0, 3, 1, 4, 2), x=x)


@pytest.mark.parametrize("divisor, clamps", [(3, False), (1.7, True)])
def test_a_blur_of_packed_pixels_is_clamped_only_if_it_can_overflow(divisor, clamps):
    taps = " + ".join(f"unpack4x8unorm(x[i + {k}])" for k in range(3))
    model = each(30, f"y[i] = pack4x8unorm(({taps}) / {divisor});", "x:u32 y:u32!")
    x = integers(0, 256, 32, 4, dtype=np.uint8)
    x[:5] = 255
    assert "DEPTHWISE_CONV_2D" in model.ops and ("MINIMUM" in model.ops) == clamps
    total = np.lib.stride_tricks.sliding_window_view(x, 3, 0).sum(-1)
    model.check(np.rint(total / divisor).clip(0, 255), x=x)
