"""Inputs in, files' contents out: `plan` says which models there are, and `build` makes them.

What only some compiles need is imported where it is used, to keep the others quick to start.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput, Diagnostic
from grammar.types import F16
from lowering.compiler import driver
from lowering.compiler.inputs import Input, distinct_stems, is_manifest, read_pipelines
from lowering.compiler.model import Bounds, Model, Signature, partition_metadata
from lowering.compiler.request import Request
from lowering.emit import serialize
from lowering.launch.pipeline import Pipeline
from lowering.link.listener import Listener, tell
from lowering.link.remarks import unused_weights
from lowering.options import Options
from lowering.quantize.settings import Settings

if TYPE_CHECKING:
    from lowering.devices.placement import Placement
    from lowering.runtimes.vela import VelaResult

DEFAULT_STEM = "output"

Planned = dict[str, list[Pipeline]]
"""The pipelines of each model, a signature each, by the stem of its file."""


@dataclass(frozen=True, slots=True)
class Built:
    """A model, and the files that go beside it, by name.

    `recordings` says, for each signature that has sample runs, how well it matches them.
    """

    stem: str
    model: Model
    companions: Mapping[str, bytes]
    recordings: Mapping[str, str]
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
    if pipeline.manifest or (request.launch.entries and request.options.fuse_entries):
        return [pipeline]
    return driver.separate_models(pipeline, request.options, listener)


def build(planned: Planned, request: Request, listener: Listener) -> list[Built]:
    options, built = request.options, []
    for stem, pipelines in planned.items():
        model = driver.float_model(pipelines, options, listener)
        recordings = _check_recordings(model, options, listener)
        precisions = [_precision(model, signature, options) for signature in model.signatures]
        model = driver.final_model(model, options, precisions, listener)

        companions = _quant_params(model, stem)
        if request.split:
            companions |= _plans(model, stem)
        vela = _vela(model, request.vela, listener) if request.vela else None
        if vela:
            companions[f"{stem}_vela.tflite"] = vela.model
        built.append(Built(stem, model, companions, recordings, vela))
    driver.check_layouts([each.model for each in built], options)
    require_distinct(name for each in built for name in each.files)
    return built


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


def _check_recordings(model: Model, options: Options, listener: Listener) -> dict[str, str]:
    """Compare with what the recorded program itself computed."""
    agreements = {}
    for signature in model.signatures:
        if (samples := signature.program.pipeline.samples) and options.verify == "run":
            from lowering.recording.samples import check_recording

            scalars = signature.program.drafts.scalars.values()
            agreement = check_recording(
                model.data,
                samples,
                signature.name,
                uses_f16=any(F16 in types for types in scalars),
                channels_last=options.channels_last,
            )
            agreements[signature.name] = str(agreement)
            listener.show(Diagnostic("info", str(agreement)))
    return agreements


def _precision(model: Model, signature: Signature, options: Options) -> Settings:
    """A recording's own inputs calibrate it, when there are no others."""
    settings, samples = options.precision, signature.program.pipeline.samples
    if not (samples and settings.needs_calibration and settings.calibration is None):
        return settings
    from lowering.recording.samples import calibration_samples

    calibration = calibration_samples(
        model.data, samples, signature.name, channels_last=options.channels_last
    )
    return replace(settings, calibration=calibration)


def _quant_params(model: Model, stem: str) -> dict[str, bytes]:
    graphs = [signature.graph for signature in model.signatures]
    if not any(tensor.quantization for graph in graphs for tensor in graph.tensors()):
        return {}
    from lowering.quantize.params import quant_params_json

    text = quant_params_json(*graphs)
    return {_companion(stem, "quant_params.json"): text.encode()} if text else {}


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


def _vela(model: Model, config: str, listener: Listener) -> VelaResult:
    from lowering.runtimes.vela import run_vela

    listener.progress("running Vela", 0, 1)
    result = run_vela(model.data, config)
    tell(listener, result.diagnostics)
    return result
