"""The way through the stages.

Pipeline ─lift→ Formulas ─classify→ fragments ─link→ Graph ─fuse→ ─emit→ ─verify→ float model
float model ─quantize→ ─fit to device→ ─emit→ ─verify→ final model

A stage that only some compiles need is imported where it is used, which keeps start-up quick.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput, CompileError, Diagnostic
from lowering.compiler.model import Model, Signature, metadata
from lowering.emit import serialize
from lowering.fuse import Promises, optimize
from lowering.fuse.channels_last import channels_last
from lowering.fuse.naming import classification
from lowering.graph.check import check
from lowering.launch.assume.guess import Analysis, Guess, assumed_warning
from lowering.launch.drafts import Drafts
from lowering.launch.names import suggest
from lowering.launch.pipeline import Pipeline, subject_of
from lowering.link import remarks
from lowering.link.linker import link
from lowering.link.listener import Collector, Listener, tell
from lowering.link.neighbours import fused_groups
from lowering.link.positions import with_positions
from lowering.link.program import Program, follow
from lowering.link.sizes import Graphs, OtherSizes, Sized
from lowering.options import Options
from lowering.quantize.settings import Settings

if TYPE_CHECKING:
    from lowering.quantize.stage import Quantized


def separate_models(pipeline: Pipeline, options: Options, listener: Listener) -> list[Pipeline]:
    """The entry points of one file, as a pipeline for each run of neighbours that fuse."""
    alone = [replace(pipeline, commands=(command,)) for command in pipeline.commands]
    if len(alone) == 1 or not options.fuse_entries:
        return alone
    heard = Collector()
    try:
        programs = [lower(each, options, heard) for each in alone]
    except CompileError:
        tell(listener, heard.seen)
        raise
    # At assumed sizes of 1 every operation looks alike, so fusion is judged at the probe's.
    probes = [OtherSizes(program, partial(_graphs, options=options)).probe for program in programs]
    programs = [
        probe.program if probe else each for probe, each in zip(probes, programs, strict=True)
    ]
    return fused_groups(pipeline, [program.steps[0] for program in programs])


def lower(pipeline: Pipeline, options: Options, listener: Listener) -> Program:
    """Fill in what was left unsaid, then lift and classify each step."""
    size = max(options.symbolic_dim, 1)
    drafts = with_positions(Drafts(pipeline), size, listener)
    if pipeline.manifest:
        return follow(drafts, None, listener)
    guess = Guess(Analysis(list(map(drafts.of, pipeline.dispatches)), size, pipeline.shapes))
    try:
        return follow(drafts, guess, listener)
    finally:
        # An error may be due to an assumed value.
        if guess.assumptions:
            warning = assumed_warning(list(guess.assumptions.values()))
            listener.show(replace(warning, message=f"{_subject(pipeline)}: {warning.message}"))


def float_signature(pipeline: Pipeline, options: Options, listener: Listener) -> Signature:
    program = lower(pipeline, options, listener)
    remarks.check_weight_sizes(program)
    generic = remarks.generic_lowerings(program)
    if options.require_native:
        remarks.refuse_generic(generic)
    listener.progress("optimizing", 0, 1)
    linked, graph = _graphs(program, options)
    check(graph)
    other_sizes = OtherSizes(program, partial(_graphs, options=options))
    telling = other_sizes.probe or Sized(program, linked, graph)
    name = classification(telling.linked, telling.graph)
    listener.show(Diagnostic("info", f"{_subject(pipeline)}: classified as {name}"))
    tell(listener, (remarks.generic_warning(*found) for found in generic))
    tell(listener, remarks.runtime_filters(program, telling.graph))
    signature = Signature(program, graph, name, tuple(miss for _, miss in generic))
    # Quantization ranges and device limits hold at one size only.
    if options.precision.fixes_sizes or options.targets:
        return signature
    resizable = other_sizes.resizable(graph)
    return (
        replace(signature, graph=resizable.graph, resizable=resizable) if resizable else signature
    )


def _graphs(program: Program, options: Options) -> Graphs:
    linked = link(program)
    ports = {*linked.inputs, *linked.outputs}
    turned = [name for name in options.channels_last if name in ports]
    graph = channels_last(linked, turned) if turned else linked
    promises = Promises(program.pipeline.assume_finite, options.precision.is_all_integer)
    fixed_shapes = [*program.pipeline.shapes, *turned]
    return linked, optimize(graph, fixed_shapes=fixed_shapes, promises=promises)


def check_layouts(models: Sequence[Model], options: Options) -> None:
    graphs = [signature.graph for model in models for signature in model.signatures]
    ports = [name for graph in graphs for name in (*graph.inputs, *graph.outputs)]
    for name in options.channels_last:
        if name not in ports:
            advice = suggest(name, ports, "inputs and outputs")
            raise BadInput(f"--layout: no model has an input or output `{name}`", help=advice)


def float_model(pipelines: Sequence[Pipeline], options: Options, listener: Listener) -> Model:
    """One model with a signature for each pipeline, in the kernels' own precision."""
    signatures = [float_signature(pipeline, options, listener) for pipeline in pipelines]
    return _verified(_emit(signatures), options, listener)


