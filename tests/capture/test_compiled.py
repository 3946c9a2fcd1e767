"""Recordings through the whole compiler."""

import json

import numpy as np
import pytest

from lowering.recording.samples import Samples, calibration_samples, relative_errors
from lowering.runtimes.interpreter import Session
from tests.support import webgpu_apps as apps
from tests.support.command import nxpu
from tests.support.webgpu_host import Host

STATELESS = [apps.pool, apps.overwritten_after_copy, apps.cleared, apps.prepared_on_gpu]
STATELESS += [apps.changing_float, apps.uniform_from_kernel, apps.dynamic_offsets, apps.overrides]
STATEFUL = [apps.recurrent, apps.ping_pong, apps.one_heap]
CACHES = [apps.cache_by_kernel, apps.cache_by_copy, apps.cache_by_binding]


def compile_recording(folder, *flags, status=0):
    return nxpu("compile", folder / "out/pipeline.toml", "-o", folder, *flags, status=status).stderr


@pytest.mark.parametrize("app", STATELESS + STATEFUL + CACHES, ids=lambda app: app.__name__)
def test_the_model_does_what_the_program_does(app, capture, device, tmp_path):
    capture(app, dynamic={"last": 7} if app in CACHES else {})
    assert "matches the program's recorded outputs in 3 runs" in compile_recording(tmp_path)
    run, random = app(Host(device)), np.random.default_rng(11)
    first = {path.stem: np.fromfile(path, "f4") for path in tmp_path.glob("*/*/0001/in/*")}
    with Session(tmp_path / "output.tflite") as model:
        results = first
        for turn in range(8):
            x = random.normal(size=apps.N).astype(np.float32)
            given = {**results, "x": x, "a": x, "alpha": 0.5 + turn, "position": turn, "row": turn}
            ports = model.signature().inputs.items()
            results = model.run({n: np.resize(given[n], p.shape).astype(p.dtype) for n, p in ports})
            for name, expected in run(x, turn).items():
                np.testing.assert_allclose(results[name].ravel(), expected, rtol=1e-4, atol=1e-5)


def test_a_mistyped_param_passes_verification_but_not_the_recording(capture, tmp_path):
    capture(apps.dynamic_offsets)
    manifest = tmp_path / "out/pipeline.toml"
    manifest.write_text(manifest.read_text().replace("alpha = 3.0", "alpha = 3.03"))
    assert "differs from the recorded program: in run 0001" in compile_recording(tmp_path, status=1)
    assert not (tmp_path / "output.tflite").exists()
    manifest.write_text(manifest.read_text().replace('samples = "samples"', ""))
    compile_recording(tmp_path)


def test_recorded_inputs_calibrate(capture, tmp_path):
    capture(apps.fresh_buffers)
    compile_recording(tmp_path, "--precision", "int8", "--calibration-method", "minmax")
    inputs = [np.fromfile(path, "f4") for path in sorted(tmp_path.glob("out/samples/*/in/x.bin"))]
    with Session(tmp_path / "output.tflite") as model:
        assert model.signature().inputs["x"].scale == pytest.approx(np.ptp(inputs) / 255, rel=0.05)


def test_calibration_has_the_state_of_each_run(capture, tmp_path):
    capture(apps.ping_pong)
    compile_recording(tmp_path)
    samples = calibration_samples(tmp_path / "output.tflite", Samples(tmp_path / "out/samples"))
    x, h = (samples[name].reshape(3, -1) for name in "xh")
    np.testing.assert_allclose(h, apps.weights(2) + np.cumsum(x, 0) - x, atol=1e-6)


def test_no_wrong_value_hides():
    expected = np.array([1, 1, -1e30, 1, np.nan], np.float32)
    actual = np.array([1, 1.1, -1e30, np.nan, 5], np.float32)
    assert (relative_errors(actual, expected) > 1e-3).tolist() == [False, True, False, True, False]
    assert relative_errors(np.array([10**9]), np.array([10**9 + 1])) == np.inf


def test_two_routines_become_two_signatures(record, tmp_path):
    def two_jobs(host):
        first, second = apps.plain(host), apps.in_place(host)
        return lambda x, turn: (first if turn < 3 else second)(x, turn)

    trace, names = record(two_jobs, runs=5), ("prefill", "decode")
    for routine, name in enumerate(names, 1):
        nxpu("capture", "-o", tmp_path / name, "--routine", routine, trace)
    manifests = (tmp_path / name / "pipeline.toml" for name in names)
    nxpu("compile", *manifests, "-o", tmp_path, "--report", tmp_path / "r.json")
    prefill, decode = json.loads((tmp_path / "r.json").read_text())["models"]
    assert "in 3 runs" in prefill["recording"] and "in 2 runs" in decode["recording"]
    with Session(tmp_path / "output.tflite") as model:
        assert sorted(model.signatures) == sorted(names)


def test_recorded_inputs_measure_a_weight_only_model(capture, tmp_path):
    capture(apps.fresh_buffers)
    compile_recording(tmp_path, "--precision", "f16", "--report", tmp_path / "report.json")
    assert '"data": "held-out"' in (tmp_path / "report.json").read_text()
