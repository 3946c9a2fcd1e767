"""The order in which rules and passes run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from lowering.fuse.boundary import absorb_reshapes
from lowering.fuse.idioms import activations, softmax, softmax_ops
from lowering.fuse.layout.images import border_after_transposing, resize_both_sides_at_once
from lowering.fuse.layout.propagation import propagate_layouts
from lowering.fuse.rules import (
    affine,
    clamps,
    conversions,
    factors,
    folding,
    gates,
    masks,
    padding,
    patches,
    pointwise,
    products,
    reductions,
    roots,
    rotations,
    shapes,
    slices,
    stencils,
)
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import prune
from lowering.graph.edit import separate_outputs
from lowering.graph.ir import Graph, Op
from lowering.graph.rewriting.editor import Editor
from lowering.graph.rewriting.jumps import is_jump
from lowering.graph.rewriting.promises import NO_PROMISES, Promises

# These bring a graph to its canonical form, in which idioms are looked for.
CANONICAL = (
    *shapes.RULES,
    *slices.RULES,
    *conversions.RULES,
    *affine.RULES,
    *clamps.RULES,
    *reductions.RULES,
    *products.RULES,
    *softmax.RULES,
    *softmax_ops.RULES,
    *masks.RULES,
)
BEFORE_LAYOUT = (
    *CANONICAL,
    border_after_transposing,
    resize_both_sides_at_once,
    slices.concatenate_whole_rows,
)
# A mask goes in before the scale of the scores moves away, so that the two can merge.
SIMPLIFY = (*CANONICAL, affine.merge_affine_chain, masks.add_the_mask)
# Weights are scaled only once the chain after them is merged, so that they are copied once.
FOLD = (
    *SIMPLIFY,
    padding.crop_after_computing,
    *folding.RULES,
    *roots.RULES,
    *factors.RULES,
    *stencils.RULES,
    *rotations.RULES,
)
# These hide an op inside another, where the rules above would not see it.
FUSE = (
    *shapes.RULES,
    *gates.RULES,
    clamps.simplify_clamp,
    clamps.fuse_activation,
    *padding.RULES,
    *pointwise.RULES,
    slices.join_into_split,
    shapes.reshape_the_operands,
    shapes.reshape_before_transposing,
)


class Optimized(NamedTuple):
    """`canonical` has its idioms as single ops, but nothing is folded or fused yet."""

    canonical: Graph
    graph: Graph


def optimize(
    graph: Graph, *, fixed_shapes: Collection[str] = (), promises: Promises = NO_PROMISES
) -> Graph:
    """An equal graph. Inputs and outputs keep keys and bytes, and in `fixed_shapes` shapes too."""
    return run_passes(graph, fixed_shapes, promises).graph


def run_passes(
    graph: Graph,
    fixed_shapes: Collection[str] = (),
    promises: Promises = NO_PROMISES,
    *,
    is_loop: bool = False,
) -> Optimized:
    graph = prune(graph)
    graph = replace(graph, ops=tuple(_optimize_subgraphs(op, promises) for op in graph.ops))
    editor = Editor(graph, promises, is_loop=is_loop)
    graph = propagate_layouts(editor.rewrite(BEFORE_LAYOUT).graph())
    editor = Editor(graph, promises, is_loop=is_loop)
    # Patches are found once images have their shapes. A new convolution may change the best layout.
    if _convolutions(convolved := editor.rewrite(patches.RULES).graph()) > _convolutions(graph):
        editor = Editor(propagate_layouts(convolved), promises, is_loop=is_loop)
    canonical = editor.rewrite([*CANONICAL, *activations.RULES]).graph()
    if sum(map(is_jump, canonical.ops)) < sum(map(is_jump, graph.ops)):
        editor = Editor(canonical, promises, is_loop=is_loop)  # which forgets the jumps that went
    graph = editor.rewrite(SIMPLIFY).rewrite(FOLD).rewrite(FUSE).graph()
    graph = prevent_overwrites(absorb_reshapes(graph, fixed_shapes))
    return Optimized(canonical, separate_outputs(graph, is_loop=is_loop))


def _convolutions(graph: Graph) -> int:
    return sum(op.kind == "CONV_2D" for op in graph.ops)


def _optimize_subgraphs(op: Op, promises: Promises) -> Op:
    if not op.subgraphs:
        return op
    # A loop's state is no input of the model, and may be a seed of minus infinity.
    promises = replace(promises, finite=False)
    optimized = {
        key: run_passes(graph, {*graph.inputs, *graph.outputs}, promises, is_loop=True).graph
        for key, graph in op.subgraphs.items()
    }
    return replace(op, options={**op.options, **optimized})
