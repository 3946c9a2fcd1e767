"""The order in which rules and passes run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from lowering.fuse.boundary import absorb_reshapes
from lowering.fuse.editor import Editor
from lowering.fuse.layout.images import border_after_transposing
from lowering.fuse.layout.propagation import propagate_layouts
from lowering.fuse.rules import (
    affine,
    clamps,
    conversions,
    factors,
    folding,
    gates,
    gelu,
    masks,
    padding,
    pointwise,
    products,
    reductions,
    shapes,
    slices,
    softmax,
    stencils,
)
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import prune
from lowering.graph.edit import separate_outputs
from lowering.graph.ir import Graph, Op

SIMPLIFY = (
    *shapes.RULES,
    *slices.RULES,
    *conversions.RULES,
    *affine.RULES,
    *clamps.RULES,
    *reductions.RULES,
    *products.RULES,
    *softmax.RULES,
)
# Weights are scaled only once the chain after them is merged, so that they are copied once.
FOLD = (*SIMPLIFY, *folding.RULES, *factors.RULES, *stencils.RULES, *masks.RULES)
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


def optimize(graph: Graph, *, fixed_shapes: Collection[str] = ()) -> Graph:
    """An equal graph. Inputs and outputs keep keys and bytes, and in `fixed_shapes` shapes too."""
    return separate_outputs(_optimize(graph, fixed_shapes))


def _optimize(graph: Graph, fixed_shapes: Collection[str]) -> Graph:
    graph = prune(graph)
    graph = replace(graph, ops=tuple(map(_optimize_subgraphs, graph.ops)))
    graph = Editor(graph).rewrite([*SIMPLIFY, border_after_transposing]).graph()
    graph = propagate_layouts(graph)
    graph = Editor(graph).rewrite([*gelu.RULES, *SIMPLIFY]).rewrite(FOLD).rewrite(FUSE).graph()
    return prevent_overwrites(absorb_reshapes(graph, fixed_shapes))


def _optimize_subgraphs(op: Op) -> Op:
    optimized = {
        key: separate_outputs(_optimize(graph, {*graph.inputs, *graph.outputs}), is_loop=True)
        for key, graph in op.subgraphs.items()
    }
    return replace(op, options={**op.options, **optimized}) if optimized else op
