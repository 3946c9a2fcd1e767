"""`check`, `verify` and `run`."""

import json

import numpy as np
import pytest

from nxpu_cli.running.feeds import output_files
from tests.support.command import assert_close, floats
from tests.support.kernels import ADD, LOOKUP, SCALE

X = floats(6)
MANIFEST = '[[step]]\nkernel = "k.wgsl"\nparams = { n = 6 }\nbind = { y = "out" }\n'


def test_check_lists_what_a_compile_wants(work):
    work.write("k.wgsl", SCALE)
    assert work.nxpu("check k.wgsl").stdout.splitlines() == [
        "k.wgsl: entry point 'main', workgroup size 64, 1, 1",
        "  0.0 x: array<f32>, storage, read",
        "  0.1 y: array<f32>, storage, written",
        "  1.0 p: P, uniform, read",
        "  --param n: u32, extent; if unsaid, 1",
        "  --param gain: f32, data; if unsaid, a model input",
    ]


def test_check_goes_on_after_a_bad_file(work):
    work.write("bad.wgsl", "fn f() { let x = ; }")
    work.write("k.wgsl", LOOKUP)
    work.write("net.toml", '[[step]]\nkernel = "k.wgsl"')
    result = work.nxpu("check bad.wgsl net.toml k.wgsl --format json", status=1)
    errors = [json.loads(line) for line in result.stderr.splitlines()]
    assert [(error["file"], error["line"]) for error in errors] == [
        ("bad.wgsl", 1),
        ("net.toml", 1),
    ]
    (file,) = json.loads(result.stdout)["files"]
    assert [value["name"] for value in file["entry_points"][0]["values"]] == ["n", "table"]


def test_verify_tells_a_model_from_its_neighbour(work):
    work.compile(SCALE, "--param n=6 --param gain=2")
    verify = "verify k.wgsl output.tflite --param n=6"
    np.save(work.folder / "x.npy", X)
    assert "matches" in work.nxpu(f"{verify} --param gain=2 --input x.npy").stderr
    assert "does not match" in work.nxpu(f"{verify} --param gain=2.001", status=1).stderr
    work.nxpu("verify k.wgsl k.wgsl", status=1)


def test_verify_asks_for_the_weights_that_were_baked_in(work):
    work.write("b.bin", X.tobytes())
    work.compile(ADD, "--param n=6 --weights b.bin")
    verify = "verify k.wgsl output.tflite --param n=6"
    assert "reads `b`, which the model does not take" in work.nxpu(verify, status=1).stderr
    assert "matches" in work.nxpu(f"{verify} --weights b.bin").stderr


def test_verify_a_pipeline(work):
    work.write("k.wgsl", ADD)
    work.write("net.toml", MANIFEST)
    work.nxpu("compile net.toml")
    work.nxpu("verify net.toml output.tflite")
    work.write("k.wgsl", ADD.replace("+", "*"))
    assert "does not match" in work.nxpu("verify net.toml output.tflite", status=1).stderr


def test_run(work):
    work.compile(SCALE, "--param n=6")
    np.savez(work.folder / "in.npz", x=X.astype(np.float64).reshape(2, 3))
    result = work.nxpu("run output.tflite in.npz --input gain=3 --repeat 2")
    assert_close(np.load(work.folder / "outputs.npz")["y"], 3 * X)
    assert result.stdout.startswith("2 runs: median")
    work.write("raw.bin", X.tobytes())
    work.nxpu("run output.tflite x=raw.bin gain=2 -o results")
    assert_close(np.load(work.folder / "results/y.npy"), 2 * X)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("rows=0,1", "no value for the input `table` float32[3]"),
        ("rows=0,1 table=1,2", "but the model takes float32[3]"),
        ("rows=0.5,1 table=1,2,3", "values that the model's int32 cannot hold"),
        ("rows=0,7 table=1,2,3", "the interpreter could not run the model"),
    ],
)
def test_run_with_wrong_inputs(work, inputs, cause):
    work.compile(LOOKUP, "--param n=2 --shape table=3 --verify none")
    assert cause in work.nxpu(f"run output.tflite {inputs}", status=1).stderr
    assert "outputs.npz" not in work.files()


def test_an_output_name_is_no_path(tmp_path):
    files = output_files({"../up": X, "/root": X, "..": X}, tmp_path)
    assert len(files) == 3 and all(path.resolve().parent == tmp_path for path in files)
