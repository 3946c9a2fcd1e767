"""GGUF's block formats as WGSL, one element at a time, and random blocks of each."""

from typing import NamedTuple

import numpy as np

READERS = """
fn byte(at: u32) -> u32 { return (w[at / 4] >> (at % 4 * 8)) & 255; }
fn signed_byte(at: u32) -> i32 { return bitcast<i32>(byte(at) << 24) >> 24; }
fn short(at: u32) -> u32 { return byte(at) | (byte(at + 1) << 8); }
fn word(at: u32) -> u32 { return short(at) | (short(at + 2) << 16); }
fn half(at: u32) -> f32 { return unpack2x16float(short(at)).x; }
fn nibble(at: u32, j: u32) -> u32 {
    if (j < 16) { return byte(at + j) & 15; }
    return byte(at + j - 16) >> 4;
}
fn crumb(at: u32, j: u32) -> u32 {
    return (byte(at + j / 128 * 32 + j % 32) >> (j / 32 % 4 * 2)) & 3;
}
fn scale_and_minimum(at: u32, n: u32) -> vec2f {
    if (n < 4) { return vec2f(vec2u(byte(at + n), byte(at + n + 4)) & vec2u(63)); }
    let low = byte(at + n + 4);
    let high = vec2u(byte(at + n - 4), byte(at + n)) >> vec2u(6);
    return vec2f(vec2u(low & 15, low >> 4) | (high << vec2u(4)));
}
fn trit(five: u32, n: u32) -> f32 {
    return f32((((five * array(1u, 3u, 9u, 27u, 81u)[n]) & 255) * 3) >> 8) - 1;
}
"""
UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
READERS += f"const UNEVEN = array{UNEVEN};"


class Format(NamedTuple):
    """`body` returns element `j` of the block at the byte `at`. `halves` are places of scales."""

    elements: int
    size: int
    halves: tuple[int, ...]
    body: str

    @property
    def source(self):
        return f"{READERS} fn element(at: u32, j: u32) -> f32 {{ {self.body} }}"

    def blocks(self, rows, columns):
        random = np.random.default_rng(self.size)
        blocks = random.integers(0, 256, (rows * columns // self.elements, self.size), np.uint8)
        for at in self.halves:
            blocks[:, at : at + 2] = (
                random.normal(0, 0.01, (len(blocks), 1)).astype("<f2").view("u1")
            )
        if not self.halves:  # a power of two
            blocks[:, 0] = random.integers(118, 124, len(blocks))
        return blocks.reshape(rows, -1)


FORMATS = {
    "Q4_0": Format(32, 18, (0,), "return half(at) * f32(nibble(at + 2, j)) - 8 * half(at);"),
    "Q4_1": Format(32, 20, (0, 2), "return fma(half(at), f32(nibble(at + 4, j)), half(at + 2));"),
    "Q5_0": Format(
        32,
        22,
        (0,),
        "return half(at) * f32(i32(nibble(at + 6, j) | (((word(at + 2) >> j) & 1) << 4)) - 16);",
    ),
    "Q5_1": Format(
        32,
        24,
        (0, 2),
        """let top = select(0.0, 16.0, (word(at + 4) & (1u << j)) != 0);
        return half(at) * f32(nibble(at + 8, j)) + half(at) * top + half(at + 2);""",
    ),
    "Q8_0": Format(32, 34, (0,), "return half(at) * f32(signed_byte(at + 2 + j));"),
    "Q2_K": Format(
        256,
        84,
        (80, 82),
        """let both = byte(at + j / 16);
        return half(at + 80) * f32((both & 15) * crumb(at + 16, j))
            - half(at + 82) * f32(both >> 4);""",
    ),
    "Q3_K": Format(
        256,
        110,
        (108,),
        """let n = j / 16;
        let low = (byte(at + 96 + n % 8) >> (n / 8 * 4)) & 15;
        let scale = i32(low | (((byte(at + 104 + n % 4) >> (n / 4 * 2)) & 3) << 4)) - 32;
        let is_low = (byte(at + j % 32) & (1u << (j / 32))) == 0;
        return half(at + 108) * f32(scale)
            * (f32(crumb(at + 32, j)) - select(0.0, 4.0, is_low));""",
    ),
    "Q4_K": Format(
        256,
        144,
        (0, 2),
        """let both = scale_and_minimum(at + 4, j / 32);
        let code = (byte(at + 16 + j / 64 * 32 + j % 32) >> (j / 32 % 2 * 4)) & 15;
        return half(at) * both.x * f32(code) - half(at + 2) * both.y;""",
    ),
    "Q5_K": Format(
        256,
        176,
        (0, 2),
        """let both = scale_and_minimum(at + 4, j / 32);
        let pair = byte(at + 48 + j / 64 * 32 + j % 32);
        var code = select(pair & 15, pair >> 4, j % 64 >= 32);
        if (((byte(at + 16 + j % 32) >> (j / 32)) & 1) == 1) { code += 16; }
        return half(at) * both.x * f32(code) - half(at + 2) * both.y;""",
    ),
    "Q6_K": Format(
        256,
        210,
        (208,),
        """let low = (byte(at + j / 128 * 64 + j % 64) >> (j / 64 % 2 * 4)) & 15;
        let code = i32(low | (crumb(at + 128, j) << 4)) - 32;
        return half(at + 208) * f32(signed_byte(at + 192 + j / 16) * code);""",
    ),
    "IQ4_NL": Format(32, 18, (0,), "return half(at) * f32(UNEVEN[nibble(at + 2, j)]);"),
    "IQ4_XS": Format(
        256,
        136,
        (0,),
        """let n = j / 32;
        let low = (byte(at + 4 + n / 2) >> (n % 2 * 4)) & 15;
        let scale = f32(low | (((short(at + 2) >> (2 * n)) & 3) << 4)) - 32;
        return half(at) * scale * f32(UNEVEN[nibble(at + 8 + 16 * n, j % 32)]);""",
    ),
    "TQ1_0": Format(
        256,
        54,
        (52,),
        """let d = half(at + 52);
        if (j < 160) { return d * trit(byte(at + j % 32), j / 32); }
        if (j < 240) { return d * trit(byte(at + 32 + j % 16), (j - 160) / 16); }
        return d * trit(byte(at + 48 + j % 4), (j - 240) / 4);""",
    ),
    "TQ2_0": Format(256, 66, (64,), "return (f32(crumb(at, j)) - 1) * half(at + 64);"),
    "MXFP4": Format(
        32,
        17,
        (),
        """let code = nibble(at + 1, j);
        let size = array(0, 0.5, 1, 1.5, 2, 3, 4, 6)[code & 7];
        return ldexp(select(size, -size, code > 7), i32(byte(at)) - 127);""",
    ),
}
