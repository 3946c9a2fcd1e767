import json
import subprocess
import sys

import numpy as np
import pytest

from lowering.emit import read
from tests.support.command import assert_close, floats
from tests.support.kernels import ADD, CONV, LOOKUP, MATMUL, PLACE, PRODUCT, SCALE, entry, kernel

SIZES = "--param m=3 --param k=5 --param n=4"
A, B = floats(3, 5), floats(5, 4)
RELU = entry("relu", "if (i < p.m * p.n) { y[i] = max(c[i], 0.0); }")
FLIP = entry("flip", "if (i < p.m * p.n) { y[i] = c[p.m * p.n - 1u - i]; }")


def with_matmul(more):
    return kernel(PRODUCT, "m: u32, n: u32, k: u32", "a b c! y!", "8, 8") + more


def test_a_kernel_with_its_sizes(work):
    said = work.compile(MATMUL, f"{SIZES} --target tflite").stderr
    assert "info: entry point 'main': classified as BATCH_MATMUL\n" in said
    assert "warning" not in said and "verified" in said
    assert_close(work.model()(a=A, b=B)["c"], A @ B)
    assert work.files() == ["k.wgsl", "output.tflite"]


@pytest.mark.parametrize(
    ("flags", "size"), [("", 1), ("--symbolic-dim 0", 1), ("--symbolic-dim 5", 5)]
)
def test_a_bare_kernel_keeps_its_name_and_can_be_resized(work, flags, size):
    said = work.compile(MATMUL, flags).stderr
    assert "classified as BATCH_MATMUL" in said and said.count("warning") == 1
    assert all(f"--param {name}={size}" in said for name in "mnk")
    model = work.model()
    assert list(model.inputs["a"]["shape"]) == [size, size]
    assert list(model.inputs["a"]["shape_signature"]) == [-1, -1]
    assert_close(model.runner(a=A, b=B)["c"], A @ B)


def test_an_extent_that_the_result_depends_on_stays_fixed(work):
    mean = """if (i >= p.rows) { return; } var sum = 0.0;
    for (var k = 0u; k < p.cols; k++) { sum += x[i * p.cols + k]; }
    y[i] = sum + f32(p.cols);"""
    work.compile(kernel(mean, "rows: u32, cols: u32"), "--symbolic-dim 5")
    model = work.model()
    assert list(model.inputs["x"]["shape_signature"]) == [-1, 5]
    assert_close(model.runner(x=A)["y"], A.sum(1) + 5)


@pytest.mark.parametrize(("limit", "size"), [(64, 4), (64, 8), (4096, 1)])
def test_a_kernel_that_stops_at_a_limit_cannot_be_resized(work, limit, size):
    body = f"if (i < min(p.n, {limit}u)) {{ y[i] = -x[i]; }}"
    work.compile(kernel(body), f"--symbolic-dim {size}")
    assert -1 not in work.model().inputs["x"]["shape_signature"]


def test_a_kernel_that_turns_some_sizes_away_cannot_be_resized(work):
    work.compile(kernel("if (p.n % 4u == 0u && i < p.n) { y[i] = -x[i]; }"))
    assert -1 not in work.model().inputs["x"]["shape_signature"]


@pytest.mark.parametrize(
    "value",
    [
        "select(x[i], 0.0, i >= 8192u)",
        "select(x[i], 0.0, i / 256u >= 1024u)",
        "x[i & 0xffffu]",
        "x[i] * select(2.0, 3.0, p.n > 10000u)",
        "x[i] * select(2.0, 3.0, p.n == 64u)",
        "x[i] * select(2.0, 3.0, p.n == 3u)",
        "x[i] * select(2.0, 3.0, p.n < 4u)",
    ],
)
def test_a_kernel_that_treats_some_sizes_apart_cannot_be_resized(work, value):
    work.compile(kernel(f"if (i < p.n) {{ y[i] = -{value}; }}"), "--symbolic-dim 5")
    assert list(work.model().inputs["x"]["shape_signature"]) == [5]


