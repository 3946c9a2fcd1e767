"""Records the WebGPU program, compiles the recording, and generates text with the model."""

import argparse
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from checkpoint import CONTEXT, MODEL, generate, load_checkpoint, load_tokenizer
from numpy_gpt2 import NumpyDecoder
from tflite_gpt2 import TfliteDecoder
from webgpu_gpt2 import WebGpuDecoder

RECORDED_PROMPT = "Once upon a time"


def nxpu(*arguments):
    program = shutil.which("nxpu", path=sysconfig.get_path("scripts")) or "nxpu"
    if subprocess.run([program, *map(str, arguments)]).returncode:
        raise SystemExit(f"nxpu {arguments[0]} failed")


def build(folder: Path, model: str) -> Path:
    program = [sys.executable, Path(__file__).with_name("webgpu_gpt2.py"), RECORDED_PROMPT]
    program += ["--tokens", 4, "--model", model]
    nxpu("capture", "-o", folder, "--dynamic", f"position={CONTEXT - 1}", "--", *program)
    nxpu("compile", folder / "pipeline.toml", "-o", folder / "gpt2.tflite")
    return folder / "gpt2.tflite"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "prompt", nargs="?", default="In 1969, the first astronauts to land on the Moon"
    )
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--folder", type=Path, default=Path("build/gpt2"))
    parser.add_argument("--check", action="store_true", help="compare with WebGPU and NumPy")
    options = parser.parse_args()

    tokenizer = load_tokenizer(options.model)
    prompt = tokenizer.encode(options.prompt).ids
    tokens = generate(TfliteDecoder(build(options.folder, options.model)), prompt, options.tokens)
    print(options.prompt + tokenizer.decode(tokens))
    if options.check:
        checkpoint = load_checkpoint(options.model)
        for name, decoder in (("WebGPU", WebGpuDecoder), ("NumPy", NumpyDecoder)):
            expected = generate(decoder(checkpoint), prompt, options.tokens)
            if tokens != expected:
                raise SystemExit(f"{name} gives other tokens: {tokenizer.decode(expected)!r}")
            print(f"{name} gives the same {len(tokens)} tokens")


if __name__ == "__main__":
    main()
