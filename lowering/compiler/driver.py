"""The order of the stages. No stage calls another, and each is given only its own settings.

    for each dispatch:   Step ─lift→ Formulas ─classify→ Graph                          `_follow`
    for each pipeline:   Graphs ─link→ ─fuse→ Graph                                     `_fused`
    for the model:       ─emit→ ─verify→ ─quantize→ ─fit→ ─emit→ ─verify→ bytes   `compile_model`
    for a language model: step ─prefill→ ─emit→ ─verify→ ─fit→ bytes            `language_model`

A stage that only some compiles need is imported where it is used, which keeps start-up quick.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput, Diagnostic
from lowering.compiler import recordings, remarks
from lowering.compiler.listener import Collector, Listener, Once, tell
from lowering.compiler.model import Model, Signature, metadata
from lowering.compiler.options import Options
from lowering.compiler.other_sizes import OtherSizes, Sized
from lowering.compiler.program import Lowered, Program
from lowering.compiler.steps.classifier import Classifier
from lowering.compiler.steps.lifter import Lifter
from lowering.compiler.steps.positions import with_positions
from lowering.devices.rewrites.portable import portable
from lowering.emit import serialize
from lowering.emit.audit import audit
from lowering.formula.budget import Budget
from lowering.fuse import Promises, run_passes
from lowering.fuse.channels_last import channels_last
from lowering.fuse.naming import classification
from lowering.graph.check import check
from lowering.launch.assume.coverage import covering
from lowering.launch.assume.guess import Analysis, Guess, assumed_warning
from lowering.launch.drafts import Drafts
from lowering.launch.pipeline import Clear, Copy, Dispatch, Pipeline, subject_of, within
from lowering.link.dataflow import Dataflow, LateState
from lowering.link.linker import link
from lowering.quantize.compact import compact
from lowering.quantize.settings import Settings

if TYPE_CHECKING:
    from lowering.devices.targets import Targets
    from lowering.graph.ir import Graph, Op
    from lowering.quantize.stage import Quantized
    from lowering.runtimes.interpreter import Loaded

Written = Callable[[], bytes]
"""Gives a model's bytes, which are made when first needed."""


class StepCache:
    """Without a `guess`, nothing is assumed. A trial compile has a `budget` for all its steps."""

    def __init__(self, guess: Guess | None = None, budget: Budget | None = None) -> None:
        self.lifter, self.classifier = Lifter(guess, budget), Classifier(budget)


def compile_model(pipelines: Sequence[Pipeline], options: Options, listener: Listener) -> Model:
    """One model, with a signature for each pipeline, or with those of a language model."""
    if options.language is None:
        return _model(pipelines, options, listener)
    from lowering.compiler.language import language_model

    if len(pipelines) > 1:
        raise BadInput("--prefill and --chat take one pipeline: the step for one token")
    return language_model(
        _model(pipelines, options, listener).signatures[0], _emit, options, listener
    )


def _model(pipelines: Sequence[Pipeline], options: Options, listener: Listener) -> Model:
    """The step of a language model is not fitted to the devices: what is made from it is."""
    shared = StepCache()
    programs = (lower(pipeline, options, listener, shared) for pipeline in pipelines)
    signatures = [
        _compacted(_signature(program, options, listener), options) for program in programs
    ]
    has_length = any(pipeline.length for pipeline in pipelines)
    if not has_length:
        signatures = [_portable(signature, options) for signature in signatures]
    # A float model that is only to be quantized may never have to be written.
    floats = cache(partial(_emit, signatures))
    if options.verify == "run" or not options.precision.changes_model:
        signatures = _verified(signatures, floats, options, listener)
    if has_length:
        signatures = [_portable(recordings.with_length(s, options), options) for s in signatures]
        floats = cache(partial(_emit, signatures))
    signatures = [_compared_with_recording(each, floats, options, listener) for each in signatures]
    if not options.precision.changes_model:
        if options.targets is None or options.language:
            return Model(floats(), tuple(signatures))
        from lowering.compiler.fitting import for_devices

        fitted = for_devices(signatures, _emit, options, listener)
        signatures = fitted.signatures
        if fitted.data != floats() and not fitted.is_narrowed:
            signatures = _verified(signatures, lambda: fitted.data, options, listener)
        return Model(fitted.data, tuple(signatures))

    conversions = [_quantized(signature, floats, options, listener) for signature in signatures]
    floats.cache_clear()
    signatures = [
        replace(signature, graph=conversion.graph, precision_plan=conversion.plan)
        for signature, conversion in zip(signatures, conversions, strict=True)
    ]
    final = _fitted(signatures, options, listener)
    signatures = list(final.signatures)
    if options.verify == "run" or options.precision.min_snr is not None:
        return _measured(final, conversions, options, listener)
    _verified(signatures, lambda: final.data, options, listener)
    return final


