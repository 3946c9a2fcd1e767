import json

import numpy as np
import pytest
from click.testing import CliRunner

from nxpu_cli.main import cli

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


@pytest.fixture
def nxpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.wgsl").write_text(KERNEL)
    return lambda line: CliRunner().invoke(cli, line.split())


def test_a_compile_reports_splits_and_runs(nxpu, tmp_path):
    built = nxpu("compile k.wgsl --dispatch 1 --device nnapi --split --report r.json")
    assert built.exit_code == 0
    assert "k.wgsl:6:15: warning: CEIL runs on cpu; not nnapi: it has no CEIL [op]" in built.stderr
    placement = json.loads((tmp_path / "r.json").read_text())["models"][0]["placement"]
    assert [part["device"] for part in placement["partitions"]] == ["nnapi", "cpu", "nnapi"]
    (bar,) = json.loads(nxpu("misses r.json r.json --format json").stdout)["misses"]
    assert (bar["key"], bar["sources"]) == ("CEIL(float32):op", {"k.wgsl:6": 2})

    x = np.random.default_rng(0).normal(size=24).astype(np.float32)
    np.savez(tmp_path / "in.npz", x=x)
    assert nxpu("run output.tflite in.npz -o whole.npz").exit_code == 0
    assert "`nnapi` was never checked" in nxpu("run plan.json in.npz -o split.npz").stderr
    whole, split = (np.load(tmp_path / name)["y"] for name in ("whole.npz", "split.npz"))
    assert whole.tobytes() == split.tobytes()
    np.testing.assert_allclose(split.ravel(), np.ceil(np.tanh(x) * 9) + np.tanh(x) * 9, atol=1e-5)


def test_require_npu_writes_nothing_when_it_fails(nxpu, tmp_path):
    result = nxpu("compile k.wgsl --dispatch 1 --device nnapi --require-npu --split")
    assert result.exit_code == 1
    assert "k.wgsl:6:15: CEIL; not nnapi: it has no CEIL" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["k.wgsl"]
