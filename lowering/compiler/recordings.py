"""What a compile does with a recording's runs: bounds their length, checks, and calibrates."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput
from grammar.types import F16
from lowering.compiler.model import Signature
from lowering.compiler.options import Options
from lowering.graph.check import check

if TYPE_CHECKING:
    from lowering.recording.samples import Agreement, Arrays, Samples


def with_length(signature: Signature, options: Options) -> Signature:
    """Its graph is for the longest run. The new one takes any length up to that."""
    pipeline = signature.program.pipeline
    if not (length := pipeline.length):
        return signature
    from lowering.fuse.lengths import bounded

    if options.channels_last:
        raise BadInput(f"--layout cannot be given for a model that has a `{length.name}`")
    result = bounded(signature.graph, length, pipeline.assume_finite)
    check(result.graph)
    return replace(signature, graph=result.graph, needs=result.needs)


def _samples(signature: Signature, options: Options) -> Samples:
    from lowering.recording.samples import Samples

    pipeline = signature.program.pipeline
    assert pipeline.samples
    length = pipeline.length
    grown = {output: cache for cache, output in length.growing.items()} if length else {}
    names = {old: grown.get(new, new) for old, new in pipeline.sample_names.items()}
    return Samples(
        pipeline.samples,
        signature.name,
        options.channels_last,
        grown | names,
        signature.needs,
        pipeline.assume_finite,
    )


def agreement(signature: Signature, model: bytes, options: Options) -> Agreement:
    """Raises unless the model gives what the recorded program itself computed."""
    from lowering.recording.samples import check_recording

    uses_f16 = any(F16 in types for types in signature.program.flow.drafts.scalars.values())
    return check_recording(model, _samples(signature, options), uses_f16=uses_f16)


def calibration(signature: Signature, model: bytes, options: Options) -> Arrays:
    from lowering.recording.samples import calibration_samples

    return calibration_samples(model, _samples(signature, options))