def test_a_kernel_with_a_fixed_share_for_each_invocation_cannot_be_resized(work):
    body = """if (i >= 64u) { return; }
    for (var t = 0u; t < 128u; t++) { let j = t * 64u + i; if (j < p.n) { y[j] = -x[j]; } }"""
    work.compile(kernel(body), "--symbolic-dim 5")
    assert list(work.model().inputs["x"]["shape_signature"]) == [5]


def test_only_the_extent_with_a_limit_stays_fixed(work):
    body = """if (i >= p.rows) { return; } var sum = 0.0;
    for (var k = 0u; k < min(p.cols, 8192u); k++) { sum += x[i * p.cols + k]; }
    if (p.rows > 0u) { y[i] = sum; }"""
    work.compile(kernel(body, "rows: u32, cols: u32"), "--symbolic-dim 5")
    model = work.model()
    assert list(model.inputs["x"]["shape_signature"]) == [-1, 5]
    assert_close(model.runner(x=A)["y"], A.sum(1))


def test_a_kernel_with_no_bounds_check_is_named_from_whole_rows(work):
    body = """let row = i / (p.na + p.nb); let at = i % (p.na + p.nb);
    if (at < p.na) { y[i] = a[row * p.na + at]; } else { y[i] = b[row * p.nb + at - p.na]; }"""
    said = work.compile(kernel(body, "na: u32, nb: u32", "a b y!")).stderr
    assert "classified as CONCATENATION\n" in said and "--dispatch 1,1,1" in said


def test_a_data_uniform_is_an_input(work):
    work.compile(SCALE, "--param n=0xFu")
    assert_close(work.model()(x=A, gain=1.5)["y"], 1.5 * A)


def test_a_table_of_unknown_size_is_assumed(work):
    assert "--shape table=3" in work.compile(LOOKUP, "--symbolic-dim 3").stderr
    assert "assumed" not in work.compile(LOOKUP, "--param n=2 --shape table=3,5").stderr
    assert_close(work.model()(table=A, rows=[14, 2])["y"], A.ravel()[[14, 2]])


def test_inout_keeps_what_is_not_written(work):
    flags = "--param n=2 --param at=1 --shape y=5"
    work.compile(PLACE, flags)
    assert list(work.model()(x=[7, 8])["y"]) == [0, 7, 8, 0, 0]
    work.compile(PLACE, f"{flags} --inout y")
    assert list(work.model()(x=[7, 8], y=[1, 2, 3, 4, 5])["y"]) == [1, 7, 8, 4, 5]


def test_surplus_stores_are_one_warning(work):
    said = work.compile(kernel("y[i] = x[i];", ""), "--dispatch 2 --shape y=100").stderr
    assert said.count("warning") == 1


def test_weights_are_baked_in(work):
    work.write("w/b.bin", B.tobytes())
    work.compile(MATMUL, f"{SIZES} --weights w")
    assert_close(work.model()(a=A)["c"], A @ B)


@pytest.mark.parametrize("count", [0, 19, 24])
def test_a_weight_of_the_wrong_size(work, count):
    work.write("w/b.bin", floats(count).tobytes())
    said = work.compile(MATMUL, f"{SIZES} --weights w", status=1).stderr
    assert "`b`" in said and f"{4 * count} bytes" in said
    assert "output.tflite" not in work.files()


def test_a_filter_that_is_an_input_is_a_warning(work):
    sizes = "--param h=5 --param w=6 --param ci=2 --param co=3"
    for flags in sizes, "":
        said = work.compile(CONV, flags).stderr
        assert "k.wgsl:3:" in said and "`taps` is a graph input, so an NNAPI driver" in said
        assert "--weights <DIR>/taps.bin" in said
    assert "forbids 1 warning" in work.compile(CONV, f"{sizes} --deny-warnings", 1).stderr
    work.write("taps.bin", floats(54).tobytes())
    work.compile(CONV, f"{sizes} --weights taps.bin --deny-warnings")


