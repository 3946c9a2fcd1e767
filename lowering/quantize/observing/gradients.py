"""Backpropagation through one op: from the gradients of its results to those of its operands.

    y = MUL(a, b), with the gradient g of y   ->   {0: g * b, 1: g * a}

They only estimate how far an error spreads, so some are approximate: rounding passes a gradient
on unchanged, and a bilinear resize is taken for a nearest one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lowering.graph.ir import Op, Shape
from lowering.graph.kinds import MOVES, NAMED_CLAMPS, POOLS, SOFTMAXES, data_position
from lowering.graph.operation import CLAMPS
from lowering.graph.ops.windows import image_margins, taps, windows
from lowering.graph.table import operation_of, with_defaults
from lowering.quantize.grid import is_real

# Takes the op, an operand's position, the result's gradient, the result, and all the operands.
Rule = Callable[..., np.ndarray]


def _gelu_slope(x: np.ndarray) -> np.ndarray:
    gate = 0.5 + 0.5 * np.tanh(0.851 * x)
    return gate * (1 + 1.702 * x * (1 - gate))


_SELECTED = (None, lambda y, c, a, b: c, lambda y, c, a, b: ~c)
# The derivative by each operand, from the result and the operands.
SLOPES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    **dict.fromkeys(("CAST", "FLOOR", "CEIL", "ROUND"), (lambda y, x: 1,)),
    "ADD": (lambda y, a, b: 1, lambda y, a, b: 1),
    "SUB": (lambda y, a, b: 1, lambda y, a, b: -1),
    "MUL": (lambda y, a, b: b, lambda y, a, b: a),
    "DIV": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "POW": (lambda y, a, b: b * y / a, lambda y, a, b: y * np.log(a)),
    "SQUARED_DIFFERENCE": (lambda y, a, b: 2 * (a - b), lambda y, a, b: 2 * (b - a)),
    "PRELU": (lambda y, x, k: np.where(x < 0, k, 1), lambda y, x, k: np.minimum(x, 0)),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), (lambda y, a, b: y == a, lambda y, a, b: y != a)),
    "SELECT": _SELECTED,
    "SELECT_V2": _SELECTED,
    **dict.fromkeys(NAMED_CLAMPS, (lambda y, x: y == x,)),
    "NEG": (lambda y, x: -1,),
    "ABS": (lambda y, x: np.sign(x),),
    "SQUARE": (lambda y, x: 2 * x,),
    "SQRT": (lambda y, x: 0.5 / y,),
    "RSQRT": (lambda y, x: -0.5 * y / x,),
    "EXP": (lambda y, x: y,),
    "LOG": (lambda y, x: 1 / x,),
    "SIN": (lambda y, x: np.cos(x),),
    "COS": (lambda y, x: -np.sin(x),),
    "TANH": (lambda y, x: 1 - y * y,),
    "LOGISTIC": (lambda y, x: y * (1 - y),),
    "GELU": (lambda y, x: _gelu_slope(x),),
    "ELU": (lambda y, x: np.minimum(y + 1, 1),),
    "LEAKY_RELU": (lambda y, x: np.where(x < 0, y / x, 1),),
    "HARD_SWISH": (lambda y, x: np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),),
}


def _summed_to(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Undoes broadcasting."""
    padded = (1,) * (values.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent != values.shape[axis])
    return (values.sum(axes) if axes else values).reshape(shape)


def _elementwise(op: Op, at: int, g: np.ndarray, y: np.ndarray, *xs: np.ndarray) -> np.ndarray:
    derivative = SLOPES[op.kind][at]
    assert derivative is not None
    slope = derivative(y, *xs)
    return _summed_to(g if isinstance(slope, int) and slope == 1 else g * slope, xs[at].shape)


