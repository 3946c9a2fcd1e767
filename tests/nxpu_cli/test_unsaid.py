"""What the user leaves unsaid never makes a model that silently does less than was meant."""

import json
import struct

import numpy as np
import pytest

import nxpu
from tests.support.command import Model, assert_close, floats
from tests.support.kernels import CONV, kernel

DENSE = """if (i < 6u) { var t = 0.0;
for (var k = 0u; k < 24u; k++) { t += w[i * 24u + k] * x[k]; } y[i] = t; }"""
DENSE_BY_FOURS = """if (i < 6u) { var t = 0.0;
for (var k = 0u; k < 6u; k++) { t += dot(w[i * 6u + k], x[k]); } y[i] = t; }"""
APPEND = kernel("if (i < 5u) { y[p.at * 5u + i] = x[i]; }", "at: u32")
ROW = kernel("if (i < p.n) { y[i] = x[p.at * p.n + i]; }", "at: u32, n: u32")


def with_group(source):
    return source.replace("id: vec3u", "id: vec3u, @builtin(workgroup_id) g: vec3u")


def compiled(source, **flags):
    return Model(nxpu.compile(nxpu.Source(source, "k.wgsl"), **flags).model)


@pytest.mark.parametrize(
    "source", [kernel(DENSE, "", "x w y!"), kernel(DENSE_BY_FOURS, "", "x:vec4f w:vec4f y!")]
)
def test_a_weight_fits_the_way_it_is_indexed(source):
    w, x = floats(6, 24), floats(24)
    for shape in (144,), (6, 24), (1, 6, 24, 1), (6, 2, 12), (2, 3, 24), (36, 4):
        assert_close(compiled(source, weights={"w": w.reshape(shape)})(x=x)["y"], w @ x)
    for shape in (24, 6), (24, 6, 1, 1), (9, 16):
        with pytest.raises(nxpu.CompileError, match=r"wrong shape: `w` .* indexed as \[6, 24"):
            compiled(source, weights={"w": w.reshape(shape)})


def test_only_one_order_of_a_filters_axes_fits():
    flags = {"params": {"h": 6, "w": 7, "ci": 2, "co": 5}, "verify": "none"}
    fitting = []
    for shape in (5, 2, 3, 3), (5, 3, 3, 2), (3, 3, 2, 5), (2, 5, 3, 3):
        try:
            compiled(CONV, weights={"taps": floats(*shape)}, **flags)
            fitting.append(shape)
        except nxpu.CompileError as error:
            assert "wrong shape" in str(error)
    assert len(fitting) == 1


@pytest.mark.parametrize("shape", [(6, 24), (24, 6)])
def test_the_shapes_in_weight_files_count(work, shape):
    data = floats(*shape).tobytes()
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, len(data)]}})
    work.write("w.safetensors", struct.pack("<Q", len(header)) + header.encode() + data)
    table = struct.pack("<4sIQQQ1sIQQIQ", b"GGUF", 3, 1, 0, 1, b"w", 2, *shape[::-1], 0, 0)
    work.write("w.gguf", table.ljust(96, b"\0") + data)
    work.write("k.wgsl", kernel(DENSE, "", "x w y!"))
    for file in "w.safetensors", "w.gguf":
        work.write("net.toml", f'weights = "{file}"\n[[step]]\nkernel = "k.wgsl"')
        said = work.nxpu("compile net.toml", status=int(shape != (6, 24))).stderr
        assert ("wrong shape" in said) == (shape != (6, 24))


