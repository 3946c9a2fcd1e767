"""The time and memory of `nxpu compile`, as a whole process.

python -m benchmarks.compile_cost [conv] [resnet18] [matmul] [steps] [weights]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import programs
from benchmarks.commands import NXPU, save, with_nxpu, with_tensorflow
from benchmarks.measuring import Command, compare_processes
from examples.common.program import Program
from examples.minilm import network as text
from examples.resnet18 import network as vision

ROUNDS = 3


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


def scaling(title: str, scratch: Path, large: Program, small: Program) -> None:
    ours, theirs = (
        with_nxpu(save(large, scratch / "large")),
        with_nxpu(save(small, scratch / "small")),
    )
    compare_processes({title: ours}, theirs, ROUNDS)


def steps(scratch: Path) -> None:
    scaling("1,000 steps / 100", scratch, residual_blocks(200, 8), residual_blocks(20, 8))


def weights(scratch: Path) -> None:
    scaling("470 MB of weights / 47", scratch, residual_blocks(10, 810), residual_blocks(10, 256))


def main() -> None:
    parts = {part.__name__: part for part in (conv, resnet18, matmul, steps, weights)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