def final_model(
    model: Model, options: Options, precisions: Sequence[Settings], listener: Listener
) -> Model:
    """A float model for the devices, and in the precision, that were asked for.

    `precisions` are `options.precision` with each signature's own calibration samples.
    """
    if not options.precision.changes_model and options.targets is None:
        return model
    signatures, conversions = [], []
    for signature, precision in zip(model.signatures, precisions, strict=True):
        if precision.changes_model:
            conversions.append(_quantized(signature, precision, options, listener))
            signature = replace(signature, graph=conversions[-1].graph)
        signatures.append(_fitted(signature, options, listener))
    final = _emit(signatures)
    if conversions and (options.verify == "run" or options.precision.min_snr is not None):
        return _measured(final, conversions, options, listener)
    return final if final.data == model.data else _verified(final, options, listener)


def _quantized(
    signature: Signature, precision: Settings, options: Options, listener: Listener
) -> Quantized:
    from lowering.quantize.stage import quantize

    listener.progress("quantizing", 0, 1)
    names = signature.program.step_names()
    quantized = quantize(
        signature.graph, precision, step_names=names, channels_last=options.channels_last
    )
    tell(listener, quantized.diagnostics)
    return quantized


def _fitted(signature: Signature, options: Options, listener: Listener) -> Signature:
    if options.targets is None:
        return signature
    from lowering.devices.fit import fit

    fitted = fit(signature.graph, options.targets)
    tell(listener, fitted.diagnostics)
    misses = (*signature.misses, *fitted.misses)
    return replace(signature, graph=fitted.graph, placement=fitted.placement, misses=misses)


def _measured(
    model: Model, conversions: Sequence[Quantized], options: Options, listener: Listener
) -> Model:
    """A quantized model cannot equal its kernels, so it is compared with the float model."""
    from lowering.quantize.accuracy import measure

    signatures: list[Signature] = []
    for signature, quantized in zip(model.signatures, conversions, strict=True):
        listener.progress("measuring accuracy", len(signatures), len(conversions))
        accuracy = measure(
            quantized,
            model.data,
            per_op=options.per_op_error,
            signature=signature.name,
            runtime=options.runtime,
        )
        tell(listener, accuracy.diagnostics)
        signatures.append(replace(signature, accuracy=accuracy))
    return Model(model.data, tuple(signatures))


def _emit(signatures: Sequence[Signature]) -> Model:
    graphs = {signature.name: signature.graph for signature in signatures}
    return Model(serialize(graphs, metadata=metadata(signatures)), tuple(signatures))


def _verified(model: Model, options: Options, listener: Listener) -> Model:
    listener.progress("verifying", 0, 1)
    if options.verify == "load":
        from lowering.runtimes.interpreter import load

        load(model.data, runtime=options.runtime)
    if options.verify != "run":
        return model
    from lowering.link.checking import verify_program

    signatures = []
    for signature in model.signatures:
        verification = verify_program(signature.program, model.data, options, listener)
        if third := signature.resizable:
            verify_program(third.other, model.data, options, listener, resized=third.shapes)
        signatures.append(replace(signature, verification=verification))
        tell(listener, remarks.new_warnings(signature.program, verification.warnings))
    return Model(model.data, tuple(signatures))


def _subject(pipeline: Pipeline) -> str:
    if pipeline.manifest:
        return f"pipeline '{pipeline.manifest}'"
    return subject_of(pipeline.commands)
