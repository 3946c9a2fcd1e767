"""Inference: nxpu's model against TensorFlow's, and against the WGSL itself on wgpu.

python -m benchmarks.inference [--wgpu] [--threads N] [PROGRAM...]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.commands import save, with_nxpu, with_tensorflow
from benchmarks.measuring import Comparison, cpu_seconds, in_turns, run
from benchmarks.programs import PROGRAMS, random_feeds
from examples.common.program import Arrays, Program
from examples.common.runners import TOLERANCE, WebGpuRunner

LOADS = 8
SECONDS_EACH = 0.25


class Loaded:
    """A model with its inputs in place, so that only the inference is timed."""

    def __init__(self, path: Path, feeds: Arrays, threads: int):
        self.interpreter = Interpreter(model_path=str(path), num_threads=threads)
        (self.output,) = self.interpreter.get_signature_runner()(**feeds).values()

    def seconds(self) -> float:
        return cpu_seconds(self.interpreter.invoke)


def race(folder: Path, feeds: dict[str, Arrays], threads: int = 1) -> Comparison:
    """`feeds` is by model. Where its memory lands changes a model's speed, so each is reloaded."""
    best = []
    for load in range(LOADS):
        order = sorted(feeds, reverse=bool(load % 2))
        models = {name: Loaded(folder / f"{name}.tflite", feeds[name], threads) for name in order}
        rounds = max(8, int(SECONDS_EACH / models["tensorflow"].seconds()))
        results = in_turns([models["nxpu"].seconds, models["tensorflow"].seconds], rounds)
        best.append([min(seconds) for seconds in results])
    return Comparison(*zip(*best, strict=True))


def against_tensorflow(folder: Path, feeds: Arrays, threads: int) -> str:
    ours, theirs = (Loaded(folder / f"{name}.tflite", feeds, 1) for name in ("nxpu", "tensorflow"))
    np.testing.assert_allclose(ours.output, theirs.output, rtol=0, atol=TOLERANCE)
    return race(folder, {"nxpu": feeds, "tensorflow": feeds}, threads).describe("ms", 1e3)


def against_wgpu(folder: Path, program: Program, feeds: Arrays, threads: int) -> str:
    model, on_gpu = Loaded(folder / "nxpu.tflite", feeds, threads), WebGpuRunner(program)
    expected = on_gpu(**feeds)  # This also compiles the shaders, which is not timed.
    np.testing.assert_allclose(model.output, expected, rtol=0, atol=TOLERANCE)
    theirs = cpu_seconds(partial(on_gpu, **feeds))
    ours = min(model.seconds() for _ in range(8))
    return f"{theirs:.3g} s, {theirs / ours:.0f} times nxpu's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=PROGRAMS, help=", ".join(PROGRAMS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--wgpu", action="store_true", help="compare with wgpu instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        programs = {Path(scratch, name): PROGRAMS[name]() for name in options.names}
        for folder, program in programs.items():
            run(with_nxpu(save(program, folder)))
        if not options.wgpu:
            run(with_tensorflow(*programs))
        for folder, program in programs.items():
            feeds = random_feeds(program)
            if options.wgpu:
                result = against_wgpu(folder, program, feeds, options.threads)
            else:
                result = against_tensorflow(folder, feeds, options.threads)
            print(f"{folder.name:11} {result}", flush=True)


if __name__ == "__main__":
    main()