@pytest.mark.parametrize("given", ["x", "y", "xy"])
@pytest.mark.parametrize(
    ("body", "fields", "size"),
    [
        ("y[i] = -x[i];", "", "16"),
        ("let j = g.x * 48u + i % 48u; y[j] = -x[j];", "", "48"),
        ("let j = id.y * 48u + i; y[j] = -x[j];", "", "8, 2"),
        ("let j = (id.z * 2u + id.y) * 48u + i; y[j] = -x[j];", "", "16"),
        ("if (i < 48u) { let j = id.y * 48u + i; y[j] = -x[j]; }", "", "64"),
        ("for (var k = 0u; k < p.n; k++) { y[i * p.n + k] = -x[i * p.n + k]; }", "n: u32", "1"),
        ("if (i < p.n) { y[i] = -x[i]; }", "n: u32", "64"),
        (
            "if (i < p.n && id.y < p.m) { y[id.y * p.n + i] = -x[id.y * p.n + i]; }",
            "n: u32, m: u32",
            "8, 8",
        ),
    ],
)
def test_every_row_of_a_given_shape_is_computed(body, fields, size, given):
    source = with_group(kernel(body, fields, size=size))
    model, x = compiled(source, shapes=dict.fromkeys(given, (6, 48))), floats(6, 48)
    assert_close(model(x=x)["y"], -x)


def test_a_shape_of_vectors_and_a_ragged_one_are_filled():
    x = floats(5, 20)
    for source in kernel("y[i] = -x[i];", ""), kernel("y[i] = -x[i];", "", "x:vec4f y:vec4f!", "4"):
        assert_close(compiled(source, shapes={"x": (5, 20), "y": (5, 20)})(x=x)["y"], -x)


def test_a_shape_that_does_not_tell_the_sizes_is_an_error(work):
    source = kernel("if (i < p.m * p.n) { y[i] = x[i % p.n]; }", "m: u32, n: u32")
    assert "--param" in work.compile(source, "--shape y=24", status=1).stderr


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (APPEND, {"dynamic": {"at": 3}}),
        (APPEND, {"shapes": {"y": (4, 5)}}),
        (kernel("y[p.at * 5u + i] = x[i];", "at: u32", size="5"), {"shapes": {"y": (4, 5)}}),
        (
            kernel("if (i < 20u && i / 5u == p.at) { y[i] = x[i % 5u]; }", "at: u32"),
            {"dynamic": {"at": 3}},
        ),
        (
            kernel("if (i < 5u) { y[at[0] * 5u + i] = x[i]; }", "", "x at:u32 y!"),
            {"shapes": {"y": (4, 5)}},
        ),
    ],
)
def test_an_append_keeps_the_other_rows(source, flags):
    cache, x = floats(4, 5), floats(5)
    after = compiled(source, **flags)(x=x, y=cache, at=2)["y"]
    assert_close(after, np.vstack([cache[:2], x, cache[3]]))


def test_each_sequence_of_a_batch_appends_at_its_own_position():
    body = "if (i < 5u && id.y < 2u) { y[(id.y * 4u + at[id.y]) * 5u + i] = x[id.y * 5u + i]; }"
    cache, x = floats(2, 4, 5), floats(2, 5)
    model = compiled(kernel(body, "", "x at:u32 y!"), shapes={"y": cache.shape})
    after = model(x=x, y=cache, at=[3, 1])["y"]
    cache[[0, 1], [3, 1]] = x
    assert_close(after, cache)


@pytest.mark.parametrize(
    "body", ["if (i < p.n) { y[i] = x[i]; }", "if (i < min(p.n, 4u)) { y[at[i]] = x[i]; }"]
)
def test_a_length_or_a_scatter_is_no_append(body):
    model = compiled(kernel(body, buffers="x at:u32 y!"), dynamic={"n": 8}, shapes={"y": 8})
    assert "y" not in model.inputs


@pytest.mark.parametrize("before", ["nothing", "a part", "a clear"])
def test_a_pipelines_cache_is_state_unless_it_is_cleared(before):
    pipeline, x, cache = nxpu.Pipeline(outputs=["y"]), floats(5), floats(4, 5)
    feeds = {"x": x, "at": 2} | ({} if before == "a clear" else {"y": cache.copy()})
    if before == "a clear":
        pipeline.clear("y")
        cache[:] = 0
    if before == "a part":
        pipeline.dispatch(nxpu.Source(APPEND, "k.wgsl"), params={"at": 1})
        cache[1] = x
    pipeline.dispatch(nxpu.Source(APPEND, "k.wgsl"))
    cache[2] = x
    assert_close(Model(nxpu.compile(pipeline, shapes={"y": (4, 5)}).model)(**feeds)["y"], cache)


