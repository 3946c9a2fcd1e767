"""What the examples' commands share: their options, the checkpoint, and the build."""

import argparse
from pathlib import Path

from examples.common.program import Arrays, Program
from examples.common.runners import TfliteRunner
from examples.gpt2.checkpoint import model_file


def option_parser(
    description: str, model: str, output: str, check: str = "WebGPU and NumPy"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a name on the hub, or a folder")
    parser.add_argument("-o", "--output", type=Path, default=Path(output))
    parser.add_argument("--check", action="store_true", help=f"compare with {check}")
    return parser


def load_weights(model: str) -> Arrays:
    from safetensors.numpy import load_file

    return load_file(model_file(model, "model.safetensors"))


def build(program: Program, path: Path) -> TfliteRunner:
    model = program.compile().model
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model)
    print(f"wrote {path}: {len(program.dispatches)} dispatches, {len(model) / 1e6:.1f} MB")
    return TfliteRunner(model)
