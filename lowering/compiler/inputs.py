"""From what a user names, on the command line or in Python, to pipelines."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput, Diagnostic
from grammar.frozen import frozen
from grammar.text import decode
from lowering.compiler.listener import Listener, tell
from lowering.launch.files.reading import MAX_TEXT_BYTES, read_text
from lowering.launch.given import Launch, check_launch, entry_pipeline, load_kernel
from lowering.launch.manifest import Source, pipeline_from, read_manifest
from lowering.launch.pipeline import Kernel, Pipeline
from lowering.launch.tables import Table
from lowering.launch.textures import with_textures

STANDARD_INPUT = "<stdin>"


@frozen
class Manifest:
    """A manifest's tables, made in memory. Its paths are relative to the working directory."""

    name: str
    items: Mapping[str, Any]


Input = Path | Source | Manifest


def is_manifest(input_: Input) -> bool:
    is_toml = isinstance(input_, Path) and input_.suffix.lower() == ".toml"
    return is_toml or isinstance(input_, Manifest)


def stem_of(input_: Input) -> str:
    """A name for what is made from `input_`, fit to be part of a file name."""
    name = Path(input_.name).stem
    return "stdin" if name == STANDARD_INPUT else re.sub(r"[^\w.+ -]", "_", name) or "output"


def named_input(path: Path) -> Path | Source:
    """What a word on the command line stands for."""
    if path == Path("-"):
        return Source(decode(sys.stdin.buffer.read(MAX_TEXT_BYTES), STANDARD_INPUT), STANDARD_INPUT)
    if path.suffix.lower() == ".tflite":
        raise BadInput(f"{path} is a model, where a .wgsl kernel or a .toml manifest is expected")
    if re.match(r"[\w.]+=", str(path)) and not os.path.exists(path):
        raise BadInput(
            f"there is no file {path}",
            help=f"each value needs an option of its own, as in `--param {path}`",
        )
    return path


def read_kernel(input_: Path | Source, launch: Launch) -> Kernel:
    if isinstance(input_, Path):
        input_ = Source(read_text(input_), str(input_))
    return load_kernel(input_.text, input_.name, launch.defines, launch.include)


def read_pipeline(input_: Input, launch: Launch, listener: Listener) -> Pipeline:
    return read_pipelines([input_], launch, listener)[0]


def read_pipelines(inputs: Sequence[Input], launch: Launch, listener: Listener) -> list[Pipeline]:
    """Each manifest's commands, or each kernel file's entry points in order."""
    pipelines = [_read(input_, launch, listener) for input_ in inputs]
    check_launch(launch, pipelines)
    return pipelines


def _read(input_: Input, launch: Launch, listener: Listener) -> Pipeline:
    if is_manifest(input_) and (launch.entries or launch.dispatch):
        raise BadInput("--entry and --dispatch do not apply to a manifest, whose steps give them")
    if isinstance(input_, Manifest):
        return pipeline_from(Table(input_.items, input_.name), Path(), launch)
    if isinstance(input_, Path) and is_manifest(input_):
        return read_manifest(input_, launch)
    kernel = read_kernel(input_, launch)
    for name, reason in () if launch.entries else kernel.module.unsupported:
        message = f"entry point '{name}' is left out: {reason.message}"
        listener.show(Diagnostic("warning", message, reason.span, reason.labels, reason.help))
    pipeline = entry_pipeline(kernel, launch)
    pipeline, warnings = with_textures(pipeline, launch.textures, launch.samplers)
    tell(listener, warnings)
    return pipeline


def distinct_stems(inputs: Sequence[Input]) -> list[str]:
    """Files of one name, such as the manifests of two recordings, go by their folders."""
    stems = [stem_of(input_) for input_ in inputs]
    if len(set(stems)) < len(stems):
        stems = [i.resolve().parent.name if isinstance(i, Path) else stem_of(i) for i in inputs]
    if len(set(stems)) < len(stems):
        raise BadInput("the inputs must differ in name, or in the names of their folders")
    return stems
