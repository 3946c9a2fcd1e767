"""Compiles a model that is over FlatBuffers' limit of 2 GB, runs it, and checks it with NumPy.

python -m benchmarks.large_model

It needs 5 GB of temporary disk.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import save, with_nxpu
from benchmarks.inference import Loaded
from benchmarks.measuring import cost
from benchmarks.programs import random_weights
from examples.common.program import Program
from examples.common.runners import require_agreement
from examples.minilm.network import linear

LAYERS, WIDTH = 36, 4096


def main() -> None:
    names = [f"layer{number}" for number in range(LAYERS)]
    shapes = {f"{name}.weight": (WIDTH, WIDTH) for name in names}
    weights = random_weights(shapes | {f"{name}.bias": (WIDTH,) for name in names})
    net, x = Program(weights, {"x": (1, WIDTH)}), "x"
    feeds = {"x": np.random.default_rng(1).standard_normal((1, WIDTH), np.float32)}
    expected = feeds["x"]
    for name in names:
        x = linear(net, name, x)
        expected = expected @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    with tempfile.TemporaryDirectory() as scratch:
        command, model = with_nxpu(save(net, Path(scratch))), Path(scratch, "nxpu.tflite")
        seconds, peak = cost(command)
        size = model.stat().st_size
        print(f"{size / 1e9:.2f} GB in {seconds:.0f} s, with {peak / 1e9:.1f} GB of memory")
        require_agreement(Loaded(model, feeds, 1).output, expected, "NumPy")


if __name__ == "__main__":
    main()
