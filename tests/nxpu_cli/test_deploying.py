"""The files that go onto a device, and what the report says was really run."""

import json
import re

import numpy as np
import pytest

from lowering.emit import read
from lowering.runtimes import aot
from tests.support.command import floats
from tests.support.devices import installed

KERNEL = """\
@group(0) @binding(0) var<storage, read> x: array<f32, 240>;
@group(0) @binding(1) var<storage, read> gate: array<f32, 240>;
@group(0) @binding(2) var<storage, read_write> y: array<f32, 240>;
@compute @workgroup_size(240)
fn main(@builtin(global_invocation_id) id: vec3u) {
  y[id.x] = tanh(x[id.x]) - gate[id.x];
}
"""
GELU = "0.5 * x[id.x] * (1.0 + tanh(0.7978845608 * (x[id.x] + 0.044715 * pow(x[id.x], 3.0))))"


def devices_of(work):
    return json.loads(work.read("r.json"))["models"][0]["placement"]["devices"]


def test_the_c_source_holds_a_model_that_runs_in_its_arena(work):
    installed("micro")
    from tflite_micro import runtime

    work.compile(KERNEL, "--dispatch 1 --c-source -o 2nd*net.tflite")
    header, source = (work.read(f"m2nd_net_model.{end}").decode() for end in ("h", "cc"))
    model = bytes.fromhex("".join(re.findall(r"0x(\w\w)", source)))
    numbers = {name: int(n) for name, n in re.findall(r"m2nd_net_(\w+) = (\d+);", header)}
    assert model == work.read("2nd*net.tflite") and numbers["model_size"] == len(model)
    assert re.findall(r"resolver\.Add(\w+)", header) == ["Sub", "Tanh"]
    assert 3 * 240 * 4 < numbers["arena_size"] < 8192

    micro = runtime.Interpreter.from_bytes(model, arena_size=numbers["arena_size"])
    x, gate = floats(240), floats(240, seed=1)
    micro.set_input(x, numbers["input_x"])
    micro.set_input(gate, numbers["input_gate"])
    micro.invoke()
    np.testing.assert_allclose(micro.get_output(numbers["output_y"]), np.tanh(x) - gate, atol=1e-6)


def test_the_c_source_for_an_ethos_u_holds_the_model_of_vela(work):
    installed("ethos-u55")
    np.savez(work.folder / "c.npz", x=floats(8, 240), gate=floats(8, 240, seed=1))
    flags = "--precision int8 --calibration c.npz --vela ethos-u55-128 --c-source --verify none"
    work.compile(KERNEL, f"--dispatch 1 {flags}")
    model = bytes.fromhex("".join(re.findall(r"0x(\w\w)", work.read("output_model.cc").decode())))
    assert model == work.read("output_vela.tflite")
    assert re.findall(r"resolver\.Add(\w+)", work.read("output_model.h").decode()) == ["EthosU"]


def test_a_model_names_the_oldest_runtime_that_has_its_ops(work):
    for formula, release in ("tanh(x[id.x])", b"1.14.0"), (GELU, b"2.9.0"):
        work.compile(KERNEL.replace("tanh(x[id.x])", formula), "--dispatch 1 --verify none")
        assert read(work.read()).metadata["min_runtime_version"].rstrip(b"\0") == release


def test_aot_without_an_sdk_is_a_plain_error(work, monkeypatch):
    for variable in (aot.PYTHON_VARIABLE, *aot.SDK_VARIABLES["qualcomm"]):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(aot.importlib.util, "find_spec", lambda name: None)
    failed = work.compile(KERNEL, "--dispatch 1 --aot qualcomm@SM8750", status=1)
    assert "no SDK from qualcomm" in failed.stderr and work.files() == ["k.wgsl"]
    assert "write qualcomm@" in work.compile(KERNEL, "--dispatch 1 --aot ../x", status=1).stderr


def test_aot_writes_one_partition_for_qualcomm(work):
    installed("qualcomm")
    work.compile(KERNEL, "--dispatch 1 --aot qualcomm@SM8650 --require-npu --report r.json")
    assert [op.kind for op in read(work.read("output_qualcomm_SM8650.tflite")).graph.ops] == [
        "CUSTOM"
    ]
    assert devices_of(work)[0]["status"] == "compiled"


@pytest.mark.parametrize(
    ("verify", "status"), [("run", "run"), ("load", "loaded"), ("none", "predicted")]
)
def test_the_report_says_whether_a_device_was_run(work, verify, status):
    installed("micro")
    work.compile(KERNEL, f"--dispatch 1 --device micro --verify {verify} --report r.json")
    assert [device["status"] for device in devices_of(work)] == [status]
