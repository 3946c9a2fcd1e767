"""Operations whose positions come from a tensor."""

from __future__ import annotations

import numpy as np

from lowering.graph.arrays import CODES_IN_A_BYTE, is_per_channel
from lowering.graph.ir import Op, Shape
from lowering.graph.operation import (
    ANY,
    BOOL,
    FLOAT,
    INT8,
    INTEGERS,
    Call,
    Operation,
    Result,
    axis_of,
    common_dtype,
    has_option,
    require,
)
from lowering.graph.traits import Trait


def _require_in_range(indices: np.ndarray, extents: Shape | int) -> None:
    require(np.all((indices >= 0) & (indices < extents)), "an index is out of range")


def _infer_gather(call: Call) -> list[Result]:
    table, indices, batch = call[0], call[1], call.options["batch_dims"]
    axis = axis_of(call.options["axis"], table.rank)
    require(indices.dtype in INTEGERS, "the indices must be int32 or int64")
    shared = 0 <= batch <= axis and table.shape[:batch] == indices.shape[:batch]
    require(shared, f"the first {batch} axes are not shared")
    return [(table.shape[:axis] + indices.shape[batch:] + table.shape[axis + 1 :], table.dtype)]


def _gather(op: Op, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    batch, axis = op.options["batch_dims"], op.options["axis"] % table.ndim
    _require_in_range(indices, table.shape[axis])
    if not batch:
        return np.take(table, indices, axis)
    picked = [
        np.take(table[at], indices[at], axis - batch) for at in np.ndindex(table.shape[:batch])
    ]
    return np.reshape(picked, op.output.shape)


def _infer_lookup(call: Call) -> list[Result]:
    rows, table = call[0], call[1]
    require(rows.dtype == "int32" and rows.rank == 1, "the rows must be a list of int32")
    grid = table.quantization
    is_by_row = grid and table.rank == 2 and not grid.axis and not grid.zero_points.any()
    require(is_by_row, "the table must be a matrix, quantized by row with no zero point")
    require(table.shape[1] % CODES_IN_A_BYTE.get(table.dtype, 1) == 0, "a row must be whole bytes")
    return [((rows.size, table.shape[1]), "float32")]


def _lookup(_: Op, rows: np.ndarray, table: np.ndarray) -> np.ndarray:
    _require_in_range(rows, len(table))
    return table[rows]


def _addressed(indices_shape: Shape, shape: Shape) -> Shape:
    """The shape of the slices of `shape` that a tensor of coordinates names."""
    require(indices_shape and indices_shape[-1] <= len(shape), "the coordinates are too long")
    return indices_shape[:-1] + shape[indices_shape[-1] :]


def _coordinates(indices: np.ndarray, shape: Shape) -> tuple[np.ndarray, ...]:
    _require_in_range(indices, shape[: indices.shape[-1]])
    return tuple(np.moveaxis(indices, -1, 0))


def _infer_gather_nd(call: Call) -> list[Result]:
    require(call[1].dtype in INTEGERS, "the indices must be int32 or int64")
    return [(_addressed(call[1].shape, call[0].shape), call[0].dtype)]


def _infer_scatter_nd(call: Call) -> list[Result]:
    shape = tuple(call.integers(2))
    require(call[0].dtype == "int32", "the indices must be int32")
    wanted = _addressed(call[0].shape, shape)
    require(call[1].shape == wanted and wanted, f"the updates must have an axis and be {wanted}")
    return [(shape, call[1].dtype)]


def _scatter_nd(op: Op, indices: np.ndarray, updates: np.ndarray, _: np.ndarray) -> np.ndarray:
    total = np.zeros(op.output.shape, updates.dtype)
    np.add.at(total, _coordinates(indices, total.shape), updates)
    return total


def _infer_update(call: Call) -> list[Result]:
    whole, part = call[0], call[1]
    fits = whole.rank == part.rank and np.all(np.less_equal(part.shape, whole.shape))
    require(fits, f"{part.shape} does not fit in {whole.shape}")
    require(call[2].shape == (whole.rank,) and call[2].dtype in INTEGERS, "each axis needs a start")
    return [(whole.shape, common_dtype([whole, part]))]


def _update(_: Op, whole: np.ndarray, part: np.ndarray, starts: np.ndarray) -> np.ndarray:
    starts = np.clip(starts, 0, np.subtract(whole.shape, part.shape))
    updated = whole.copy()
    updated[tuple(map(slice, starts, starts + part.shape))] = part
    return updated


OPERATIONS = [
    Operation(
        "GATHER",
        2,
        _infer_gather,
        _gather,
        ANY - {"uint32"},
        "GatherOptions",
        {"axis": 0, "batch_dims": 0},
        {"int8": 2, "bool": 3, "int16": 4, has_option("batch_dims"): 5},
        moves=True,
    ),
    Operation(
        "EMBEDDING_LOOKUP",
        2,
        _infer_lookup,
        _lookup,
        frozenset({"int2", "int4", "int8"}),
        versions={"int8": 3, "int4": 4, lambda op: is_per_channel(op.operands[1]): 4, "int2": 5},
        data=1,
    ),
    Operation(
        "GATHER_ND",
        2,
        _infer_gather_nd,
        lambda _, table, indices: table[_coordinates(indices, table.shape)],
        ANY - {"uint32"},
        versions={"int16": 3, "bool": 5},
        moves=True,
    ),
    Operation(
        "SCATTER_ND",
        3,
        _infer_scatter_nd,
        _scatter_nd,
        FLOAT | INTEGERS | INT8 | BOOL,
        data=1,
        traits=Trait.SUMS | Trait.REPEATS,
    ),
    Operation(
        "DYNAMIC_UPDATE_SLICE",
        3,
        _infer_update,
        _update,
        ANY - {"uint32", "uint8"},
        versions={lambda op: op.operands[2].dtype == "int64": 2, "float16": 3, "int16": 4},
        moves=True,
        traits=Trait.IN_PLACE,
    ),
]
