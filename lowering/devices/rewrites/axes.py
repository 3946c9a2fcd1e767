"""The same op on other axes: fewer of them, or the number that a device wants."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby

from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import ARG_REDUCTIONS, ELEMENTWISE, REDUCTIONS, SOFTMAXES
from lowering.graph.shapes import with_rank

Groups = list[list[int]]


def sliced(tensor: Tensor, axis: int, start: int, count: int, out: Builder) -> Tensor:
    if count == tensor.shape[axis]:
        return tensor
    begin, size = [0] * tensor.rank, list(tensor.shape)
    begin[axis], size[axis] = start, count
    return out.op("SLICE", tensor, begin, size)


def split_as_slices(out: Builder, op: Op) -> list[Tensor]:
    """Each part of a split is a slice."""
    whole, position = (op.operands[1], 0) if op.kind == "SPLIT" else (op.operands[0], 2)
    (axis,) = op.integers(position)
    counts = [part.shape[axis] for part in op.outputs]
    starts = accumulate(counts, initial=0)
    return [sliced(whole, axis, start, n, out) for start, n in zip(starts, counts, strict=False)]


def to_rank(out: Builder, op: Op, rank: int, trailing: int = 0) -> Tensor | None:
    """Neighbouring axes that the op treats alike are one axis, and axes of extent 1 may be added.

    `trailing` of those come last, and the rest first.
    """
    if op.kind == "TRANSPOSE":
        return _transpose_to_rank(out, op, rank)
    if op.kind == "BATCH_MATMUL":
        return _one_batch_axis(out, op, rank)
    if trailing and op.kind in SOFTMAXES:
        return None
    if (roles := _roles(op)) is None or len(groups := _groups(roles) + [[]] * trailing) > rank:
        return None
    groups = [[] for _ in range(rank - len(groups))] + groups
    if groups == [[axis] for axis in range(len(roles))] and _has_one_rank(op):
        return None
    return _regrouped(out, op, groups, len(roles))


def _is_pointwise(op: Op) -> bool:
    return op.kind in ELEMENTWISE or op.kind in ("QUANTIZE", "DEQUANTIZE")


def _has_one_rank(op: Op) -> bool:
    return not _is_pointwise(op) or len({tensor.rank for tensor in op.operands}) == 1


def _roles(op: Op) -> list[Hashable] | None:
    """What the op does along each axis. Equal neighbours can merge, and None can be dropped."""
    shape = op.operands[0].shape
    if _is_pointwise(op):
        shapes = [with_rank(tensor.shape, op.output.rank) for tensor in op.operands]
        columns = zip(*shapes, strict=True)
        return [tuple(n == 1 for n in column) if max(column) > 1 else None for column in columns]
    if op.kind in REDUCTIONS:
        special = {axis % len(shape): "reduced" for axis in op.integers(1)}
    elif (axes := _lone_axes(op)) is not None:
        special = {axis % len(shape): f"axis {axis}" for axis in axes}
    else:
        return None
    return [special.get(axis, "kept" if n > 1 else None) for axis, n in enumerate(shape)]


def _lone_axes(op: Op) -> list[int] | None:
    """The axes that must stay as they are, or None for an op that cannot be regrouped."""
    before, after = op.operands[0].shape, op.output.shape
    if op.kind in SOFTMAXES:
        return [-1]
    if op.kind == "CONCATENATION":
        return [op.options["axis"]]
    if op.kind in (*ARG_REDUCTIONS, "CUMSUM", "REVERSE_V2"):
        return op.integers(1)
    if op.kind in ("PAD", "PADV2", "MIRROR_PAD", "TILE", "SLICE"):
        return [axis for axis in range(len(before)) if before[axis] != after[axis]]
    if op.kind == "STRIDED_SLICE" and not any(op.options.values()):
        steps = op.integers(3)
        return [a for a in range(len(before)) if before[a] != after[a] or steps[a] != 1]
    return None


def _groups(roles: Sequence[Hashable]) -> Groups:
    axes = [axis for axis, role in enumerate(roles) if role is not None]
    return [list(group) for _, group in groupby(axes, roles.__getitem__)]


def _merged(shape: Shape, groups: Groups) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def _regrouped(out: Builder, op: Op, groups: Groups, rank: int) -> Tensor:
    def view(tensor: Tensor) -> Tensor:
        return out.reshape(tensor, _merged(with_rank(tensor.shape, rank), groups))

    def positions(axes: list[int]) -> list[int]:
        return [i for i, group in enumerate(groups) if any(a % rank in group for a in axes)]

    if op.kind == "CONCATENATION":
        (axis,) = positions([op.options["axis"]])
        return out.copy(op, [view(tensor) for tensor in op.operands], axis=axis)[0]
    if _is_pointwise(op) or len(op.operands) == 1:
        return out.copy(op, [view(tensor) for tensor in op.operands])[0]
    x = view(op.operands[0])
    if op.kind in REDUCTIONS:
        return out.copy(op, [x, positions(op.integers(1))], keep_dims=True)[0]
    if op.kind == "REVERSE_V2":
        return out.copy(op, [x, positions(op.integers(1))])[0]
    if op.kind in (*ARG_REDUCTIONS, "CUMSUM"):
        return out.copy(op, [x, *positions(op.integers(1))])[0]
    return out.copy(op, [x, *_per_axis_operands(op, groups, x.shape)])[0]


def _per_axis_operands(op: Op, groups: Groups, shape: Shape) -> list:
    """The op's lists with an entry for each axis, now with one for each group."""
    lone = _lone_axes(op) or []

    def regrouped(values: Sequence, neutral: Sequence) -> list:
        pairs = zip(groups, neutral, strict=True)
        return [values[group[0]] if group and group[0] in lone else idle for group, idle in pairs]

    first, rank = op.integers(1), len(groups)
    if op.kind == "TILE":
        return [regrouped(first, [1] * rank)]
    if op.kind == "SLICE":
        return [regrouped(first, [0] * rank), regrouped(op.output.shape, shape)]
    if op.kind == "STRIDED_SLICE":
        ends, steps = regrouped(op.integers(2), shape), regrouped(op.integers(3), [1] * rank)
        return [regrouped(first, [0] * rank), ends, steps]
    margins = list(zip(first[0::2], first[1::2], strict=True))
    return [regrouped(margins, [(0, 0)] * rank), *op.operands[2:]]


