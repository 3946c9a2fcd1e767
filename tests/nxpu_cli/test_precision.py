import json

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.quantized import host, signal_to_noise

LAYERS = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> w: array<f32>;
@group(0) @binding(2) var<storage, read_write> h: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(24)
fn dense(@builtin(global_invocation_id) id: vec3<u32>) {
    var total = 0.0;
    for (var k = 0u; k < 64u; k++) { total += x[k] * w[id.x * 64u + k]; }
    h[id.x] = total;
}

@compute @workgroup_size(24)
fn bend(@builtin(global_invocation_id) id: vec3<u32>) {
    y[id.x] = FUNCTION(h[id.x]);
}
"""
# Q4_0's arithmetic: eight nibbles a word, less 8, times a signed scale for each block of 32.
BLOCKS = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> words: array<u32>;
@group(0) @binding(2) var<storage, read> scales: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(24)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var total = 0.0;
    for (var k = 0u; k < 64u; k++) {
        let code = (words[id.x * 8u + k / 8u] >> (4u * (k % 8u))) & 15u;
        total += x[k] * (f32(code) - 8.0) * scales[id.x * 2u + k / 32u];
    }
    y[id.x] = total;
}
"""
X, W = floats(64), floats(24, 64) / 8
INT8 = "--precision int8 --calibration samples.npz"


@pytest.fixture
def compile_layers(work):
    np.savez(work.folder / "weights.npz", w=W)
    np.savez(work.folder / "samples.npz", x=floats(40, 64))

    def run(flags, status=0, function="tanh"):
        common = (
            f"--entry dense --entry bend --dispatch 1 --weights weights.npz -D FUNCTION={function}"
        )
        return work.compile(LAYERS, f"{common} {flags}", status).stderr

    return run


@pytest.mark.parametrize(
    ("flags", "port_type", "floor"),
    [
        (INT8, np.int8, 30),
        (f"{INT8} --io float --calibration-method mse", np.float32, 30),
        ("--precision int16x8 --calibration samples.npz", np.int16, 38),
        ("--precision int8-weights", np.float32, 35),
        ("--precision f16", np.float32, 65),
    ],
)
def test_each_precision_gives_a_close_model_and_says_how_close(
    work, compile_layers, flags, port_type, floor
):
    said = compile_layers(f"{flags} --report report.json")
    assert work.model().inputs["x"]["dtype"] == work.model().outputs["y"]["dtype"] == port_type
    for xnnpack in (True, False):
        assert signal_to_noise(np.tanh(W @ X), host(work.read(), xnnpack)(x=X)["y"]) > floor
    (output,) = json.loads(work.read("report.json"))["models"][0]["accuracy"]["outputs"]
    assert output["snr_db"] > floor
    assert f"`y`: signal-to-noise {output['snr_db']:.1f} dB" in said
    assert ("quant_params.json" in work.files()) == ("f16" not in flags)


def test_quant_params_has_the_inputs_scale(work, compile_layers):
    compile_layers(INT8)
    listed = json.loads(work.read("quant_params.json"))["quantization_params"]
    scale, zero_point = work.model().inputs["x"]["quantization"]
    assert {"name": "x", "scale": scale, "zero_point": zero_point} in listed


def test_an_island_points_at_its_line_until_it_is_accepted(compile_layers):
    said = compile_layers(f"{INT8} -v", function="sin")
    assert "k.wgsl:16:" in said and "float island: SIN" in said
    assert "dB after FULLY_CONNECTED" in said
    assert "island" not in compile_layers(f"{INT8} --keep-float bend", function="sin")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--precision int8", 1, "--calibration"),
        (f"{INT8} --min-snr 60", 1, "below --min-snr 60"),
        (f"{INT8} --keep-float nothing", 1, "no step or buffer is called `nothing`"),
        ("--precision int8 --calibration weights.npz", 1, "no samples of the input `x`"),
        ("--calibration samples.npz", 2, "no effect without --precision"),
        (f"{INT8} --min-snr nan", 2, "finite"),
    ],
)
def test_a_failure_says_why_and_writes_nothing(work, compile_layers, flags, status, message):
    assert message in compile_layers(flags, status)
    assert work.files() == ["k.wgsl", "samples.npz", "weights.npz"]


def test_vela_output_is_written_and_reported(work, compile_layers):
    pytest.importorskip("ethosu.vela")
    assert "CPU operators 0" in compile_layers(f"{INT8} --vela ethos-u55-128 --report report.json")
    assert b"ethos-u" in work.read("output_vela.tflite")
    assert json.loads(work.read("report.json"))["models"][0]["vela"]["estimated_cycles"] > 0


def test_a_kernels_own_nibbles_reach_the_blockwise_product(work):
    codes = np.random.default_rng(0).integers(0, 16, (24, 64), np.uint8)
    scales = floats(24, 2).astype(np.float16).astype(np.float32)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.uint32)
    np.savez(work.folder / "weights.npz", words=words, scales=scales)
    for flags in "", "--precision int8-weights":
        work.compile(BLOCKS, f"--dispatch 1 --weights weights.npz {flags}")
        (stored,) = json.loads(work.read("quant_params.json"))["per_channel_params"]
        assert stored == {"name": "words", "channel_axis": 0, "block_size": 32}
    assert np.abs(scales).astype(np.float16).tobytes() in work.read()
    expected = (codes - 8.0) * scales.repeat(32, axis=1) @ X
    for xnnpack in (True, False):
        assert signal_to_noise(expected, host(work.read(), xnnpack)(x=X)["y"]) > 35


def test_a_target_writes_a_plan_that_gives_the_same_model(work, compile_layers):
    assert "mixed precision" in compile_layers(f"{INT8} --target-snr 42")
    first = work.read()
    assert signal_to_noise(np.tanh(W @ X), host(first)(x=X)["y"]) > 39
    (ops,) = json.loads(work.read("precision_plan.json"))["signatures"].values()
    assert (ops[0]["op"], ops[0]["activations"]) == ("step 1: FULLY_CONNECTED 1", "int16")
    compile_layers(f"{INT8} --precision-plan precision_plan.json")
    assert work.read() == first


@pytest.mark.parametrize(
    ("device", "target", "absent"), [("ethos-u55", 10, "int4"), ("edgetpu", 60, "int16")]
)
def test_a_target_keeps_to_the_types_of_the_device(work, compile_layers, device, target, absent):
    compile_layers(f"{INT8} --target-snr {target}")
    assert absent in work.read("precision_plan.json").decode()
    said = compile_layers(f"{INT8} --target-snr {target} --device {device} --require-npu")
    assert absent not in work.read("precision_plan.json").decode()
    assert ("misses --target-snr" in said) == (target == 60)
