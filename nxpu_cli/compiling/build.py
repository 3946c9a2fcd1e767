"""One whole compile, for the command line and the Python API: inputs in, files' contents out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grammar.diagnostics import BadInput, Diagnostic
from grammar.types import F16
from lowering import driver
from lowering.launch.given import Launch
from lowering.launch.pipeline import Pipeline
from lowering.link.listener import Listener, tell
from lowering.link.remarks import unused_weights
from lowering.model import Model, Signature
from lowering.options import Options
from lowering.quantize.settings import Settings
from nxpu_cli.compiling.inputs import (
    Input,
    as_signatures,
    distinct_stems,
    is_manifest,
    read_pipelines,
)

if TYPE_CHECKING:
    from lowering.devices.targets import Targets

DEFAULT_STEM = "output"


@dataclass(frozen=True, slots=True)
class Extras:
    """The files that are wanted beside a model. `vela` is an accelerator's name."""

    split: bool = False
    vela: str | None = None


@dataclass(frozen=True, slots=True)
class Built:
    """A model, and the files that go beside it, by name. `notes` add to its entry in the report."""

    stem: str
    model: Model
    companions: Mapping[str, bytes] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return f"{self.stem}.tflite"

    def files(self, folder: Path) -> dict[Path, bytes]:
        named = {self.file_name: self.model.data, **self.companions}
        return {folder / name: data for name, data in named.items()}


def targets_from(
    devices: Sequence[str], unavailable: Sequence[str], require_npu: bool, split: bool
) -> Targets | None:
    """None if nothing asks for a placement."""
    if not (devices or unavailable or require_npu or split):
        return None
    from lowering.devices.targets import resolve_targets

    return resolve_targets(devices, unavailable, require_npu)


def plan(
    inputs: Sequence[Input], launch: Launch, options: Options, listener: Listener
) -> dict[str, list[Pipeline]]:
    """The pipelines of each model, by the stem of its file."""
    read = read_pipelines(inputs, launch, listener)
    if all(map(is_manifest, inputs)):
        planned = [(DEFAULT_STEM, as_signatures(inputs, read))]
    else:
        planned = []
        for whole, stem in zip(read, distinct_stems(inputs), strict=True):
            pipelines = [whole]
            if not whole.manifest and not (launch.entries and options.fuse_entries):
                pipelines = driver.separate_models(whole, options, listener)
            for pipeline in pipelines:
                parts = [stem] * (len(inputs) > 1)
                if len(pipelines) > 1:
                    parts.append(pipeline.dispatches[0].entry.name)
                planned.append((".".join(parts) or DEFAULT_STEM, [pipeline]))
    if len({stem.casefold() for stem, _ in planned}) < len(planned):
        raise BadInput("two models would have the same file name", help="compile them separately")
    tell(listener, unused_weights(read))
    return dict(planned)


def build(
    planned: Mapping[str, Sequence[Pipeline]], options: Options, extras: Extras, listener: Listener
) -> list[Built]:
    built = []
    for stem, pipelines in planned.items():
        model = driver.float_model(pipelines, options, listener)
        notes = _check_recordings(model, options, listener)
        precisions = [_precision(model, signature, options) for signature in model.signatures]
        model = driver.final_model(model, options, precisions, listener)
        prefix = f"{stem}." if len(planned) > 1 else ""
        companions = dict(_companions(model, stem, prefix, extras))
        if extras.vela:
            from nxpu_cli.running.vela import run_vela

            listener.progress("running Vela", 0, 1)
            result = run_vela(model.data, extras.vela)
            tell(listener, result.diagnostics)
            companions[f"{stem}_vela.tflite"], notes["vela"] = result.model, result.as_json()
        built.append(Built(stem, model, companions, notes))
    driver.check_layouts([each.model for each in built], options)
    return built


def _check_recordings(model: Model, options: Options, listener: Listener) -> dict[str, Any]:
    """Compare with what the recorded program itself computed."""
    notes = {}
    for signature in model.signatures:
        if (samples := signature.program.pipeline.samples) and options.verify == "run":
            from nxpu_cli.capture.samples import check_recording

            scalars = signature.program.drafts.scalars.values()
            agreement = check_recording(
                model.data,
                samples,
                signature.name,
                uses_f16=any(F16 in types for types in scalars),
                channels_last=options.channels_last,
            )
            notes["recording"] = str(agreement)
            listener.show(Diagnostic("info", notes["recording"]))
    return notes


def _precision(model: Model, signature: Signature, options: Options) -> Settings:
    """A recording's own inputs calibrate it, when there are no others."""
    settings, samples = options.precision, signature.program.pipeline.samples
    if not (samples and settings.needs_calibration and settings.calibration is None):
        return settings
    from nxpu_cli.capture.samples import calibration_samples

    calibration = calibration_samples(
        model.data, samples, signature.name, channels_last=options.channels_last
    )
    return replace(settings, calibration=calibration)


def _companions(
    model: Model, stem: str, prefix: str, extras: Extras
) -> Iterator[tuple[str, bytes]]:
    graphs = [signature.graph for signature in model.signatures]
    if any(tensor.quantization for graph in graphs for tensor in graph.tensors()):
        from lowering.quantize.params import quant_params_json

        if text := quant_params_json(*graphs):
            yield f"{prefix}quant_params.json", text.encode()
    for signature in model.signatures if extras.split else ():
        from nxpu_cli.running.plans import plan_files

        assert signature.placement is not None
        own = f"{signature.name}." if len(graphs) > 1 else ""
        parts_stem = f"{stem}.{own}".rstrip(".")
        yield from plan_files(signature.placement, parts_stem, f"{prefix}{own}plan.json").items()
