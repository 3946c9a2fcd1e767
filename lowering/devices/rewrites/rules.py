"""The rules, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from lowering.devices.rewrites import axes, contractions, scalar
from lowering.graph import definitions
from lowering.graph.edit import Expansion
from lowering.graph.ir import Op
from lowering.graph.kinds import NAMED_CLAMPS
from lowering.graph.table import OPERATIONS
from lowering.identities.graphs import justification


@dataclass(frozen=True, slots=True)
class Rule:
    """An expansion of ops of these `kinds`. Some suit only `unquantized` ones.

    `error` bounds the absolute error of an approximation.
    """

    name: str
    kinds: Collection[str]
    expansion: Expansion
    unquantized: bool = False
    error: float = 0.0

    def __post_init__(self) -> None:
        justification(self.expansion)

    def suits(self, op: Op) -> bool:
        return op.kind in self.kinds and not (self.unquantized and op.output.quantization)


_formula = partial(Rule, unquantized=True)

RULES = (
    Rule("separate activation", OPERATIONS, scalar.unfuse_activation),
    _formula("maximum and minimum", NAMED_CLAMPS, definitions.clamp_by_bounds),
    _formula("logistic form", ["GELU"], scalar.tanh_gelu_by_logistic),
    _formula("logistic of a polynomial", ["GELU"], scalar.erf_gelu_by_logistic, error=1e-6),
    _formula("log of a sum", ["LOG_SOFTMAX"], definitions.log_softmax_by_sum),
    _formula("scaled logits", ["SOFTMAX"], scalar.softmax_without_beta),
    _formula("product", ["SQUARE", "NEG"], definitions.as_product),
    Rule("PRELU", ["LEAKY_RELU"], scalar.leaky_relu_as_prelu),
    Rule("SELECT", ["SELECT_V2"], scalar.select_without_broadcast),
    Rule("FULLY_CONNECTED", ["BATCH_MATMUL"], contractions.matmul_as_fully_connected),
    Rule("plain FULLY_CONNECTED", ["FULLY_CONNECTED"], contractions.plain_fully_connected),
    Rule("1x1 convolution", ["FULLY_CONNECTED"], contractions.fully_connected_as_convolution),
    Rule("one convolution a group", ["CONV_2D"], contractions.convolve_each_group),
    Rule("explicit padding", ["CONV_2D", "DEPTHWISE_CONV_2D"], contractions.pad_explicitly),
    Rule("slices", ["SPLIT", "SPLIT_V"], axes.split_as_slices),
    Rule("TILE", ["BROADCAST_TO"], definitions.broadcast_as_tile),
    *(Rule("other axes", OPERATIONS, partial(axes.to_rank, rank=rank)) for rank in (4, 3, 2)),
    Rule("other axes", OPERATIONS, partial(axes.to_rank, rank=4, trailing=1)),
)
