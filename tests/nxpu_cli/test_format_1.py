"""Files that the first release wrote still open whole. Never write those in `format_1` again.

They come from a program that ran `y = 2 * x[at:at + 4]` twice.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import Workspace, assert_close, floats

X = floats(6)


@pytest.fixture
def saved(tmp_path):
    return Workspace(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "saved"))


def test_a_manifest_and_its_samples(saved):
    assert "recorded outputs in 2 runs" in saved.nxpu("compile pipeline.toml -o new.tflite").stderr
    assert_close(saved.model("new.tflite")(x=X, at=1)["y"], 2 * X[1:5])


def test_a_trace(saved):
    saved.nxpu("capture recording.nxtrace -o new")
    new, old = (tomllib.loads(saved.read(f"{at}/pipeline.toml").decode()) for at in ("new", "."))
    assert new == old


@pytest.mark.parametrize("path", ["output.tflite", "plan.json"])
def test_a_model_and_its_plan(saved, path):
    np.save(saved.folder / "x.npy", X)
    saved.nxpu(f"run {path} x=x.npy at=2 -o y.npy")
    assert_close(np.load(saved.folder / "y.npy"), 2 * X[2:])


def test_a_models_metadata(saved):
    shown = json.loads(saved.nxpu("inspect output.tflite --format json").stdout)
    (step,) = shown["metadata"]["nxpu"]["values"]
    assert (step["entry"], step["params"]["p.n"]) == ("main", "4")
    assert "matches" in saved.nxpu("verify pipeline.toml output.tflite").stderr


def test_a_report(saved):
    assert "RESHAPE(int32):type" in saved.nxpu("misses report.json").stdout


def test_a_device_profile(saved):
    def transfer_us(host):
        said = saved.nxpu(f"inspect output.tflite --device nnapi --device {host} --format json")
        (signature,) = json.loads(said.stdout)["signatures"]
        return signature["placement"]["transfers"][0]["estimated_us"]

    saved.write("slow.toml", saved.read("host.toml").replace(b"1318", b"1"))
    assert transfer_us("host.toml") < transfer_us("slow.toml")
