"""A row of a packed table is looked up while it is packed."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import nxpu
from tests.support.block_formats import FORMATS
from tests.support.command import floats
from tests.support.compiled import each, integers

ROWS, WIDTH, BLOCK = 1024, 96, 32
WORDS = integers(0, 2**32, ROWS * WIDTH // 8, dtype=np.uint32)
SCALES = floats(ROWS * WIDTH // BLOCK).astype(np.float16).astype(np.float32)
CODES = (WORDS[:, None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15).reshape(-1, BLOCK)
TABLE = ((CODES - 8.0) * SCALES[:, None]).reshape(ROWS, WIDTH)
ELEMENT = f"""fn element(at: u32) -> f32 {{
    return (f32((w[at / 8] >> (4 * (at % 8))) & 15) - 8.0) * scales[at / {BLOCK}]; }}"""
OPTIONS = {"more": ELEMENT, "weights": {"w": WORDS, "scales": SCALES}}


@pytest.mark.parametrize(
    ("row", "ids", "rows"),
    [
        ("min(ids[n], 1023)", [5000, 0, 77], [1023, 0, 77]),
        ("ids[n]", [1023, 0, 77], [1023, 0, 77]),
        ("ids[n] + 1", [1022, 0, 77], [1023, 1, 78]),
        ("ids[n] - 2", [1025, 2, 77], [1023, 0, 75]),
        ("ids[n] & 1023", [5000, 0, 77], [904, 0, 77]),
        ("ids[n] / 2", [2047, 0, 77], [1023, 0, 38]),
        ("ids[ids[n] % 3]", [1021, 2, 75], [2, 75, 1021]),
    ],
)
def test_rows_chosen_by_data(row, ids, rows):
    body = f"let n = i / {WIDTH}; y[i] = element(({row}) * {WIDTH} + i % {WIDTH});"
    model = each(3 * WIDTH, body, "ids:u32 w:u32 scales y!", **OPTIONS)
    assert "EMBEDDING_LOOKUP" in model.ops
    model.check(TABLE[rows], ids=np.array(ids, model.inputs["ids"]["dtype"]))


@pytest.mark.parametrize(
    ("scalar", "guard", "ids", "rows"),
    [
        ("u32", "id < 1024", [1024, 1023, -1], [None, 1023, None]),
        ("u32", "id < 500", [5000, 499, 600], [None, 499, None]),
        ("u32", "id != 0xffffffff", [-1, 1023, 0], [None, 1023, 0]),
        ("i32", "id >= 0", [-1, 1023, -100], [None, 1023, None]),
        ("i32", "id >= 0 && id < 1024", [-1, 7, 2000], [None, 7, None]),
    ],
)
def test_an_id_that_a_guard_turns_away_may_be_anything(scalar, guard, ids, rows):
    body = f"""let id = ids[i / {WIDTH}]; y[i] = 3;
        if ({guard}) {{ y[i] = element(u32(id) * {WIDTH} + i % {WIDTH}); }}"""
    shapes = {"w": WORDS.shape, "scales": SCALES.shape}
    model = each(3 * WIDTH, body, f"ids:{scalar} w:u32 scales y!", shapes=shapes, **OPTIONS)
    assert "EMBEDDING_LOOKUP" in model.ops
    expected = [np.full(WIDTH, 3) if row is None else TABLE[row] for row in rows]
    model.check(expected, ids=np.array(ids, np.int32))


@pytest.mark.parametrize(
    ("row", "ids", "rows"),
    [
        ("u32(ids[n] + 500)", [523, -500, 0], [1023, 0, 500]),
        ("u32(ids[n] - 1)", [1024, 1, 78], [1023, 0, 77]),
        ("u32(1023 - ids[n])", [1023, 0, 77], [0, 1023, 946]),
        ("u32(ids[n]) % 1000 + 24", [2**31 - 1, 1500, 77], [671, 524, 101]),
        ("u32(ids[n]) & 1023", [-1, 1500, 77], [1023, 476, 77]),
        ("u32(ids[n] + 10) / 33", [33781, -10, 23], [1023, 0, 1]),
    ],
)
def test_an_id_need_not_be_the_number_of_its_row(row, ids, rows):
    body = f"let n = i / {WIDTH}; y[i] = element(({row}) * {WIDTH} + i % {WIDTH});"
    model = each(3 * WIDTH, body, "ids:i32 w:u32 scales y!", **OPTIONS)
    model.check(TABLE[rows], ids=np.array(ids, np.int32))


@pytest.mark.parametrize("precision", ["keep", "int8-weights"])
def test_a_tied_table_is_stored_once(precision):
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {WIDTH}; k++) {{
            sum += element(i * {WIDTH} + k) * element(min(ids[0], 1023) * {WIDTH} + k);
        }}
        y[i] = sum;"""
    model = each(ROWS, body, "ids:u32 w:u32 scales y!", precision=precision, **OPTIONS)
    assert len(model.result.model) < WORDS.nbytes + 3.2 * SCALES.nbytes + 8192
    got = model(ids=np.array([77], model.inputs["ids"]["dtype"]))["y"]
    wanted = TABLE @ TABLE[77]
    noise = np.linalg.norm(got.ravel() - wanted) / np.linalg.norm(wanted)
    assert noise < (1e-5 if precision == "keep" else 0.02)


