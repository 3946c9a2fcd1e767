"""Clamps: naming them, merging them, and fusing them into the op before."""

from __future__ import annotations

from lowering.fuse.queries import bounds_against, is_plain_float, split_constant
from lowering.fuse.rules.affine import affine_of
from lowering.graph.ir import ACTIVATION, Op, Tensor
from lowering.graph.kinds import NAMED_CLAMPS, VIEWS
from lowering.graph.operation import CLAMPS, FUSIBLE
from lowering.graph.rewriting.editor import Editor, rule

Interval = tuple[float, float]
KINDS = (*NAMED_CLAMPS, "MAXIMUM", "MINIMUM")
EVERYTHING = CLAMPS["NONE"]
# WGSL has no literal for infinity, so kernels write the largest float, to a few digits.
INFINITE = 3.3999e38
# Activations level off below this. A larger shift may be there to round.
HIGHEST_RAMP = 256.0


def clamp_of(op: Op) -> tuple[Tensor, Interval] | None:
    """The operand and the interval of an op that only clamps floats."""
    if op.kind not in KINDS or op.output.dtype != "float32":
        return None
    if op.kind in NAMED_CLAMPS:
        return op.operands[0], CLAMPS[op.kind]
    split = split_constant(op)
    if not split or split[1].size != 1:
        return None
    x, bound = split[0], split[1].item()
    return x, (bound, EVERYTHING[1]) if op.kind == "MAXIMUM" else (EVERYTHING[0], bound)


def is_within(graph: Editor, x: Tensor, low: float, high: float = EVERYTHING[1]) -> bool:
    return low <= bounds_against(graph, x, low).low and bounds_against(graph, x, high).high <= high


def _name(first: Interval, then: Interval) -> str | None:
    """The activation that clamps to one interval and then to the other."""
    both = max(first[0], then[0]), min(first[1], then[1])
    return next((name for name in NAMED_CLAMPS if CLAMPS[name] == both), None)


@rule(*KINDS)
def simplify_clamp(graph: Editor, op: Op) -> Tensor | None:
    """max(x, 0) is RELU, min(RELU(x), 6) is RELU6, and a clamp of what is in range is idle."""
    if not (clamp := clamp_of(op)):
        return None
    x, interval = clamp
    if is_within(graph, x, *interval):
        return x
    above = graph.producer(x)
    if above and (first := clamp_of(above)) and (name := _name(first[1], interval)):
        graph.credit(above)
        return graph.op(name, first[0])
    name = _name(EVERYTHING, interval)
    return graph.op(name, x) if name and name != op.kind else None


@rule("SUB")
def clamp_instead_of_subtracting(graph: Editor, op: Op) -> Tensor | None:
    """relu(x) - relu(x - c) == min(relu(x), c), which is what the difference rounds."""
    first, second = (graph.made_by(x, "RELU") for x in op.operands)
    if not first or not second or not is_plain_float(op):
        return None
    lows = _as_shifts(graph, second.operands[0])
    for x, shift in _as_shifts(graph, first.operands[0]).items():
        if 0 < (top := shift - lows.get(x, shift)) <= HIGHEST_RAMP:
            return graph.op("MINIMUM", first.output, top)
    return None


def _as_shifts(graph: Editor, tensor: Tensor) -> dict[Tensor, float]:
    """Each x of which `tensor` is x plus a small number, with that number."""
    op = graph.producer(tensor)
    step = affine_of(op) if op else None
    if not step or step.scales or step.shift.size > 1 or abs(step.shift.item()) > HIGHEST_RAMP:
        return {tensor: 0.0}
    return {tensor: 0.0, step.x: step.shift.item()}


@rule("MAXIMUM", "MINIMUM")
def drop_infinite_seed(graph: Editor, op: Op) -> Tensor | None:
    """max(x, -3.4e38) == x, but for the two spellings of minus infinity."""
    if not (clamp := clamp_of(op)) or min(map(abs, clamp[1])) < INFINITE:
        return None
    x, (low, high) = clamp
    return x if low < 0 < high and is_either_spelling_allowed(graph, x, op.output) else None


def is_either_spelling_allowed(graph: Editor, extreme: Tensor, seeded: Tensor) -> bool:
    """It is for a pool, which gives either by itself, and at an output, where nothing uses it."""
    source = graph.private_path(extreme, (*VIEWS, "NEG"))[-1:]
    if source and source[0].kind == "MAX_POOL_2D":
        return True
    readers = graph.readers(seeded)
    for reader in readers:  # grows as the search goes on
        if reader.kind not in VIEWS:
            return False
        readers.extend(graph.readers(reader.output))
    return bool(source) and source[0].kind in ("REDUCE_MAX", "REDUCE_MIN")


@rule(*KINDS)
def fuse_activation(graph: Editor, op: Op) -> Tensor | None:
    """An op that can clamp its own result does so."""
    clamp = clamp_of(op)
    path = graph.private_path(clamp[0], VIEWS) if clamp else []
    if not clamp or not path or ACTIVATION not in path[-1].options:
        return None
    *views, host = path
    if not (name := _name(CLAMPS[host.activation], clamp[1])):
        return None
    if name in FUSIBLE:
        return graph.replay(views, graph.remake(host, host.inputs, **{ACTIVATION: name}))
    if host.activation == "RELU" and op.kind == "MINIMUM":
        return None
    # XNNPACK lacks RELU_0_TO_1, and half of it can be fused.
    rectified = graph.remake(host, host.inputs, **{ACTIVATION: "RELU"})
    return graph.op("MINIMUM", graph.replay(views, rectified), 1.0)


RULES = (simplify_clamp, clamp_instead_of_subtracting, drop_infinite_seed)
