"""Packed weights from files, in other layers, in repeated steps and at other precisions."""

import numpy as np
import pytest

import nxpu
from tests.support.block_formats import FORMATS, READERS, UNEVEN
from tests.support.command import Model, floats
from tests.support.compiled import Compiled, each, integers
from tests.support.references import assert_matches
from tests.support.steps import wgsl

ROWS, COLUMNS = 128, 512
X = floats(COLUMNS)
CODE = "f32(extractBits(i32(w[at / 8]), at % 8 * 4, 4))"


def matvec(weight):
    return f"""var sum = 0.0;
        for (var k = 0u; k < {COLUMNS}; k++) {{
            let at = i * {COLUMNS} + k; sum += {weight} * x[k];
        }}
        y[i] = sum;"""


def in_blocks(name, weights, **options):
    form = FORMATS[name]
    body = matvec(f"element(at / {form.elements} * {form.size}, k % {form.elements})")
    return each(ROWS, body, "x w:u32 y!", more=form.source, weights=weights, **options)


def decoded(name, blocks):
    gguf = pytest.importorskip("gguf")
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def words_of(codes):
    flat = codes.ravel() & 15
    return (flat[::2] | flat[1::2] << 4).astype(np.uint8).view(np.uint32)


@pytest.mark.parametrize("name", ["Q6_K", "IQ4_NL", "TQ1_0", "MXFP4"])
def test_from_a_gguf_file(name, tmp_path):
    gguf, blocks = pytest.importorskip("gguf"), FORMATS[name].blocks(ROWS, COLUMNS)
    writer = gguf.GGUFWriter(tmp_path / "w.gguf", "test")
    writer.add_tensor("w", blocks, raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    in_blocks(name, tmp_path / "w.gguf").check(decoded(name, blocks) @ X, x=X)


@pytest.mark.parametrize("padding", [[255] * 12, [0] * 5000], ids=["spare words", "zeros"])
def test_padding_after_the_last_row(padding):
    blocks = FORMATS["Q4_0"].blocks(ROWS, COLUMNS)
    model = in_blocks("Q4_0", {"w": np.append(blocks, np.uint8(padding))})
    model.check(decoded("Q4_0", blocks) @ X, x=X)


def test_another_row_is_no_padding():
    with pytest.raises(nxpu.CompileError, match="wrong size"):
        in_blocks("Q4_0", {"w": FORMATS["Q4_0"].blocks(ROWS + 1, COLUMNS).ravel()})


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q6_K", "TQ2_0"])
def test_int8_weights_need_no_widening(name):
    blocks = FORMATS[name].blocks(ROWS, COLUMNS)
    model = in_blocks(name, {"w": blocks}, precision="int8-weights")
    expected = decoded(name, blocks) @ X
    assert len(model.result.model) < 1.2 * ROWS * COLUMNS and "MUL" not in model.ops
    assert np.linalg.norm(model(x=X)["y"] - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["int8-weights", "int8"])
def test_a_palette_is_rounded_when_that_is_asked(precision):
    codes, levels = integers(0, 16, ROWS, COLUMNS), floats(16)
    options = (
        {"calibration": {"x": floats(8, COLUMNS)}, "float_io": True} if precision == "int8" else {}
    )
    body = matvec("levels[extractBits(w[at / 8], at % 8 * 4, 4)]")
    weights = {"w": words_of(codes), "levels": levels}
    model = each(ROWS, body, "x w:u32 levels y!", weights=weights, precision=precision, **options)
    expected = levels[codes] @ X
    assert "GATHER" not in model.ops
    assert np.linalg.norm(model(x=X)["y"] - expected) < 0.05 * np.linalg.norm(expected)


def test_a_device_gets_no_int2():
    blocks = FORMATS["TQ2_0"].blocks(ROWS, COLUMNS)
    plain, placed = (
        in_blocks("TQ2_0", {"w": blocks}, **each) for each in ({}, {"devices": ["cpu"]})
    )
    assert len(plain.result.model) + ROWS * COLUMNS // 5 < len(placed.result.model)
    placed.check(decoded("TQ2_0", blocks) @ X, x=X)


def test_a_gain_and_a_bias_go_into_the_tables():
    blocks, form = FORMATS["Q5_1"].blocks(ROWS, COLUMNS), FORMATS["Q5_1"]
    body = matvec("element(at / 32 * 24, k % 32)").replace("= sum;", "= sum * gain[i] + bias[i];")
    weights = {"w": blocks, "gain": floats(ROWS), "bias": floats(ROWS, seed=1)}
    model = each(ROWS, body, "x w:u32 gain bias y!", more=form.source, weights=weights)
    assert model.arithmetic[-1] == "FULLY_CONNECTED"
    model.check(decoded("Q5_1", blocks) @ X * weights["gain"] + weights["bias"], x=X)


def test_a_scale_for_each_input_beside_those_of_the_blocks():
    codes, scales, smooth = integers(-8, 8, ROWS, COLUMNS), floats(ROWS, 4), floats(COLUMNS, seed=2)
    weights = {"w": words_of(codes), "s": scales.ravel(), "smooth": smooth}
    model = each(
        ROWS, matvec(f"{CODE} * s[at / 128] * smooth[k]"), "x w:u32 s smooth y!", weights=weights
    )
    assert len(model.result.model) < 0.7 * codes.size
    model.check(codes * scales.repeat(128, axis=1) @ (X * smooth), x=X)


def test_tiles_that_are_decoded_into_workgroup_memory():
    form, blocks, x = FORMATS["Q4_K"], FORMATS["Q4_K"].blocks(ROWS, COLUMNS), floats(5, COLUMNS)
    body = f"""let row = group.x * 8 + t % 8; var sum = 0.0;
        for (var k = 0u; k < {COLUMNS}; k += 8) {{
            tile[t] = element((row * {COLUMNS} + k) / 256 * 144, k % 256 + t / 8);
            workgroupBarrier();
            for (var n = 0u; n < 8; n++) {{
                sum += tile[n * 8 + t % 8] * x[min(t / 8, 4) * {COLUMNS} + k + n];
            }}
            workgroupBarrier();
        }}
        if (t / 8 < 5) {{ y[t / 8 * {ROWS} + row] = sum; }}"""
    more = f"{form.source} var<workgroup> tile: array<f32, 64>;"
    model = Compiled(body, "x w:u32 y!", 64, more, dispatch=[ROWS // 8], weights={"w": blocks})
    assert model.arithmetic[-1] == "FULLY_CONNECTED" and len(model.result.model) < 1.6 * blocks.size
    model.check(x @ decoded("Q4_K", blocks).T, x=x)


def test_a_convolution_with_a_table_of_levels():
    codes, x = integers(0, 16, 24, 3, 32), floats(20, 32)
    body = """var sum = 0.0;
        for (var k = 0u; k < 96; k++) {
            let at = i % 24 * 96 + k;
            sum += f32(UNEVEN[(byte(at / 2) >> (at % 2 * 4)) & 15])
                * x[(i / 24 + k / 32) * 32 + k % 32];
        }
        y[i] = sum;"""
    model = each(18 * 24, body, "x w:u32 y!", more=READERS, weights={"w": words_of(codes)})
    levels = np.array(UNEVEN)
    windows = np.stack([x[n : n + 18] for n in range(3)], axis=1)
    assert "DEQUANTIZE" in model.ops
    model.check(np.einsum("ptc,otc->po", windows, levels[codes]), x=x)


def test_a_step_that_only_decodes_leaves_the_weights_packed():
    form, blocks = FORMATS["Q4_K"], FORMATS["Q4_K"].blocks(ROWS, COLUMNS)
    decode = wgsl("y[i] = element(i / 256 * 144, i % 256);", "w:u32 y!", more=form.source)
    pipeline = nxpu.Pipeline()
    pipeline.dispatch(nxpu.Source(decode), ROWS * COLUMNS // 8, bind={"y": "floats"})
    pipeline.dispatch(nxpu.Source(wgsl(matvec("floats[at]"), "x floats y!")), ROWS // 8)
    data = nxpu.compile(pipeline, weights={"w": blocks}, verify="none").model
    assert len(data) < 1.6 * blocks.size and "FULLY_CONNECTED" in Model(data).ops
    assert_matches(Model(data)(x=X)["y"], decoded("Q4_K", blocks) @ X)


def test_each_head_has_an_input_of_its_own():
    codes, scales, x = integers(-8, 8, ROWS, COLUMNS), floats(ROWS, 16), floats(4, COLUMNS)
    body = matvec(f"{CODE} * s[at / 32]").replace("x[k]", f"x[i / 32 * {COLUMNS} + k]")
    model = each(ROWS, body, "x w:u32 s y!", weights={"w": words_of(codes), "s": scales.ravel()})
    assert len(model.result.model) < 0.7 * codes.size
    model.check((codes * scales.repeat(32, axis=1) * x.repeat(32, axis=0)).sum(axis=1), x=x)


SIGN = "(w[at / 32] << (31 - at % 32))"
ONE_BIT = {
    "into the scale": f"bitcast<f32>(bitcast<u32>(s[at / 128]) ^ ({SIGN} & 0x80000000)) * x[k]",
    "into the input": "s[at / 128] * bitcast<f32>(bitcast<u32>(x[k]) ^ (bit << 31))",
    "as a skip": "s[at / 128] * (x[k] - 2 * select(0, x[k], bit == 1))",
}


@pytest.mark.parametrize("spelling", ONE_BIT)
def test_a_bit_that_flips_a_sign(spelling):
    bits, scales = integers(0, 2, ROWS, COLUMNS), floats(ROWS, 4)
    body = matvec("@").replace("sum += @ * x[k]", f"sum += {ONE_BIT[spelling]}")
    body = body.replace("sum +=", "let bit = (w[at / 32] >> (at % 32)) & 1; sum +=")
    weights = {"w": np.packbits(bits, bitorder="little"), "s": scales.ravel()}
    model = each(ROWS, body, "x w:u32 s y!", weights=weights)
    assert model.ops.count("FULLY_CONNECTED") == 1 and len(model.result.model) < 0.45 * bits.size
    model.check((1 - 2 * bits) * scales.repeat(128, axis=1) @ X, x=X)


def test_a_zero_point_times_the_sum_of_the_input():
    codes = integers(0, 16, ROWS, COLUMNS)
    body = matvec("f32(extractBits(w[at / 8], at % 8 * 4, 4))").replace(
        "y[i] = sum;",
        f"var a = 0.0; for (var k = 0; k < {COLUMNS}; k++) {{ a += x[k]; }} y[i] = sum - 8 * a;",
    )
    model = each(ROWS, body, "x w:u32 y!", weights={"w": words_of(codes)})
    assert model.arithmetic == ["DEQUANTIZE", "FULLY_CONNECTED"]
    model.check((codes - 8) @ X, x=X)


@pytest.mark.parametrize("block", [COLUMNS, 16])
def test_bytes_with_zero_points(block):
    codes, zeros = (integers(0, 256, n, dtype=np.uint8) for n in (ROWS * COLUMNS, 4096))
    zeros, scales = zeros[: codes.size // block], np.abs(floats(codes.size // block))
    body = matvec(f"(f32(byte(at)) - f32(z[at / {block}])) * s[at / {block}]")
    weights = {"w": codes, "z": zeros.astype(np.uint32), "s": scales}
    model = each(ROWS, body, "x w:u32 z:u32 s y!", more=READERS, weights=weights)
    assert len(model.result.model) < codes.size + 6 * zeros.size + 4096
    values = (codes.reshape(-1, block) - zeros[:, None].astype(float)) * scales[:, None]
    model.check(values.reshape(ROWS, -1) @ X, x=X)


def test_codes_times_any_integers_are_exact():
    codes, x = integers(-8, 8, ROWS, COLUMNS), integers(-(2**31), 2**31, COLUMNS)
    body = matvec("extractBits(i32(w[at / 8]), at % 8 * 4, 4)").replace("0.0", "0")
    model = each(ROWS, body, "x:i32 w:u32 y:i32!", weights={"w": words_of(codes)})
    assert "FULLY_CONNECTED" in model.ops and len(model.result.model) < 0.6 * codes.size
    model.check(codes.astype(np.int64) @ x, x=x)


def test_each_repeat_of_a_step_gets_the_form_of_its_own_weights():
    body = f"if (i < {COLUMNS}) {{ {matvec(f'{CODE} * s[at / 32]')} }}"
    kernel, shape = nxpu.Source(wgsl(body, "x w:u32 s y!")), (COLUMNS, COLUMNS)
    codes = [integers(-1, 2, *shape), integers(-8, 8, *shape), integers(-8, 8, *shape)]
    scales = [floats(COLUMNS, 16, seed=n) / 50 for n in range(3)]
    scales[2][:] = 0.01
    weights = {f"w{n}": words_of(each) for n, each in enumerate(codes)}
    weights |= {f"s{n}": each.ravel() for n, each in enumerate(scales)}
    pipeline, expected = nxpu.Pipeline(), X
    for n in range(3):
        bind = {"x": f"x{n}", "y": f"x{n + 1}", "w": f"w{n}", "s": f"s{n}"}
        pipeline.dispatch(kernel, COLUMNS // 8, bind=bind)
        expected = codes[n] * scales[n].repeat(32, axis=1) @ expected
    model = Model(nxpu.compile(pipeline, weights=weights, verify="none").model)
    assert_matches(model(x0=X)["x3"], expected)


def test_rows_of_blocks_that_are_read_in_halves_of_words():
    blocks = FORMATS["Q4_0"].blocks(ROWS, 96)
    more = "fn short(at: u32) -> u32 { return (w[at / 4] >> ((at & 2) * 8)) & 65535; }"
    body = """let at = (u32(token[0]) * 3 + i / 32) * 18;
        let code = (short(at + 2 + (i & 14)) >> (i % 2 * 8 + i / 16 % 2 * 4)) & 15;
        y[i] = (f32(code) - 8) * unpack2x16float(short(at)).x;"""
    model = each(96, body, "token:i32 w:u32 y!", more=more, weights={"w": blocks})
    assert len(model.arithmetic) <= 4
    for token in (0, 1, ROWS - 1):
        model.check(decoded("Q4_0", blocks)[token], token=np.array([token], np.int32))


def test_rows_that_are_written_through_a_running_pointer():
    blocks = FORMATS["TQ2_0"].blocks(ROWS, 512)
    body = """for (var b = 0u; b < 2; b++) {
            let at = (tokens[i] * 2 + b) * 66; var next = i * 512 + b * 256; var eighth = 1u;
            for (var base = 0u; base < 64; base += 32) {
                for (var shift = 0u; shift < 8; shift += 2) {
                    for (var first = 0u; first < 32; first += 16) {
                        for (var j = 0u; j < 16; j++) {
                            let code = (byte(at + base + first + j) >> shift) & 3;
                            y[next] = select(0, (f32(code) - 1) * half(at + 64), eighth != 0);
                            next++;
                        }
                    }
                    eighth <<= 1;
                }
            }
        }"""
    model = each(3, body, "tokens:u32 w:u32 y!", more=READERS, weights={"w": blocks})
    tokens = np.array([ROWS - 1, 0, 5], np.int32)
    assert len(model.arithmetic) <= 5
    model.check(decoded("TQ2_0", blocks)[tokens], tokens=tokens)


@pytest.mark.parametrize("rows", [5, 301])
def test_rows_with_zero_points_that_share_words(rows):
    codes, zeros, scales = integers(0, 16, rows, 96), integers(0, 16, rows * 3 + 1), floats(rows, 3)
    body = """let cell = token[0] * 96 + i; let block = cell / 32;
        let zero = extractBits(z[block / 8], block % 8 * 4, 4);
        y[i] = (f32(extractBits(w[cell / 8], cell % 8 * 4, 4)) - f32(zero)) * s[block];"""
    weights = {"w": words_of(codes), "z": words_of(zeros), "s": scales.ravel()}
    model = each(96, body, "token:u32 w:u32 z:u32 s y!", weights=weights)
    values = (codes.reshape(rows, 3, 32) - zeros[:-1].reshape(rows, 3, 1)) * scales[..., None]
    assert len(model.arithmetic) <= 6
    for token in (0, 3, rows - 1):
        model.check(values[token], token=np.array([token], np.int32))
