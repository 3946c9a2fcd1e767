"""Element-wise ops from simpler ones. Each rule returns None where it does not apply."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.ir import ACTIVATION, Op, Quantization, Tensor
from lowering.graph.operation import CLAMPS

# GELU(x) = x * logistic(x * p(x²)). The tanh form is this exactly, with a linear p.
_TANH_GELU = tuple(2 * math.sqrt(2 / math.pi) * c for c in (1, 0.044715))
# A minimax fit to the erf form, off by at most 7e-8. Its last term is positive, so it saturates.
_ERF_GELU = (
    *(1.59576843, 0.072668567, -6.62599683e-05, -0.000110480323),
    *(7.93821972e-06, -2.66892869e-07, 3.61123395e-09),
)


def unfuse_activation(op: Op, out: Builder) -> Tensor | None:
    """A fused activation is the op, and then the activation."""
    activation = op.options.get(ACTIVATION, "NONE")
    if activation == "NONE":
        return None
    (plain,) = out.copy(op, op.inputs, **{ACTIVATION: "NONE"})
    return out.op(activation, plain, quantization=op.output.quantization)


def clamp_by_bounds(op: Op, out: Builder) -> Tensor | None:
    """relu6(x) == min(max(x, 0), 6), and likewise for the other clamps."""
    if op.kind not in CLAMPS or op.output.dtype != "float32":
        return None
    low, high = CLAMPS[op.kind]
    raised = out.op("MAXIMUM", op.operands[0], [low])
    return raised if math.isinf(high) else out.op("MINIMUM", raised, [high])


def tanh_gelu_by_logistic(op: Op, out: Builder) -> Tensor | None:
    """(1 + tanh(u)) / 2 == logistic(2u)."""
    return _gelu(op, out, _TANH_GELU) if op.options.get("approximate") else None


def erf_gelu_by_logistic(op: Op, out: Builder) -> Tensor | None:
    """(1 + erf(x / √2)) / 2 is close to the logistic of an odd polynomial."""
    return None if op.options.get("approximate") else _gelu(op, out, _ERF_GELU)


def _gelu(op: Op, out: Builder, coefficients: Sequence[float]) -> Tensor | None:
    if op.kind != "GELU" or op.output.dtype != "float32":
        return None
    x = op.operands[0]
    square = out.op("MUL", x, x)
    polynomial = out.constant([coefficients[-1]])
    for coefficient in reversed(coefficients[:-1]):
        polynomial = out.op("ADD", out.op("MUL", square, polynomial), [coefficient])
    return out.op("MUL", x, out.op("LOGISTIC", out.op("MUL", x, polynomial)))


def log_softmax_by_sum(op: Op, out: Builder) -> Tensor | None:
    """log_softmax(x) == d - log(sum(exp(d))), where d = x - max(x)."""
    if op.kind != "LOG_SOFTMAX" or op.output.dtype != "float32":
        return None
    x = op.operands[0]
    last = [x.rank - 1]
    shifted = out.op("SUB", x, out.op("REDUCE_MAX", x, last, keep_dims=True))
    total = out.op("SUM", out.op("EXP", shifted), last, keep_dims=True)
    return out.op("SUB", shifted, out.op("LOG", total))


def as_product(op: Op, out: Builder) -> Tensor | None:
    """square(x) == x * x, and -x == x * -1."""
    if op.kind not in ("SQUARE", "NEG") or op.output.quantization is not None:
        return None
    x = op.operands[0]
    return out.op("MUL", x, x if op.kind == "SQUARE" else _factor(-1, x, out))


def leaky_relu_as_prelu(op: Op, out: Builder) -> Tensor | None:
    """leaky_relu(x, alpha) == prelu(x, [alpha])."""
    if op.kind != "LEAKY_RELU" or not op.options["alpha"]:
        return None
    alpha = _factor(op.options["alpha"], op.operands[0], out)
    return out.op("PRELU", op.operands[0], alpha, quantization=op.output.quantization)


def _factor(value: float, like: Tensor, out: Builder) -> Tensor:
    """A quantized factor is exact: it is one step from zero, and the step is its size."""
    if like.quantization is None:
        return out.constant([value], dtype=like.dtype)
    zero = int(like.dtype == "uint8")
    grid = Quantization(np.array([abs(value)], np.float32), np.array([zero], np.int64))
    return out.constant([zero + int(np.sign(value))], grid, like.dtype)


def select_without_broadcast(op: Op, out: Builder) -> Tensor | None:
    """SELECT_V2 is SELECT, once every operand has the result's shape."""
    if op.kind != "SELECT_V2":
        return None
    shape = op.output.shape
    operands = [t if t.shape == shape else out.op("BROADCAST_TO", t, shape) for t in op.operands]
    return out.op("SELECT", *operands, quantization=op.output.quantization)
