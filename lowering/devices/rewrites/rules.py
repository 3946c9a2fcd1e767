"""The rules, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from grammar.frozen import frozen
from lowering.devices.rewrites import (
    axes,
    composites,
    contractions,
    packed,
    positions,
    ranks,
    scalar,
)
from lowering.graph import definitions
from lowering.graph.edit import Expansion
from lowering.graph.ir import Op
from lowering.graph.kinds import ARG_REDUCTIONS, ELEMENTWISE, NAMED_CLAMPS
from lowering.graph.table import OPERATIONS
from lowering.identities.graphs import justification


@frozen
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

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")
_SHAPES = (
    Rule("no scalars", [*ELEMENTWISE, "GATHER"], ranks.without_scalars),
    Rule("equal ranks", ELEMENTWISE, ranks.with_equal_ranks),
    Rule("a matrix of rows", ["FULLY_CONNECTED"], ranks.multiply_rows),
    Rule("whole rows", ["PAD", "PADV2"], ranks.pad_whole_rows),
    Rule("rows of a cache", ["DYNAMIC_UPDATE_SLICE"], ranks.update_rows),
)
_AXES = (
    *(Rule("other axes", OPERATIONS, partial(axes.to_rank, rank=rank)) for rank in (4, 3, 2)),
    Rule("other axes", OPERATIONS, partial(axes.to_rank, rank=4, trailing=1)),
    Rule("a row of constants", ELEMENTWISE, ranks.spread_integer),
)
_SIGNED_SHIFT = Rule("signed shift", ["RIGHT_SHIFT"], scalar.shift_as_signed)
# The GPU accelerator leaves an op of rank 5 to the CPU, where it is right.
_ON_THE_CPU = (
    Rule("five axes", ["ARG_MAX", "CUMSUM"], partial(axes.to_rank, rank=5)),
    Rule("five axes", ["FULLY_CONNECTED"], partial(ranks.multiply_rows, rank=5)),
)
FREE_RULES = (_SIGNED_SHIFT, *_SHAPES, *_AXES, *_ON_THE_CPU)
"""These leave the work as it is."""

RULES = (
    _SIGNED_SHIFT,
    Rule("whole choices", ["SELECT_V2"], scalar.broadcast_choices),
    *_SHAPES,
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
    *_AXES,
    Rule("one axis at a time", ["TRANSPOSE"], axes.transpose_in_steps),
    Rule("widened weights", _LAYERS, packed.widen_weights),
    Rule("weights of rank 4", ["DEQUANTIZE"], packed.dequantize_at_rank_4),
    Rule("separate scales", ["DEQUANTIZE"], packed.scale_after_widening),
    Rule("4-bit codes", ["DEQUANTIZE"], partial(packed.widen_codes, source="int2")),
    Rule("8-bit codes", ["DEQUANTIZE"], partial(packed.widen_codes, source="int4")),
    Rule("float weights", ["DEQUANTIZE"], packed.store_as_floats),
    Rule("rows of blocks", ["EMBEDDING_LOOKUP"], packed.look_up_blocks),
    Rule("gathered codes", ["EMBEDDING_LOOKUP"], packed.look_up_by_gathering),
    _formula("separate bias", _LAYERS, definitions.add_bias_afterwards),
    Rule("separate stride", ["CONV_2D"], contractions.slice_instead_of_striding),
    Rule("selected rows", ["DYNAMIC_UPDATE_SLICE"], positions.update_by_selecting),
    Rule("a vector of indices", ["GATHER"], positions.gather_by_a_vector),
    _formula("a sum of selects", ["SCATTER_ND"], positions.scatter_by_summing),
    Rule("first of the extremes", ARG_REDUCTIONS, positions.position_of_extreme),
    Rule("joined margins", ["PAD", "PADV2"], positions.pad_by_joining),
    Rule("forward scan", ["CUMSUM"], positions.scan_forwards),
    Rule("BROADCAST_TO", ["TILE"], positions.tile_as_broadcast),
    _formula("clamp and product", ["HARD_SWISH"], definitions.hard_swish_by_clamp),
    Rule("decomposition", [composites.COMPOSITE], composites.decompose),
    Rule("in floats", ELEMENTWISE, scalar.between_conversions),
)
