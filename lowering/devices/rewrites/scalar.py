"""Element-wise ops from simpler ones. Each rule returns None where it does not apply."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.definitions import below_peak
from lowering.graph.ir import ACTIVATION, Op, Quantization, Tensor

# GELU(x) = x * logistic(x * p(x²)). The tanh form is this exactly, with a linear p.
_TANH_GELU = tuple(2 * math.sqrt(2 / math.pi) * c for c in (1, 0.044715))
# A minimax fit to the erf form, off by at most 7e-8. Its last term is positive, so it saturates.
_ERF_GELU = (
    *(1.59576843, 0.072668567, -6.62599683e-05, -0.000110480323),
    *(7.93821972e-06, -2.66892869e-07, 3.61123395e-09),
)


def unfuse_activation(out: Builder, op: Op) -> Tensor | None:
    """A fused activation is the op, and then the activation."""
    if op.activation == "NONE":
        return None
    (plain,) = out.copy(op, op.inputs, **{ACTIVATION: "NONE"})
    return out.op(op.activation, plain, quantization=op.output.quantization)


def tanh_gelu_by_logistic(out: Builder, op: Op) -> Tensor | None:
    """(1 + tanh(u)) / 2 == logistic(2u)."""
    return _gelu(out, op, _TANH_GELU) if op.options["approximate"] else None


def erf_gelu_by_logistic(out: Builder, op: Op) -> Tensor | None:
    """(1 + erf(x / √2)) / 2 is close to the logistic of an odd polynomial."""
    return None if op.options["approximate"] else _gelu(out, op, _ERF_GELU)


def _gelu(out: Builder, op: Op, coefficients: Sequence[float]) -> Tensor:
    x = op.operands[0]
    square = out.op("MUL", x, x)
    polynomial = out.constant([coefficients[-1]])
    for coefficient in reversed(coefficients[:-1]):
        polynomial = out.op("ADD", out.op("MUL", square, polynomial), [coefficient])
    return out.op("MUL", x, out.op("LOGISTIC", out.op("MUL", x, polynomial)))


def softmax_without_beta(out: Builder, op: Op) -> Tensor | None:
    """softmax(x, beta) == softmax((x - max(x)) * beta). Scaling x itself would round it."""
    if op.options["beta"] == 1:
        return None
    scaled = out.op("MUL", below_peak(out, op.operands[0]), [float(op.options["beta"])])
    return out.op("SOFTMAX", scaled)


def leaky_relu_as_prelu(out: Builder, op: Op) -> Tensor | None:
    """leaky_relu(x, alpha) == prelu(x, [alpha])."""
    if not op.options["alpha"]:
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


def select_without_broadcast(out: Builder, op: Op) -> Tensor:
    """SELECT_V2 is SELECT, once every operand has the result's shape."""
    shape = op.output.shape
    operands = [t if t.shape == shape else out.op("BROADCAST_TO", t, shape) for t in op.operands]
    return out.op("SELECT", *operands, quantization=op.output.quantization)


def broadcast_choices(out: Builder, op: Op) -> Tensor | None:
    """Each choice of a select is a scalar, or has the result's shape."""
    mask, *choices = op.operands
    shape = op.output.shape

    def fitted(choice: Tensor) -> Tensor:
        if choice.data is not None and choice.size == 1:
            return out.reshape(choice, ())
        return choice if choice.shape == shape else out.op("BROADCAST_TO", choice, shape)

    whole = list(map(fitted, choices))
    return out.copy(op, [mask, *whole])[0] if whole != choices else None


def between_conversions(out: Builder, op: Op) -> Tensor | None:
    """A function of quantized numbers is that function of their real values, rounded again."""
    x, grid = op.operands[0], op.output.quantization
    if len(op.operands) > 1 or x.quantization is None or grid is None:
        return None
    real = out.op(op.kind, out.op("DEQUANTIZE", x), **op.options)
    return out.op("QUANTIZE", real, dtype=op.output.dtype, quantization=grid)


def shift_as_signed(out: Builder, op: Op) -> Tensor | None:
    """An unsigned shift by n is the signed one, modulo 2 ** (32 - n)."""
    x, count = op.operands
    if x.dtype != "uint32" or count.data is None or count.size > 1 or count.data.item() < 2:
        return None
    bits = int(count.data.item())
    shifted = out.op("RIGHT_SHIFT", out.op("BITCAST", x, dtype="int32"), bits)
    return out.op("BITCAST", out.op("FLOOR_MOD", shifted, 1 << 32 - bits), dtype="uint32")
