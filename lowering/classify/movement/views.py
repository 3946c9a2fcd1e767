"""Loads. An affine one is a view: a reshape, slice, pad or reversal. Any other is a GATHER."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import Labelled
from lowering.classify.tensors.strides import strided
from lowering.formula.core.index import extreme
from lowering.formula.core.linear import combine, linear, shifted, volume
from lowering.formula.core.nodes import Signed
from lowering.formula.core.ranges import INT32, Facts, bounds, within
from lowering.formula.core.terms import ZERO, Term, extent, integer, node, variable
from lowering.formula.indices.dimensions import Dimension, dimensions
from lowering.formula.indices.rotations import Strided, as_rotation
from lowering.formula.indices.tabulate import extremes, table_of
from lowering.graph.ir import Tensor

_MOST_STACKED_SLICES = 16
_MOST_SEGMENTS = 4
_MOST_ROTATED = 1 << 24
_MIRRORS: tuple[Literal["reflect"], Literal["symmetric"]] = ("reflect", "symmetric")


def view(lowerer: Lowerer, flat: Tensor, index: Term, name: str) -> Labelled:
    """flat[index]. Where the index is outside the tensor, the value is arbitrary."""
    offset, coefficients = linear(index)
    found = _untangled(dimensions(coefficients, lowerer.simplify.no_facts))
    if found and found[0].index.op != "var":
        inner = offset + sum(d.unit * d.low for d in found[1:])
        first = -(inner // found[0].unit)
        may_wrap = found[0].index.is_data and found[0].high > INT32[1]  # a negative i32 in a u32
        low = first if may_wrap else max(found[0].low, first)
        high = min(found[0].high, (flat.size - 1 - inner) // found[0].unit)
        if low > found[0].low and inner % found[0].unit + _width(found[1:]) >= found[0].unit:
            low -= 1  # the step before starts outside the tensor, but its inner digits reach in
        found[0] = replace(found[0], low=low, high=max(high, low))
    axes = [d.index if d.index.op == "var" else variable(d.high - d.low + 1) for d in found]
    start = offset + sum(d.unit * d.low for d in found)
    tensor = strided(lowerer.builder, flat, start, [(d.unit, d.high - d.low + 1) for d in found])
    value = Labelled(tensor, tuple(axis for axis in axes if axis.op == "var"))
    odd = {
        axis: shifted(d.index, -d.low)
        for axis, d in zip(axes, found, strict=True)
        if axis is not d.index and axis.op == "var"
    }
    value = _mirror_padded(lowerer, value, odd)
    is_static = not index.is_data and not value.is_constant
    slices = (_as_slices(at, extent(axis)) for axis, at in odd.items() if axis in value.axes)
    if is_static and not all(slices) and (rotated := _rotated(lowerer, flat, index, name)):
        return rotated
    for axis, position in odd.items():
        if axis in value.axes:
            value = _indexed(lowerer, value, axis, position, name)
    return value


def _rotated(lowerer: Lowerer, flat: Tensor, index: Term, name: str) -> Labelled | None:
    """flat[index] as two views with cyclic shifts between them, if it is that."""
    builder, axes = lowerer.builder, lowerer.layout.in_order(index.free)
    if all(atom.op == "var" for atom in linear(index)[1]) or volume(axes) > _MOST_ROTATED:
        return None
    if not (found := as_rotation(table_of(index, axes).ravel())):
        return None

    def taken(tensor: Tensor, cells: Strided) -> Tensor:
        return lowerer.layout.spread(view(lowerer, tensor, cells.index, name), cells.axes)

    tensor = builder.reshape(taken(flat, found.before), found.shape)
    for axis, (size, shift) in enumerate(zip(found.shape, found.shifts, strict=True)):
        if shift:
            ends = (size - shift, 1, shift), (0, 1, size - shift)
            parts = [_run(lowerer, tensor, axis, *end) for end in ends]
            tensor = builder.op("CONCATENATION", *parts, axis=axis)
    return Labelled(taken(builder.reshape(tensor, (tensor.size,)), found.after), axes)


def _untangled(found: list[Dimension]) -> list[Dimension]:
    """Dimensions that share a variable are indexed as one, with any that they then overlap."""
    shared = [
        n
        for n, d in enumerate(found)
        for other in found
        if other is not d and not d.index.free.isdisjoint(other.index.free)
    ]
    for n in range(1, len(found)):  # digits of one value can span more than the value does
        if _width(found[n:]) >= found[n - 1].unit:
            shared += [n, len(found) - 1]
    if not shared:
        return found
    first, end = min(shared), max(shared) + 1
    while True:
        unit = math.gcd(*(d.unit for d in found[first:end]))
        index = combine(0, ((d.index, d.unit // unit) for d in found[first:end]))
        joined = Dimension(unit, index, *(extremes(index, Facts()) or bounds(index)))
        if _width(found[end:]) >= unit:
            end = len(found)
        elif first and _width([joined, *found[end:]]) >= found[first - 1].unit:
            first -= 1
        else:
            return [*found[:first], joined, *found[end:]]


def _width(found: Sequence[Dimension]) -> int:
    return sum(d.unit * (d.high - d.low) for d in found)


def _mirror_padded(lowerer: Lowerer, value: Labelled, odd: dict[Term, Term]) -> Labelled:
    for mode in _MIRRORS if value.tensor.dtype != "float16" else ():  # which the op lacks
        pads = {
            a: found for a, p in odd.items() if a in value.axes and (found := _mirror(a, p, mode))
        }
        if pads and len(value.axes) <= 4:
            shaped = lowerer.layout.grouped(value, [(axis,) for axis in value.axes])
            amounts = [pads.get(axis, [0, 0]) for axis in value.axes]
            axes = tuple(
                next(iter(odd[axis].free)) if axis in pads else axis for axis in value.axes
            )
            value = Labelled(
                lowerer.builder.op("MIRROR_PAD", shaped, amounts, mode=mode.upper()), axes
            )
    return value


def _mirror(axis: Term, position: Term, mode: Literal["reflect", "symmetric"]) -> list[int] | None:
    if position.is_data or len(position.free) != 1:
        return None
    table, size = table_of(position, list(position.free)), extent(axis)
    before = int(table[0]) + (mode == "symmetric" and table[0] >= table[1])
    after = len(table) - size - before
    if min(before, after) < 0 or not 0 < max(before, after) < size:
        return None
    return (
        [before, after] if (np.pad(np.arange(size), (before, after), mode) == table).all() else None
    )


def _indexed(lowerer: Lowerer, value: Labelled, axis: Term, position: Term, name: str) -> Labelled:
    """`value` with `axis` taken at `position`."""
    layout, builder = lowerer.layout, lowerer.builder
    tensor, dimension, _ = layout.around(value, axis)
    at = value.axes.index(axis)
    others = value.axes[:at], value.axes[at + 1 :]
    if (
        not position.is_data
        and not value.is_constant
        and (found := _as_slices(position, extent(axis)))
    ):
        axes, runs = found
        parts = [_run(lowerer, tensor, dimension, *run) for run in runs]
        joined = builder.op("CONCATENATION", *parts, axis=dimension) if parts[1:] else parts[0]
        return Labelled(joined, (*others[0], *axes, *others[1]))
    last = extent(axis) - 1
    if lowerer.is_masked or not position.is_data:
        position = clamped_index(position, last)
    indices = lowerer.value(position)
    if (
        position.is_data
        and not lowerer.is_masked
        and not 0 <= bounds(position)[0] <= bounds(position)[1] <= last
    ):
        lowerer.promise(f"indices into `{name}` that come from data are in range")
    if not position.is_data and not value.is_constant:
        lowerer.miss("load/static-index", "GATHER", f"the index into `{name}` is not affine")
    gathered = builder.op(
        "GATHER", tensor, builder.reshape(indices.tensor, (indices.tensor.size,)), axis=dimension
    )
    return Labelled(gathered, (*others[0], *indices.axes, *others[1]))


def clamped_index(index: Term, last: int) -> Term:
    """An index that matters is in range, so it does not matter how the others wrap."""
    word = index if within(bounds(index), INT32) else node(Signed, (index,), "wrap", True)
    return extreme("min", extreme("max", word, ZERO), integer(last))


def _as_slices(
    position: Term, size: int
) -> tuple[Sequence[Term], list[tuple[int, int, int]]] | None:
    """The axes of `position`, and its values as a few runs of (first, step, count)."""
    axes = sorted(position.free, key=lambda axis: (extent(axis), axis.serial))
    if volume(axes) > 1 << 20:
        return None
    values = table_of(position, axes).reshape(-1)
    # What lies outside is never used. A run may overhang, but its padding must stay small.
    values = values.clip(-len(values) - size, len(values) + 2 * size)
    steps, runs, start = np.diff(values), list[tuple[int, int, int]](), 0
    most = _MOST_SEGMENTS if len(axes) == 1 else _MOST_STACKED_SLICES
    if len(axes) > 1 and any(atom.op != "var" for atom in linear(position)[1]):
        most = _MOST_SEGMENTS
    while start < len(values) and len(runs) < most:
        changes = np.flatnonzero(steps[start:] != steps[start : start + 1])
        count = int(changes[0]) + 1 if len(changes) else len(values) - start
        if count == 2 and len(values) > start + 2:  # a jump, not a run
            count = 1
        runs.append((int(values[start]), int(steps[start]) if count > 1 else 1, count))
        start += count
    return (axes, runs) if start == len(values) else None


def _run(
    lowerer: Lowerer, tensor: Tensor, dimension: int, first: int, step: int, count: int
) -> Tensor:
    builder, size = lowerer.builder, tensor.shape[dimension]

    def along(value: int, others: Sequence[int]) -> list[int]:
        return [*others[:dimension], value, *others[dimension + 1 :]]

    low, span = first + min(step, 0) * (count - 1), abs(step) * (count - 1) + 1
    before, after = max(-low, 0), max(low + span - size, 0)
    if before or after:
        tensor = builder.op(
            "PAD",
            tensor,
            [[before, after] if n == dimension else [0, 0] for n in range(tensor.rank)],
        )
    begins = along(low + before, [0] * tensor.rank)
    if abs(step) > 1:
        ends = along(low + before + span, tensor.shape)
        tensor = builder.op(
            "STRIDED_SLICE", tensor, begins, ends, along(abs(step), [1] * tensor.rank)
        )
    elif span < tensor.shape[dimension]:
        tensor = builder.op("SLICE", tensor, begins, along(span, tensor.shape))
    if step == 0:
        return (
            builder.op("CONCATENATION", *[tensor] * count, axis=dimension)
            if count <= 4
            else builder.op("TILE", tensor, along(count, [1] * tensor.rank))
        )
    return builder.op("REVERSE_V2", tensor, [dimension]) if step < 0 else tensor
