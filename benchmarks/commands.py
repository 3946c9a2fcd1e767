"""Puts a program in a folder, and gives the commands that make a model of it there."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks.measuring import Command
from examples.common.program import Program

NXPU = shutil.which("nxpu", path=sysconfig.get_path("scripts")) or "nxpu"


def inline_table(table: dict) -> str:
    pairs = (f"{json.dumps(key)} = {json.dumps(value)}" for key, value in table.items())
    return f"{{ {', '.join(pairs)} }}"


def save(program: Program, folder: Path) -> Path:
    """Writes `pipeline.toml` and `weights.safetensors`."""
    lines = [f"outputs = {json.dumps([program.output])}", 'weights = "weights.safetensors"']
    lines.append(f"shapes = {inline_table(program.boundary())}")
    for step in program.dispatches:
        lines += ["[[step]]", f"kernel = {json.dumps(str(step.kernel), ensure_ascii=False)}"]
        lines += [f'entry = "{step.entry}"', f"dispatch = {list(step.workgroups)}"]
        lines += [f"params = {inline_table(step.params)}", f"bind = {inline_table(step.bind)}"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pipeline.toml").write_text("\n".join(lines), encoding="utf-8")
    save_file(program.bound_weights(), folder / "weights.safetensors")
    return folder


def with_nxpu(folder: Path, *flags: str | Path) -> Command:
    """Makes `nxpu.tflite`."""
    return [NXPU, "compile", folder / "pipeline.toml", "-o", folder / "nxpu.tflite", *flags]


def with_tensorflow(*folders: Path) -> Command:
    """Makes `tensorflow.tflite` in each. A folder's name says which network it holds."""
    return [sys.executable, Path(__file__).with_name("tensorflow_peer.py"), *folders]
