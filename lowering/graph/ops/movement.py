"""Operations that rearrange elements in a way that is known at compile time."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from lowering.graph.ir import Op, Shape
from lowering.graph.operation import (
    ANY,
    FLOAT,
    INT8,
    INT8_2,
    INT8_2_INT16_3,
    INTEGERS,
    NUMBERS,
    Call,
    Operation,
    Result,
    always,
    axis_of,
    broadcast,
    common_dtype,
    has_option,
    like_input,
    rank_above,
    require,
    with_margins,
)
from lowering.graph.traits import Trait

MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")

_movement = partial(Operation, moves=True)


def _shaped(rule: Callable[[Call], Any]) -> Callable[[Call], list[Result]]:
    """The shape rule of an op with one output, of its first operand's type."""
    return lambda call: [(tuple(rule(call)), call[0].dtype)]


def _per_axis(call: Call, position: int) -> list[int]:
    require(call[position].shape == (call[0].rank,), f"operand {position} needs a value per axis")
    return call.integers(position)


def _reshaped(call: Call) -> list[int]:
    shape = call.integers(1)
    known = math.prod(extent for extent in shape if extent != -1)
    if shape.count(-1) == 1 and known:
        shape[shape.index(-1)] = call[0].size // known
    fits = math.prod(shape) == call[0].size and min(shape, default=0) >= 0
    require(fits, f"{call[0].shape} cannot become {shape}")
    return shape


def _transposed(call: Call) -> list[int]:
    order = _per_axis(call, 1)
    require(sorted(order) == list(range(call[0].rank)), f"{order} is not a permutation")
    return [call[0].shape[axis] for axis in order]


def _sliced(call: Call) -> list[int]:
    shape = []
    for extent, start, size in zip(
        call[0].shape, *(_per_axis(call, i) for i in (1, 2)), strict=True
    ):
        size = extent - start if size == -1 else size
        require(0 <= start <= start + size <= extent, f"[{start}:{start + size}] is out of range")
        shape.append(size)
    return shape


def _slice(op: Op, x: np.ndarray, begin: np.ndarray, _: np.ndarray) -> np.ndarray:
    return x[tuple(map(slice, begin, begin + op.output.shape))]


def strided_index(call: Call) -> tuple[Any, ...]:
    """The NumPy index that a STRIDED_SLICE stands for."""
    index: list[Any] = []
    bounds = zip(call.integers(1), call.integers(2), call.integers(3), strict=True)
    for axis, (start, stop, step) in enumerate(bounds):
        open_start, open_stop, rest, new, shrink = (call.options[m] >> axis & 1 for m in MASKS)
        require(step, "a stride is zero")
        ranged = slice(None if open_start else start, None if open_stop else stop, step)
        index.append(... if rest else None if new else start if shrink else ranged)
    return tuple(index)


def _strided(call: Call) -> Shape:
    require(call[1].shape == call[2].shape == call[3].shape, "the bounds differ in length")
    require(call[1].size <= call[0].rank or call.options["new_axis_mask"], "too many bounds")
    return np.broadcast_to(False, call[0].shape)[strided_index(call)].shape


def _padded(call: Call) -> list[int]:
    require(call[1].shape == (call[0].rank, 2), "the paddings must be [rank, 2]")
    margins = call.integers(1)
    require(min(margins, default=0) >= 0, "a padding is negative")
    if (value := call.optional(2)) is not None:
        require(value.size == 1 and value.dtype == call[0].dtype, "the value must be one element")
    return [extent + sum(margins[2 * i : 2 * i + 2]) for i, extent in enumerate(call[0].shape)]


def _pad(op: Op, x: np.ndarray, margins: np.ndarray, value: np.ndarray | None = None) -> np.ndarray:
    quantization = op.output.quantization
    zero = np.ravel(quantization.zero_points)[0] if quantization else 0
    return with_margins(x, margins.tolist(), zero if value is None else value.item())


def _mirrored(call: Call) -> list[int]:
    shape = _padded(call)
    widest = np.subtract(call[0].shape, call.options["mode"] == "REFLECT")
    require(np.all(widest >= np.reshape(call.integers(1), (-1, 2)).T), "a padding is too wide")
    return shape


