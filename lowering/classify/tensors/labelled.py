"""Tensors whose axes are index variables, and the data movement that lines them up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from grammar.frozen import frozen
from lowering.formula.core.linear import volume
from lowering.formula.core.terms import Term, extent
from lowering.formula.indices.tabulate import where_varying
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor
from lowering.graph.lazy import deferred, reshaped
from lowering.graph.repeats import repeat

Axes = tuple[Term, ...]
Groups = Sequence[Sequence[Term]]
KINDS = {
    "min": "MINIMUM", "max": "MAXIMUM", "abs": "ABS", "sign": "SIGN", "floor": "FLOOR",
    "ceil": "CEIL", "round": "ROUND", "sqrt": "SQRT", "rsqrt": "RSQRT", "exp": "EXP", "log": "LOG",
    "pow": "POW", "sin": "SIN", "cos": "COS", "tanh": "TANH", "atan2": "ATAN2", "lt": "LESS",
    "le": "LESS_EQUAL", "eq": "EQUAL", "mul": "MUL", "divide": "DIV", "neg": "NEG",
    "and": "LOGICAL_AND", "or": "LOGICAL_OR",
}  # fmt: skip
_REDUCTIONS = {
    "add": "SUM",
    "mul": "REDUCE_PROD",
    "max": "REDUCE_MAX",
    "min": "REDUCE_MIN",
    "or": "REDUCE_ANY",
    "and": "REDUCE_ALL",
}


@frozen
class Labelled:
    """`tensor`, whatever its shape, holds a value for each point of `axes`, row by row."""

    tensor: Tensor
    axes: Axes

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    def dimensions(self) -> list[Axes] | None:
        """The axes that make up each dimension of the tensor, if they line up."""
        groups, remaining = [], list(self.axes)
        for size in self.tensor.shape:
            group: list[Term] = []
            while volume(group) < size and remaining:
                group.append(remaining.pop(0))
            if volume(group) != size:
                return None
            groups.append(tuple(group))
        return groups


class Layout:
    """`ranks` orders axes as the output will want them; any other comes after those."""

    def __init__(self, builder: Builder, ranks: dict[Term, float]) -> None:
        self.builder, self.ranks = builder, ranks

    def rank(self, axis: Term) -> tuple[float, int]:
        return self.ranks.get(axis, math.inf), axis.serial

    def in_order(self, axes: Iterable[Term]) -> Axes:
        return tuple(sorted(axes, key=self.rank))

    def constant(self, values: np.ndarray, axes: Sequence[Term]) -> Labelled:
        """`values`, without the axes along which they do not vary."""
        values, varying = where_varying(values, axes)
        return Labelled(self.builder.constant(np.array(values, order="C")), tuple(varying))

    def scalar(self, value: Any, dtype: str) -> Labelled:
        return Labelled(self.builder.constant(np.array(value, dtype)), ())

    def permuted(self, value: Labelled, order: Sequence[Term]) -> Tensor:
        """The tensor with its axes in the order that they have in `order`."""
        target = [axis for axis in order if axis in value.axes]
        runs: list[list[Term]] = []
        for previous, axis in zip((None, *value.axes), value.axes, strict=False):
            if previous is None or target.index(axis) != target.index(previous) + 1:
                runs.append([])
            runs[-1].append(axis)
        if len(runs) < 2:
            return value.tensor
        permutation = sorted(range(len(runs)), key=lambda n: target.index(runs[n][0]))
        merged = self.builder.reshape(value.tensor, tuple(map(volume, runs)))
        return self.builder.op("TRANSPOSE", merged, permutation)

    def grouped(self, value: Labelled, groups: Groups, *, broadcasts: bool = False) -> Tensor:
        """One dimension for each group. With `broadcasts`, a group that is absent has size 1."""
        if broadcasts:
            groups = [
                group if any(axis in value.axes for axis in group) else () for group in groups
            ]
        order = [axis for group in groups for axis in group]
        return self.builder.reshape(self.spread(value, order), tuple(map(volume, groups)))

    def values(self, constant: Labelled, groups: Groups) -> np.ndarray:
        """A constant written out in full, with one dimension for each group.

        Call it, like anything that reads a weight's values, only within `Builder.derive`.
        """
        order = [axis for group in groups for axis in group]
        data = self.permuted(constant, order).data
        assert data is not None
        own = [extent(axis) if axis in constant.axes else 1 for axis in order]
        whole, full = reshaped(data, own), tuple(extent(axis) for axis in order)
        if whole.shape != full:
            whole = deferred(np.broadcast_to, whole, full, shape=full, dtype=data.dtype)
        return reshaped(whole, [volume(group) for group in groups])

    def spread(self, value: Labelled, order: Sequence[Term]) -> Tensor:
        """A tensor with a value for each point of `order`."""
        tensor = self.permuted(value, order)
        groups = itertools.groupby(order, lambda axis: axis not in value.axes)
        runs = [(volume(run), is_new) for is_new, run in groups]
        return repeat(self.builder, tensor, runs) if any(is_new for _, is_new in runs) else tensor

    def joint_order(self, operands: Sequence[Labelled]) -> Axes:
        """The order of the largest operand, with the others' axes put in where they belong."""

        def claim(value: Labelled) -> tuple[bool, int, bool]:
            is_as_wanted = value.axes == self.in_order(value.axes)
            return not value.is_constant, volume(value.axes), is_as_wanted

        order = list(max(operands, key=claim).axes)
        for value in operands:
            for position, axis in enumerate(value.axes):
                if axis in order:
                    continue
                place = self.place_for(axis, order)
                if not value.is_constant:  # a constant is transposed for free
                    earlier = [order.index(other) + 1 for other in value.axes[:position]]
                    later = [
                        order.index(other) for other in value.axes[position:] if other in order
                    ]
                    place = min([max([place, *earlier]), *later])
                order.insert(place, axis)
        return tuple(order)

    def place_for(self, axis: Term, order: Sequence[Term]) -> int:
        """Where `axis` goes in `order`, by its rank."""
        later = (n for n, other in enumerate(order) if self.rank(other) > self.rank(axis))
        return next(later, len(order))

    def apply(self, kind: str, *operands: Labelled, **options: Any) -> Labelled:
        """An element-wise operation, with implicit broadcasting."""
        if len(operands) == 1:
            return Labelled(self.builder.op(kind, operands[0].tensor, **options), operands[0].axes)
        order = self.joint_order(operands)

        def holders(axis: Term) -> tuple[bool, ...]:
            return tuple(axis in value.axes for value in operands)

        whole = [value for value in operands if value.axes == order and not value.is_constant]
        groups = whole[0].dimensions() if whole else None
        if groups is None or len(groups) > 4 or any(len(set(map(holders, g))) > 1 for g in groups):
            groups = [tuple(run) for _, run in itertools.groupby(order, holders)] or [()]
        tensors = []
        for value in operands:
            if kind == "ATAN2":  # which does not broadcast
                tensors.append(self.grouped(value, groups))
                continue
            shape = tuple(volume(axis for axis in group if axis in value.axes) for group in groups)
            while value.axes != order and shape and shape[0] == 1:
                shape = shape[1:]
            tensors.append(self.builder.reshape(self.permuted(value, order), shape))
        return Labelled(self.builder.op(kind, *tensors, **options), order)

    def cast(self, value: Labelled, dtype: str) -> Labelled:
        return value if value.tensor.dtype == dtype else self.apply("CAST", value, dtype=dtype)

    def bitcast(self, value: Labelled, dtype: str) -> Labelled:
        return value if value.tensor.dtype == dtype else self.apply("BITCAST", value, dtype=dtype)

    def reduce(self, op: str, value: Labelled, axes: Sequence[Term]) -> Labelled:
        if op in ("add", "mul"):  # for which a repeated value counts each time
            order = (*value.axes, *(axis for axis in axes if axis not in value.axes))
            value = Labelled(self.spread(value, order), order)
        if not any(axis in value.axes for axis in axes):
            return value
        runs = [
            (is_reduced, tuple(run))
            for is_reduced, run in itertools.groupby(value.axes, axes.__contains__)
        ]
        groups = value.dimensions()
        if (
            groups
            and len(groups) <= 4
            and all(len({axis in axes for axis in group}) < 2 for group in groups)
        ):
            runs = [(bool(group) and group[0] in axes, group) for group in groups]
        tensor = self.builder.reshape(value.tensor, tuple(volume(run) for _, run in runs))
        positions = [n for n, (is_reduced, _) in enumerate(runs) if is_reduced]
        result = self.builder.op(_REDUCTIONS[op], tensor, positions, keep_dims=True)
        return Labelled(result, tuple(axis for axis in value.axes if axis not in axes))

    def around(self, value: Labelled, axis: Term) -> tuple[Tensor, int, Axes]:
        """The tensor with `axis` as a dimension of its own, that dimension, and all of its axes."""
        order = value.axes if axis in value.axes else (*value.axes, axis)
        before, after = order[: order.index(axis)], order[order.index(axis) + 1 :]
        groups = [group for group in (before, (axis,), after) if group]
        return self.grouped(value, groups), int(bool(before)), order
