"""Each block format, however it is spelled, is one product with small, exact weights."""

import numpy as np
import pytest

from tests.support.block_formats import FORMATS, READERS
from tests.support.command import floats
from tests.support.compiled import each, integers

ROWS, COLUMNS = 64, 1024
X = floats(COLUMNS)
# The most bits for a weight, at this size.
BITS = {
    **{"Q4_0": 5.2, "Q4_1": 6.2, "Q5_0": 9.2, "Q5_1": 10.2, "Q8_0": 9.2, "IQ4_NL": 9.2},
    **{"Q2_K": 4.5, "Q3_K": 6.2, "Q4_K": 6.2, "Q5_K": 10.2, "Q6_K": 10.2, "IQ4_XS": 9.2},
    **{"TQ1_0": 2.5, "TQ2_0": 2.5, "MXFP4": 9.2},
}


def blocks_and_values(name):
    gguf = pytest.importorskip("gguf")
    blocks = FORMATS[name].blocks(ROWS, COLUMNS)
    return blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def bits_of(model, count=ROWS * COLUMNS):
    """For each weight, less the few kilobytes that any model has."""
    return 8 * (len(model.result.model) - 4096) / count


def assert_one_product(model, values, bits, most_ops=4):
    assert model.ops.count("FULLY_CONNECTED") == 1 and len(model.arithmetic) <= most_ops
    assert bits_of(model, values.size) < bits
    model.check(values.astype(float) @ X[: values.shape[1]], x=X[: values.shape[1]])
    for column in (0, 37, values.shape[1] - 1):  # and no weight was rounded again
        unit = (np.arange(values.shape[1]) == column).astype(np.float32)
        np.testing.assert_array_equal(model(x=unit)["y"].ravel(), values[:, column])


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_element_by_element(name):
    form, (blocks, values) = FORMATS[name], blocks_and_values(name)
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {COLUMNS}; k++) {{
            let block = (i * {COLUMNS} + k) / {form.elements};
            sum += element(block * {form.size}, k % {form.elements}) * x[k];
        }}
        y[i] = sum;"""
    model = each(ROWS, body, "x w:u32 y!", more=form.source, weights={"w": blocks})
    assert_one_product(model, values, BITS[name], 6 if name == "Q2_K" else 4)


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_looked_up_while_packed(name):
    form, (blocks, values) = FORMATS[name], blocks_and_values(name)
    body = f"""let block = (tokens[i / {COLUMNS}] * {COLUMNS} + i % {COLUMNS}) / {form.elements};
        y[i] = element(block * {form.size}, i % {form.elements});"""
    model = each(3 * COLUMNS, body, "tokens:u32 w:u32 y!", more=form.source, weights={"w": blocks})
    assert "DEQUANTIZE" not in model.ops and len(model.arithmetic) <= 7
    assert bits_of(model) < BITS[name] + 1.6
    tokens = np.array([ROWS - 1, 0, 17], np.int32)
    np.testing.assert_array_equal(model(tokens=tokens)["y"].reshape(3, -1), values[tokens])


# What one block, at the byte `at` and the column `k`, adds to `sum`.
BY_BLOCK = {
    "Q4_0": """var codes = 0.0; var inputs = 0.0;
        for (var j = 0u; j < 16; j++) {
            let pair = byte(at + 2 + j);
            codes += f32(pair & 15) * x[k + j] + f32(pair & 240) * (x[k + j + 16] / 16);
            inputs += x[k + j] + x[k + j + 16];
        }
        sum += half(at) * (codes - 8 * inputs);""",
    "Q4_1": """for (var j = 0u; j < 4; j++) {
            let four = word(at + 4 + 4 * j); let n = k + 4 * j;
            let low = vec4f(x[n], x[n + 1], x[n + 2], x[n + 3]);
            let high = vec4f(x[n + 16], x[n + 17], x[n + 18], x[n + 19]);
            let codes = dot(vec4f(unpack4xU8(four & 0x0f0f0f0f)), low)
                + dot(vec4f(unpack4xU8((four >> 4) & 0x0f0f0f0f)), high);
            sum += half(at) * codes + half(at + 2) * dot(low + high, vec4f(1));
        }""",
    "Q2_K": """var scaled = 0.0; var minima = 0.0;
        for (var n = 0u; n < 16; n++) {
            var codes = 0.0; var inputs = 0.0;
            for (var j = 16 * n; j < 16 * n + 16; j++) {
                codes += f32(crumb(at + 16, j)) * x[k + j]; inputs += x[k + j];
            }
            scaled += codes * f32(byte(at + n) & 15); minima += inputs * f32(byte(at + n) >> 4);
        }
        sum += half(at + 80) * scaled - half(at + 82) * minima;""",
    "Q4_K": """for (var n = 0u; n < 4; n++) {
            let first = scale_and_minimum(at + 4, 2 * n);
            let second = scale_and_minimum(at + 4, 2 * n + 1);
            var totals = vec4f();
            for (var j = 0u; j < 32; j++) {
                let pair = byte(at + 16 + 32 * n + j);
                let both = vec2f(x[k + 64 * n + j], x[k + 64 * n + j + 32]);
                totals += vec4f(both * vec2f(f32(pair & 15), f32(pair >> 4)), both);
            }
            sum += half(at) * (totals.x * first.x + totals.y * second.x)
                - half(at + 2) * (totals.z * first.y + totals.w * second.y);
        }""",
    "Q5_K": """for (var j = 0u; j < 128; j++) { sum += element(at, j) * x[k + j]; }
        for (var j = 255u; j >= 128; j--) { sum += x[k + j] * element(at, j); }""",
    "TQ1_0": """var part = 0.0;
        for (var n = 0u; n < 5; n++) {
            for (var j = 0u; j < 32; j++) { part += trit(byte(at + j), n) * x[k + 32 * n + j]; }
            for (var j = 0u; j < 16; j++) {
                part += trit(byte(at + 32 + j), n) * x[k + 160 + 16 * n + j];
            }
        }
        for (var j = 0u; j < 16; j++) {
            part += trit(byte(at + 48 + j % 4), j / 4) * x[k + 240 + j];
        }
        sum += part * half(at + 52);""",
    "TQ2_0": """var part = 0.0;
        for (var j = 0u; j < 256; j++) {
            switch crumb(at, j) {
                case 0: { part -= x[k + j]; }
                case 2: { part += x[k + j]; }
                case 3: { part += 2 * x[k + j]; }
                default: {}
            }
        }
        sum += part * half(at + 64);""",
}


@pytest.mark.parametrize("name", BY_BLOCK)
def test_a_product_in_pieces(name):
    form, (blocks, values) = FORMATS[name], blocks_and_values(name)
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {COLUMNS}; k += {form.elements}) {{
            let at = (i * {COLUMNS} + k) / {form.elements} * {form.size};
            {BY_BLOCK[name]}
        }}
        y[i] = sum;"""
    model = each(ROWS, body, "x w:u32 y!", more=form.source, weights={"w": blocks})
    assert_one_product(model, values, BITS[name], 6 if name == "Q2_K" else 4)


