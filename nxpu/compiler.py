"""What `nxpu compile` does, as a function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from grammar.diagnostics import Diagnostic
from grammar.limits import recursion_room
from lowering.compiler.build import build, plan
from lowering.compiler.flags import FilePath, Flags
from lowering.compiler.inputs import Input
from lowering.compiler.listener import Collector
from lowering.compiler.report import report
from lowering.compiler.request import request_from
from lowering.files import write_all
from lowering.launch.manifest import Source
from nxpu.pipeline import Pipeline

Compilable = FilePath | Source | Pipeline


@dataclass(frozen=True, slots=True)
class Result:
    """`files` are those that the command would write, by name. `report` is its JSON report."""

    files: Mapping[str, bytes]
    diagnostics: tuple[Diagnostic, ...]
    report: Mapping[str, Any]

    @property
    def model(self) -> bytes:
        """The `.tflite` file, if there is just one model."""
        names = dict.fromkeys(model["file"] for model in self.report["models"])
        if len(names) != 1:
            raise ValueError(f"there are several models: take one of {list(names)} from `files`")
        return self.files[next(iter(names))]

    def write(self, folder: FilePath = ".") -> None:
        """Write all of `files`, or none."""
        write_all({Path(folder, name): data for name, data in self.files.items()})


def compile(*inputs: Compilable, **flags: Unpack[Flags]) -> Result:
    """Compile kernel files, manifests, Sources or Pipelines. Each keyword is a command-line flag.

    Nothing is printed or written. A refusal is a CompileError, whose `diagnostic` has the place.
    """
    if not inputs:
        raise TypeError("compile() needs at least one input")
    heard = Collector()
    with recursion_room():
        request = request_from(flags)
        planned = plan([_input(each) for each in inputs], request, heard)
        models = build(planned, request, heard)
    files = {name: data for built in models for name, data in built.files.items()}
    return Result(files, tuple(heard.seen), report(models, heard.seen, request.options.verify))


def _input(each: Compilable) -> Input:
    if isinstance(each, Pipeline):
        return each._manifest()
    return each if isinstance(each, Source) else Path(each)
