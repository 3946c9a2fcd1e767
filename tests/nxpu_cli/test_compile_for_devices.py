import json

import numpy as np

KERNEL = """\
@group(0) @binding(0) var<storage, read> x: array<f32, 24>;
@group(0) @binding(1) var<storage, read_write> y: array<f32, 24>;
@compute @workgroup_size(24)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let squashed = tanh(x[id.x]) * 9.0;
  let whole = ceil(squashed);
  y[id.x] = whole + squashed;
}
"""


def test_a_compile_reports_splits_and_runs(work, tmp_path):
    built = work.compile(KERNEL, "--dispatch 1 --device nnapi --split --report r.json")
    assert "k.wgsl:6:15: warning: CEIL runs on cpu; not nnapi: it has no CEIL [op]" in built.stderr
    placement = json.loads((tmp_path / "r.json").read_text())["models"][0]["placement"]
    assert [part["device"] for part in placement["partitions"]] == ["nnapi", "cpu", "nnapi"]
    (bar,) = json.loads(work.nxpu("misses r.json r.json --format json").stdout)["misses"]
    assert (bar["key"], bar["sources"]) == ("CEIL(float32):op", {"k.wgsl:6": 2})

    x = np.random.default_rng(0).normal(size=24).astype(np.float32)
    np.savez(tmp_path / "in.npz", x=x)
    work.nxpu("run output.tflite in.npz -o whole.npz")
    assert "`nnapi` was never checked" in work.nxpu("run plan.json in.npz -o split.npz").stderr
    whole, split = (np.load(tmp_path / name)["y"] for name in ("whole.npz", "split.npz"))
    assert whole.tobytes() == split.tobytes()
    np.testing.assert_allclose(split.ravel(), np.ceil(np.tanh(x) * 9) + np.tanh(x) * 9, atol=1e-5)


def test_require_npu_writes_nothing_when_it_fails(work):
    result = work.compile(KERNEL, "--dispatch 1 --device nnapi --require-npu --split", status=1)
    assert "k.wgsl:6:15: CEIL; not nnapi: it has no CEIL" in result.stderr
    assert work.files() == ["k.wgsl"]
