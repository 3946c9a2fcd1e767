"""Work that a stencil repeats for each of a pixel's neighbours."""

from __future__ import annotations

from collections.abc import Iterator

from lowering.fuse.queries import PREFERRED_RANK
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ELEMENTWISE
from lowering.graph.rewriting.editor import Editor, rule

# These only pick elements. A PAD adds some, which the op would have to change too.
PICKS = ("SLICE", "STRIDED_SLICE", "MIRROR_PAD", "RESHAPE")


# FLOOR_DIV stops the interpreter at a divisor of zero, even in an element that is not picked.
@rule(*sorted(ELEMENTWISE - {"FLOOR_DIV"}))
def compute_before_shifting(graph: Editor, op: Op) -> Tensor | None:
    """f(x[a]), f(x[b]) == f(x)[a], f(x)[b], which is less work if each takes most of x."""
    varying = {tensor for tensor in op.operands if tensor.data is None or tensor.size > 1}
    if len(varying) != 1 or op.output.dtype != "float32":
        return None
    (x,) = varying
    path = [link for link in graph.private_path(x, PICKS) if link.kind in PICKS]
    if not path or x.shape != op.output.shape or x.quantization:
        return None
    source = path[-1].operands[0]
    if 2 * x.size <= source.size or source.rank > max(PREFERRED_RANK, x.rank):
        return None
    if any(number.rank > source.rank for number in op.operands if number is not x):
        return None
    twins = {
        reader: picks
        for reader, picked, picks in _uses(graph, source)
        if (reader.kind, reader.options) == (op.kind, op.options)
        and reader.inputs == op.inputs_through({x: picked})
        and (reader.output.shape, reader.output.dtype) == (picked.shape, "float32")
        and 2 * picked.size > source.size
    }
    if len(twins) < 2:
        return None
    whole = graph.remake(op, op.inputs_through({x: source}))
    results = {twin: _pick(graph, whole, picks) for twin, picks in twins.items()}
    for twin, result in results.items():
        if twin is not op and result is not twin.output:
            graph.substitute(twin.output, result)
    return results[op]


def _uses(graph: Editor, source: Tensor) -> Iterator[tuple[Op, Tensor, list[Op]]]:
    """Each op that reads `source` through private picks, what it reads, and those picks."""
    for op in graph.readers(source):
        picked, picks = source, []
        while op.kind in PICKS and graph.is_private(op.output):
            picked = op.output
            picks.append(op)
            (op,) = graph.readers(picked)
        yield op, picked, picks


def _pick(graph: Editor, x: Tensor, picks: list[Op]) -> Tensor:
    """Unlike `replay`, this lets the type differ from that of the old picks."""
    for op in picks:
        x = graph.op(op.kind, x, *op.inputs[1:], **op.options)
    return x


RULES = (compute_before_shifting,)