def test_layout_turns_one_port(work):
    x = floats(1, 2, 3, 4)
    work.compile(SCALE, "--param n=24 --param gain=2 --shape x=1,2,3,4 --layout x=nhwc")
    assert_close(work.model()(x=x.transpose(0, 2, 3, 1))["y"], 2 * x)
    assert "did you mean `x`" in work.compile(SCALE, "--layout X=nhwc", 1).stderr


def test_an_activation_fuses_with_its_neighbour(work):
    work.compile(with_matmul(RELU), SIZES)
    outputs = work.model()(a=A, b=B)
    assert list(outputs) == ["y"]
    assert_close(outputs["y"], np.maximum(A @ B, 0))


@pytest.mark.parametrize(
    ("more", "flags"), [(RELU, f"{SIZES} --no-fuse"), (FLIP, SIZES), (FLIP, "")]
)
def test_other_entry_points_are_models_of_their_own(work, more, flags):
    work.compile(with_matmul(more), f"{flags} -o out")
    name = "relu" if more is RELU else "flip"
    assert work.files() == sorted(["k.wgsl", "out/main.tflite", f"out/{name}.tflite"])
    assert "there are 2 models" in work.compile(with_matmul(more), f"{flags} -o m.tflite", 1).stderr


@pytest.mark.parametrize("model", ["main.tflite", "flip.tflite"])
def test_each_model_of_a_file_is_verified_against_its_own_entry_points(work, model):
    work.compile(with_matmul(RELU + FLIP), f"{SIZES} --verify none")
    assert "matches" in work.nxpu(f"verify k.wgsl {model} {SIZES}").stderr
    work.write("k.wgsl", with_matmul(RELU + FLIP).replace("y[i] = ", "y[i] = 2.0 * "))
    assert "does not match" in work.nxpu(f"verify k.wgsl {model} {SIZES}", status=1).stderr


def test_a_buffer_that_a_later_model_reads_survives_fusion(work):
    work.compile(with_matmul(RELU + FLIP), SIZES)
    assert list(work.model("main.tflite").outputs) == ["c", "y"]


def test_named_entry_points_are_one_model(work):
    work.compile(with_matmul(FLIP), f"{SIZES} --entry main --entry flip --dispatch flip=1")
    assert_close(work.model()(a=A, b=B)["y"], (A @ B).ravel()[::-1])


def test_several_kernel_files(work):
    work.write("a b/add.wgsl", ADD)
    work.write("scale.wgsl", SCALE)
    work.nxpu(["compile", "a b/add.wgsl", "scale.wgsl", "--param", "n=15", "--param", "gain=2"])
    assert_close(work.model("add.tflite")(a=A, b=A)["y"], work.model("scale.tflite")(x=A)["y"])
    assert (
        "no uniform field `m`"
        in work.nxpu(["compile", "a b/add.wgsl", "scale.wgsl", "--param", "m=1"], 1).stderr
    )


def test_the_same_tokens_give_the_same_bytes(work):
    work.compile(ADD, "--param n=64")
    saved = f"// größe\n{ADD}".replace("  ", "\t").replace("\n", "\r\n").encode("utf-16")
    work.write("p.json", '{"n": "0x40"}')
    work.nxpu("compile - --params p.json -o again.tflite --verify none", stdin=saved)
    assert work.read("again.tflite") == work.read()


def test_check_finds_a_model_that_is_out_of_date(work):
    assert "is missing" in work.compile(ADD, "--param n=4 --check", 1).stderr
    work.compile(ADD, "--param n=4")
    before = work.read()
    work.compile(ADD, "--param n=4 --check")
    assert "is out of date" in work.compile(ADD, "--param n=5 --check", 1).stderr
    assert work.read() == before


