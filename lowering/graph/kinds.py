"""Families of operations that the stages treat alike."""

from __future__ import annotations

from lowering.graph.ir import Op
from lowering.graph.ops import elementwise
from lowering.graph.table import OPERATIONS

ELEMENTWISE = frozenset({"CAST", *(operation.kind for operation in elementwise.OPERATIONS)})
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
NAMED_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
REDUCTIONS = tuple(kind for kind, row in OPERATIONS.items() if "keep_dims" in row.defaults)
ARG_REDUCTIONS = ("ARG_MAX", "ARG_MIN")
SOFTMAXES = ("SOFTMAX", "LOG_SOFTMAX")
VIEWS = ("RESHAPE", "TRANSPOSE")

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
IMAGE_OPS = (*CONVOLUTIONS, *POOLS, "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
# Ops that have weights, as operand 1, and may have a bias.
WEIGHTED = (*CONVOLUTIONS, "FULLY_CONNECTED")


def channel_axis(op: Op) -> int:
    """The axis of a weighted op's weights that its output channels lie along."""
    return 3 if op.kind == "DEPTHWISE_CONV_2D" else 0


def data_position(op: Op) -> int:
    """Which operand holds the elements that the op works on."""
    return OPERATIONS[op.kind].data


def bias_position(op: Op) -> int:
    return 3 if op.kind == "TRANSPOSE_CONV" else 2
