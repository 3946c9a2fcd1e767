"""Operations along axes: reductions, scans and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.graph.ir import Op
from lowering.graph.operation import (
    BOOL,
    FLOAT,
    INT8,
    INT8_2,
    INT8_2_INT16_3,
    INT32,
    INTEGERS,
    NUMBERS,
    QUANTIZED_2,
    REAL,
    Call,
    Operation,
    Result,
    Versions,
    axis_of,
    like_input,
    require,
)
from lowering.graph.traits import Trait

XNNPACK_MAX_RANK = 6


def _infer_reduction(call: Call) -> list[Result]:
    axes = {axis_of(axis, call[0].rank) for axis in call.integers(1)}
    shape = tuple(
        1 if axis in axes else extent
        for axis, extent in enumerate(call[0].shape)
        if call.options["keep_dims"] or axis not in axes
    )
    return [(shape, call[0].dtype)]


def _reduction(
    kind: str,
    function: Callable[..., Any],
    dtypes: frozenset[str],
    versions: Versions,
    traits: Trait = Trait.NONE,
) -> Operation:
    def reference(op: Op, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        distinct = tuple({axis % x.ndim for axis in axes.ravel().tolist()})
        return np.reshape(function(_widened(x), axis=distinct), op.output.shape)

    return Operation(
        kind,
        2,
        _infer_reduction,
        reference,
        dtypes,
        "ReducerOptions",
        {"keep_dims": False},
        versions,
        XNNPACK_MAX_RANK,
        traits=traits | Trait.REDUCTION,
        axis=1,
    )


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def _infer_position(call: Call) -> list[Result]:
    require(call[1].size == 1, "there must be one axis")
    shape, axis = call[0].shape, axis_of(call.integers(1)[0], call[0].rank)
    return [(shape[:axis] + shape[axis + 1 :], call.dtype or "int32")]


def _position(kind: str, function: Callable[..., Any], table: str) -> Operation:
    return Operation(
        kind,
        2,
        _infer_position,
        lambda _, x, axis: function(x, axis=axis.item()),
        FLOAT | INT32 | INT8 | BOOL,
        table,
        versions={"int8": 2, "bool": 3},
        derived=lambda op: {"output_type": op.output.dtype.upper()},
        traits=Trait.POSITION,
        axis=1,
    )


def _infer_top(call: Call) -> list[Result]:
    require(call[0].rank > 0 and call[1].size == 1, "there must be an axis and one count")
    (count,), shape = call.integers(1), call[0].shape
    require(0 < count <= shape[-1], f"there are no {count} elements among {shape[-1]}")
    return [((*shape[:-1], count), dtype) for dtype in (call[0].dtype, "int32")]


def _top(_: Op, x: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(-x.astype(np.float64), axis=-1, kind="stable")[..., : count.item()]
    return [np.take_along_axis(x, order, -1), order]


def _infer_cumsum(call: Call) -> list[Result]:
    require(call[1].size == 1, "there must be one axis")
    axis_of(call.integers(1)[0], call[0].rank)
    return like_input(call)


def _cumsum(op: Op, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
    direction = -1 if op.options["reverse"] else 1
    sums = np.cumsum(np.moveaxis(_widened(x), axis.item(), 0)[::direction], axis=0)
    if op.options["exclusive"]:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[::direction], 0, axis.item())


def _infer_softmax(call: Call) -> list[Result]:
    require(call[0].rank > 0, "the operand needs an axis")
    return like_input(call)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


OPERATIONS = [
    _reduction("SUM", np.sum, NUMBERS, INT8_2, traits=Trait.SUMS | Trait.RESCALES),
    _reduction("MEAN", np.mean, NUMBERS, INT8_2_INT16_3, traits=Trait.SUMS | Trait.RESCALES),
    _reduction("REDUCE_MAX", np.max, NUMBERS, INT8_2_INT16_3, traits=Trait.PICKS),
    _reduction("REDUCE_MIN", np.min, NUMBERS, INT8_2_INT16_3, traits=Trait.PICKS),
    _reduction("REDUCE_PROD", np.prod, NUMBERS - {"uint8"}, QUANTIZED_2),
    _reduction("REDUCE_ANY", np.any, BOOL, {}),
    _reduction("REDUCE_ALL", np.all, BOOL, {}),
    _position("ARG_MAX", np.argmax, "ArgMaxOptions"),
    _position("ARG_MIN", np.argmin, "ArgMinOptions"),
    Operation("TOPK_V2", 2, _infer_top, _top, FLOAT, "TopKV2Options", traits=Trait.JUMPS),
    Operation(
        "CUMSUM",
        2,
        _infer_cumsum,
        _cumsum,
        FLOAT | INTEGERS,
        "CumsumOptions",
        {"exclusive": False, "reverse": False},
        traits=Trait.SUMS,
        axis=1,
    ),
    Operation(
        "SOFTMAX",
        1,
        _infer_softmax,
        lambda op, x: np.exp(_log_softmax(_widened(x) * op.options["beta"])),
        REAL,
        "SoftmaxOptions",
        {"beta": 1.0},
        INT8_2_INT16_3,
        XNNPACK_MAX_RANK,
        traits=Trait.SOFTMAX | Trait.IN_PLACE,
    ),
    Operation(
        "LOG_SOFTMAX",
        1,
        _infer_softmax,
        lambda _, x: _log_softmax(_widened(x)),
        FLOAT | INT8,
        versions=INT8_2,
        traits=Trait.SOFTMAX | Trait.APPROXIMATE,
    ),
]
