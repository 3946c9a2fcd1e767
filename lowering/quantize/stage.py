"""The quantization stage: from a verified float graph to one of the precision that was asked."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from grammar.diagnostics import BadInput, Diagnostic
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.check import check
from lowering.graph.edit import separate_outputs
from lowering.graph.ir import Graph, Op, Tensor
from lowering.quantize.grid import is_real
from lowering.quantize.integers.calibrated import calibrate_and_convert
from lowering.quantize.observing.samples import Feeds, Samples
from lowering.quantize.ports import with_float32_ports
from lowering.quantize.settings import Settings
from lowering.quantize.weights import to_half, to_int8_weights

MOST_NAMES_LISTED = 12


@dataclass(frozen=True, slots=True)
class Quantized:
    """The new `graph`, and what `accuracy.measure` needs to judge it.

    `reference` is the float graph as it came. `source` computes the same, and `twins` pairs its
    tensors with those of `graph`, where they are not the very same.
    """

    graph: Graph
    diagnostics: tuple[Diagnostic, ...]
    settings: Settings
    reference: Graph
    source: Graph
    twins: Mapping[Tensor, Tensor]
    samples: Iterable[Feeds] | None


def quantize(
    graph: Graph,
    settings: Settings,
    *,
    step_names: Sequence[Collection[str]] = (),
    channels_last: Collection[str] = (),
) -> Quantized:
    """`step_names[n]` are the names by which `--keep-float` may call the step at position n."""
    reference = with_float32_ports(graph) if settings.float_io else graph
    kept = _kept_ops(reference, settings.keep_float, step_names)
    is_calibrated = settings.needs_calibration and any(map(is_real, reference.tensors()))
    samples = None
    if is_calibrated or settings.calibration is not None:
        samples = _samples(reference, settings, channels_last)
    notes = list(samples.warnings if samples else ())
    source, result = reference, reference
    twins: Mapping[Tensor, Tensor] = {}
    if is_calibrated and samples is not None:
        conversion = calibrate_and_convert(reference, settings, samples, kept)
        source, result, twins = conversion.source, conversion.graph, conversion.twins
        notes += conversion.diagnostics
    elif settings.precision in ("f16", "int8-weights"):
        shrink = to_half if settings.precision == "f16" else to_int8_weights
        result, remarks = shrink(reference, kept)
        notes += remarks
        if result.ops == reference.ops:
            message = f"--precision {settings.precision} found no float32 weights to shrink"
            notes.append(Diagnostic("info", message, help="weights are baked in by --weights"))
    # A cast that went may have been all that kept an output apart from another port.
    result = prevent_overwrites(separate_outputs(result))
    check(result)
    return Quantized(result, tuple(notes), settings, reference, source, twins, samples)


def _samples(graph: Graph, settings: Settings, channels_last: Collection[str]) -> Samples:
    if settings.calibration is not None:
        return Samples(settings.calibration, graph.inputs, channels_last)
    if not graph.inputs:
        return Samples({}, {})
    arrays = ", ".join(
        f"`{key}` [{', '.join(['samples', *map(str, tensor.shape)])}]"
        for key, tensor in graph.inputs.items()
    )
    raise BadInput(
        f"--precision {settings.precision} needs calibration samples to find each tensor's range",
        help=f"pass --calibration with an .npz file, or a folder of .npy files, that holds "
        f"{arrays}; --precision int8-weights and f16 need none",
    )


def _kept_ops(graph: Graph, names: Iterable[str], step_names: Sequence[Collection[str]]) -> set[Op]:
    """The ops of each named step, and those that read or write a named buffer."""
    steps: dict[str, set[int]] = {}
    for position, aliases in enumerate(step_names):
        for name in (*aliases, str(position + 1)):
            steps.setdefault(name, set()).add(position)
    buffers: dict[str, set[Tensor]] = {}
    named = [(tensor.name, tensor) for tensor in graph.tensors() if tensor.name]
    for name, tensor in (*graph.inputs.items(), *graph.outputs.items(), *named):
        buffers.setdefault(name, set()).add(tensor)
    kept: set[Op] = set()
    for name in names:
        if name not in steps and name not in buffers:
            known = sorted(each for each in {*steps, *buffers} if not each.isdigit())
            listed = known[:MOST_NAMES_LISTED] + ["..."] * (len(known) > MOST_NAMES_LISTED)
            raise BadInput(
                f"--keep-float: no step or buffer is called `{name}`",
                help=f"give a step's number, or one of {', '.join(listed)}",
            )
        kept.update(
            op
            for op in graph.ops
            if not steps.get(name, set()).isdisjoint(op.steps)
            or not buffers.get(name, set()).isdisjoint((*op.operands, *op.outputs))
        )
    return kept