@pytest.mark.parametrize("scale", ["abs(s)", "s"])
@pytest.mark.parametrize("offset", [0, 0.5])
@pytest.mark.parametrize("other_factor", [1, 3])
def test_a_tied_table_that_is_rounded_again_is_stored_once(scale, offset, other_factor):
    """With `other_factor`, odd blocks of the table differ from the product's, so it is not tied."""
    codes = integers(-127, 128, ROWS * WIDTH // BLOCK, BLOCK, dtype=np.int8)
    more = f"""fn element(at: u32, odd: f32) -> f32 {{
        let s = scales[at / {BLOCK}] * select(1, odd, at / {BLOCK} % 2 == 1);
        return f32(extractBits(w[at / 4], at % 4 * 8, 8)) * {scale} + {offset} * s; }}"""
    body = f"""var sum = 0.0;
        for (var k = 0u; k < {WIDTH}; k++) {{ sum += element(i * {WIDTH} + k, 1) * x[k]; }}
        y[i] = sum;
        if (i < 2 * {WIDTH}) {{
            z[i] = element(ids[i / {WIDTH}] * {WIDTH} + i % {WIDTH}, {other_factor});
        }}"""
    weights = {"w": codes.ravel().view(np.int32), "scales": SCALES}
    model = each(
        ROWS,
        body,
        "ids:u32 w:i32 scales x y! z!",
        more=more,
        weights=weights,
        precision="int8-weights",
    )
    assert other_factor != 1 or len(model.result.model) < 1.25 * codes.size
    s = (SCALES * np.resize([1, other_factor], SCALES.size))[:, None]
    table = (codes * (abs(s) if scale != "s" else s) + offset * s).reshape(ROWS, WIDTH)
    got = model(ids=np.array([77, 1023], model.inputs["ids"]["dtype"]), x=floats(WIDTH))["z"]
    for row, wanted in zip(got.reshape(2, -1), table[[77, 1023]], strict=True):
        np.testing.assert_allclose(row, wanted, atol=abs(wanted).max() / 250)


@pytest.mark.parametrize("blocks", [2, 3])
def test_blocks_that_start_inside_a_word(blocks):
    """GGUF's Q4_0, read with extractBits at an offset that depends on the id."""
    width, count = 32 * blocks, 512 * blocks
    data = integers(0, 256, count, 18, dtype=np.uint8)
    data[:, :2] = SCALES[:count, None].astype(np.float16).view(np.uint8)
    codes = np.hstack([data[:, 2:] & 15, data[:, 2:] >> 4]) - 8.0
    more = "fn bits(at: u32, n: u32) -> u32 { return extractBits(w[at / 4], at % 4 * 8, n); }"
    body = f"""let start = (ids[0] * {blocks} + i / 32) * 18;
        let code = (bits(start + 2 + i % 16, 8) >> (i % 32 / 16 * 4)) & 15;
        y[i] = unpack2x16float(bits(start, 16)).x * (f32(code) - 8);"""
    weights = {"w": data.ravel().view(np.uint32)}
    model = each(width, body, "ids:u32 w:u32 y!", more=more, weights=weights)
    assert "EMBEDDING_LOOKUP" in model.ops
    table = (codes * SCALES[:count, None]).reshape(-1, width)
    for row in 1, 511:
        model.check(table[row], ids=np.array([row], model.inputs["ids"]["dtype"]))


@pytest.mark.parametrize("precision", ["keep", "int8-weights"])
@pytest.mark.parametrize(
    ("kind", "blocks", "start"),
    [
        ("Q4_0", 8, "(row * 8 + c / 32)"),
        ("Q4_1", 8, "((row * 256 + c) / 32)"),
        ("Q8_0", 7, "((row * 224 + c) / 32)"),
        ("F16", 8, ""),
    ],
)
def test_a_tied_table_of_bytes_with_factors_on_both_uses(kind, blocks, start, precision):
    """As in Gemma, which scales its embedding and its logits. The token is left unsaid."""
    gguf = pytest.importorskip("gguf")
    width, kind = 32 * blocks, gguf.GGMLQuantizationType[kind]
    values = floats(ROWS, width)
    values[5, :32] = 1  # a block whose scale is zero
    data = gguf.quantize(values, kind).view(np.uint8)
    table = gguf.dequantize(data, kind)
    element = {
        "Q4_0": f"let b = {start} * 18; return half(b) * (nibble(b + 2, c % 32) - 8);",
        "Q4_1": f"let b = {start} * 20; return half(b) * nibble(b + 4, c % 32) + half(b + 2);",
        "Q8_0": f"""let b = {start} * 34; let q = i32(byte(b + 2 + c % 32));
            return half(b) * f32(select(q, q - 256, q > 127));""",
        "F16": "let e = row * 256 + c; return unpack2x16float(w[e / 2])[e % 2];",
    }[kind.name]
    kernel = nxpu.Source(f"""
        @group(0) @binding(0) var<uniform> token: u32;
        @group(0) @binding(1) var<storage> w: array<u32>;
        @group(0) @binding(2) var<storage, read_write> x: array<f32>;
        @group(0) @binding(3) var<storage, read_write> y: array<f32>;
        fn byte(at: u32) -> u32 {{ return (w[at >> 2] >> ((at & 3) * 8)) & 255; }}
        fn half(at: u32) -> f32 {{ return unpack2x16float(byte(at) | (byte(at + 1) << 8)).x; }}
        fn nibble(b: u32, n: u32) -> f32 {{ return f32((byte(b + n % 16) >> (n / 16 * 4)) & 15); }}
        fn element(row: u32, c: u32) -> f32 {{ {element} }}
        @compute @workgroup_size(32) fn embed(@builtin(global_invocation_id) id: vec3u) {{
            x[id.x] = element(token, id.x) * 1.7;
        }}
        @compute @workgroup_size(1) fn head(@builtin(global_invocation_id) id: vec3u) {{
            var sum = 0.0;
            for (var c = 0u; c < {width}; c++) {{ sum += element(id.x, c) * x[c]; }}
            y[id.x] = sum * 0.3;
        }}""")
    step = nxpu.Pipeline(outputs=["y"])
    step.dispatch(kernel, blocks, entry="embed")
    step.dispatch(kernel, ROWS, entry="head")
    model = nxpu.compile(step, weights={"w": data}, precision=precision).model
    is_halved = (kind.name, precision) == ("F16", "int8-weights")
    assert len(model) < (0.6 if is_halved else 1.3) * data.nbytes
    run = Interpreter(model_content=model).get_signature_runner()
    for token in 5, ROWS - 1:
        got, wanted = run(token=np.int32([token]))["y"].ravel(), table @ table[token] * 1.7 * 0.3
        noise = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        assert noise < (1e-5 if precision == "keep" else 0.02)


def test_the_scales_of_a_k_quant_stay_codes():
    gguf, blocks = pytest.importorskip("gguf"), FORMATS["Q6_K"].blocks(2 * ROWS, 256)
    table = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q6_K)
    more, body = FORMATS["Q6_K"].source, "y[i] = element(ids[0] * 210, i);"
    model = each(256, body, "ids:u32 w:u32 y!", more=more, weights={"w": blocks})
    assert len(model.result.model) < 1.4 * blocks.nbytes
    for row in 0, 2 * ROWS - 1:
        model.check(table[row], ids=np.array([row], np.int32))
