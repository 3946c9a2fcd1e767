"""Reads a norm off a graph, through any reshapes: x * rsqrt(factor * mean(x * x) + epsilon)."""

from __future__ import annotations

from dataclasses import replace

from grammar.frozen import frozen
from lowering.graph.builder import Producers
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.runs import reduced_runs, repeated_runs


@frozen
class Squares:
    """`total` is factor * reduction(x * x) + epsilon, where the reduction is a MEAN or a SUM."""

    total: Tensor
    x: Tensor
    reduction: Op
    factor: float
    epsilon: float

    @property
    def shape(self) -> tuple[int, ...]:
        """The one in which x is reduced."""
        return self.reduction.operands[0].shape

    @property
    def axes(self) -> list[int]:
        return sorted(axis % len(self.shape) for axis in self.reduction.integers(1))


def with_number(op: Op | None) -> tuple[Tensor, float] | None:
    """The computed operand and the number, if a binary op has a constant of one element."""
    for x, other in (op.operands, op.operands[::-1]) if op else ():
        if other.data is not None and other.size == 1:
            return x, float(other.data.item())
    return None


def squared(graph: Producers, tensor: Tensor) -> Tensor | None:
    op = graph.plain_source(tensor, "MUL", "SQUARE")
    factors = {*map(graph.before_reshapes, op.operands if op else ())}
    return x if len(factors) == 1 and (x := factors.pop()).size == tensor.size else None


def squares_in(graph: Producers, total: Tensor) -> Squares | None:
    scaled, epsilon = with_number(graph.plain_source(total, "ADD")) or (total, 0.0)
    reduced, factor = with_number(graph.plain_source(scaled, "MUL")) or (scaled, 1.0)
    reduction = graph.plain_source(reduced, "MEAN", "SUM")
    x = squared(graph, reduction.operands[0]) if reduction and epsilon >= 0 < factor else None
    return Squares(total, x, reduction, factor, epsilon) if x and reduction else None


def norm_of(graph: Producers, op: Op) -> Squares | None:
    """The squares of x, if `op` divides each row of its operand x by the root of its own."""
    root_kind = {"MUL": "RSQRT", "DIV": "SQRT"}.get(op.kind)
    orders = [op.operands, op.operands[::-1]] if op.kind == "MUL" else [op.operands]
    for x, scale in orders if root_kind else ():
        root = graph.plain_source(scale, root_kind or "")
        squares = squares_in(graph, root.operands[0]) if root else None
        is_own = squares and squares.x is graph.before_reshapes(x) and x.size == op.output.size
        rows = repeated_runs(scale.shape, op.output.shape) if is_own else None
        if squares and rows == reduced_runs(squares.reduction):
            return replace(squares, x=x)
    return None


def averaged(graph: Producers, tensor: Tensor, x: Tensor) -> list[int] | None:
    """The axes, if `tensor` is a mean of `x` that keeps them."""
    op = graph.made_by(tensor, "MEAN")
    if op is None or op.operands[0] is not x or not op.options["keep_dims"]:
        return None
    return sorted(axis % x.rank for axis in op.integers(1))