def _reduction(
    op: Op, _: int, g: np.ndarray, y: np.ndarray, x: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    kept = [1 if axis in np.ravel(axes) % x.ndim else extent for axis, extent in enumerate(x.shape)]
    if op.kind in ("SUM", "MEAN"):
        return np.broadcast_to(
            g.reshape(kept) * (y.size / x.size if op.kind == "MEAN" else 1), x.shape
        )
    return g.reshape(kept) * (x == y.reshape(kept))


def _softmax(op: Op, _: int, g: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    if op.kind == "LOG_SOFTMAX":
        return g - np.exp(y) * g.sum(-1, keepdims=True)
    return op.options["beta"] * y * (g - (g * y).sum(-1, keepdims=True))


def _batch_matmul(
    op: Op, at: int, g: np.ndarray, y: np.ndarray, *factors: np.ndarray
) -> np.ndarray:
    turned = op.options["adj_x"], op.options["adj_y"]
    other = factors[1 - at] if turned[1 - at] else factors[1 - at].swapaxes(-1, -2)
    found = other @ g if at else g @ other
    return _summed_to(found.swapaxes(-1, -2) if turned[at] else found, factors[at].shape)


def _fully_connected(
    op: Op, at: int, g: np.ndarray, y: np.ndarray, x: np.ndarray, weights: np.ndarray, *_: Any
) -> np.ndarray:
    rows = g.reshape(-1, len(weights))
    if at == 0:
        return (rows @ weights).reshape(x.shape)
    return rows.T @ x.reshape(len(rows), -1) if at == 1 else rows.sum(0)


def _over_windows(
    op: Op, _: int, g: np.ndarray, y: np.ndarray, x: np.ndarray, *rest: np.ndarray
) -> np.ndarray:
    """Convolutions and pools: each cell of the window hands a gradient to what it covers."""
    weights = rest[0] if rest else np.empty(0)
    shape = weights.shape if rest else None
    margins = image_margins(op, x.shape, shape)
    total, inputs = np.pad(np.zeros_like(x), margins), windows(op, x, shape)
    for row, column, cells in taps(op, total, shape, g.shape):
        if op.kind == "CONV_2D":
            groups = x.shape[3] // weights.shape[3]
            filters = weights[:, row, column].reshape(groups, -1, weights.shape[3])
            rows = g.reshape(-1, groups, filters.shape[1]).swapaxes(0, 1)
            cells += (rows @ filters).swapaxes(0, 1).reshape(cells.shape)
        elif op.kind == "DEPTHWISE_CONV_2D":
            cells += (g * weights[0, row, column]).reshape(*cells.shape, -1).sum(-1)
        elif op.kind == "MAX_POOL_2D":
            cells += g * (next(inputs)[2] == y)
        else:
            cells += g / (op.options["filter_height"] * op.options["filter_width"])
    top, left = margins[1][0], margins[2][0]
    return total[:, top : top + x.shape[1], left : left + x.shape[2]]


def _transpose_conv(op: Op, _: int, g: np.ndarray, y: np.ndarray, *xs: np.ndarray) -> np.ndarray:
    weights, x = xs[1:3]
    padded = np.pad(g, image_margins(op, g.shape, weights.shape))
    covered = taps(op, padded, weights.shape, x.shape)
    return sum((cells @ weights[:, row, column] for row, column, cells in covered), 0 * x)


def _resize(op: Op, _: int, g: np.ndarray, y: np.ndarray, x: np.ndarray, *__: Any) -> np.ndarray:
    rows, columns = (np.arange(g.shape[axis]) * x.shape[axis] // g.shape[axis] for axis in (1, 2))
    total = np.zeros_like(x)
    cells: Any = np.ix_(np.arange(len(g)), rows, columns)
    np.add.at(total, cells, g)
    return total


def _view(op: Op, _: int, g: np.ndarray, y: np.ndarray, x: np.ndarray, order: Any) -> np.ndarray:
    return g.reshape(x.shape) if op.kind == "RESHAPE" else g.transpose(np.argsort(order))


_FAMILIES: list[tuple[Iterable[str], Rule]] = [
    (SLOPES, _elementwise),
    (("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN"), _reduction),
    (SOFTMAXES, _softmax),
    (POOLS, _over_windows),
    (("BATCH_MATMUL",), _batch_matmul),
    (("FULLY_CONNECTED",), _fully_connected),
    (("RESHAPE", "TRANSPOSE"), _view),
]
RULES = {kind: rule for kinds, rule in _FAMILIES for kind in kinds}
# These have a rule for their image alone.
IMAGE_RULES: dict[str, Rule] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _over_windows),
    "TRANSPOSE_CONV": _transpose_conv,
    "RESIZE_BILINEAR": _resize,
}


def pull_back(
    op: Op,
    position: int,
    gradients: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    operands: Sequence[np.ndarray | None],
) -> np.ndarray | None:
    """The gradient of one operand, or None if the op has no derivative here.

    `gradients` are those of the results before any fused activation: see `before_activation`.
    """
    op = with_defaults(op)
    if op.subgraphs or not all(map(is_real, op.outputs)):
        return None
    rule = RULES.get(op.kind) or (
        IMAGE_RULES.get(op.kind) if position == data_position(op) else None
    )
    if rule is not None:
        return np.asarray(rule(op, position, gradients[0], results[0], *operands), np.float32)
    return _through_move(op, position, gradients, operands) if op.kind in MOVES else None


def before_activation(op: Op, gradient: np.ndarray, result: np.ndarray) -> np.ndarray:
    if op.activation == "NONE":
        return gradient
    low, high = CLAMPS[op.activation]
    return gradient * (result > low if math.isinf(high) else (result > low) & (result < high))


def _through_move(
    op: Op, position: int, gradients: Sequence[np.ndarray], operands: Sequence[np.ndarray | None]
) -> np.ndarray:
    """Runs the op on the numbers of the operand's elements, to see where each one goes."""
    source = op.inputs[position]
    assert source is not None
    marked = [
        np.zeros(tensor.shape, np.intp) if tensor and is_real(tensor) else values
        for tensor, values in zip(op.inputs, operands, strict=True)
    ]
    marked[position] = np.arange(1, source.size + 1).reshape(source.shape)
    moved = operation_of(op.kind).reference(op, *marked)
    total = np.zeros(source.size + 1)
    for numbers, gradient in zip(
        moved if isinstance(moved, list) else [moved], gradients, strict=True
    ):
        total += np.bincount(np.ravel(numbers).astype(np.intp), gradient.ravel(), total.size)
    return total[1:].astype(np.float32).reshape(source.shape)