def lower(
    pipeline: Pipeline, options: Options, listener: Listener, shared: StepCache | None = None
) -> Program:
    """Fill in what was left unsaid, then lift and classify each step.

    Manifests assume nothing, so several can use the same `shared` steps.
    """
    size = max(options.symbolic_dim, 1)
    drafts = with_positions(Drafts(pipeline), size, listener)
    if pipeline.manifest:
        return _follow(drafts, shared or StepCache(), listener)
    guess = Guess(Analysis(list(map(drafts.of, pipeline.dispatches)), size, pipeline.shapes))
    try:
        return _follow(drafts, StepCache(guess), listener)
    finally:
        # An error may be due to an assumed value.
        if guess.assumptions:
            warning = assumed_warning(list(guess.assumptions.values()))
            listener.show(replace(warning, message=f"{_subject(pipeline)}: {warning.message}"))


def _follow(drafts: Drafts, known: StepCache, listener: Listener) -> Program:
    pipeline, once = drafts.pipeline, Once(listener)
    covered = cache(partial(covering, is_recorded=bool(pipeline.samples)))

    def lowered(flow: Dataflow, position: int, dispatch: Dispatch) -> Lowered:
        draft = drafts.of(dispatch)
        draft, notes = covered(draft) if pipeline.manifest else (draft, [])
        lifted = known.lifter.lifted(draft, lambda name: flow.remaining(dispatch.binding(name)))
        bound = flow.bind(position, dispatch, lifted.step, lifted.formulas)
        fragment = known.classifier.fragment(lifted, bound, flow, position)
        for diagnostic in (*notes, *lifted.formulas.warnings, *fragment.promises):
            once(diagnostic, dispatch)
        flow.run(position, fragment.graph)
        return Lowered(dispatch, lifted, fragment)

    while True:
        flow, steps = Dataflow(pipeline, drafts, once), {}
        try:
            for position, command in enumerate(pipeline.commands):
                listener.progress("lifting", position, len(pipeline.commands))
                with within(command):
                    match command:
                        case Dispatch():
                            steps[position] = lowered(flow, position, command)
                        case Copy():
                            flow.copy(position, command)
                        case Clear(target):
                            flow.clear(target)
            return Program(steps, flow, known.lifter.guess)
        except LateState as late:
            pipeline = late.pipeline


def _fused(program: Program, options: Options) -> Sized:
    linked = link(program.flow)
    ports = {*linked.inputs, *linked.outputs}
    turned = [name for name in options.channels_last if name in ports]
    graph = channels_last(linked, turned) if turned else linked
    promises = Promises(program.pipeline.assume_finite, options.precision.is_all_integer)
    fixed_shapes = [*program.pipeline.shapes, *program.pipeline.textures, *turned]
    return Sized(program, *run_passes(graph, fixed_shapes, promises))


def other_sizes(program: Program, options: Options) -> OtherSizes:
    def compile_with(guess: Guess, budget: Budget) -> Sized:
        return _fused(_follow(program.flow.drafts, StepCache(guess, budget), Collector()), options)

    return OtherSizes(program, compile_with)


def _signature(program: Program, options: Options, listener: Listener) -> Signature:
    """Link and fuse, and say what came of it."""
    remarks.check_weight_sizes(program)
    generic = remarks.generic_lowerings(program)
    if options.require_native:
        remarks.refuse_generic(generic)
    listener.progress("optimizing", 0, 1)
    fused, others = _fused(program, options), other_sizes(program, options)
    graph, telling = fused.graph, others.probe or fused
    check(graph)
    name = classification(telling.canonical, telling.graph)
    listener.show(Diagnostic("info", f"{_subject(program.pipeline)}: classified as {name}"))
    tell(listener, (remarks.generic_warning(*found) for found in generic))
    tell(listener, remarks.runtime_filters(program, telling.graph))
    if options.precision.precision == "keep":
        tell(listener, remarks.faster_form(graph))
    signature = Signature(program, graph, name, tuple(miss for _, miss in generic))
    # Quantization ranges and device limits hold at one size only.
    if options.precision.fixes_sizes or options.targets or options.language:
        return signature
    resizable = others.resizable(
        graph, partial(portable, is_final=not options.precision.changes_model)
    )
    return (
        replace(signature, graph=resizable.graph, resizable=resizable) if resizable else signature
    )