def _one_batch_axis(out: Builder, op: Op, rank: int) -> Tensor | None:
    """The batch axes of a product are one, if neither operand broadcasts along only some."""
    batches = {math.prod(tensor.shape[:-2]) for tensor in (*op.operands, op.output)}
    if rank != 3 or op.output.rank <= 3 or len(batches - {1}) > 1:
        return None
    stacks = [out.reshape(t, (math.prod(t.shape[:-2]), *t.shape[-2:])) for t in op.operands]
    return out.copy(op, stacks)[0]


def _transpose_to_rank(out: Builder, op: Op, rank: int) -> Tensor | None:
    """Axes that are neighbours both before and after move as one."""
    x = op.operands[0]
    order = [axis % x.rank for axis in op.integers(1) if x.shape[axis] > 1]
    place = {axis: position for position, axis in enumerate(order)}
    runs = groupby(enumerate(sorted(order)), lambda pair: place[pair[1]] - pair[0])
    groups = [[axis for _, axis in run] for _, run in runs]
    if len(groups) != rank or rank == x.rank:
        return None
    permutation = sorted(range(rank), key=lambda group: place[groups[group][0]])
    return out.op("TRANSPOSE", out.reshape(x, _merged(x.shape, groups)), permutation)


def transpose_in_steps(out: Builder, op: Op) -> Tensor | None:
    """Any order is reached by moving one axis forward at a time, which takes four axes at most."""
    x, order = op.operands[0], op.integers(1)
    if x.rank <= 4 or x.data is not None:
        return None
    shape, now = x.shape, list(range(x.rank))
    for position, axis in enumerate(each % len(shape) for each in order):
        if (found := now.index(axis)) > position:
            groups = [now[:position], now[position:found], [axis], now[found + 1 :]]
            x = out.op("TRANSPOSE", out.reshape(x, _merged(shape, groups)), [0, 2, 1, 3])
            now.insert(position, now.pop(found))
    return x