TABLE = floats(7, 12)


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (ROW, {"params": {"n": 12}, "weights": {"x": TABLE}}),
        (ROW, {"params": {"n": 12}, "shapes": {"x": 84}}),
        (ROW, {"shapes": {"x": (7, 12)}}),
        (ROW.replace("x: array<f32>", "x: array<f32, 84>"), {"params": {"n": 12}}),
        (ROW.replace("f32", "vec4f"), {"params": {"n": 3}, "shapes": {"x": (7, 12)}}),
        (ROW.replace("p.at *", "p.at % 7u *"), {"params": {"n": 12}, "shapes": {"x": 84}}),
        (ROW.replace("p.at *", "min(p.at, 6u) *"), {"params": {"n": 12}, "shapes": {"x": 84}}),
        (
            ROW.replace("i < p.n", "i < p.n && p.at < 7u"),
            {"params": {"n": 12}, "shapes": {"x": 84}},
        ),
    ],
)
def test_a_uniform_that_picks_a_row_is_an_input(source, flags):
    model = compiled(source, **flags)
    for at in 0, 4, 6:
        feeds = {"at": at} | ({} if "weights" in flags else {"x": TABLE})
        assert_close(model(**feeds)["y"], TABLE[at])


def test_a_position_that_also_ends_a_loop_is_an_input():
    body = """if (i >= 12u) { return; } var t = 0.0;
    for (var k = 0u; k <= p.at; k++) { t += x[k * 12u + i]; } y[i] = t * x[p.at * 12u + i];"""
    model = compiled(kernel(body, "at: u32"), shapes={"x": (7, 12)})
    assert_close(model(x=TABLE, at=3)["y"], TABLE[:4].sum(0) * TABLE[3])


def test_two_uniforms_pick_a_window():
    body = "if (i < 3u && id.y < 2u) { y[id.y * 3u + i] = x[(p.r + id.y) * 12u + p.c + i]; }"
    model = compiled(kernel(body, "r: u32, c: u32", size="4, 4"), shapes={"x": (7, 12)})
    assert_close(model(x=TABLE, r=5, c=9)["y"], TABLE[5:, 9:])


def test_a_row_length_that_is_left_out_is_not_hidden_by_a_pick():
    with pytest.raises(nxpu.CompileError, match="wrong size"):
        compiled(ROW, weights={"x": TABLE})


def test_an_offset_with_no_choice_is_zero():
    assert list(compiled(ROW, params={"n": 12}, shapes={"x": 12}).inputs) == ["x"]


def test_a_bound_is_shown_and_enforced(work):
    work.compile(APPEND, "--dynamic at=3 --device nnapi --split -o m.tflite")
    assert "from 0 to 3" in work.nxpu("inspect m.tflite").stdout
    (signature,) = json.loads(work.nxpu("inspect m.tflite --format json").stdout)["signatures"]
    assert signature["bounds"] == {"at": 3}
    np.savez(work.folder / "in.npz", x=floats(5), y=floats(4, 5))
    for path in "m.tflite", "m.plan.json":
        work.nxpu(f"run {path} in.npz at=3")
        for value in 4, -1:
            assert "from 0 to 3" in work.nxpu(f"run {path} in.npz at={value}", status=1).stderr


def test_a_manifest_whose_workgroups_stop_short_of_a_limit_is_refused():
    def pipeline(body):
        steps = nxpu.Pipeline()
        steps.dispatch(nxpu.Source(kernel(body, size="8"), "k.wgsl"), 1)
        return steps

    with pytest.raises(nxpu.CompileError, match=r"needs \[3, 1, 1\]"):
        nxpu.compile(pipeline("if (i < p.n) { y[i] = x[i]; }"), dynamic={"n": 20})
    strided = pipeline("for (var k = i; k < p.n; k += 8u) { y[k] = x[k]; }")
    model = Model(nxpu.compile(strided, dynamic={"n": 20}).model)
    assert_close(model(x=floats(20), n=20)["y"], floats(20))


