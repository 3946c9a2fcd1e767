"""All that `--device` adds to a compile: fit each graph, then hold the bytes to the devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from grammar.diagnostics import CompilerBug, Diagnostic
from grammar.frozen import frozen
from lowering.compiler.listener import Listener, tell
from lowering.compiler.model import Bounds, Signature
from lowering.compiler.options import Options
from lowering.devices import advice
from lowering.devices.cycles.search import fewer_cycles
from lowering.devices.fit import accepted, fit, remarks
from lowering.devices.half import loss
from lowering.devices.judging.comparison import difference
from lowering.devices.judging.judge import Judge, Placements
from lowering.devices.placement import Placement, place
from lowering.devices.samples import INTEGER_LIMITS, draw
from lowering.devices.targets import Targets
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph
from lowering.quantize.ports import with_float32_ports
from lowering.runtimes.interpreter import Session

Emit = Callable[[Sequence[Signature]], bytes]


@frozen
class ForDevices:
    """A model that `is_narrowed` is made for values in the range of f16, and checked on those."""

    signatures: list[Signature]
    data: bytes
    is_narrowed: bool


def for_devices(
    signatures: Sequence[Signature], emit: Emit, options: Options, listener: Listener
) -> ForDevices:
    targets = options.targets
    assert targets is not None
    listener.progress("fitting to the devices", 0, 1)
    graphs = {
        each.name: _with_ports_for(each.graph, targets, options, listener) for each in signatures
    }
    bounds = {each.name: each.bounds for each in signatures}
    fits = {key: fit(graph, targets, bounds[key]) for key, graph in graphs.items()}
    placements: Placements = {}
    for signature, fitted in zip(signatures, fits.values(), strict=True):
        alone = partial(_alone, emit, signature)
        placement, notes = fewer_cycles(fitted.placement, options.vela or "", alone)
        tell(listener, (*fitted.notes, *notes))
        placements = {**placements, signature.name: placement}

    def placed(placements: Placements) -> list[Signature]:
        pairs = ((each, placements[each.name]) for each in signatures)
        return [
            replace(each, graph=p.graph, placement=p, misses=(*each.misses, *advice.misses(p)))
            for each, p in pairs
        ]

    if options.verify != "none":
        listener.progress("asking the devices", 0, 1)
        judge = Judge(
            placements, lambda p: emit(placed(p)), bounds if options.verify == "run" else None
        )
        judge.run()
        tell(listener, judge.notes)
        placements = {key: accepted(placement) for key, placement in judge.placements.items()}
    if options.verify == "run":
        placements = {k: _with_half_losses(p, bounds[k], listener) for k, p in placements.items()}
    for placement in placements.values():
        tell(listener, remarks(placement))
    final = placed(placements)
    result = ForDevices(final, emit(final), any(each.is_narrowed for each in fits.values()))
    if result.is_narrowed and options.verify == "run" and not options.precision.changes_model:
        _require_same_values(result, graphs, options)
    return result


def for_vela(
    signatures: Sequence[Signature], emit: Emit, options: Options, listener: Listener
) -> ForDevices:
    """`--vela` with no `--device` only chooses the forms that take the fewest cycles."""
    final = []
    for signature in signatures:
        if options.vela and options.vela_targets:
            placement, alone = (
                place(signature.graph, options.vela_targets),
                partial(_alone, emit, signature),
            )
            placement, notes = fewer_cycles(placement, options.vela, alone)
            tell(listener, notes)
            signature = replace(signature, graph=placement.graph)
        final.append(signature)
    return ForDevices(final, emit(final), is_narrowed=False)


def _alone(emit: Emit, signature: Signature, graph: Graph) -> bytes:
    return emit([replace(signature, graph=graph)])


def _with_ports_for(graph: Graph, targets: Targets, options: Options, listener: Listener) -> Graph:
    if options.precision.changes_model or targets.host.supports("CAST", "float16"):
        return graph
    wide = with_float32_ports(graph)
    if wide is not graph:
        listener.show(Diagnostic("info", "the device has no f16, so f16 buffers are f32 tensors"))
    return wide


def _with_half_losses(placement: Placement, bounds: Bounds, listener: Listener) -> Placement:
    losses, outputs = loss.measure(placement, bounds), placement.graph.outputs
    tell(listener, (loss.note(key, outputs[key], each) for key, each in losses.items()))
    return replace(placement, half_losses=losses)


def _require_same_values(
    model: ForDevices, verified: Mapping[str, Graph], options: Options
) -> None:
    """Compare the final bytes, in the interpreter, with the graphs that were verified."""
    with Session(model.data, runtime=options.runtime) as session:
        for signature in model.signatures:
            graph = verified[signature.name]
            for feeds in draw(graph, signature.bounds, limits=INTEGER_LIMITS[1:]):
                actual = session.run(feeds, signature.name)
                if found := difference(graph, feeds, evaluate(graph, feeds), actual):
                    raise CompilerBug(f"compiler bug: in the form for f16, {found}")