def _infer_reverse(call: Call) -> list[Result]:
    axes = sorted(axis_of(axis, call[0].rank) for axis in call.integers(1))
    adjacent = axes and axes == list(range(axes[0], axes[-1] + 1))
    require(call[1].rank == 1 and adjacent, "the axes must be a list of neighbours")
    return like_input(call)


def _concatenated(call: Call) -> list[int]:
    parts = [call[position] for position in range(len(call.inputs))]
    common_dtype(parts)
    axis = axis_of(call.options["axis"], parts[0].rank)
    others = {(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, f"the parts differ on an axis other than {axis}")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return shape


def _pieces(shape: Shape, dtype: str, axis: int, sizes: list[int]) -> list[Result]:
    require(sum(sizes) == shape[axis], f"{sizes} do not add up to {shape[axis]}")
    return [((*shape[:axis], size, *shape[axis + 1 :]), dtype) for size in sizes]


def _infer_split(call: Call) -> list[Result]:
    x, count = call[1], call.options["num_splits"]
    require(count > 0, "num_splits must be given")
    axis = axis_of(call.integers(0)[0], x.rank)
    return _pieces(x.shape, x.dtype, axis, [x.shape[axis] // count] * count)


def _infer_split_v(call: Call) -> list[Result]:
    x, sizes = call[0], call.integers(1)
    axis = axis_of(call.integers(2)[0], x.rank)
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return _pieces(x.shape, x.dtype, axis, sizes)


def _split(op: Op, x: np.ndarray, axis: np.ndarray) -> list[np.ndarray]:
    ends = np.cumsum([piece.shape[axis.item()] for piece in op.outputs])
    return np.split(x, ends[:-1], axis.item())


def _piece_count(op: Op) -> Mapping[str, Any]:
    return {"num_splits": len(op.outputs)}


def _broadcast_to(call: Call) -> Shape:
    shape = tuple(call.integers(1))
    require(broadcast(call[0].shape, shape) == shape, f"{call[0].shape} cannot become {shape}")
    return shape


def _tiled(call: Call) -> list[int]:
    return [extent * count for extent, count in zip(call[0].shape, _per_axis(call, 1), strict=True)]


def _depth_to_space_shape(call: Call) -> Shape:
    shape, block = call[0].shape, call.options["block_size"]
    require(len(shape) == 4 and shape[3] % block**2 == 0, "the depth is not made of whole blocks")
    return shape[0], shape[1] * block, shape[2] * block, shape[3] // block**2


def _depth_to_space(op: Op, x: np.ndarray) -> np.ndarray:
    block = op.options["block_size"]
    return x.reshape(*x.shape[:3], block, block, -1).swapaxes(2, 3).reshape(op.output.shape)


def _space_to_depth_shape(call: Call) -> Shape:
    shape, block = call[0].shape, call.options["block_size"]
    fits = len(shape) == 4 and shape[1] % block == shape[2] % block == 0
    require(fits, "the image is not made of whole blocks")
    return shape[0], shape[1] // block, shape[2] // block, shape[3] * block**2


def _space_to_depth(op: Op, x: np.ndarray) -> np.ndarray:
    block, (batch, height, width, _) = op.options["block_size"], op.output.shape
    return x.reshape(batch, height, block, width, block, -1).swapaxes(2, 3).reshape(op.output.shape)


def _padding(kind: str, arity: int) -> Operation:
    return _movement(
        kind,
        arity,
        _shaped(_padded),
        _pad,
        ANY - {"uint32"},
        versions={"int8": 2, "int16": 3, rank_above(4): 4, "bool": 5},
        max_rank=5,
        traits=Trait.REPEATS | Trait.BLOCKWISE,
        per_axis={1: [0, 0]},
    )


OPERATIONS = [
    _movement(
        "RESHAPE",
        2,
        _shaped(_reshaped),
        lambda op, x, _: x.reshape(op.output.shape),
        ANY | {"uint16"},
        traits=Trait.VIEW,
    ),
    _movement(
        "TRANSPOSE",
        2,
        _shaped(_transposed),
        lambda _, x, order: x.transpose(order),
        ANY,
        versions={"int8": 2, "bool": 3, rank_above(4): 4, "int16": 5, rank_above(5): 6},
        max_rank=6,
        traits=Trait.VIEW,
    ),
    _movement(
        "SLICE",
        3,
        _shaped(_sliced),
        _slice,
        ANY,
        versions={"int8": 2, "int16": 4, rank_above(4): 5, "uint32": 6, "float16": 8},
        traits=Trait.BLOCKWISE,
        per_axis={1: 0, 2: None},
    ),
    _movement(
        "STRIDED_SLICE",
        4,
        _shaped(_strided),
        lambda op, x, *_: x[strided_index(Call(op.inputs, op.options))],
        ANY,
        "StridedSliceOptions",
        dict.fromkeys(MASKS, 0),
        {
            "int8": 2,
            "bool": 3,
            rank_above(4): 4,
            has_option("ellipsis_mask"): 6,
            has_option("new_axis_mask"): 6,
            "uint32": 7,
        },
        per_axis={1: 0, 2: None, 3: 1},
    ),
    _padding("PAD", 2),
    _padding("PADV2", 3),
    _movement(
        "MIRROR_PAD",
        2,
        _shaped(_mirrored),
        lambda op, x, margins: np.pad(x, margins, op.options["mode"].lower()),
        NUMBERS,
        "MirrorPadOptions",
        {"mode": "REFLECT"},
        INT8_2_INT16_3,
        per_axis={1: [0, 0]},
    ),
    _movement(
        "REVERSE_V2",
        2,
        _infer_reverse,
        lambda _, x, axes: np.flip(x, tuple(axes)),
        ANY - {"uint32"},
        versions={"bool": 2, "int8": 3},
        axis=1,
    ),
    _movement(
        "CONCATENATION",
        range(1, sys.maxsize),
        _shaped(_concatenated),
        lambda op, *parts: np.concatenate(parts, op.options["axis"]),
        ANY,
        "ConcatenationOptions",
        {"axis": 0},
        {"int8": 2, "int16": 3, "uint32": 4, "float16": 6},
        max_rank=6,
        traits=Trait.BLOCKWISE,
    ),
    _movement(
        "SPLIT",
        2,
        _infer_split,
        lambda op, axis, x: _split(op, x, axis),
        NUMBERS,
        "SplitOptions",
        {"num_splits": 0},
        {"int8": 2, "int32": 3, "int16": 4},
        max_rank=6,
        data=1,
        traits=Trait.BLOCKWISE,
        axis=0,
    ),
    _movement(
        "SPLIT_V",
        3,
        _infer_split_v,
        lambda op, x, _, axis: _split(op, x, axis),
        NUMBERS,
        "SplitVOptions",
        versions=INT8_2,
        derived=_piece_count,
        axis=2,
    ),
    _movement(
        "BROADCAST_TO",
        2,
        _shaped(_broadcast_to),
        lambda op, x, _: np.broadcast_to(x, op.output.shape),
        ANY,
        versions={always: 2, "int8": 3, "int16": 3},
        traits=Trait.REPEATS | Trait.FLOAT_ONLY,
    ),
    _movement(
        "TILE",
        2,
        _shaped(_tiled),
        lambda _, x, counts: np.tile(x, counts),
        ANY,
        versions={"int8": 3},
        traits=Trait.REPEATS,
        per_axis={1: 1},
    ),
    _movement(
        "DEPTH_TO_SPACE",
        1,
        _shaped(_depth_to_space_shape),
        _depth_to_space,
        FLOAT | INTEGERS | INT8,
        "DepthToSpaceOptions",
        {"block_size": 1},
        INT8_2,
        traits=Trait.FLOAT_ONLY,
    ),
    _movement(
        "SPACE_TO_DEPTH",
        1,
        _shaped(_space_to_depth_shape),
        _space_to_depth,
        FLOAT | INTEGERS | INT8,
        "SpaceToDepthOptions",
        {"block_size": 1},
        INT8_2,
        traits=Trait.FLOAT_ONLY,
    ),
]
