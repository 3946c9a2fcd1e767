"""The quantization stage: from a verified float graph to one of the precision that was asked.

divide the samples ─▶ ready a recipe on some ─▶ choose each op's types ─▶ convert
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from grammar.diagnostics import BadInput, Diagnostic
from grammar.frozen import frozen
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.ir import Graph, Op, Tensor
from lowering.quantize import plan_file
from lowering.quantize.choice import Choice
from lowering.quantize.grid import is_real
from lowering.quantize.integers.splitting import split_outputs
from lowering.quantize.joining import join_products
from lowering.quantize.mixing.noise import predict_noise
from lowering.quantize.mixing.options import DeviceRanks, on_devices
from lowering.quantize.mixing.search import Scorer, cheapest, ladder
from lowering.quantize.observing.holdout import MOST_MEASURED, Division, divide
from lowering.quantize.observing.parts import Part, find_parts
from lowering.quantize.observing.pictures import with_pictures
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.sensitivity import affordable, multiply_adds, work
from lowering.quantize.ports import with_float32_ports
from lowering.quantize.recipes import Recipe, integer_recipe, weights_recipe
from lowering.quantize.settings import Settings

MOST_NAMES_LISTED = 12
# A model whose run takes fewer multiply-adds than this can be calibrated several times.
CHEAP_WORK = 5e7
# The work that finding the parts of outputs may take.
PARTS_WORK = 2e10

Parts = Mapping[str, Sequence[Part]]


@frozen
class Quantized:
    """The new `graph`, and what `accuracy.measure` needs to judge it.

    `reference` is the float graph with the same ports. `source` computes the same, and `twins`
    pairs its tensors with those of `graph`, where they are not the very same. Each of `stand_ins`
    was made as `graph` was, but without the samples beside it. `plan` has mixed types.
    """

    graph: Graph
    diagnostics: tuple[Diagnostic, ...]
    settings: Settings
    reference: Graph
    source: Graph
    twins: Mapping[Tensor, Tensor]
    division: Division | None
    stand_ins: Sequence[tuple[Graph, Samples]]
    parts: Parts
    plan: plan_file.Entries | None


def quantize(
    graph: Graph,
    settings: Settings,
    *,
    step_names: Sequence[Collection[str]] = (),
    channels_last: Collection[str] = (),
    signature: str = "",
    ranks: DeviceRanks | None = None,
) -> Quantized:
    """`step_names[n]` are the names by which `--keep-float` may call the step at position n."""
    reference = with_float32_ports(graph) if settings.float_io else graph
    kept = _kept_ops(reference, settings.keep_float, step_names)
    is_calibrated = settings.needs_calibration and any(map(is_real, reference.tensors()))
    notes: list[Diagnostic] = []
    division = None
    if is_calibrated or settings.calibration is not None or settings.target_snr is not None:
        samples = _samples(reference, settings, channels_last)
        notes += samples.warnings
        if reference.inputs and (is_calibrated or settings.may_use_int4):
            division = divide(samples, is_cheap=work(reference) < CHEAP_WORK)
        else:
            division = Division(samples, samples.at_most(MOST_MEASURED))
    parts: Parts = {}
    if is_calibrated and division:
        parts = find_parts(reference, affordable(reference, division.fitting, PARTS_WORK))
    if settings.split_outputs:
        split = split_outputs(reference, parts, kept)
        reference, parts = split.graph, {k: parts[k] for k in parts if k in split.graph.outputs}
        notes += split.diagnostics

    def ready(samples: Samples | None) -> Recipe:
        if is_calibrated and samples:
            return integer_recipe(reference, settings, kept, parts, samples)
        return weights_recipe(reference, settings, kept, samples)

    recipe = ready(division.fitting if division else None)
    choice, plan = recipe.default, None
    if settings.plan is not None:
        possible = _entries(recipe, choice)
        choice = _planned(recipe, plan_file.entries_for(settings.plan, signature, possible))
    elif settings.target_snr is not None and division:
        choice = _searched(recipe, settings.target_snr, division.fitting, parts, ranks)
    converted = recipe.convert(choice)
    notes += [*recipe.diagnostics, *converted.diagnostics]
    if settings.is_mixed:
        plan = _entries(recipe, choice)
        notes.append(_mix_summary(recipe, choice))
    if not settings.needs_calibration and settings.precision != "keep":
        notes += _idle_note(settings, reference, converted.graph)
    stand_ins = []
    if division is not None:
        for fold in division.folds:
            other = ready(division.fitting.without(fold))
            stand_ins.append((other.convert(_planned(other, plan or {})).graph, fold))
    return Quantized(
        converted.graph if is_calibrated else prevent_overwrites(join_products(converted.graph)),
        tuple(notes),
        settings,
        reference,
        recipe.source,
        converted.twins,
        division,
        stand_ins,
        parts,
        plan,
    )


def _entries(recipe: Recipe, choice: Choice) -> plan_file.Entries:
    return plan_file.entries_of(recipe.source, choice, recipe.narrowest, recipe.widest)


def _planned(recipe: Recipe, entries: plan_file.Entries) -> Choice:
    return plan_file.choice_of(
        recipe.source, entries, recipe.default, recipe.narrowest, recipe.widest
    )


def _searched(
    recipe: Recipe, target: float, samples: Samples, parts: Parts, ranks: DeviceRanks | None
) -> Choice:
    source, narrowest, widest = recipe.source, recipe.narrowest, recipe.widest
    if ranks is not None:
        narrowest, widest = on_devices(narrowest, widest, recipe.sketch, ranks)
    if narrowest == widest:
        return widest
    steps = {op: recipe.int4_steps(op) for op in narrowest.int4 if recipe.int4_steps}
    noise = predict_noise(source, samples, parts, recipe.ranges or {}, steps)
    score = Scorer(source, samples, parts)
    choices = ladder(source, noise, narrowest, widest, target)
    return cheapest(choices, noise, lambda choice: score(recipe.convert(choice).graph), target)


def _mix_summary(recipe: Recipe, choice: Choice) -> Diagnostic:
    facts = [f"{len(choice.int4)} of {len(recipe.narrowest.int4)} products have int4 weights"]
    if recipe.ranges:
        facts.insert(0, f"{len(choice.int16)} of {len(recipe.source.ops)} ops are in int16")
        if total := sum(map(multiply_adds, recipe.source.ops)):
            share = 1 - sum(map(multiply_adds, choice.int16)) / total
            facts.append(f"{share:.1%} of the multiply-adds are on int8 activations")
    return Diagnostic("info", f"mixed precision: {'; '.join(facts)}")


def _idle_note(settings: Settings, before: Graph, after: Graph) -> list[Diagnostic]:
    message = f"--precision {settings.precision} found no float32 weights to shrink"
    note = Diagnostic("info", message, help="weights are baked in by --weights")
    return [note] if set(before.ops) <= set(after.ops) else []


def _samples(graph: Graph, settings: Settings, channels_last: Collection[str]) -> Samples:
    if settings.calibration is not None:
        arrays = settings.calibration
        if settings.pictures is not None:
            arrays = with_pictures(arrays, settings.pictures, graph.inputs)
        return Samples(arrays, graph.inputs, channels_last)
    if not graph.inputs:
        return Samples({}, {})
    listed = ", ".join(
        f"`{key}` [{', '.join(['samples', *map(str, tensor.shape)])}]"
        for key, tensor in graph.inputs.items()
    )
    raise BadInput(
        f"--precision {settings.precision} needs calibration samples to find each tensor's range"
        if settings.needs_calibration
        else "--target-snr needs calibration samples to measure each choice on",
        help=f"pass --calibration with an .npz file, or a folder of .npy files, that holds "
        f"{listed}; or with a folder of pictures",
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
