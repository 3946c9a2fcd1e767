"""Products: the best op for each, and the scales and biases that fold into them."""

from __future__ import annotations

import numpy as np

from lowering.fuse.editor import Editor, rule
from lowering.fuse.facts import (
    PREFERRED_RANK,
    VIEWS,
    activation,
    feeds_a_jump,
    integers,
    is_static,
    last_two_swapped,
    with_rank,
)
from lowering.fuse.layout.strides import merged_runs
from lowering.fuse.rules import affine
from lowering.fuse.rules.affine import Affine, affine_of, can_regroup, is_moderate
from lowering.fuse.weights import Layer, as_weights, is_static_matrix, linear_layer
from lowering.graph.ir import Op, Shape, Tensor


def _fully_connected(graph: Editor, x: Tensor, weights: Tensor, shape: Shape) -> Tensor:
    units, inner = weights.shape
    rows = x if x.shape[-1] == inner else graph.reshape(x, (x.size // inner, inner))
    product = graph.op("FULLY_CONNECTED", rows, weights, np.zeros(units, np.float32))
    return graph.reshape(product, shape)


@rule("BATCH_MATMUL")
def use_fully_connected(graph: Editor, op: Op) -> Tensor | None:
    """A product with one constant matrix is FULLY_CONNECTED, if that needs no transpose."""
    left, right = op.operands
    adj_x, adj_y, shape = op.options["adj_x"], op.options["adj_y"], op.output.shape
    if is_static_matrix(graph, right) and (not adj_x or 1 in left.shape[-2:]):
        return _fully_connected(graph, left, as_weights(graph, right, transposed=not adj_y), shape)
    if is_static_matrix(graph, left) and shape[-1] == 1 and right.dtype == "float32":
        return _fully_connected(graph, right, as_weights(graph, left, transposed=adj_x), shape)
    return None


@rule("FULLY_CONNECTED")
def complete_fully_connected(graph: Editor, op: Op) -> Tensor | None:
    """It flattens its own input, and with a bias it needs only the oldest version."""
    x, weights = op.operands[:2]
    if len(op.operands) == 2 and x.dtype == "float32":
        return graph.remake(op, [x, weights, np.zeros(weights.shape[0], np.float32)])
    source = graph.before_reshapes(x)
    has_rows = 2 <= source.rank <= PREFERRED_RANK and source.shape[-1] == weights.shape[1]
    if source is x or not has_rows or op.options["keep_num_dims"]:
        return None
    return graph.remake(op, [source, *op.inputs[1:]])


@rule("TRANSPOSE")
def swap_the_factors(graph: Editor, op: Op) -> Tensor | None:
    """(a @ b).T == b.T @ a.T"""
    x = op.operands[0]
    product = graph.made_by(x, "BATCH_MATMUL")
    if not product or not graph.is_private(x) or integers(op, 1) != last_two_swapped(x):
        return None
    if any(tensor.dtype != "float32" for tensor in product.operands):
        return None
    flags = {"adj_x": not product.options["adj_y"], "adj_y": not product.options["adj_x"]}
    return graph.remake(product, product.inputs[::-1], **flags)


@rule("BATCH_MATMUL")
def merge_batch_axes(graph: Editor, op: Op) -> Tensor | None:
    """Neighbouring batch axes that broadcast alike are one axis."""
    shape = op.output.shape
    if len(shape) <= PREFERRED_RANK:
        return None
    left, right = (with_rank(tensor.shape, len(shape))[:-2] for tensor in op.operands)
    runs = merged_runs(
        (extent, (a > 1, b > 1)) for extent, a, b in zip(shape[:-2], left, right, strict=True)
    )
    if len(runs) + 2 == len(shape):
        return None
    operands = [
        graph.reshape(x, (*(extent if has[side] else 1 for extent, has in runs), *x.shape[-2:]))
        for side, x in enumerate(op.operands)
    ]
    return graph.reshape(graph.remake(op, operands), shape)


def _per_channel(constant: np.ndarray, channels: int) -> np.ndarray | None:
    along_last = constant.size == 1 or constant.shape[-1] == constant.size == channels
    return constant.reshape(-1) if along_last else None


def _folded(graph: Editor, layer: Layer, step: Affine) -> Tensor | None:
    scale, shift = (_per_channel(part, layer.channels) for part in (step.scale, step.shift))
    if scale is None or shift is None or layer.bias is None or not is_moderate(scale):
        return None
    if not can_regroup(layer.bias, Affine(step.x, scale, shift)):
        return None
    weights = layer.scaled_weights(graph, scale) if step.scales else layer.weights
    return weights and layer.with_parameters(graph, weights, layer.bias * scale + shift)


@rule(*affine.KINDS)
def fold_into_layer(graph: Editor, op: Op) -> Tensor | None:
    """(w * x + b) * s + t == (w * s) * x + (b * s + t), with one s and t for each channel."""
    step = affine_of(op)
    if not step or not graph.is_private(step.x):
        return None
    layer = linear_layer(graph.producer(step.x))
    if not layer or (step.scales and feeds_a_jump(graph, op.output)):
        return None
    return _folded(graph, layer, step)


@rule("MUL", "DIV", "NEG")
def scale_an_earlier_layer(graph: Editor, op: Op) -> Tensor | None:
    """(q @ k) * s == (q * s) @ k, so a number goes into the weights that made q."""
    step = affine_of(op)
    if not step or step.scale.size != 1 or feeds_a_jump(graph, op.output):
        return None
    path = graph.private_path(step.x, (*VIEWS, "BATCH_MATMUL"))
    if not path or any(len(set(link.operands)) < len(link.operands) for link in path[:-1]):
        return None
    layer = linear_layer(path[-1])
    scaled = _folded(graph, layer, step) if layer else None
    return scaled and graph.replay(path[:-1], scaled)


@rule("ADD")
def fuse_run_time_bias(graph: Editor, op: Op) -> Tensor | None:
    """Only beside run-time weights: with constant ones it would take the op away from XNNPACK."""
    for x, bias in (op.operands, op.operands[::-1]):
        layer = linear_layer(graph.producer(x)) if graph.is_private(x) else None
        if not layer or layer.bias is None or layer.bias.any() or is_static(graph, layer.weights):
            continue
        is_vector = bias.shape[-1:] == (bias.size,) == (layer.channels,)
        if is_vector and bias is not x and x.shape == op.output.shape:
            summed = layer.with_parameters(graph, layer.weights, graph.reshape(bias, [bias.size]))
            return summed if activation(op) == "NONE" else graph.op(activation(op), summed)
    return None


CANONICAL = (use_fully_connected, complete_fully_connected, swap_the_factors, merge_batch_axes)
FOLDING = (fold_into_layer, scale_an_earlier_layer, fuse_run_time_bias)
