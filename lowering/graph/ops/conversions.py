"""Operations that change the type of elements."""

from __future__ import annotations

import numpy as np

from lowering.graph.arrays import integer_range, is_per_channel, storage
from lowering.graph.ir import Op
from lowering.graph.operation import (
    ANY,
    FLOAT,
    HALF,
    INT32,
    QUANTIZED,
    Call,
    Condition,
    Operation,
    Result,
    require,
)
from lowering.graph.traits import Trait


def _infer_conversion(call: Call) -> list[Result]:
    return [(call[0].shape, call.target())]


def _cast(op: Op, x: np.ndarray) -> np.ndarray:
    """From float to integer it truncates and saturates, and NaN gives the maximum."""
    target = storage(op.output.dtype)
    if x.dtype.kind != "f" or target.kind not in "iu":
        return x.astype(target)
    low, high = integer_range(op.output.dtype)
    wide = x.astype(np.float64)
    return np.where(wide < high, np.maximum(wide, low).astype(target), target.type(high))


def _infer_bitcast(call: Call) -> list[Result]:
    """A narrower type adds a last axis, and a wider one consumes it."""
    shape, target = call[0].shape, call.target()
    before, after = storage(call[0].dtype).itemsize, storage(target).itemsize
    if before >= after:
        return [(shape if before == after else (*shape, before // after), target)]
    require(shape[-1:] == (after // before,), f"the last axis must be {after // before}")
    return [(shape[:-1], target)]


def _bitcast(op: Op, x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(op.output.dtype).reshape(op.output.shape)


def _infer_dequantize(call: Call) -> list[Result]:
    require(call[0].quantization or call[0].dtype == "float16", "the operand has no quantization")
    return [(call[0].shape, "float32")]


def _either_side(dtype: str) -> Condition:
    return lambda op: dtype in (op.operands[0].dtype, op.output.dtype)


def _same_real_values(_: Op, x: np.ndarray) -> np.ndarray:
    return x


OPERATIONS = [
    Operation(
        "CAST",
        1,
        _infer_conversion,
        _cast,
        ANY | {"uint16"},
        versions={
            _either_side("uint32"): 2,
            _either_side("int8"): 3,
            _either_side("uint16"): 4,
            _either_side("float16"): 5,
        },
        traits=Trait.ELEMENTWISE | Trait.CONVERSION | Trait.EXACT,
    ),
    Operation("BITCAST", 1, _infer_bitcast, _bitcast, ANY | {"uint16"}, traits=Trait.EXACT),
    Operation(
        "QUANTIZE",
        1,
        _infer_conversion,
        _same_real_values,
        FLOAT | QUANTIZED | INT32,
        versions={
            lambda op: op.output.dtype == "int16": 2,
            lambda op: is_per_channel(op.output): 3,
            _either_side("int4"): 4,
        },
        traits=Trait.CONVERSION,
    ),
    Operation(
        "DEQUANTIZE",
        1,
        _infer_dequantize,
        _same_real_values,
        QUANTIZED | HALF | {"int2", "int4"},
        versions={
            "int8": 2,
            "int16": 3,
            "float16": 3,
            lambda op: is_per_channel(op.operands[0]): 5,
            "int4": 6,
            "int2": 7,
        },
        traits=Trait.CONVERSION | Trait.EXACT,
    ),
]
