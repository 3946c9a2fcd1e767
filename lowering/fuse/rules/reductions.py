"""Reductions that take in the op after them."""

from __future__ import annotations

from lowering.fuse.editor import Editor, rule
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import REDUCTIONS
from lowering.graph.shapes import without_units

# The interpreter may add terms one by one, so a longer sum is more exact in two stages.
LONGEST_SUM = 1 << 16


def _axes(op: Op) -> set[int]:
    return {axis % op.operands[0].rank for axis in op.integers(1)}


@rule(*REDUCTIONS)
def merge_reductions(graph: Editor, op: Op) -> Tensor | None:
    """A reduction of partial results is one reduction."""
    path = graph.private_path(op.operands[0], ("RESHAPE",))
    if not path or path[-1].kind != op.kind or op.output.quantization:
        return None
    first, partial = path[-1], op.operands[0]
    x, reduced = first.operands[0], _axes(first)
    if without_units(first.output.shape) != without_units(partial.shape):
        return None
    if op.kind in ("SUM", "MEAN") and (
        x.dtype != "float32" or x.size > LONGEST_SUM * op.output.size
    ):
        return None
    left = [axis for axis, extent in enumerate(x.shape) if extent != 1 and axis not in reduced]
    seen = [axis for axis, extent in enumerate(partial.shape) if extent != 1]
    reduced.update(axis for axis, own in zip(left, seen, strict=True) if own in _axes(op))
    return graph.reshape(graph.remake(first, [x, sorted(reduced)]), op.output.shape)


@rule("RESHAPE")
def choose_keep_dims(graph: Editor, op: Op) -> Tensor | None:
    """A reduction can keep or drop its axes by itself."""
    x, shape = op.operands[0], op.output.shape
    reduction = graph.made_by(x, *REDUCTIONS)
    if not reduction or not graph.is_private(x) or without_units(x.shape) != without_units(shape):
        return None
    other = graph.remake(reduction, reduction.inputs, keep_dims=not reduction.options["keep_dims"])
    return other if other.shape == shape else None


RULES = (merge_reductions, choose_keep_dims)
