"""Weights that the kernel unpacks stay packed, and the activations stay float."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each, integers

ROWS, COLUMNS = 64, 256
X = floats(COLUMNS)
WORDS = integers(0, 2**32, ROWS * COLUMNS // 4, dtype=np.uint32)
BYTES = WORDS.view(np.uint8)
NIBBLES = np.stack([BYTES & 15, BYTES >> 4], 1).ravel()[: ROWS * COLUMNS].astype(int)

# The bits of a weight, its value from `word` and its place `n` in it, and all the values.
SPELLINGS = {
    "int8 by shifts": (8, "f32(i32(word << (24 - 8 * n)) >> 24)", BYTES.view(np.int8)),
    "int8 by extractBits": (8, "f32(extractBits(i32(word), 8 * n, 8))", BYTES.view(np.int8)),
    "int8 by unpack": (8, "f32(unpack4xI8(word)[n])", BYTES.view(np.int8)),
    "uint8 less 128": (8, "(f32((word >> (8 * n)) & 255) - 128.0)", BYTES - 128.0),
    "unorm8": (8, "unpack4x8unorm(word)[n]", BYTES / 255),
    "int4": (4, "f32(extractBits(i32(word), 4 * n, 4))", (NIBBLES ^ 8) - 8),
    "uint4 less 8": (4, "f32(i32((word >> (4 * n)) & 15) - 8)", NIBBLES - 8),
}


def matvec(bits, value, block, **options):
    per_word = 32 // bits
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {COLUMNS}; k++) {{
            let at = i * {COLUMNS} + k; let word = w[at / {per_word}]; let n = k % {per_word};
            sum += {value} * scales[at / {block}] * x[k];
        }}
        y[i] = sum;"""
    return each(ROWS, body, "x w:u32 scales y!", **options)


def product(values, scales):
    return (values.reshape(len(scales), -1) * scales[:, None]).reshape(ROWS, COLUMNS) @ X


@pytest.mark.parametrize("block", [ROWS * COLUMNS, COLUMNS, 64], ids=["tensor", "row", "block"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_constant_weights(spelling, block):
    bits, value, values = SPELLINGS[spelling]
    words, scales = WORDS[: len(WORDS) * bits // 8], floats(values.size // block)
    model = matvec(bits, value, block, weights={"w": words, "scales": scales})
    assert model.is_native and "FULLY_CONNECTED" in model.ops
    assert len(model.result.model) < 1.1 * words.nbytes + 3 * scales.nbytes + 4096
    model.check(product(values, scales), x=X)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_weights_given_at_run_time(spelling):
    bits, value, values = SPELLINGS[spelling]
    words, scales = WORDS[: len(WORDS) * bits // 8], floats(ROWS)
    model = matvec(bits, value, COLUMNS)
    assert model.is_native
    model.check(product(values, scales), x=X, w=words, scales=scales)


def test_bytes_in_the_other_order_are_other_weights():
    scales, value = floats(ROWS), "f32(i32(word << (8 * n)) >> 24)"
    model = matvec(8, value, COLUMNS, weights={"w": WORDS, "scales": scales})
    model.check(product(WORDS.byteswap().view(np.int8), scales), x=X)


def test_pairs_of_halves():
    halves = floats(ROWS, COLUMNS).astype(np.float16)
    body = """var sum = 0.0;
        for (var k = 0u; k < 128; k++) { sum += dot(unpack2x16float(w[i * 128 + k]), x[k]); }
        y[i] = sum;"""
    model = each(ROWS, body, "x:vec2f w:u32 y!", weights={"w": halves.view(np.uint32)})
    assert len(model.result.model) < 1.2 * halves.nbytes
    model.check(halves @ X, x=X)


def test_a_packed_integer_dot_product_is_exact():
    body = """var sum = 0;
        for (var k = 0u; k < 64; k++) { sum += dot4I8Packed(w[i * 64 + k], x[k]); }
        y[i] = sum;"""
    model, x = each(ROWS, body, "x:u32 w:u32 y:i32!", weights={"w": WORDS}), WORDS[:64]
    model.check(WORDS.view(np.int8).reshape(ROWS, -1).astype(int) @ x.view(np.int8), x=x)
