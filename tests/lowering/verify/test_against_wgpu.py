"""Every built-in function, on random arguments, against a real WebGPU implementation."""

import numpy as np
import pytest

from lowering.verify import gpu
from tests.support.steps import execute, execute_on_gpu, require_wgpu, wgsl, zeros

LANES = 32
PROLOGUE = """
    let a = x[3u * i]; let b = x[3u * i + 1u]; let c = x[3u * i + 2u];
    let d = round(c * 15.0) / 15.0;
    let p = w[2u * i]; let q = w[2u * i + 1u]; let s = vec4i(p); let r = vec4i(q);
    let m = mat4x4(a, b, c, a * b); let n = mat2x3(a.xyz, b.wzy);"""

UNARY = """
    abs acos asin asinh atan atanh ceil cos cosh degrees exp exp2 floor fract normalize
    quantizeToF16 radians round saturate sign sin sinh tan tanh trunc"""
COUNTING = """
    countLeadingZeros countOneBits countTrailingZeros firstLeadingBit firstTrailingBit
    reverseBits abs"""
COMBINING = """
    Add Mul Max Min And Or Xor InclusiveAdd ExclusiveAdd InclusiveMul ExclusiveMul
    BroadcastFirst"""

FLOATS = [
    *(f"{name}(a)" for name in UNARY.split()),
    *(f"{name}(a + 2.0)" for name in ["acosh", "inverseSqrt", "log", "log2", "sqrt"]),
    *(f"{name}(a, b)" for name in ["atan2", "max", "min", "reflect", "step"]),
    *(f"{name}(a, b, c)" for name in ["faceForward", "fma", "mix"]),
    *(f"{name}(p.x)" for name in ["unpack4x8snorm", "unpack4x8unorm"]),
    "vec4(unpack2x16snorm(p.x), unpack2x16unorm(p.y))",
    "vec4(unpack2x16float(p.x & 0xbfffbfffu), bitcast<vec2f>(p.zw & vec2(0xbfffffffu)))",
    "clamp(a, b - 1.0, b + 1.0) + smoothstep(b - 1.0, b + 0.5, a) + mix(a, b, c.x)",
    "pow(a + 2.0, b) + ldexp(a, s % 4) + a * 9.0 % (b + 2.0)",
    "refract(normalize(a), normalize(b), c.x + 1.0)",
    "vec4(cross(a.xyz, b.xyz), dot(a, b))",
    "vec4(length(a), length(a.x), distance(a, b), determinant(m))",
    "m * c + c * m + (m * transpose(m))[p.x % 4u] + (m * 2.0 - m)[1]",
    "vec4(n * c.xy, (c.xyz * n).y) + vec4((transpose(n) * n)[1], (n * transpose(n))[2].yz)",
    "frexp(a).fract + vec4f(frexp(a).exp) + modf(a * 5.0).fract * modf(b * 5.0).whole",
    "select(a, b, a < c) + select(a, c, any(a > b)) + select(a, c, all(a.xy > b.xy))",
    "vec4f(s) / 4e9 + vec4f(p) / 4e9 + vec4f(a > b)",
]
INTEGERS = [
    *(f"{name}({value})" for name in COUNTING.split() for value in ("p >> q", "s >> q")),
    *(f"{left} {op} ({right} >> p)" for op in "+-*/%&|^" for left, right in ("pq", "sr")),
    *(f"extractBits({value}, q.x % 40u, q.y % 40u)" for value in "ps"),
    *(f"insertBits({a}, {b}, q.x % 40u, q.y % 40u)" for a, b in ("pq", "sr")),
    "(s << q) + sign(r) + clamp(s, vec4(-9), vec4(9)) + ~-s + dot(s, r)",
    "vec4(pack4x8snorm(a * 2.0), pack4x8unorm(b), pack2x16snorm(d.xy), pack2x16unorm(d.zw))",
    "vec4(pack4xI8(s), pack4xU8(p), pack4xI8Clamp(s >> vec4(23u)), pack4xU8Clamp(p >> vec4(23u)))",
    "vec4(dot4U8Packed(p.x, q.x), u32(dot4I8Packed(p.x, q.x)), 0, 0)",
    "vec4(pack2x16float(round(a.xy * 99.0)))",
    "unpack4xI8(p.x) + vec4i(unpack4xU8(p.y)) + vec4i(a * 1e3) + vec4i(vec4u(b * 1e3))",
]
COLLECTIVE = [
    *(f"subgroup{name}(p)" for name in COMBINING.split()),
    "subgroupMax(s) - subgroupMin(s)",
    "subgroupBroadcast(p, 2u) + subgroupShuffle(p, q.x % 4u) + subgroupShuffleXor(p, 3u)",
    "select(p, subgroupShuffleUp(p, 1u), t % 4u > 0u)",
    "select(p, subgroupShuffleDown(p, 2u), t % 4u < 2u)",
    "subgroupBallot(a.x > 0.0) + u32(subgroupAny(a.x > 0.8)) + u32(subgroupAll(a.x < 0.8))",
    "quadBroadcast(p, 1u) + quadSwapX(p) * 2u + quadSwapY(p) * 3u + quadSwapDiagonal(p) * 5u",
]


@pytest.mark.parametrize(
    ("scalar", "expressions"), [("f32", FLOATS), ("u32", INTEGERS), ("u32", COLLECTIVE)]
)
def test_built_in_functions(scalar, expressions):
    require_wgpu()
    stores = (f"y[{at * LANES}u + i] = vec4<{scalar}>({e});" for at, e in enumerate(expressions))
    text = wgsl(PROLOGUE + "\n".join(stores), f"x:vec4f w:vec4u y:vec4<{scalar}>!", LANES)
    rng = np.random.default_rng(0)
    arrays = {
        "x": rng.uniform(-0.95, 0.95, 12 * LANES).astype(np.float32),
        "w": rng.integers(0, 2**32, 8 * LANES).astype(np.uint32),
        "y": zeros((len(expressions), 4 * LANES), np.float32 if scalar == "f32" else np.uint32),
    }
    ours = execute(text, subgroup_size=gpu.subgroup_size(), **arrays)["y"]
    theirs = execute_on_gpu(text, **arrays)["y"]
    tolerance = 1e-3 if scalar == "f32" else 0  # what WGSL allows `asin` and `quantizeToF16`
    agree = np.isclose(ours, theirs, rtol=tolerance, atol=tolerance).all(axis=1)
    assert [each for each, fine in zip(expressions, agree, strict=True) if not fine] == []
