"""Gives a graph a `length` input, below which its tensors are only partly filled.

In: the graph at the limit of the length, and the axes of its inputs that follow it. Out: a graph of
the same shapes, in which what lies past the length cannot reach a result.

    softmax(x)          ->  softmax(select(length >= [1, 2, 3], x, -inf))
    concat(cache, row)  ->  dynamic_update_slice(cache, row, length)

Each op is copied, and the `needs` of its operands give that of its result. Constants stay as they
are at the limit. That is right for a table of positions or a causal mask, and wrong for a folded
1 / length, so the result must be compared with runs at other lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import reduce

import numpy as np

from grammar.diagnostics import Unsupported
from grammar.frozen import frozen
from lowering.fuse.lengths import combining, moving, needs
from lowering.fuse.lengths.needs import Need, varies
from lowering.fuse.lengths.padded import Padded, Unbounded
from lowering.graph import kinds
from lowering.graph.ir import Graph, Op, Shape, Tensor
from lowering.launch.pipeline import Length

RULES: Mapping[str, Callable[[Op, Padded], combining.Results]] = {
    **dict.fromkeys(kinds.MOVES, moving.rearrangement),
    **dict.fromkeys([*kinds.ELEMENTWISE, "QUANTIZE", "DEQUANTIZE"], combining.elementwise),
    **dict.fromkeys([*kinds.REDUCTIONS, *kinds.ARG_REDUCTIONS], combining.reduction),
    **dict.fromkeys(kinds.SOFTMAXES, combining.softmax),
    **dict.fromkeys(kinds.IMAGE_OPS, combining.image),
    **dict.fromkeys(["PAD", "PADV2"], moving.pad),
    **dict.fromkeys(["GATHER", "EMBEDDING_LOOKUP"], moving.gather),
    "BITCAST": combining.bitcast,
    "CUMSUM": combining.cumsum,
    "BATCH_MATMUL": combining.batch_matmul,
    "FULLY_CONNECTED": combining.fully_connected,
    "SLICE": moving.slice_,
    "CONCATENATION": moving.concatenation,
}
NO_RULE = ("MIRROR_PAD", "DYNAMIC_UPDATE_SLICE", "WHILE")
ADVICE = "`nxpu capture --constant length` makes a routine of each size that was run twice"


@frozen
class PortNeeds:
    """The need of each port that follows the input called `length`.

    Some tensors gain a row only for so many of the length. Those numbers are the `blocks`.
    """

    length: str
    inputs: Mapping[str, Need]
    outputs: Mapping[str, Need]
    blocks: Collection[int]


@frozen
class Bounded:
    graph: Graph
    needs: PortNeeds


def bounded(graph: Graph, length: Length, assume_finite: bool = False) -> Bounded:
    """Outputs are zero past the length. A cache that grows goes in and out under one name."""
    padded = Padded(length.name, length.limit)
    inputs, given = {}, {}
    for name, tensor in graph.inputs.items():
        if (offset := length.offsets.get(name)) is not None:
            value = padded.builder.op("ADD", padded.length, [offset])
            value = padded.builder.op("MAXIMUM", value, [0]) if offset < 0 else value
            padded.values[tensor] = padded.builder.reshape(value, tensor.shape)
            continue
        inputs[name] = tensor
        if axes := length.axes.get(name):
            each = (needs.ending_at(length.limit, tensor.shape, axis) for axis in axes)
            given[name] = padded.needs[tensor] = reduce(np.maximum, each)
            padded.finite.update([tensor] * assume_finite)
        if axes and name in length.growing:
            grown = graph.outputs[length.growing[name]]
            inputs[name] = _with_room(padded, name, tensor, axes, grown)
            extents = zip(inputs[name].shape, tensor.shape, strict=True)
            added = sum(room - extent for room, extent in extents)
            given[name] = needs.ending_at(length.limit + added, inputs[name].shape, axes[0])
    for op in graph.ops:
        _follow(op, padded)

    outputs, results = {}, {}
    caches = {grown: name for name, grown in length.growing.items() if name in inputs}
    for name, tensor in graph.outputs.items():
        value, need = padded.value(tensor), padded.need(tensor)
        if name in caches:
            name = caches[name]
            value = padded.builder.reshape(value, inputs[name].shape)
            need = np.broadcast_to(need, tensor.shape).reshape(value.shape)
        elif varies(need):
            value = padded.filled(tensor, need, 0)
        outputs[name] = value
        if varies(need):
            results[name] = needs.compact(need)
    inputs[length.name] = padded.length
    blocks = {int(np.gcd.reduce(np.diff(np.unique(need)))) for need in padded.needs.values()}
    return Bounded(
        padded.builder.finish(inputs, outputs),
        PortNeeds(length.name, given, results, blocks - {0, 1}),
    )


def _with_room(
    padded: Padded, name: str, cache: Tensor, axes: tuple[int, ...], grown: Tensor
) -> Tensor:
    """The input that has the size of `grown`, and the cache in its first rows."""
    extent, rest = divmod(grown.size * cache.shape[axes[0]], cache.size)
    if len(axes) > 1 or rest or grown.size < cache.size or grown.dtype != cache.dtype:
        raise Unsupported(f"`{name}` does not grow by whole rows into its output")
    shape: Shape = (*cache.shape[: axes[0]], extent, *cache.shape[axes[0] + 1 :])
    roomy = padded.builder.input(shape, cache.dtype, name)
    padded.values[cache] = padded.builder.op("SLICE", roomy, [0] * cache.rank, cache.shape)
    padded.roomy[padded.values[cache]] = roomy
    return roomy


def _follow(op: Op, padded: Padded) -> None:
    padded.builder.spans, padded.builder.steps = op.spans, op.steps
    long = [tensor for tensor in op.operands if varies(padded.need(tensor))]
    if not long:
        padded.values.update(zip(op.outputs, padded.copy(op), strict=True))
        return
    try:
        if op.kind not in RULES or op.kind in NO_RULE:
            raise Unbounded
        for tensor, (value, need) in zip(op.outputs, RULES[op.kind](op, padded), strict=True):
            padded.values[tensor], need = value, needs.compact(need)
            if varies(need):
                padded.needs[tensor] = need
            elif 2 * need.max() > padded.limit + 1:
                raise Unbounded  # it is all from the last rows, which a shorter input has elsewhere
    except Unbounded:
        raise Unsupported(
            f"this becomes a {op.kind} that cannot follow `{padded.length.name}`",
            op.span,
            help=ADVICE,
        ) from None
    if op.kind in kinds.MOVES and padded.finite.issuperset(long):
        padded.finite.update(op.outputs)