def test_the_model_records_how_it_was_made(work):
    work.compile(ADD, "--param n=70")
    record = json.loads(read(work.read()).metadata["nxpu"])
    assert record["values"] == [{"entry": "main", "dispatch": [2, 1, 1], "params": {"p.n": "70"}}]
    assert record["source_sha256"] in work.nxpu("inspect output.tflite").stdout


def test_the_depfile_lists_what_was_read(work):
    work.write("my lib/body.wgsl", ADD)
    work.write("w/b.bin", A.tobytes())
    work.write("k.wgsl", '#include "body.wgsl"')
    flags = ["--param", "n=15", "--weights", "w", "--depfile", "out/k.d", "-o", "out"]
    work.nxpu(["compile", "k.wgsl", "-I", "my lib", *flags])
    rule, *empty_rules = work.read("out/k.d").decode().replace(" \\\n ", "").splitlines()
    assert rule == "out/output.tflite: k.wgsl my\\ lib/body.wgsl w/b.bin"
    assert empty_rules == ["k.wgsl:", "my\\ lib/body.wgsl:", "w/b.bin:"]


def test_the_depfile_lists_each_file_of_a_calibration_folder(work):
    work.write("p.toml", "n = 6\ngain = 2")
    work.write("samples/notes.txt", "not read")
    np.save(work.folder / "samples/x.npy", floats(4, 6))
    work.compile(SCALE, "--params p.toml --precision int8 --calibration samples --depfile k.d")
    rule = work.read("k.d").decode().replace(" \\\n ", "").splitlines()[0]
    assert rule == "output.tflite: k.wgsl p.toml samples samples/x.npy"


def test_the_depfile_lists_the_profile_that_another_extends(work):
    work.write("base.toml", 'format = 1\nname = "base"\nextends = "nnapi"')
    work.write("npu.toml", 'format = 1\nname = "npu"\nextends = "base.toml"')
    work.compile(ADD, "--param n=6 --device npu.toml@30 --depfile k.d")
    sources = work.read("k.d").decode().splitlines()[-3:]
    assert sorted(sources) == ["base.toml:", "k.wgsl:", "npu.toml:"]


def test_the_report(work):
    work.compile(MATMUL, "--param m=3 --symbolic-dim 2 --report r.json --dry-run")
    assert work.files() == ["k.wgsl", "r.json"]
    report = json.loads(work.read("r.json"))
    (model,) = report["models"]
    assert (report["schema_version"], report["misses"]) == (1, [])
    assert (model["entry_points"], model["classified_as"]) == (["main"], "BATCH_MATMUL")
    assert model["assumed"] == {"n": 2, "k": 2}
    assert [(port["name"], port["shape"]) for port in model["inputs"]] == [
        ("a", [3, 2]),
        ("b", [2, 2]),
    ]
    assert model["verification"]["status"] == "passed"
    first = report["diagnostics"][0]
    assert (first["level"], first["file"], first["line"]) == ("warning", "k.wgsl", 5)


def test_the_generic_lowering_is_a_warning_a_miss_or_an_error(work):
    recurrence = """if (i > 0u) { return; } var s = 0.0;
    for (var k = 0u; k < 999u; k++) { s = sin(s + x[k]); } y[0] = s;"""
    source = kernel(recurrence, "")
    assert "generic lowering" in work.compile(source, "--report r.json").stderr
    (miss,) = json.loads(work.read("r.json"))["misses"]
    assert (miss["source"], miss["device"], miss["count"]) == ("k.wgsl:8", None, 1)
    assert "k.wgsl:8" in work.compile(source, "--require-native", 1).stderr


@pytest.mark.parametrize(
    ("stage", "text"), [("ast", "main"), ("lifted", "sum"), ("graph", "BATCH_MATMUL")]
)
def test_emit_prints_a_stage_and_writes_only_when_asked(work, stage, text):
    assert text in work.compile(MATMUL, f"{SIZES} --emit {stage}").stdout
    assert work.files() == ["k.wgsl"]
    assert text in work.compile(MATMUL, f"{SIZES} --emit {stage} -o .").stdout
    assert "output.tflite" in work.files()


