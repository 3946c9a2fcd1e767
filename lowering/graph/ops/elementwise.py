"""Operations that work on each element by itself, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.graph.ir import Op
from lowering.graph.operation import (
    ANY,
    BOOL,
    CLAMPS,
    FLOAT,
    HALF,
    INT8,
    INT8_2,
    INT8_2_INT16_3,
    INT16,
    INT32,
    INTEGERS,
    NO_ACTIVATION,
    NUMBERS,
    QUANTIZED,
    QUANTIZED_2,
    REAL,
    UINT32,
    Call,
    Operation,
    Result,
    Versions,
    broadcast,
    common_dtype,
    like_input,
    require,
)
from lowering.graph.traits import Trait

SIGNED_REAL = FLOAT | INT16 | {"int8"}


def _unary(
    kind: str,
    function: Callable[[np.ndarray], Any],
    dtypes: frozenset[str] = FLOAT,
    versions: Versions | None = None,
    traits: Trait = Trait.NONE,
) -> Operation:
    return Operation(
        kind,
        1,
        like_input,
        lambda _, x: function(x),
        dtypes,
        versions=versions or {},
        traits=traits | Trait.ELEMENTWISE,
    )


def _clamp(kind: str, versions: Versions, dtypes: frozenset[str] = REAL) -> Operation:
    return _unary(
        kind, lambda x: np.clip(x, *CLAMPS[kind]), dtypes, versions, Trait.CLAMP | Trait.RESCALES
    )


def _binary(
    kind: str,
    function: Callable[[np.ndarray, np.ndarray], Any],
    dtypes: frozenset[str],
    versions: Versions | None = None,
    *,
    table: str | None = None,
    traits: Trait = Trait.NONE,
) -> Operation:
    def infer(call: Call) -> list[Result]:
        dtype = common_dtype([call[0], call[1]])
        result = "bool" if Trait.COMPARISON in traits else dtype
        return [(broadcast(call[0].shape, call[1].shape), result)]

    return Operation(
        kind,
        2,
        infer,
        lambda _, a, b: function(a, b),
        dtypes,
        table,
        NO_ACTIVATION if table else {},
        versions or {},
        derived=_general_rescaling if kind in ("ADD", "SUB") else None,
        traits=traits | Trait.ELEMENTWISE,
    )


def _comparison(
    kind: str, function: np.ufunc, versions: Versions, extra: frozenset[str] = frozenset()
) -> Operation:
    return _binary(
        kind, function, FLOAT | INTEGERS | INT8 | extra, versions, traits=Trait.COMPARISON
    )


def _general_rescaling(op: Op) -> dict[str, Any]:
    """By default, 16-bit ADD and SUB take only scales that are powers of two."""
    return {"pot_scale_int16": False} if op.output.dtype == "int16" else {}


def _broadcasts_above_rank_4(op: Op) -> bool:
    return op.output.rank > 4 and op.operands[0].shape != op.operands[1].shape


def _rescales_upward(op: Op) -> bool:
    scales = [t.quantization.scales for t in (*op.operands, op.output) if t.quantization]
    return len(scales) == 3 and bool(np.all(scales[0] * scales[1] >= scales[2]))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gelu(op: Op, x: np.ndarray) -> np.ndarray:
    wide = x.astype(np.float64)
    if op.options.get("approximate"):
        return wide / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)))
    return wide / 2 * np.vectorize(math.erfc, otypes=[float])(-wide / math.sqrt(2))


def _infer_select(call: Call) -> list[Result]:
    require(call[0].dtype == "bool", "the condition must be bool")
    shape = broadcast(call[0].shape, call[1].shape, call[2].shape)
    return [(shape, common_dtype([call[1], call[2]]))]


def _infer_select_of_one_shape(call: Call) -> list[Result]:
    require(call[0].shape == call[1].shape == call[2].shape, "the operands must have one shape")
    return _infer_select(call)


def _infer_equal_shapes(call: Call) -> list[Result]:
    require(call[0].shape == call[1].shape, "the operands must have one shape")
    return [(call[0].shape, common_dtype([call[0], call[1]]))]


def _infer_prelu(call: Call) -> list[Result]:
    shape = call[0].shape
    require(broadcast(shape, call[1].shape) == shape, "the slopes must broadcast to the input")
    return like_input(call)


def _select(_: Op, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(condition, a, b)


UNARY = [
    _unary(
        "ABS",
        np.abs,
        SIGNED_REAL | INT32,
        {"int8": 2, "int16": 3, "int32": 5},
        traits=Trait.EXACT | Trait.RESCALES,
    ),
    _unary("NEG", np.negative, SIGNED_REAL | INTEGERS | HALF, traits=Trait.EXACT),
    _unary("SIGN", np.sign, FLOAT | INT32, {"int32": 2}, traits=Trait.EXACT | Trait.JUMPS),
    _unary("FLOOR", np.floor, FLOAT | HALF, traits=Trait.EXACT | Trait.RISING | Trait.JUMPS),
    _unary("CEIL", np.ceil, traits=Trait.EXACT | Trait.RISING | Trait.JUMPS),
    _unary("ROUND", np.rint, traits=Trait.EXACT | Trait.RISING | Trait.JUMPS),
    _unary("SQUARE", np.square),
    _unary("SQRT", np.sqrt, SIGNED_REAL, QUANTIZED_2, traits=Trait.RISING),
    _unary("RSQRT", lambda x: 1 / np.sqrt(x), SIGNED_REAL, INT8_2_INT16_3, traits=Trait.RESCALES),
    _unary(
        "EXP",
        np.exp,
        SIGNED_REAL,
        QUANTIZED_2,
        traits=Trait.ROUNDED | Trait.RISING | Trait.RESCALES,
    ),
    _unary(
        "LOG",
        np.log,
        SIGNED_REAL,
        QUANTIZED_2,
        traits=Trait.APPROXIMATE | Trait.ROUNDED | Trait.RISING | Trait.RESCALES,
    ),
    _unary("SIN", np.sin, traits=Trait.APPROXIMATE),
    _unary("COS", np.cos, traits=Trait.APPROXIMATE),
    _unary(
        "TANH",
        np.tanh,
        REAL | HALF,
        INT8_2_INT16_3,
        traits=Trait.APPROXIMATE | Trait.ROUNDED | Trait.RISING,
    ),
    _unary("LOGISTIC", _logistic, REAL, INT8_2_INT16_3, traits=Trait.ROUNDED | Trait.RISING),
    _unary(
        "ELU",
        lambda x: np.where(x < 0, np.expm1(x), x),
        FLOAT | {"int8"},
        traits=Trait.APPROXIMATE | Trait.RESCALES,
    ),
    _unary(
        "HARD_SWISH", lambda x: x * np.clip(x + 3, 0, 6) / 6, FLOAT | INT8, traits=Trait.RESCALES
    ),
    _unary("LOGICAL_NOT", np.logical_not, BOOL),
    _clamp("RELU", INT8_2_INT16_3),
    _clamp("RELU6", INT8_2_INT16_3),
    _clamp("RELU_N1_TO_1", {}, FLOAT | INT8),
    _clamp("RELU_0_TO_1", {}, FLOAT | INT8),
    Operation(
        "LEAKY_RELU",
        1,
        like_input,
        lambda op, x: np.where(x < 0, x * np.float32(op.options["alpha"]), x),
        REAL,
        "LeakyReluOptions",
        {"alpha": 0.0},
        {"int16": 2},
        traits=Trait.ELEMENTWISE | Trait.RESCALES,
    ),
    Operation(
        "GELU",
        1,
        like_input,
        _gelu,
        REAL,
        "GeluOptions",
        {"approximate": False},
        QUANTIZED_2,
        traits=Trait.ELEMENTWISE | Trait.APPROXIMATE | Trait.ROUNDED | Trait.RESCALES,
    ),
]

EXTREMUM_VERSIONS: Versions = {"int8": 2, _broadcasts_above_rank_4: 3, "int16": 4}
BINARY = [
    _binary(
        "ADD",
        np.add,
        NUMBERS | HALF,
        {"int8": 2, "int16": 3, "int64": 4, "float16": 6},
        table="AddOptions",
        traits=Trait.IN_PLACE | Trait.RESCALES,
    ),
    _binary(
        "SUB",
        np.subtract,
        NUMBERS,
        {"int8": 2, _broadcasts_above_rank_4: 3, "int64": 4, "int16": 5},
        table="SubOptions",
        traits=Trait.IN_PLACE | Trait.RESCALES,
    ),
    _binary(
        "MUL",
        np.multiply,
        NUMBERS | UINT32 | HALF,
        {"int8": 2, _rescales_upward: 3, "int16": 4, "int64": 5, "uint32": 7, "float16": 8},
        table="MulOptions",
        traits=Trait.ROUNDED | Trait.IN_PLACE | Trait.RESCALES,
    ),
    _binary(
        "DIV",
        _divide,
        REAL | INT32,
        {_broadcasts_above_rank_4: 2},
        table="DivOptions",
        traits=Trait.ROUNDED | Trait.IN_PLACE,
    ),
    _binary("FLOOR_DIV", _floor_divide, FLOAT | INT32, {"float32": 2}, traits=Trait.JUMPS),
    _binary("FLOOR_MOD", np.mod, FLOAT | INTEGERS, traits=Trait.JUMPS),
    _binary("POW", np.power, FLOAT | INT32),
    _binary("MAXIMUM", np.maximum, NUMBERS | HALF, EXTREMUM_VERSIONS, traits=Trait.PICKS),
    _binary("MINIMUM", np.minimum, NUMBERS | HALF, EXTREMUM_VERSIONS, traits=Trait.PICKS),
    _binary(
        "SQUARED_DIFFERENCE",
        lambda a, b: np.square(a - b),
        FLOAT | {"int8", "int32"},
        INT8_2,
        traits=Trait.RESCALES,
    ),
    _binary("LOGICAL_AND", np.logical_and, BOOL),
    _binary("LOGICAL_OR", np.logical_or, BOOL),
    _binary("BITWISE_XOR", np.bitwise_xor, INT32 | UINT32 | QUANTIZED),
    _binary("RIGHT_SHIFT", np.right_shift, INT32 | UINT32 | QUANTIZED),
    _comparison("EQUAL", np.equal, {"int8": 2, "int16": 5}, BOOL | INT16),
    _comparison("NOT_EQUAL", np.not_equal, {"int8": 2, "int16": 4}, BOOL | INT16),
    _comparison("LESS", np.less, INT8_2_INT16_3, INT16),
    _comparison("LESS_EQUAL", np.less_equal, INT8_2),
    _comparison("GREATER", np.greater, INT8_2),
    _comparison("GREATER_EQUAL", np.greater_equal, INT8_2_INT16_3, INT16),
]

OTHERS = [
    Operation(
        "ATAN2",
        2,
        _infer_equal_shapes,
        lambda _, y, x: np.arctan2(y, x),
        FLOAT,
        traits=Trait.ONE_SHAPE | Trait.ELEMENTWISE,
    ),
    Operation(
        "PRELU",
        2,
        _infer_prelu,
        lambda _, x, slopes: np.where(x < 0, x * slopes, x),
        FLOAT | INT8,
        max_rank=4,
        traits=Trait.ONE_SHAPE | Trait.ELEMENTWISE | Trait.RESCALES,
    ),
    Operation(
        "SELECT_V2",
        3,
        _infer_select,
        _select,
        ANY,
        versions={"uint32": 2},
        data=1,
        traits=Trait.ELEMENTWISE | Trait.PICKS,
    ),
    Operation(
        "SELECT",
        3,
        _infer_select_of_one_shape,
        _select,
        ANY,
        versions={"int8": 2, lambda op: op.output.rank > 4: 3, "uint32": 4},
        data=1,
        traits=Trait.ONE_SHAPE | Trait.ELEMENTWISE | Trait.PICKS,
    ),
]

OPERATIONS = [*UNARY, *BINARY, *OTHERS]
