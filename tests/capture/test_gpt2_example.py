"""The worked example, on a small random checkpoint."""

import importlib
from pathlib import Path

import numpy as np

from tests.support.command import nxpu
from tests.support.webgpu_host import recording

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2"
LAYERS, HEADS, WIDTH, VOCABULARY, CONTEXT = 2, 3, 24, 150, 128


def random_weights():
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    parts = {"ln_f": (WIDTH,)}
    for layer in (f"h.{number}" for number in range(LAYERS)):
        parts |= {f"{layer}.ln_1": (WIDTH,), f"{layer}.ln_2": (WIDTH,)}
        parts |= {
            f"{layer}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"{layer}.attn.c_proj": (WIDTH, WIDTH),
        }
        parts |= {
            f"{layer}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"{layer}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(2)
    return {name: random.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}


def test_the_model_decodes_as_webgpu_and_numpy_do(device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    shared, webgpu, reference, tflite = map(
        importlib.import_module, ("checkpoint", "webgpu_gpt2", "numpy_gpt2", "tflite_gpt2")
    )
    checkpoint = shared.Checkpoint(random_weights(), LAYERS, HEADS, WIDTH, 1e-5)
    with recording(tmp_path) as trace:
        program = webgpu.WebGpuDecoder(checkpoint)
        shared.generate(program, [3, 140], 2)
    nxpu("capture", "-o", tmp_path / "out", "--dynamic", f"position={CONTEXT - 1}", trace)
    nxpu("compile", tmp_path / "out/pipeline.toml", "-o", tmp_path, "--require-native")
    language = nxpu("compile", tmp_path / "out/pipeline.toml", "--prefill", "any", "--dry-run")
    assert "prefill and decode match the step" in language.output

    model, numpy = (
        tflite.TfliteDecoder(tmp_path / "output.tflite"),
        reference.NumpyDecoder(checkpoint),
    )
    for position, token in enumerate(np.random.default_rng(4).integers(VOCABULARY, size=CONTEXT)):
        expected = numpy(int(token), position)
        np.testing.assert_allclose(model(token, position), expected, atol=1e-4)
        np.testing.assert_allclose(program(int(token), position), expected, atol=1e-4)
