"""Matrix products."""

from __future__ import annotations

import numpy as np

from lowering.graph.arrays import is_per_channel
from lowering.graph.ir import Op, Tensor
from lowering.graph.operation import (
    FLOAT,
    NO_ACTIVATION,
    REAL,
    Call,
    Operation,
    Result,
    broadcast,
    has_option,
    require,
)
from lowering.graph.traits import Trait


def check_weights(x: Tensor, weights: Tensor, bias: Tensor | None, channels: int) -> None:
    packed = weights.dtype in ("int8", "int4") and weights.quantization
    require(packed or weights.dtype == x.dtype, f"{weights.dtype} weights do not suit {x.dtype}")
    if bias is not None:
        require(bias.shape == (channels,), f"the bias must have shape [{channels}]")
        wanted = {"float32": FLOAT, "int16": {"int32", "int64"}}.get(x.dtype, {"int32"})
        require(bias.dtype in wanted, f"a {bias.dtype} bias does not suit {x.dtype}")


def is_hybrid(op: Op) -> bool:
    """Float activations with packed weights: the op quantizes its input as it runs."""
    return op.output.dtype == "float32" and op.operands[1].dtype != "float32"


def is_hybrid_per_channel(op: Op) -> bool:
    return is_hybrid(op) and is_per_channel(op.operands[1])


def has_int4_weights(op: Op) -> bool:
    return op.operands[1].dtype == "int4"


def _infer_batch_matmul(call: Call) -> list[Result]:
    left, right = call[0], call[1]
    require(min(left.rank, right.rank) >= 2, "both operands need two axes")
    rows, inner = left.shape[-2:][:: -1 if call.options["adj_x"] else 1]
    other, columns = right.shape[-2:][:: -1 if call.options["adj_y"] else 1]
    require(inner == other, f"the inner extents {inner} and {other} differ")
    check_weights(left, right, None, columns)
    return [((*broadcast(left.shape[:-2], right.shape[:-2]), rows, columns), left.dtype)]


def _batch_matmul(op: Op, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    left = left.swapaxes(-1, -2) if op.options["adj_x"] else left
    return left @ (right.swapaxes(-1, -2) if op.options["adj_y"] else right)


def _infer_fully_connected(call: Call) -> list[Result]:
    x, weights = call[0], call[1]
    require(weights.rank == 2, "the weights must be [outputs, inputs]")
    units, inner = weights.shape
    check_weights(x, weights, call.optional(2), units)
    if call.options["keep_num_dims"]:
        require(x.shape[-1:] == (inner,), f"the last axis must be {inner}")
        return [((*x.shape[:-1], units), x.dtype)]
    require(inner and x.size % inner == 0, f"the input is not made of rows of {inner}")
    return [((x.size // inner, units), x.dtype)]


def _fully_connected(
    op: Op, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    product = x.reshape(-1, weights.shape[1]) @ weights.T
    return (product if bias is None else product + bias).reshape(op.output.shape)


OPERATIONS = [
    Operation(
        "BATCH_MATMUL",
        2,
        _infer_batch_matmul,
        _batch_matmul,
        FLOAT | {"int8", "int16"},
        "BatchMatMulOptions",
        {"adj_x": False, "adj_y": False, "asymmetric_quantize_inputs": False},
        {"int8": 2, "int16": 3, has_option("asymmetric_quantize_inputs"): 4},
        max_rank=5,
        traits=Trait.PRODUCT | Trait.RESCALES,
    ),
    Operation(
        "FULLY_CONNECTED",
        range(2, 4),
        _infer_fully_connected,
        _fully_connected,
        REAL,
        "FullyConnectedOptions",
        {**NO_ACTIVATION, "keep_num_dims": False, "asymmetric_quantize_inputs": False},
        {
            is_hybrid: 3,
            "int8": 4,
            has_option("keep_num_dims"): 5,
            lambda op: len(op.inputs) == 2: 6,
            "int16": 7,
            has_option("asymmetric_quantize_inputs"): 9,
            has_int4_weights: 10,
            is_hybrid_per_channel: 12,
            lambda op: has_int4_weights(op) and op.output.dtype == "int16": 13,
        },
        max_rank=6,
        traits=Trait.WEIGHTED | Trait.PRODUCT,
    ),
]
