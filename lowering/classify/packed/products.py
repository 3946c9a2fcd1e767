"""FULLY_CONNECTED with packed weights. The input is padded or reordered where blocks need that."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.packed.cells import run_length
from lowering.classify.packed.decoding import Matrix, Runs
from lowering.classify.packed.matrices import (
    SHORTEST_BLOCK,
    block_form,
    is_packed,
    packed_weights,
    stored,
    widened,
    with_matrix,
)
from lowering.classify.tensors.labelled import Axes
from lowering.formula.core.linear import linear, volume
from lowering.formula.core.nodes import Load, loads_of
from lowering.formula.core.terms import REAL_ONE, Term
from lowering.formula.floats.algebra import factors, product, with_factors
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor

_MOST_PADDING = 1 / 8


def packed_product(
    lowerer: Lowerer, data: Tensor, weights: Term, rows: Axes, columns: Axes
) -> Tensor | None:
    """`data` times the transposed matrix of `weights`, if those are made of more than float32."""
    if isinstance(weights, Load):
        shape = volume(rows), volume(columns)
        halves = packed_weights(lowerer, weights, rows, columns, shape)
        return halves and lowerer.builder.op("FULLY_CONNECTED", data, halves, None)
    if not is_packed(lowerer, weights):
        return None
    return with_matrix(lowerer, weights, rows, columns, _fully_connected, data)


def _fully_connected(builder: Builder, matrix: Matrix, data: Tensor) -> Tensor:
    bare, gains = _without_gains(matrix)
    grouped = _with_groups_together(bare)
    padded = _with_whole_blocks(grouped or bare)
    if (found := stored(padded)) is None:
        names = (load.cell.array.name for load in loads_of(matrix.term))
        floats = builder.constant(matrix.lazy(), name=next(names))
        return builder.op("FULLY_CONNECTED", data, floats, None)
    if gains is not None:
        data = builder.op("MUL", data, gains)
    if grouped:
        data = builder.op("GATHER", data, grouped.columns.positions.astype(np.int32), axis=1)
    if spare := len(padded.columns) - len(matrix.columns):
        data = builder.op("PAD", data, [[0, 0], [0, spare]])
    # Halves are widened only once, as the model loads, if nothing else is done to them.
    scale = found.scale
    is_by_row = found.is_by_row and found.codes.shape[1] == 1
    is_after = is_by_row and found.dtype == "float16" and [k for k, _ in found.steps] == ["MUL"]
    if is_after:
        found = replace(found, scale=np.ones(()))
    sums = builder.op("FULLY_CONNECTED", data, widened(builder, found, padded.shape), None)
    return builder.op("MUL", sums, scale.ravel()) if is_after else sums


def _without_gains(matrix: Matrix) -> tuple[Matrix, np.ndarray | None]:
    """A factor for each column, as SmoothQuant has, is one for each element of the input."""
    runs, axes = Runs(matrix.columns, matrix.weights), matrix.columns.axes
    gains = [
        factor
        for factor in factors(matrix.term)[1]
        if isinstance(factor, Load)
        and factor.free.issubset(axes)
        and factor.free < matrix.term.free
        and 0 < runs.length(factor) < SHORTEST_BLOCK
    ]
    if not gains or not set(gains).isdisjoint(factors(matrix.term)[2]):
        return matrix, None
    rest = with_factors(matrix.term, lambda factor: REAL_ONE if factor in gains else factor)
    values = matrix.columns.values(product(1, gains), matrix.weights)
    return replace(matrix, term=product(factors(matrix.term)[0], [rest])), values.copy()


def _with_groups_together(matrix: Matrix) -> Matrix | None:
    """Where a table names each column's block, as GPTQ's does, the columns sorted by that."""
    atoms = (atom for load in loads_of(matrix.term) for atom in linear(load.args[0])[1])
    for atom in atoms:
        if atom.is_data and atom.free and atom.free.issubset(matrix.columns.axes):
            groups = matrix.columns.values(atom, matrix.weights)
            order = np.argsort(groups, kind="stable")
            if 0 < run_length(groups) < SHORTEST_BLOCK <= run_length(groups[order]):
                return replace(matrix, columns=matrix.columns[order])
    return None


def _with_whole_blocks(matrix: Matrix) -> Matrix:
    """A short last block is filled up with its last column."""
    count, length = len(matrix.columns), block_form(matrix, matrix.columns)[1]
    spare = -count % length if length >= SHORTEST_BLOCK else 0
    if not spare or spare > _MOST_PADDING * count and math.gcd(count, length) >= SHORTEST_BLOCK:
        return matrix
    return replace(matrix, columns=matrix.columns[np.arange(count + spare).clip(max=count - 1)])
