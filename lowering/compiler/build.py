"""Inputs in, files' contents out: `plan` says which models there are, and `build` makes them.

What only some compiles need is imported where it is used, to keep the others quick to start.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput, CompileError
from grammar.frozen import frozen
from lowering.compiler import driver
from lowering.compiler.inputs import Input, distinct_stems, is_manifest, read_pipelines
from lowering.compiler.listener import Collector, Listener, tell
from lowering.compiler.model import Bounds, Model, partition_metadata
from lowering.compiler.options import Options
from lowering.compiler.remarks import unused_weights
from lowering.compiler.request import Request
from lowering.emit import serialize
from lowering.fuse.naming import is_epilogue
from lowering.launch.names import suggest
from lowering.launch.pipeline import Pipeline

if TYPE_CHECKING:
    from lowering.devices.placement import Placement
    from lowering.runtimes.vela import VelaResult

DEFAULT_STEM = "output"

Planned = dict[str, list[Pipeline]]
"""The pipelines of each model, a signature each, by the stem of its file."""


@frozen
class Built:
    """A model, and the files that go beside it, by name."""

    stem: str
    model: Model
    companions: Mapping[str, bytes]
    vela: VelaResult | None

    @property
    def file_name(self) -> str:
        return f"{self.stem}.tflite"

    @property
    def files(self) -> dict[str, bytes]:
        return {self.file_name: self.model.data, **self.companions}


def plan(inputs: Sequence[Input], request: Request, listener: Listener) -> Planned:
    pipelines = read_pipelines(inputs, request.launch, listener)
    stems = distinct_stems(inputs)
    planned: list[tuple[str, list[Pipeline]]] = []
    if all(map(is_manifest, inputs)):
        named = [replace(each, name=stem) for each, stem in zip(pipelines, stems, strict=True)]
        planned.append((DEFAULT_STEM, named if len(inputs) > 1 else pipelines))
    else:
        for pipeline, stem in zip(pipelines, stems, strict=True):
            parts = _models_of(pipeline, request, listener)
            for part in parts:
                words = [stem] if len(inputs) > 1 else []
                words += [part.dispatches[0].entry.name] if len(parts) > 1 else []
                planned.append((".".join(words) or DEFAULT_STEM, [part]))
    if len({stem.casefold() for stem, _ in planned}) < len(planned):
        raise BadInput("two models would have the same file name", help="compile them separately")
    tell(listener, unused_weights(pipelines))
    return dict(planned)


def _models_of(pipeline: Pipeline, request: Request, listener: Listener) -> list[Pipeline]:
    """The entry points of one file, as a pipeline for each run of neighbours that fuse."""
    options = request.options
    if pipeline.manifest or (request.launch.entries and options.fuse_entries):
        return [pipeline]
    alone = [replace(pipeline, commands=(command,)) for command in pipeline.commands]
    if len(alone) == 1 or not options.fuse_entries:
        return alone
    heard = Collector()
    try:
        programs = [driver.lower(each, options, heard) for each in alone]
    except CompileError:
        tell(listener, heard.seen)
        raise
    # At assumed sizes of 1 every operation looks alike, so fusion is judged at the probe's.
    probes = [driver.other_sizes(program, options).probe for program in programs]
    nodes = [
        (probe.program if probe else program).flow.nodes[0]
        for probe, program in zip(probes, programs, strict=True)
    ]
    starts = [
        index
        for index, node in enumerate(nodes)
        if not index or not is_epilogue(nodes[index - 1].graph, node.graph)
    ]
    groups = []
    for start, end in pairwise([*starts, len(nodes)]):
        needed = tuple(sorted({name for node in nodes[end:] for name in node.buffers_read}))
        groups.append(replace(pipeline, commands=pipeline.commands[start:end], needed=needed))
    return groups


def build(planned: Planned, request: Request, listener: Listener) -> list[Built]:
    options, built = request.options, []
    for stem, pipelines in planned.items():
        model = driver.compile_model(pipelines, options, listener)
        companions = _quant_params(model, stem) if not options.language else {}
        if options.precision.target_snr is not None:
            companions |= _precision_plan(model, stem)
        if options.language and options.language.vocabulary:
            from lowering.compiler.language import bundled

            companions[f"{stem}.litertlm"] = bundled(model, options.language.vocabulary)
        if request.split:
            companions |= _plans(model, stem)
        vela = _vela(model, request.vela, listener) if request.vela else None
        if vela:
            companions[f"{stem}_vela.tflite"] = vela.model
        if request.aot:
            companions |= _ahead_of_time(model, stem, request.aot, listener)
        if request.c_source:
            from lowering.devices.c_source import c_files

            sources, notes = c_files(stem, vela.model if vela else model.data)
            companions |= sources
            tell(listener, notes)
        built.append(Built(stem, model, companions, vela))
    _check_layouts([each.model for each in built], options)
    require_distinct(name for each in built for name in each.files)
    return built


def _check_layouts(models: Sequence[Model], options: Options) -> None:
    graphs = [signature.graph for model in models for signature in model.signatures]
    ports = [name for graph in graphs for name in (*graph.inputs, *graph.outputs)]
    for name in options.channels_last:
        if name not in ports:
            advice = suggest(name, ports, "inputs and outputs")
            raise BadInput(f"--layout: no model has an input or output `{name}`", help=advice)


def require_distinct(names: Iterable[str]) -> None:
    """Some file systems ignore case."""
    seen = set()
    for name in names:
        if name.casefold() in seen:
            raise BadInput(f"two files would be written as {name}", help="rename one of them")
        seen.add(name.casefold())


def _companion(stem: str, name: str) -> str:
    """Only the model with the default name has companions that are not named after it."""
    return name if stem == DEFAULT_STEM else f"{stem}.{name}"


def _quant_params(model: Model, stem: str) -> dict[str, bytes]:
    graphs = [signature.graph for signature in model.signatures]
    if not any(tensor.quantization for graph in graphs for tensor in graph.tensors()):
        return {}
    from lowering.quantize.params import quant_params_json

    text = quant_params_json(*graphs)
    return {_companion(stem, "quant_params.json"): text.encode()} if text else {}


def _precision_plan(model: Model, stem: str) -> dict[str, bytes]:
    plans = {
        each.name: each.precision_plan
        for each in model.signatures
        if each.precision_plan is not None
    }
    if not plans:
        return {}
    from lowering.quantize.plan_file import plan_json

    return {_companion(stem, "precision_plan.json"): plan_json(plans).encode()}


def _plans(model: Model, stem: str) -> dict[str, bytes]:
    """With several signatures, each has its own plan, and its name in that of every file."""
    files: dict[str, bytes] = {}
    for signature in model.signatures:
        assert signature.placement is not None
        own = [signature.name] if len(model.signatures) > 1 else []
        files |= plan_files(signature.placement, ".".join([stem, *own]), signature.bounds)
    return files


def plan_files(
    placement: Placement, stem: str = DEFAULT_STEM, bounds: Bounds | None = None
) -> dict[str, bytes]:
    """What `--split` writes: the model of each partition and the plan, by file name."""
    from lowering.devices.plan import split

    contents, graphs = split(placement, stem)
    if bounds:
        contents["bounds"] = dict(bounds)
    by_tensor = {contents["inputs"][key]: most for key, most in (bounds or {}).items()}
    files = {
        name: serialize(graph, metadata=partition_metadata(graph, by_tensor))
        for name, graph in graphs.items()
    }
    return {**files, _companion(stem, "plan.json"): f"{json.dumps(contents, indent=2)}\n".encode()}


def _ahead_of_time(model: Model, stem: str, config: str, listener: Listener) -> dict[str, bytes]:
    from lowering.runtimes.aot import compile_ahead

    listener.progress(f"compiling for {config}", 0, 1)
    return {f"{stem}_{config.replace('@', '_')}.tflite": compile_ahead(config, model.data)}


def _vela(model: Model, config: str, listener: Listener) -> VelaResult:
    from lowering.runtimes.vela import run_vela

    listener.progress("running Vela", 0, 1)
    result = run_vela(model.data, config, ())
    tell(listener, result.diagnostics)
    return result