def nibbles(codes):
    """Eight to a word, along the last axis."""
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)


def product_of(weight, buffers, weights, columns=COLUMNS, more="", **options):
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {columns}; k++) {{ sum += ({weight}) * x[k]; }}
        y[i] = sum;"""
    more += "fn nib(four: u32, n: u32) -> i32 { return i32(extractBits(four, n % 8 * 4, 4)); }"
    flat = {name: np.ravel(values) for name, values in weights.items()}
    return each(ROWS, body, f"x {buffers} y!", more=more, weights=flat, **options)


CODES = integers(0, 16, ROWS, COLUMNS)
ZEROS, SCALES = integers(0, 16, 8, ROWS), floats(8, ROWS)
IN_ORDER = np.arange(COLUMNS) // 128


@pytest.mark.parametrize("is_sorted", [True, False], ids=["in order", "act-order"])
def test_gptq(is_sorted):
    groups = IN_ORDER if is_sorted else np.random.default_rng(0).permutation(IN_ORDER)
    words = np.ascontiguousarray(nibbles(CODES).view(np.uint32).T)
    weight = f"""f32(nib(w[k / 8 * {ROWS} + i], k) - nib(z[(g[k] * {ROWS} + i) / 8], i) - 1)
        * s[g[k] * {ROWS} + i]"""
    weights = {"w": words, "z": nibbles(ZEROS), "s": SCALES, "g": groups.astype(np.uint32)}
    model = product_of(weight, "w:u32 z:u32 g:u32 s", weights)
    values = (CODES - ZEROS[groups].T - 1).astype(np.float32) * SCALES[groups].T
    assert_one_product(model, values, 4.8 if is_sorted else 5.3, 2 if is_sorted else 3)


def test_awq():
    def interleaved(codes):
        return nibbles(codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]])

    place = "array(0u, 4u, 1u, 5u, 2u, 6u, 3u, 7u)[i % 8]"
    weight = f"""(f32(nib(w[k * {ROWS // 8} + i / 8], {place}))
        - f32(nib(z[k / 128 * {ROWS // 8} + i / 8], {place}))) * s[k / 128 * {ROWS} + i]"""
    weights = {"w": interleaved(CODES.T), "z": interleaved(ZEROS), "s": SCALES}
    values = (CODES - ZEROS[IN_ORDER].T).astype(np.float32) * SCALES[IN_ORDER].T
    assert_one_product(product_of(weight, "w:u32 z:u32 s", weights), values, 4.8, 2)


@pytest.mark.parametrize("columns", [896, 900, 1000])
def test_matmul_nbits_with_padding_that_is_never_read(columns):
    scales = SCALES.T.copy()
    scales[:, -(-columns // 128) :] = np.nan
    weight = f"f32(nib(w[i * {COLUMNS // 8} + k / 8], k) - nib(z[i], k / 128)) * s[i * 8 + k / 128]"
    weights = {"w": nibbles(CODES), "z": nibbles(ZEROS.T), "s": scales}
    values = (CODES - ZEROS[IN_ORDER].T).astype(np.float32) * SCALES[IN_ORDER].T
    model = product_of(weight, "w:u32 z:u32 s", weights, columns)
    assert_one_product(model, values[:, :columns], 5.6, 3)


def test_nf4_with_scales_that_are_codes_too():
    levels, scale_levels = np.sort(floats(16)), floats(256)
    scale_codes = integers(0, 256, ROWS * COLUMNS // 64, dtype=np.uint8)
    weight = f"""levels[nib(w[i * {COLUMNS // 8} + k / 8], k ^ 1)]
        * scale_levels[unpack4xU8(s[(i * {COLUMNS} + k) / 256])[k / 64 % 4]]"""
    swapped = nibbles(CODES[:, np.arange(COLUMNS) ^ 1])
    weights = {"w": swapped, "s": scale_codes, "levels": levels, "scale_levels": scale_levels}
    model = product_of(weight, "w:u32 s:u32 levels scale_levels", weights)
    values = levels[CODES] * scale_levels[scale_codes].repeat(64).reshape(ROWS, -1)
    assert_one_product(model, values, 4.8, 5)


@pytest.mark.parametrize(
    "sizes, bits", [([8, 25, 43], 8.3), (range(1, 16, 2), 4.3)], ids=["as IQ2", "as IQ3"]
)
def test_a_grid_of_sizes_with_sign_bits(sizes, bits):
    grid = np.random.default_rng(0).choice(list(sizes), (256, 4)).astype(np.uint8)
    picks = integers(0, 256, ROWS, COLUMNS // 4, dtype=np.uint8)
    signs = integers(0, 2, ROWS, COLUMNS, dtype=np.uint8)
    weight = f"""s[k / 128 * {ROWS} + i] * 0.25
        * f32(unpack4xU8(grid[byte((i * {COLUMNS} + k) / 4)])[k % 4])
        * select(1.0, -1.0, (signs[(i * {COLUMNS} + k) / 32] & (1u << (k % 32))) != 0)"""
    weights = {
        "w": picks,
        "grid": grid,
        "signs": np.packbits(signs, bitorder="little"),
        "s": SCALES,
    }
    model = product_of(weight, "w:u32 grid:u32 signs:u32 s", weights, more=READERS)
    values = grid[picks].reshape(ROWS, -1) * (1 - 2 * signs.astype(np.float32))
    assert_one_product(model, values * SCALES[IN_ORDER].T / 4, bits)


def test_blocks_that_run_down_the_columns():
    scales = floats(2, COLUMNS)
    weight = f"f32(nib(w[i * {COLUMNS // 8} + k / 8], k) - 8) * s[i / 32 * {COLUMNS} + k]"
    model = product_of(weight, "w:u32 s", {"w": nibbles(CODES), "s": scales})
    assert_one_product(model, (CODES - 8).astype(np.float32) * scales.repeat(32, axis=0), 5.1)


HALVES = floats(ROWS, COLUMNS).astype(np.float16)
BRAIN_FLOATS = (floats(ROWS, COLUMNS) / 1000).view(np.uint32) >> 16
SIXTEEN_BITS = {
    "halves from bytes": ("half(2 * at)", HALVES, HALVES),
    "halves by arithmetic": (
        """select(1.0, -1.0, short(2 * at) > 32767)
        * exp2(f32(max(short(2 * at) / 1024 % 32, 1)) - 15)
        * (f32(short(2 * at) % 1024) / 1024 + f32(short(2 * at) / 1024 % 32 > 0))""",
        HALVES,
        HALVES,
    ),
    "bfloat16": (
        "bitcast<f32>(short(2 * at) << 16)",
        BRAIN_FLOATS.astype(np.uint16),
        (BRAIN_FLOATS << 16).view(np.float32),
    ),
}


@pytest.mark.parametrize("name", SIXTEEN_BITS)
def test_sixteen_bits_stay_sixteen(name):
    weight, stored, values = SIXTEEN_BITS[name]
    more = f"{READERS} fn weight(at: u32) -> f32 {{ return {weight}; }}"
    model = product_of(f"weight(i * {COLUMNS} + k)", "w:u32", {"w": stored}, more=more)
    assert_one_product(model, values.astype(np.float32), 16.1, 3)


def test_one_value_that_no_half_holds_keeps_float32():
    weight, stored, values = SIXTEEN_BITS["bfloat16"]
    stored, values = stored.copy(), values.copy()
    stored[-1, -1], values[-1, -1] = 0x0D80, 2.0**-100
    more = f"{READERS} fn weight(at: u32) -> f32 {{ return {weight}; }}"
    model = product_of(f"weight(i * {COLUMNS} + k)", "w:u32", {"w": stored}, more=more)
    assert_one_product(model, values, 32.1, 1)


def test_a_level_that_occurs_once_is_kept():
    codes = CODES % 3
    codes[-1, -1] = 15
    weight = f"f32(nib(w[i * {COLUMNS // 8} + k / 8], k) * nib(w[i * {COLUMNS // 8} + k / 8], k))"
    model = product_of(weight, "w:u32", {"w": nibbles(codes)})
    assert_one_product(model, (codes * codes).astype(np.float32), 8.1)


def test_an_input_that_every_row_skips_may_hold_anything():
    codes, x = CODES % 3, X.copy()
    codes[:, 5], x[5] = 0, np.nan
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {COLUMNS}; k++) {{
            let code = extractBits(w[i * {COLUMNS // 8} + k / 8], k % 8 * 4, 4);
            if (code == 1) {{ sum += x[k]; }} else if (code == 2) {{ sum -= x[k]; }}
        }}
        y[i] = sum;"""
    model = each(ROWS, body, "x w:u32 y!", weights={"w": nibbles(codes).ravel()})
    model.check(np.array([0, 1, -1])[codes] @ X.astype(float), x=x)


def test_two_matrices_with_scales_of_their_own_stay_apart():
    first = f"f32(nib(w[i * {COLUMNS // 8} + k / 8], k) - 8) * s[k / 128 * {ROWS} + i]"
    second = f"f32((v[i * {COLUMNS // 32} + k / 32] >> (k % 32)) & 1) * u[i]"
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {COLUMNS}; k++) {{ sum += {first} * x[k] + {second} * x[k]; }}
        y[i] = sum;"""
    more = "fn nib(four: u32, n: u32) -> i32 { return i32(extractBits(four, n % 8 * 4, 4)); }"
    bits, t = CODES > 9, floats(ROWS)
    weights = {"w": nibbles(CODES).ravel(), "v": np.packbits(bits, bitorder="little")}
    weights |= {"s": SCALES.ravel(), "u": t}
    model = each(ROWS, body, "x w:u32 v:u32 s u y!", more=more, weights=weights)
    assert bits_of(model) < 9
    model.check(((CODES - 8) * SCALES[IN_ORDER].T + bits * t[:, None]) @ X, x=X)


def test_integer_dot_products_with_scales_on_both_sides():
    codes, inputs = (CODES * 13 - 100).astype(np.int8), integers(-127, 128, COLUMNS, dtype=np.int8)
    body = f"""var sum = 0.0;
        for (var b = 0u; b < 8; b++) {{
            var part = 0;
            for (var k = 32 * b; k < 32 * b + 32; k++) {{
                part += dot4I8Packed(w[i * {COLUMNS // 4} + k], x[k]);
            }}
            sum += f32(part) * s[b * {ROWS} + i] * u[b];
        }}
        y[i] = sum;"""
    weights, t = {"w": codes.ravel(), "s": SCALES.ravel()}, floats(8)
    model = each(ROWS, body, "x:u32 w:u32 s u y!", weights=weights)
    assert model.ops.count("FULLY_CONNECTED") == 1 and bits_of(model) < 8.3
    values = codes * SCALES[IN_ORDER].T.astype(float)
    model.check(values @ (inputs * t[IN_ORDER]), x=inputs.view(np.uint32), u=t)
