"""Scales and shifts that go into the weights and bias of a neighbouring layer."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.fuse.queries import float_source, is_rounded, multiplies_exactly
from lowering.fuse.rules import affine
from lowering.fuse.rules.affine import LARGEST_SHIFT, Affine, affine_of, is_mild, is_moderate
from lowering.fuse.rules.clamps import clamp_of
from lowering.fuse.weights import Layer, layer_of, linear_layer, scaled_in_range
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import VIEWS
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.shapes import without_leading_units

# Adding a number of this size rounds to a whole number, or nearly, and kernels use it for that.
ROUNDING_SHIFTS = 2.0**19, 2.0**26
# How many deviations from zero the mean of a batch norm before a layer may be.
MOST_DEVIATIONS = 16.0
# One scale for all channels is less sure to be a deviation: it may only change the unit.
MOST_SHARED_DEVIATIONS = 2.0


def _per_channel(constant: np.ndarray, shape: Shape, channels: int) -> np.ndarray | None:
    """A constant that broadcasts to `shape`, as one value for each of every `channels` elements."""
    varying = without_leading_units(constant.shape)
    period = shape[len(shape) - len(varying) :]
    if channels % math.prod(period):
        return None
    values = np.empty((channels // math.prod(period), *period), constant.dtype)
    values[:] = constant.reshape(varying)
    return values.ravel()


def bias_can_absorb(layer: Layer, scale: np.ndarray, shift: np.ndarray) -> bool:
    """A layer starts its sum from its bias, so a large one must stay where the kernel has it."""
    bias, weights, size = np.asarray(layer.bias), layer.weights.data, np.abs(shift)
    if np.any((size >= ROUNDING_SHIFTS[0]) & (size <= ROUNDING_SHIFTS[1])):
        return False
    if not np.all(np.isfinite(bias)):
        return False
    if np.all(np.abs(bias * scale) <= LARGEST_SHIFT):
        return True
    is_inexact = weights is not None and not multiplies_exactly(weights)
    return is_inexact and bool(np.all(np.abs(bias) <= LARGEST_SHIFT))


def _folded(graph: Editor, path: Sequence[Op], step: Affine) -> Tensor | None:
    """The ops of `path` again, with `step` in the layer that it ends with."""
    if not (layer := linear_layer(path[-1]) if path else None):
        return None
    scale, shift = (
        _per_channel(part, step.x.shape, layer.channels) for part in (step.scale, step.shift)
    )
    if scale is None or shift is None or layer.bias is None or not is_moderate(scale):
        return None
    if not bias_can_absorb(layer, scale, shift):
        return None
    weights = layer.scaled_weights(graph, scale) if step.scales else layer.weights
    result = weights and layer.with_parameters(graph, weights, layer.bias * scale + shift)
    return result and graph.replay(path[:-1], result)


@rule(*affine.KINDS)
def fold_into_layer(graph: Editor, op: Op) -> Tensor | None:
    """(w * x + b) * s + t == (w * s) * x + (b * s + t), with one s and t for each channel."""
    step = affine_of(op)
    if not step or (step.scales and graph.feeds_a_jump(op.output)):
        return None
    return _folded(graph, graph.private_path(step.x, ("RESHAPE",)), step)


@rule("ADD")
def fold_past_a_sum(graph: Editor, op: Op) -> Tensor | None:
    """(y + w * x) + t == y + (w * x + t), as a residual that is added before the bias."""
    step = affine_of(op)
    total = float_source(graph, step.x, "ADD", private=True) if step else None
    if not step or not total or total.output is not step.x or graph.feeds_a_jump(op.output):
        return None
    if not np.all(np.abs(step.shift) <= LARGEST_SHIFT) or len(set(total.operands)) == 1:
        return None
    for product, other in (total.operands, total.operands[::-1]):
        path = graph.private_path(product, ("RESHAPE",)) if product.shape == step.x.shape else []
        if folded := _folded(graph, path, step):
            return graph.remake(total, [other, folded])
    return None


@rule("MUL", "DIV", "NEG")
def scale_an_earlier_layer(graph: Editor, op: Op) -> Tensor | None:
    """(q @ k) * s == (q * s) @ k, so a number goes into the weights that made q."""
    step = affine_of(op)
    if not step or step.scale.size != 1 or not is_mild(step.scale) or graph.feeds_a_jump(op.output):
        return None
    path = graph.private_path(step.x, (*VIEWS, "BATCH_MATMUL"))
    is_square = any(len(set(link.operands)) < len(link.operands) for link in path[:-1])
    return None if is_square else _folded(graph, path, step)


@rule("MUL", "DIV")
def scale_the_smaller_side(graph: Editor, op: Op) -> Tensor | None:
    """(q @ k) * s == (q * s) @ k, and a long sequence has far more scores than queries."""
    step = affine_of(op)
    product = graph.made_by(step.x, "BATCH_MATMUL") if step and graph.is_private(step.x) else None
    if not step or not product or step.scale.size != 1 or not is_mild(step.scale):
        return None
    operands = list(product.operands)
    side = operands.index(min(operands, key=lambda x: 0 if x.data is not None else x.size))
    is_cheaper = operands[side].data is not None or 2 * operands[side].size <= op.output.size
    if not is_cheaper or operands[side].dtype != "float32" or graph.feeds_a_jump(op.output):
        return None
    if operands[side].data is None and any(map(clamp_of, graph.readers(op.output))):
        return None  # the activation fuses into this op, and not into the product
    operands[side] = graph.op("MUL", operands[side], step.scale.item())
    return graph.remake(product, operands)


@rule("FULLY_CONNECTED", "CONV_2D")
def fold_from_before(graph: Editor, op: Op) -> Tensor | None:
    """w @ (x * s + t) == (w * s) @ x + w @ t, worth doing when every reader can do the same."""
    x = op.operands[0]
    above = graph.producer(x)
    step = affine_of(above) if above else None
    if not step or not x.rank or graph.is_output(x) or not is_moderate(step.scale):
        return None
    if not shift_can_enter(graph, step):
        return None
    if (whole := as_batch_norm(graph, step)) and all(
        _can_absorb(graph, reader, x, whole) for reader in graph.readers(x)
    ):
        step = whole
    scale, shift = (_per_channel(part, x.shape, x.shape[-1]) for part in (step.scale, step.shift))
    if scale is None or shift is None:
        return None
    if not all(_can_absorb(graph, reader, x, step) for reader in graph.readers(x)):
        return None
    assert above
    graph.credit(above)
    results = {}
    for layer in map(Layer, graph.readers(x)):
        weights, bias = layer.weights.data, layer.bias
        assert weights is not None and bias is not None
        scaled = scaled_in_range(weights, scale) if step.scales else weights
        if scaled is None:
            return None
        if step.shifts:
            moved = weights @ shift.astype(np.float32)
            bias = bias + moved.reshape(layer.channels, -1).sum(axis=1)
        scaled_weights = graph.constant(scaled, name=layer.weights.name)
        results[layer.op] = graph.remake(layer.op, [step.x, scaled_weights, bias])
    # All at once, or the first would find that the others cannot take the step before this one.
    for reader, result in results.items():
        if reader is not op:
            graph.substitute(reader.output, result)
    return results[op]


def shift_can_enter(graph: Editor, step: Affine) -> bool:
    """Whether w @ (x + t) may be w @ x + w @ t. Not if x + t is exact, and may be far below t."""
    if not np.all(np.abs(step.shift) <= LARGEST_SHIFT):
        return False
    cast = graph.made_by(graph.before_reshapes(step.x), "CAST")
    is_whole = cast is not None and not cast.operands[0].dtype.startswith("float")
    return not step.shifts or graph.promises.quantized or is_whole or is_rounded(graph, step.x)


def as_batch_norm(graph: Editor, step: Affine) -> Affine | None:
    """(x - mean) * scale as one step, if the scale shows that the mean is near zero."""
    above = graph.producer(step.x) if graph.is_private(step.x) else None
    first = affine_of(above) if above else None
    if not first or first.scales or step.shifts or first.shift.shape != step.scale.shape:
        return None
    shift = first.shift * step.scale
    most = MOST_DEVIATIONS if np.ptp(step.scale) else MOST_SHARED_DEVIATIONS
    if not np.all(np.abs(shift) <= most):
        return None
    return Affine(first.x, step.scale, shift)


def _can_absorb(graph: Editor, op: Op, x: Tensor, step: Affine) -> bool:
    """Padding is zero, not the shift, so a shift cannot go into a padded convolution."""
    layer = layer_of(op)
    if not layer or op.kind not in ("FULLY_CONNECTED", "CONV_2D") or layer.bias is None:
        return False
    weights = layer.weights
    is_plain = weights.data is not None and weights.dtype == "float32"
    if not is_plain or weights.shape[-1:] != x.shape[-1:] or not layer.may_copy_weights(graph):
        return False
    is_padded = op.options.get("padding") == "SAME"
    return not (is_padded and step.shifts) and not graph.feeds_a_jump(op.output)


@rule("ADD")
def fuse_run_time_bias(graph: Editor, op: Op) -> Tensor | None:
    """Only beside run-time weights: with constant ones it would take the op away from XNNPACK."""
    for x, bias in (op.operands, op.operands[::-1]):
        layer = linear_layer(graph.producer(x)) if graph.is_private(x) else None
        if not layer or layer.bias is None or layer.bias.any() or graph.is_static(layer.weights):
            continue
        is_vector = bias.shape[-1:] == (bias.size,) == (layer.channels,)
        if is_vector and bias is not x and x.shape == op.output.shape:
            summed = layer.with_parameters(graph, layer.weights, graph.reshape(bias, [bias.size]))
            return summed if op.activation == "NONE" else graph.op(op.activation, summed)
    return None


RULES = (
    fold_into_layer,
    fold_past_a_sum,
    scale_an_earlier_layer,
    scale_the_smaller_side,
    fold_from_before,
    fuse_run_time_bias,
)
