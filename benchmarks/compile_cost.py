"""The time and memory of `nxpu compile`, as a whole process.

python -m benchmarks.compile_cost [conv] [resnet18] [matmul] [steps] [weights]
"""

import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import programs
from benchmarks.commands import NXPU, save, with_nxpu, with_tensorflow
from benchmarks.measuring import Command, compare_processes, cost
from examples.common.program import Program
from examples.minilm import network as text
from examples.resnet18 import network as vision

ROUNDS = 3
RELEASE = "0e3937a"


def conv(scratch: Path) -> None:
    folder = save(programs.conv(), scratch / "conv")
    compare_processes({"conv / TensorFlow": with_nxpu(folder)}, with_tensorflow(folder), ROUNDS)


def resnet18(scratch: Path) -> None:
    folder = save(programs.resnet18(), scratch / "resnet18")
    commands = {
        f"ResNet-18, --verify {level} / TensorFlow": with_nxpu(folder, "--verify", level)
        for level in ("load", "run")
    }
    compare_processes(commands, with_tensorflow(folder), ROUNDS)


def matmul(scratch: Path) -> None:
    def command(size: int) -> Command:
        sizes = [f"--param={name}={size}" for name in ("rows", "columns", "depth")]
        kernel = text.KERNELS / "linear.wgsl"
        return [NXPU, "compile", kernel, "--entry=main", *sizes, "--verify=load", "-o", scratch]

    compare_processes({"matmul, --verify load: 4096 / 64": command(4096)}, command(64), ROUNDS)


def residual_blocks(count: int, channels: int) -> Program:
    """Five steps to a block, each block with weights of its own."""
    shapes = {}
    for block, half in np.ndindex(count, 2):
        shapes[f"{block}.conv{half + 1}.weight"] = (channels, channels, 3, 3)
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{block}.bn{half + 1}.{part}"] = (channels,)
    weights = programs.random_weights(shapes)
    # Large variances keep the values finite through hundreds of blocks.
    weights |= {name: 1e4 + weights[name] for name in shapes if name.endswith("var")}
    net, x = Program(weights, {"x": (1, channels, 8, 8)}), "x"
    for block in range(count):
        x = vision.block(net, str(block), x, stride=1)
    return net


def released(scratch: Path) -> Command:
    """What to put before a command, so that it runs the last release, which is taken from git."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(scratch / RELEASE, filter="data")
    return ["env", f"PYTHONPATH={scratch / RELEASE}"]


def steps(scratch: Path) -> None:
    large, small = (with_nxpu(save(residual_blocks(n, 8), scratch / str(n))) for n in (200, 20))
    compare_processes({f"1,000 steps / {RELEASE}": large}, [*released(scratch), *large], ROUNDS)
    compare_processes({"1,000 steps / 100": large}, small, ROUNDS)


def weights(scratch: Path) -> None:
    folder = save(residual_blocks(10, 810), scratch)
    size = (folder / "weights.safetensors").stat().st_size
    seconds, peak = cost(with_nxpu(folder))
    print(f"{size / 1e6:.0f} MB of weights in 50 steps\n  time    {seconds:.4g} s")
    print(f"  memory  {peak / 1e6:.4g} / {size / 1e6:.4g} MB = {peak / size:.3f}")


def main() -> None:
    parts = {part.__name__: part for part in (conv, resnet18, matmul, steps, weights)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
