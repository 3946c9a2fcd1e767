"""Reads the root of a sum of squares off a graph, as in a norm's rsqrt(mean(x²) + epsilon)."""

from __future__ import annotations

from grammar.frozen import frozen
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor


@frozen
class Squares:
    """factor * reduction(x * x) + epsilon, where the reduction is a MEAN or a SUM."""

    x: Tensor
    reduction: Op
    factor: float
    epsilon: float

    @property
    def axes(self) -> list[int]:
        return sorted(axis % self.x.rank for axis in self.reduction.integers(1))


def plain_producer(out: Builder, tensor: Tensor, *kinds: str) -> Op | None:
    """The op that computes `tensor`, if it is of these kinds, on floats, and has no activation."""
    op = out.producer(tensor)
    is_plain = op and op.kind in kinds and op.activation == "NONE" and tensor.dtype == "float32"
    return op if is_plain else None


def with_number(op: Op | None) -> tuple[Tensor, float] | None:
    """The computed operand and the number, if an ADD or a MUL has a constant of one element."""
    for x, other in (op.operands, op.operands[::-1]) if op else ():
        if other.data is not None and other.size == 1:
            return x, float(other.data.item())
    return None


def squared(out: Builder, tensor: Tensor) -> Tensor | None:
    op = plain_producer(out, tensor, "MUL", "SQUARE")
    return op.operands[0] if op and len(set(op.operands)) == 1 else None


def squares_in(out: Builder, tensor: Tensor) -> Squares | None:
    tensor, epsilon = with_number(plain_producer(out, tensor, "ADD")) or (tensor, 0.0)
    tensor, factor = with_number(plain_producer(out, tensor, "MUL")) or (tensor, 1.0)
    reduction = plain_producer(out, out.before_reshapes(tensor), "MEAN", "SUM")
    if reduction is None or epsilon < 0 or factor <= 0:
        return None
    terms = reduction.operands[0]
    x = squared(out, out.before_reshapes(terms))
    return Squares(out.reshape(x, terms.shape), reduction, factor, epsilon) if x else None


def averaged(out: Builder, tensor: Tensor, x: Tensor) -> list[int] | None:
    """The axes, if `tensor` is a mean of `x` that keeps them."""
    op = plain_producer(out, tensor, "MEAN")
    if op is None or op.operands[0] is not x or not op.options["keep_dims"]:
        return None
    return sorted(axis % x.rank for axis in op.integers(1))