@pytest.mark.parametrize(
    "body",
    [
        "if (i < p.n / 2u * 2u) { y[i] = -x[i]; }",
        "if (i < (p.n & 0xfffffffeu)) { y[i] = -x[i]; }",
        "if (i < p.n - p.n % 4099u / 4000u) { y[i] = -x[i]; }",
        "if (i + (i + 1u) % 2u < p.n) { y[i] = -x[i]; }",
        "if ((i | 1u) < p.n) { y[i] = -x[i]; }",
        "if (i < p.n / 2u) { y[2u * i] = -x[2u * i]; y[2u * i + 1u] = -x[2u * i + 1u]; }",
        "if (2u * i + 1u < p.n) { y[2u * i] = -x[2u * i]; y[2u * i + 1u] = -x[2u * i + 1u]; }",
        "if (i < p.n) { y[i] = x[i] * select(2.0, 3.0, p.n > 100u && p.n < 200u); }",
        "if (i < p.n) { y[i] = x[i] * select(2.0, 3.0, p.n % 100u == 77u); }",
        "if (i < p.n) { y[i] = x[i] * select(2.0, 3.0, countOneBits(p.n) == 7u); }",
        "if (i < p.n) { y[i] = x[i] * select(2.0, 3.0, f32(i) > 50000.0); }",
        "if (i < p.n) { y[i] = x[i] * select(2.0, 3.0, (i >> 16u) != 0u); }",
        "if (i < p.n) { y[i] = x[i] * select(2.0, 3.0, i + 50000u < p.n); }",
        "if (i < p.n && i < 1000u * p.m) { y[i] = -x[i]; }",
    ],
)
def test_an_extent_that_does_more_than_end_an_index_is_fixed(body):
    model = compiled(kernel(body, "n: u32, m: u32"), symbolic_dim=8)
    assert -1 not in model.inputs["x"]["shape_signature"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [("t / f32(p.n)", lambda x: x.mean(1)), ("t", lambda x: x.sum(1))],
)
@pytest.mark.parametrize(
    "loop",
    [
        "for (var k = 0u; k < p.n; k++) { t += x[i * p.n + k]; }",
        """for (var b = 0u; b < (p.n + 3u) / 4u; b++) { for (var j = 0u; j < 4u; j++) {
        let k = b * 4u + j; if (k < p.n) { t += x[i * p.n + k]; } } }""",
    ],
)
def test_extents_that_only_end_indices_may_be_resized(loop, value, expected):
    body = f"if (i >= p.m) {{ return; }} var t = 0.0; {loop} y[i] = {value};"
    model, x = compiled(kernel(body, "m: u32, n: u32")), floats(3, 7)
    assert list(model.inputs["x"]["shape_signature"]) == [-1, -1]
    assert_close(model.runner(x=x)["y"], expected(x))


def test_work_far_along_two_axes_is_dispatched():
    body = """if (i < 4u && id.y == 0u) { y[i] = x[i]; }
    if (i == 900u && id.y == 700u) { y[4] = x[4]; }"""
    assert_close(compiled(kernel(body, "", size="4"))(x=floats(5))["y"], floats(5))


@pytest.mark.parametrize("row", ["counts.x * 64u", "65535u * 64u"])
def test_a_dispatch_that_is_folded_into_two_axes_is_inferred(row):
    source = kernel(f"let j = id.y * {row} + i; if (j < 300u) {{ y[j] = -x[j]; }}", "")
    source = source.replace("id: vec3u", "id: vec3u, @builtin(num_workgroups) counts: vec3u")
    assert_close(compiled(source)(x=floats(300))["y"], -floats(300))


def test_the_files_of_two_models_stay_apart(work):
    np.savez(work.folder / "x.npz", x=floats(9, 5))
    flags = "--param at=0 --precision int8 --calibration x.npz --device nnapi --split"
    source, written = APPEND.replace("x[i]", "x[i] + 1.0"), []
    for name in "output", "a", "b":
        before = set(work.files())
        work.compile(source, f"{flags} -o {name}.tflite")
        written.append({f for f in set(work.files()) - before if f.endswith(".json")})
    assert written == [{f"{p}quant_params.json", f"{p}plan.json"} for p in ("", "a.", "b.")]
    assert "two files" in work.compile(source, f"{flags} --report plan.json", status=1).stderr
