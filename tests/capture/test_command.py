import os
import sys

import pytest

from tests.support.command import nxpu
from tests.support.traces import doubling_records, encode

APP = """
import os, numpy, wgpu.utils
from wgpu.utils.compute import compute_with_buffers
assert os.environ["CUSTOMIZED"] == "yes"
code = '''
@group(0) @binding(0) var<storage, read> x: array<i32>;
@group(0) @binding(1) var<storage, read_write> y: array<i32>;
@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3u) { y[id.x] = 3 * x[id.x]; }'''
for start in (0, 10):
    compute_with_buffers({0: numpy.arange(start, start + 4, dtype="i4")}, {1: (4, "i")}, code)
"""


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "t.nxtrace"
    path.write_bytes(encode(doubling_records()))
    return path


def test_a_program_is_recorded_unchanged(device, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['CUSTOMIZED'] = 'yes'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = nxpu("capture", "-o", tmp_path / "out", "--", sys.executable, "-c", APP)
    assert "inputs: x\ninfo: outputs: y\n" in result.stderr
    expected = b"".join(n.to_bytes(4, "little") for n in (30, 33, 36, 39))
    assert (tmp_path / "out/samples/0002/out/y.bin").read_bytes() == expected
    kept = ["kernels", "pipeline.toml", "recording.nxtrace", "samples"]
    assert sorted(os.listdir(tmp_path / "out")) == kept


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ([sys.executable, "-c", "pass"], "never used WebGPU"),
        ([sys.executable, "-c", "raise SystemExit(3)"], "exited with status 3"),
        (["no-such-program"], "cannot run `no-such-program`"),
    ],
)
def test_a_failed_recording_leaves_nothing(program, message, tmp_path):
    assert message in nxpu("capture", "-o", tmp_path / "a/b", "--", *program, status=1).stderr
    assert not os.listdir(tmp_path)


def test_a_trace_that_was_cut_off_leaves_the_earlier_recording(trace, tmp_path):
    nxpu("capture", "-o", tmp_path / "out", trace)
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    trace.write_bytes(trace.read_bytes()[:-40])
    assert "was cut off" in nxpu("capture", "-o", tmp_path / "out", trace, status=1).stderr
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == before


def test_the_users_own_files_are_not_replaced(trace, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/mine.wgsl").write_text("mine")
    assert "is not part of a recording" in nxpu("capture", "-o", tmp_path, trace, status=1).stderr
    assert (tmp_path / "kernels/mine.wgsl").read_text() == "mine"


def test_a_kernel_added_to_a_recording_survives_the_next(trace, tmp_path):
    nxpu("capture", "-o", tmp_path / "out", trace)
    (tmp_path / "out/kernels/mine.wgsl").write_text("mine")
    nxpu("capture", "-o", tmp_path / "out", "--input", "gain", trace)
    assert (tmp_path / "out/kernels/mine.wgsl").read_text() == "mine"
    assert 'gain = "gain"' in (tmp_path / "out/pipeline.toml").read_text()


@pytest.mark.parametrize("flags", [("--runs", "3-1"), ("--runs", "0"), ("--dynamic", "position")])
def test_a_malformed_flag_is_wrong_usage(flags, trace, tmp_path):
    nxpu("capture", "-o", tmp_path / "out", *flags, trace, status=2)


def test_the_recorder_is_printed():
    assert "globalThis.nxpuRecord" in nxpu("capture", "--print-recorder").stdout
