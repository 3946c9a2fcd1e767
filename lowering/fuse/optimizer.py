"""The order in which rules and passes run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from lowering.fuse.boundary import absorb_reshapes
from lowering.fuse.layout.images import border_after_transposing
from lowering.fuse.layout.propagation import propagate_layouts
from lowering.fuse.rules import (
    affine,
    clamps,
    conversions,
    empty_rows,
    factors,
    folding,
    gates,
    gelu,
    masks,
    padding,
    pointwise,
    products,
    reductions,
    roots,
    shapes,
    slices,
    softmax,
    stencils,
)
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import prune
from lowering.graph.edit import separate_outputs
from lowering.graph.ir import Graph, Op
from lowering.graph.rewriting.editor import Editor
from lowering.graph.rewriting.promises import NO_PROMISES, Promises

SIMPLIFY = (
    *shapes.RULES,
    *slices.RULES,
    *conversions.RULES,
    *affine.RULES,
    *clamps.RULES,
    *reductions.RULES,
    *products.RULES,
    *empty_rows.RULES,
    *softmax.RULES,
    *masks.RULES,
)
# Weights are scaled only once the chain after them is merged, so that they are copied once.
FOLD = (
    *SIMPLIFY,
    *folding.RULES,
    *roots.RULES,
    *factors.RULES,
    *stencils.RULES,
    masks.add_the_mask,
)
# These hide an op inside another, where the rules above would not see it.
FUSE = (
    *shapes.RULES,
    *gates.RULES,
    clamps.fuse_activation,
    *padding.RULES,
    *pointwise.RULES,
    slices.join_into_split,
    shapes.reshape_the_operands,
    shapes.reshape_before_transposing,
)


def optimize(
    graph: Graph, *, fixed_shapes: Collection[str] = (), promises: Promises = NO_PROMISES
) -> Graph:
    """An equal graph. Inputs and outputs keep keys and bytes, and in `fixed_shapes` shapes too."""
    return separate_outputs(_optimize(graph, fixed_shapes, promises))


def _optimize(
    graph: Graph, fixed_shapes: Collection[str], promises: Promises, is_loop: bool = False
) -> Graph:
    graph = prune(graph)
    graph = replace(graph, ops=tuple(_optimize_subgraphs(op, promises) for op in graph.ops))
    editor = Editor(graph, promises, is_loop=is_loop)
    graph = propagate_layouts(editor.rewrite([*SIMPLIFY, border_after_transposing]).graph())
    # A mask goes in before the scale of the scores moves away, so that the two can merge.
    editor = Editor(graph, promises, is_loop=is_loop)
    editor.rewrite([*gelu.RULES, *SIMPLIFY, masks.add_the_mask])
    graph = editor.rewrite(FOLD).rewrite(FUSE).graph()
    return prevent_overwrites(absorb_reshapes(graph, fixed_shapes))


def _optimize_subgraphs(op: Op, promises: Promises) -> Op:
    # A loop's state is no input of the model, and may be a seed of minus infinity.
    promises = replace(promises, finite=False)
    optimized = {
        key: separate_outputs(
            _optimize(graph, {*graph.inputs, *graph.outputs}, promises, is_loop=True), is_loop=True
        )
        for key, graph in op.subgraphs.items()
    }
    return replace(op, options={**op.options, **optimized}) if optimized else op