def test_a_race_is_refused_and_earlier_files_stay(work):
    work.write("output.tflite", "earlier")
    said = work.compile(kernel("if (i < p.n) { y[0] = x[i]; }"), "--param n=9", 1).stderr
    assert "data race" in said and "k.wgsl:9:" in said
    assert work.read() == b"earlier"


def test_a_wrong_model_is_never_written(work, monkeypatch):
    from lowering.compiler import driver

    def swapped(graph, *_):
        (first, a), (second, b) = graph.inputs.items()
        return graph, type(graph)({first: b, second: a}, graph.outputs, graph.ops)

    monkeypatch.setattr(driver, "run_passes", swapped)
    work.write("k.wgsl", ADD.replace("a[i] + b[i]", "a[i] - b[i]"))
    assert "compiler bug" in work.nxpu("compile k.wgsl --param n=9", status=1).stderr
    assert work.files() == ["k.wgsl"]


def test_int8_for_a_device_in_parts(work):
    work.write("w/b.bin", B.tobytes())
    np.savez(work.folder / "samples.npz", a=floats(20, 3, 5))
    flags = "--precision int8 --calibration samples.npz --device ethos-u55 --split --report r.json"
    work.compile(MATMUL, f"{SIZES} --weights w {flags}")
    (model,) = json.loads(work.read("r.json"))["models"]
    assert {op["device"] for op in model["placement"]["ops"]} == {"ethos-u55"}
    assert model["inputs"][0]["dtype"] == "int8" and "accuracy" in model
    scales = {
        p["name"]: p for p in json.loads(work.read("quant_params.json"))["quantization_params"]
    }
    np.save(work.folder / "a.npy", A)
    said = work.nxpu("run plan.json a.npy -o c.npy").stderr
    scale, zero_point = scales["c"]["scale"], scales["c"]["zero_point"]
    assert f"int8[3, 4] (scale {scale:.6g}, zero point {zero_point})" in said
    result = (np.load(work.folder / "c.npy") - float(zero_point)) * scale
    np.testing.assert_allclose(result, A @ B, atol=0.15)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--param n", 2, "expected NAME=VALUE"),
        ("--param n=six", 2, "`six` is not a number"),
        ("--param n=4,m=5", 2, "repeat the option for each"),
        ("--param n=4 m=5", 1, "as in `--param m=5`"),
        ("old.tflite", 1, "old.tflite is a model"),
        ("--dispatch 1,1,1,1", 2, "at most 3 numbers"),
        ("--dynamic n=0.5", 2, "whole numbers from 0"),
        ("--dispatch 0", 2, "whole numbers from 1"),
        ("--shape y=2,x", 2, "`x` is not a number"),
        ("--target onnx", 2, "'onnx' is not one of"),
        ("--report r.txt", 2, "must end in"),
        ("--subgroup-size 12", 2, "power of two"),
        ("--param count=1", 1, "no uniform field `count`"),
        ("--weights gone", 1, "cannot read gone: no such file"),
        ("--param n=0", 1, "stores nothing"),
        ("-o k.wgsl/out", 1, "cannot write k.wgsl/out/output.tflite"),
    ],
)
def test_bad_input_gets_one_message_and_no_file(work, flags, status, cause):
    said = work.compile(ADD, flags, status).stderr
    assert cause in said and said.lower().count("error:") == 1
    assert work.files() == ["k.wgsl"]


def test_no_entry_points(work):
    said = work.compile("fn f() {}", status=1).stderr
    assert said.startswith("k.wgsl:1:1: error: no entry points in module")


def test_help_imports_nothing_heavy():
    script = """import sys
from nxpu_cli.main import cli
cli(["--help"], standalone_mode=False)
assert not {"numpy", "lark", "ai_edge_litert"} & set(sys.modules)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(name in done.stdout for name in ("compile", "check", "verify", "run"))
