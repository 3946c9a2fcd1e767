"""The rules, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lowering.devices.rewrites import axes, contractions, scalar
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor


@dataclass(frozen=True, slots=True)
class Rule:
    """`apply` gives the op's results, each in any shape that has its elements in order.

    `error` bounds the absolute error of an approximation. A rule that writes no extent into the
    graph is `resizable`: it may be used in a model whose inputs can change their size.
    """

    name: str
    apply: Callable[[Op, Builder], Tensor | list[Tensor] | None]
    error: float = 0.0
    resizable: bool = False


RULES = (
    Rule("separate activation", scalar.unfuse_activation, resizable=True),
    Rule("maximum and minimum", scalar.clamp_by_bounds, resizable=True),
    Rule("logistic form", scalar.tanh_gelu_by_logistic, resizable=True),
    Rule("logistic of a polynomial", scalar.erf_gelu_by_logistic, error=1e-6, resizable=True),
    Rule("log of a sum", scalar.log_softmax_by_sum, resizable=True),
    Rule("product", scalar.as_product, resizable=True),
    Rule("PRELU", scalar.leaky_relu_as_prelu, resizable=True),
    Rule("SELECT", scalar.select_without_broadcast),
    Rule("FULLY_CONNECTED", contractions.matmul_as_fully_connected),
    Rule("plain FULLY_CONNECTED", contractions.plain_fully_connected),
    Rule("1x1 convolution", contractions.fully_connected_as_convolution),
    Rule("one convolution a group", contractions.convolve_each_group),
    Rule("explicit padding", contractions.pad_explicitly),
    Rule("slices", axes.split_as_slices),
    Rule("TILE", axes.broadcast_as_tile),
    *(Rule("other axes", partial(axes.with_rank, rank=rank)) for rank in (4, 3, 2)),
    Rule("other axes", partial(axes.with_rank, rank=4, trailing=1)),
)