def _compared_with_recording(
    signature: Signature, model: Written, options: Options, listener: Listener
) -> Signature:
    """Compare with what the recorded program itself computed."""
    if not signature.program.pipeline.samples or options.verify != "run":
        return signature
    agreement = recordings.agreement(signature, model(), options)
    listener.show(Diagnostic("info", str(agreement)))
    return replace(signature, recording=str(agreement))


def recorded_agreement(program: Program, model: bytes, options: Options) -> str:
    """How a model that was made earlier matches the program's samples. Raises if it does not."""
    signature = recordings.with_length(_signature(program, options, Collector()), options)
    return str(recordings.agreement(signature, model, options))


def _precision(signature: Signature, model: Written, options: Options) -> Settings:
    """A recording's own inputs calibrate and measure it, when there are no others."""
    settings, samples = options.precision, signature.program.pipeline.samples
    if not (samples and settings.precision != "keep" and settings.calibration is None):
        return settings
    return replace(settings, calibration=recordings.calibration(signature, model(), options))


def _quantized(
    signature: Signature, model: Written, options: Options, listener: Listener
) -> Quantized:
    from lowering.quantize.stage import quantize

    listener.progress("quantizing", 0, 1)
    precision, names = _precision(signature, model, options), signature.program.step_names()
    targets = [each for each in (options.targets, options.vela_targets) if each]
    quantized = quantize(
        signature.graph,
        precision,
        step_names=names,
        channels_last=options.channels_last,
        signature=signature.name,
        ranks=partial(_device_ranks, targets) if targets else None,
    )
    tell(listener, quantized.diagnostics)
    return quantized


def _device_ranks(targets: Sequence[Targets], graph: Graph) -> dict[Op, int]:
    """How far down the lists of devices each op has to go, in the best of its forms."""
    from lowering.devices.rewrites.driver import device_ranks

    ranks = (device_ranks(graph, each) for each in targets)
    return {op: sum(own) for op, *own in zip(graph.ops, *ranks, strict=True)}


def _compacted(signature: Signature, options: Options) -> Signature:
    """The quantizer and the devices go by the plain form of packed weights."""
    if options.precision.changes_model or options.targets:
        return signature
    return replace(signature, graph=compact(signature.graph, has_int2=options.runtime == "litert"))


def _portable(signature: Signature, options: Options) -> Signature:
    """A resizable graph has its form already, and an integer one is for an NPU's own likes."""
    is_aimed = options.targets or options.language or options.precision.is_all_integer
    if is_aimed or signature.resizable:
        return signature
    is_final = not options.precision.changes_model
    return replace(signature, graph=portable(signature.graph, is_final=is_final))


def _fitted(signatures: Sequence[Signature], options: Options, listener: Listener) -> Model:
    """The model of quantized graphs."""
    if options.language or (options.targets is None and options.vela is None):
        return Model(_emit(signatures), tuple(signatures))
    from lowering.compiler.fitting import for_devices, for_vela

    fitted = (for_devices if options.targets else for_vela)(signatures, _emit, options, listener)
    return Model(fitted.data, tuple(fitted.signatures))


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


def _emit(signatures: Sequence[Signature]) -> bytes:
    graphs = {signature.name: signature.graph for signature in signatures}
    data = serialize(graphs, metadata=metadata(signatures))
    audit(data, graphs)
    return data


def _verified(
    signatures: list[Signature], model: Written, options: Options, listener: Listener
) -> list[Signature]:
    listener.progress("verifying", 0, 1)
    if options.verify == "load":
        from lowering.runtimes.interpreter import load

        load(model(), runtime=options.runtime)
    if options.verify != "run":
        return signatures
    from lowering.compiler.verification import verify_program

    verified = []
    for signature in signatures:
        if signature.needs:  # its kernels are for one length, and were compared before
            recordings.agreement(signature, model(), options)
            verified.append(signature)
            continue
        runnable = _in_parts(signature, options) or model()
        verification = verify_program(signature.program, runnable, options, listener)
        if third := signature.resizable:
            verify_program(third.other, model(), options, listener, resized=third.shapes)
        verified.append(replace(signature, verification=verification))
        tell(listener, remarks.new_warnings(signature.program, verification.warnings))
    return verified


def _in_parts(signature: Signature, options: Options) -> Loaded | None:
    if not options.precision.changes_model:
        return None
    from lowering.quantize.float_model import in_parts

    return in_parts(signature.graph, options.precision, options.runtime)


def _subject(pipeline: Pipeline) -> str:
    if pipeline.manifest:
        return f"pipeline '{pipeline.manifest}'"
    return subject_of(pipeline.commands)
