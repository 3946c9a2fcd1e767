"""Groups of ops that have a name, but no TFLite op: attention, the norms, a bias and SiLU.

They are read off the canonical graph, in which softmaxes and activations are single ops already.
A match only names its ops, and changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from grammar.frozen import frozen
from lowering.fuse.naming.flow import MATMULS, SCALES, SHIFTS, Flow, is_per_element
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import CONVOLUTIONS, ELEMENTWISE, PRODUCTS
from lowering.graph.shapes import with_rank, without_units

BATCH_NORM, BIAS = "BatchNormalization", "Bias"
ROOTS = ("RSQRT", "SQRT", "POW")
AVERAGES = ("MEAN", "SUM")
MASKS = ("SELECT_V2", *SHIFTS)
INDEX_OPERANDS = {"GATHER": 1, "GATHER_ND": 1, "SCATTER_ND": 0, "DYNAMIC_UPDATE_SLICE": 2}


@frozen
class Idiom:
    """`ops` as one, named where `anchor` stands. The empty name hides them."""

    name: str
    anchor: Op
    ops: tuple[Op, ...]


def idioms(flow: Flow) -> list[Idiom]:
    """Idioms that share no op. The larger kinds are looked for first."""
    found: list[Idiom] = []
    taken: set[Op] = set()
    for match in MATCHERS:
        for op in flow.graph.ops:
            if op not in taken and (idiom := match(flow, op)):
                found.append(idiom)
                taken.update(idiom.ops)
    return found


def _attention(flow: Flow, softmax: Op) -> Idiom | None:
    """A product, scales and masks, a softmax, and another product."""
    mix = flow.only_consumer(softmax.output) if softmax.kind == "SOFTMAX" else None
    if not mix or mix.kind not in MATMULS:
        return None
    between = flow.above(softmax.operands, is_per_element)
    sources = (flow.producer(tensor) for op in (softmax, *between) for tensor in op.operands)
    scores = next((op for op in sources if op and op.kind in MATMULS), None)
    if not scores:
        return None
    scalings = [op for op in map(flow.producer, scores.operands) if op and flow.parameter(op)]
    ops = (scores, *between, softmax, mix, *(op for op in scalings if op.steps == scores.steps))
    heads = max(math.prod(op.output.shape[:-2]) for op in (scores, softmax, mix))
    masks = [op for op in between if op.kind in MASKS and op.output.size == softmax.output.size]
    mask = "no mask" if not masks else "causal mask" if any(map(_is_causal, masks)) else "masked"
    return Idiom(f"Attention ({heads} head{'s' * (heads != 1)}, {mask})", mix, ops)


def _is_causal(op: Op) -> bool:
    for tensor in op.operands:
        if tensor.data is not None and len(without_units(tensor.shape)) == 2:
            cells = tensor.data.squeeze()
            kept = cells == cells[-1, 0]
            if np.array_equal(kept, np.tril(np.ones_like(kept), kept[0].sum() - 1)):
                return True
    return False


def _normalization(flow: Flow, root: Op) -> Idiom | None:
    """x over the root of a mean of squares, or x less its mean over the root of its variance."""
    if root.kind not in ROOTS:
        return None
    size = root.output.size
    spread = flow.above(root.operands, lambda op: op.output.size <= size and op.kind in ELEMENTWISE)
    producers = (flow.producer(tensor) for op in (root, *spread) for tensor in op.operands)
    averages = [op for op in dict.fromkeys(producers) if op and op.kind in AVERAGES]
    averaged = (flow.producer(average.operands[0]) for average in averages)
    squares = [op for op in averaged if op and _squares(flow, op)]
    if not squares:
        return None
    x = flow.origin(squares[0].operands[0])
    below = list(_applications(flow, root, x.size))
    if not any(op.output.size == x.size for op in below):
        return None
    # A variance is of centred values, or is the mean of squares less the square of the mean.
    is_variance = len(averages) > len(squares) or _takes_mean_away(flow, squares[0])
    if (centring := flow.producer(x)) and _takes_mean_away(flow, centring):
        is_variance = True
        x = flow.origin(max(centring.operands, key=lambda tensor: flow.origin(tensor).size))
    last = below[-1]

    def is_inside(op: Op) -> bool:
        return op.output is not x and (is_per_element(op) or op.kind in AVERAGES)

    numerator = flow.above(last.operands, lambda op: op is not root and is_inside(op))
    # The mean may also go after the division, as in x / deviation - mean / deviation.
    after = [last, *flow.consumers(last.output)] if is_variance else []
    if is_variance != any(_takes_mean_away(flow, op) for op in (*numerator, *after)):
        return None
    ops = (*flow.above(last.operands, is_inside), last)
    if is_variance:
        return Idiom(_centred_name(flow, x.size // size, ops, x.size), last, ops)
    is_mean = averages[0].kind == "MEAN" or any(op.kind in SCALES for op in spread)
    return Idiom("RMSNormalization" if is_mean else "L2Normalization", last, ops)


def _squares(flow: Flow, op: Op) -> bool:
    is_self_product = op.kind == "MUL" and len({flow.origin(t) for t in op.operands}) == 1
    return op.kind in ("SQUARE", "SQUARED_DIFFERENCE") or is_self_product


def _takes_mean_away(flow: Flow, op: Op) -> bool:
    if op.kind not in (*SHIFTS, "SQUARED_DIFFERENCE"):
        return False
    smaller = [tensor for tensor in op.operands if flow.origin(tensor).size < op.output.size]
    found = flow.above(smaller, lambda above: above.output.size < op.output.size)
    return any(above.kind in AVERAGES for above in found)


def _applications(flow: Flow, root: Op, size: int) -> Iterator[Op]:
    """The arithmetic that follows `root`: until it meets the data, then while it has parameters."""
    op = root
    while (user := next(iter(flow.consumers(op.output)), None)) and user.kind in (*SCALES, *SHIFTS):
        if op.output.size >= size and not flow.parameter(user):
            return
        yield (op := user)


def _centred_name(flow: Flow, averaged: int, ops: tuple[Op, ...], size: int) -> str:
    """By how many neighbouring elements share a scale or a shift: one, some or all averaged."""
    for op in reversed(ops):
        found = flow.parameter(op)
        if found and found[1].size > 1 and op.output.size == size:
            shape = with_rank(
                next(t.shape for t in op.operands if t is not found[0]), op.output.rank
            )
            last = max(axis for axis, extent in enumerate(shape) if extent > 1)
            sharing = math.prod(op.output.shape[last + 1 :])
            if sharing >= averaged:
                return f"{BATCH_NORM} (statistics from the input)"
            if sharing > 1:
                return "GroupNormalization"
    return "LayerNormalization"


def _affine(flow: Flow, first: Op) -> Idiom | None:
    """A scale and a shift for each channel are a batch norm, and a shift of a product a bias."""
    if not (start := flow.parameter(first)):
        return None
    links, parameters = [first], [start[1]]
    while (user := flow.only_consumer(links[-1].output)) and (found := flow.parameter(user)):
        if user.steps != first.steps:
            break
        links.append(user)
        parameters.append(found[1])
    vectors = {link.kind for link, given in zip(links, parameters, strict=True) if given.size > 1}
    preparations = flow.above(parameters, is_per_element)
    source = flow.producer(start[0])
    if source and source.kind == "SLICE":  # a step may read less than the one before it wrote
        source = flow.producer(source.operands[0])
    if any(op.kind in ROOTS for op in preparations):
        is_batch_norm = _scales_and_shifts({link.kind for link in links})
    else:
        is_folded = all(parameter.data is not None for parameter in parameters)
        is_batch_norm = _scales_and_shifts(vectors) and _have_one_axis(links, parameters)
        is_batch_norm &= is_folded or (source is not None and source.kind in CONVOLUTIONS)
    if is_batch_norm:
        return Idiom(BATCH_NORM, links[-1], (*links, *preparations))
    is_bias = first.kind in SHIFTS and (start[1].size > 1 or first.output.shape[-1:] == (1,))
    return Idiom(BIAS, first, (first,)) if is_bias and source and source.kind in PRODUCTS else None


def _scales_and_shifts(kinds: set[str]) -> bool:
    return not kinds.isdisjoint(SCALES) and not kinds.isdisjoint(SHIFTS)


def _have_one_axis(links: list[Op], parameters: list[Tensor]) -> bool:
    """Whether the parameters all go with the same channels."""
    sizes = {parameter.size for parameter in parameters} - {1}
    smallest = (min(link.operands, key=lambda tensor: tensor.size) for link in links)
    shapes = {with_rank(tensor.shape, 8) for tensor in smallest if tensor.size > 1}
    return len(sizes) == 1 and (len(shapes) == 1 or len({link.output.shape for link in links}) > 1)


def _silu(flow: Flow, op: Op) -> Idiom | None:
    for x, gate in (op.operands, op.operands[::-1]) if op.kind == "MUL" else ():
        logistic = flow.producer(gate)
        gated = logistic.operands[0] if logistic and logistic.kind == "LOGISTIC" else None
        if logistic and gated and flow.origin(gated) is flow.origin(x):
            return Idiom("Silu", op, (logistic, op))
    return None


def _index_arithmetic(flow: Flow, op: Op) -> Idiom | None:
    """What only works out positions is part of the op that uses them."""
    if op.kind not in INDEX_OPERANDS:
        return None
    ops = flow.above([op.operands[INDEX_OPERANDS[op.kind]]], is_per_element)
    integral = [above for above in ops if not above.output.dtype.startswith("float")]
    return Idiom("", integral[0], tuple(integral)) if integral else None


MATCHERS: tuple[Callable[[Flow, Op], Idiom | None], ...] = (
    _attention,
    _normalization,
    _affine,
    _silu,
    _index_arithmetic,
)
