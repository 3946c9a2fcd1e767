"""Slices, pads and concatenations that undo or repeat each other, as those of an arena do."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.fuse.queries import scalar
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ELEMENTWISE
from lowering.graph.operation import Call
from lowering.graph.ops.movement import strided_index
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.table import takes

# XNNPACK takes every SLICE, but no SPLIT_V, and only this many pieces or parts.
MOST_DELEGATED_PIECES, MOST_DELEGATED_PARTS = 4, 5
ENLARGING = ("CONCATENATION", "PAD", "PADV2", "BROADCAST_TO")


def _slice(graph: Editor, x: Tensor, begin: Sequence[int], size: Sequence[int]) -> Tensor:
    return x if tuple(size) == x.shape else graph.op("SLICE", x, list(begin), list(size))


def _with(values: Sequence[int], axis: int, value: int) -> list[int]:
    return [*values[:axis], value, *values[axis + 1 :]]


def _concatenate(graph: Editor, parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else graph.op("CONCATENATION", *parts, axis=axis)


def margins_of(pad: Op) -> np.ndarray:
    return np.reshape(pad.integers(1), (-1, 2))


def fill_of(pad: Op) -> float | None:
    """What a PAD or PADV2 fills with, if that is a plain constant."""
    if pad.output.quantization:
        return None
    return 0 if pad.kind == "PAD" else scalar(pad.operands[2])


def picked_by(op: Op) -> list[range] | None:
    """The positions that a slice takes on each axis, if it keeps the axes."""
    if op.kind == "SLICE":
        return [range(a, a + n) for a, n in zip(op.integers(1), op.output.shape, strict=True)]
    x, index = op.operands[0], strided_index(Call(op.inputs, op.options))
    if len(index) != x.rank or not all(isinstance(part, slice) for part in index):
        return None
    return [range(extent)[part] for extent, part in zip(x.shape, index, strict=True)]


def _gathered_run(graph: Editor, op: Op) -> Tensor | None:
    x, indices = op.operands
    if indices.data is None or op.options["batch_dims"] or not indices.size:
        return None
    axis, picks = op.options["axis"] % x.rank, op.integers(1)
    is_inside = picks[0] >= 0 and picks[-1] < x.shape[axis]
    if not (is_inside and np.all(np.diff(picks) == 1) and takes("SLICE", x)) or graph.is_static(x):
        return None
    run = _slice(graph, x, _with([0] * x.rank, axis, picks[0]), _with(x.shape, axis, len(picks)))
    return graph.reshape(run, op.output.shape)


@rule("STRIDED_SLICE", "GATHER")
def slice_without_strides(graph: Editor, op: Op) -> Tensor | None:
    """A STRIDED_SLICE, or a GATHER at constant indices, whose steps are all 1 is a SLICE."""
    if op.kind == "GATHER":
        return _gathered_run(graph, op)
    picked = picked_by(op)
    if not picked or not all(len(run) == 1 or (run and run.step == 1) for run in picked):
        return None
    return _slice(graph, op.operands[0], [run.start for run in picked], op.output.shape)


@rule("SLICE")
def merge_slices(graph: Editor, op: Op) -> Tensor | None:
    """x[a:][b:] == x[a + b:]"""
    if not (first := graph.made_by(op.operands[0], "SLICE")):
        return None
    begin = np.add(first.integers(1), op.integers(1)).tolist()
    return _slice(graph, first.operands[0], begin, op.output.shape)


@rule("SLICE")
def slice_the_parts(graph: Editor, op: Op) -> Tensor | None:
    """A slice of a concatenation needs only the parts that it overlaps."""
    whole = graph.made_by(op.operands[0], "CONCATENATION")
    if not whole or not op.output.size:
        return None
    axis = whole.options["axis"] % whole.output.rank
    begin, size = op.integers(1), op.output.shape
    overlaps, start = [], -begin[axis]
    for part in whole.operands:
        low, high = max(start, 0), min(start + part.shape[axis], size[axis])
        if low < high:
            overlaps.append((part, _with(begin, axis, low - start), _with(size, axis, high - low)))
        start += part.shape[axis]
    cuts = sum(part.data is None and tuple(kept) != part.shape for part, _, kept in overlaps)
    # One new slice is paid for if the old concatenation goes.
    affordable = 1 if graph.is_private(whole.output) else 0
    if len(overlaps) > 1 and cuts > affordable:
        return None
    return _concatenate(graph, [_slice(graph, *overlap) for overlap in overlaps], axis)


@rule("SLICE")
def slice_inside_padding(graph: Editor, op: Op) -> Tensor | None:
    """A slice that misses the padding is a slice of what was padded."""
    if not (pad := graph.made_by(op.operands[0], "PAD", "PADV2")):
        return None
    begin = op.integers(1) - margins_of(pad)[:, 0]
    inside = np.all(begin >= 0) and np.all(begin + op.output.shape <= pad.operands[0].shape)
    return _slice(graph, pad.operands[0], begin.tolist(), op.output.shape) if inside else None


@rule("SLICE")
def slice_before_flattening(graph: Editor, op: Op) -> Tensor | None:
    """Whole rows of a flattened tensor are a slice of it, which may meet what joined them."""
    flat = op.operands[0]
    source, cut = graph.before_reshapes(flat), _only_cut_axis(op)
    if cut is None or math.prod(flat.shape[:cut]) > 1 or source is flat or source.size < 2:
        return None
    axis = next(axis for axis, extent in enumerate(source.shape) if extent > 1)
    row = math.prod(source.shape[axis + 1 :])
    start = op.integers(1)[cut] * math.prod(flat.shape[cut + 1 :])
    if start % row or op.output.size % row:
        return None
    size = _with(source.shape, axis, op.output.size // row)
    is_padded = graph.is_private(flat) and _is_computed_on_padding(graph, source, size)
    if not (is_padded or graph.made_by(source, *ENLARGING, "SLICE")):
        return None
    rows = _slice(graph, source, _with([0] * source.rank, axis, start // row), size)
    return graph.reshape(rows, op.output.shape)


@rule("SLICE")
def slice_before_computing(graph: Editor, op: Op) -> Tensor | None:
    """f(x)[a:b] == f(x[a:b]), which drops the padding that made x a whole number of vec4s."""
    whole, size = op.operands[0], op.output.shape
    made = graph.producer(whole)
    if not made or not (made.kind == "BROADCAST_TO" or _is_computed_on_padding(graph, whole, size)):
        return None

    def part(operand: Tensor) -> Tensor:
        axes = zip(operand.shape[::-1], op.integers(1)[::-1], size[::-1], strict=False)
        cuts = [(0, 1) if extent == 1 else (start, count) for extent, start, count in axes][::-1]
        return _slice(graph, operand, [start for start, _ in cuts], [count for _, count in cuts])

    if made.kind != "BROADCAST_TO":
        return graph.remake(made, [*map(part, made.operands)])
    kept = part(made.operands[0])
    if kept.size == op.output.size:
        return graph.reshape(kept, size)
    return graph.op("BROADCAST_TO", kept, size) if graph.is_private(whole) else None


def _is_computed_on_padding(graph: Editor, whole: Tensor, size: Sequence[int]) -> bool:
    """Whether the slices of an element-wise result's sources meet padding, but for at most one."""
    cut = [at - whole.rank for at, count in enumerate(size) if count != whole.shape[at]]
    sources, pending = set[Tensor](), [whole]
    while pending and len(sources) <= MOST_DELEGATED_PARTS:
        tensor = pending.pop()
        op = graph.producer(tensor)
        if tensor.data is not None or all(
            tensor.shape[at:][:1] == (1,) or -at > tensor.rank for at in cut
        ):
            continue
        is_plain = op and all(takes("SLICE", x) and not x.quantization for x in op.operands)
        if op and is_plain and op.kind in ELEMENTWISE and graph.is_private(tensor):
            pending += set(op.operands)
        else:
            sources.add(tensor)
    unpadded = sum(not graph.made_by(tensor, *ENLARGING) for tensor in sources)
    return not pending and whole not in sources and unpadded < min(2, len(sources))


@rule("CONCATENATION")
def merge_parts(graph: Editor, op: Op) -> Tensor | None:
    """Nested concatenations are one, and neighbouring slices of one tensor are one slice."""
    axis = op.options["axis"] % op.output.rank
    parts: list[Tensor] = []
    for operand in op.operands:
        inner = graph.made_by(operand, "CONCATENATION")
        nested = (
            inner and graph.is_private(operand) and inner.options["axis"] % operand.rank == axis
        )
        for part in inner.operands if inner and nested else [operand]:
            if parts and (joined := _joined_slices(graph, parts[-1], part, axis)):
                parts[-1] = joined
            elif part.size or not op.output.size:
                parts.append(part)
    changed = len(parts) == 1 or tuple(parts) != op.operands
    outgrows = len(op.operands) <= MOST_DELEGATED_PARTS < len(parts)
    return _concatenate(graph, parts, axis) if changed and not outgrows else None


@rule("CONCATENATION")
def concatenate_whole_rows(graph: Editor, op: Op) -> Tensor | None:
    """Between reshapes, the axes after the joined one mean nothing, and may hide the channels."""
    shape = op.output.shape
    axis, readers = op.options["axis"] % len(shape), graph.readers(op.output)
    if axis == len(shape) - 1 or not all(graph.made_by(x, "RESHAPE") for x in op.operands):
        return None
    if not op.output.size or not readers or any(reader.kind != "RESHAPE" for reader in readers):
        return None
    parts = [graph.reshape(x, (*shape[:axis], math.prod(x.shape[axis:]))) for x in op.operands]
    return graph.reshape(_concatenate(graph, parts, axis), shape)


def _joined_slices(graph: Editor, first: Tensor, second: Tensor, axis: int) -> Tensor | None:
    left, right = graph.made_by(first, "SLICE"), graph.made_by(second, "SLICE")
    if not left or not right or left.operands[0] is not right.operands[0]:
        return None
    begin = left.integers(1)
    if right.integers(1) != _with(begin, axis, begin[axis] + first.shape[axis]):
        return None
    size = _with(first.shape, axis, first.shape[axis] + second.shape[axis])
    return _slice(graph, left.operands[0], begin, size)


@rule("PAD", "PADV2")
def merge_pads(graph: Editor, op: Op) -> Tensor | None:
    """Two pads with one fill are one pad, and a fill of zero needs no operand."""
    x, fill = op.operands[0], fill_of(op)
    first = graph.made_by(x, "PAD", "PADV2")
    if first and fill is not None and fill_of(first) == fill:
        margins = (margins_of(first) + margins_of(op)).tolist()
        return graph.remake(op, [first.operands[0], margins, *op.inputs[2:]])
    return graph.op("PAD", *op.inputs[:2]) if op.kind == "PADV2" and fill == 0 else None


@rule("SELECT_V2")
def select_by_padding(graph: Editor, op: Op) -> Tensor | None:
    """A constant mask that replaces just the padding of a tensor only chooses the fill."""
    mask, kept, fill = op.operands
    if mask.data is None or op.output.quantization:
        return None
    keeps = mask.data
    if scalar(fill) is None:
        keeps, kept, fill = ~keeps, fill, kept
    path = graph.private_path(kept, ("RESHAPE",))
    if not path or path[-1].kind not in ("PAD", "PADV2") or scalar(fill) is None:
        return None
    x, margins = path[-1].operands[:2]
    if kept.size != op.output.size or not takes("PADV2", x):
        return None
    inside = np.pad(np.ones(x.shape, bool), margins_of(path[-1])).reshape(op.output.shape)
    if np.any(inside != keeps):
        return None
    return graph.reshape(graph.op("PADV2", x, margins, graph.reshape(fill, ())), op.output.shape)


@rule("ADD")
def concatenate_padded_terms(graph: Editor, op: Op) -> Tensor | None:
    """A sum of zero-padded tensors that lie end to end is their concatenation."""
    if not (pads := _padded_terms(graph, op)) or not takes("CONCATENATION", op.output):
        return None
    pads.sort(key=lambda pad: pad.integers(1))
    margins = np.array([margins_of(pad) for pad in pads])  # by term, axis and side
    (differing,) = np.nonzero(np.any(margins != margins[0], axis=(0, 2)))
    if differing.size != 1:
        return None
    axis = int(differing[0])
    starts, ends = margins[:, axis, 0], op.output.shape[axis] - margins[:, axis, 1]
    if np.any(starts[1:] != ends[:-1]):
        return None
    whole = _concatenate(graph, [pad.operands[0] for pad in pads], axis)
    return graph.op("PAD", whole, margins.min(axis=0).tolist())


def _padded_terms(graph: Editor, total: Op) -> list[Op]:
    """The terms of a tree of additions, if each is a private PAD of the shape of the sum."""
    pads, pending = [], [total]
    while pending:
        op = pending.pop()
        if op.kind == "PAD":
            pads.append(op)
            continue
        if op.activation != "NONE" or op.output.quantization or len(set(op.operands)) == 1:
            return []
        for term in op.operands:
            above = graph.made_by(term, "ADD", "PAD")
            if not above or not graph.is_private(term) or term.shape != total.output.shape:
                return []
            pending.append(above)
    return pads


@rule("SLICE")
def join_into_split(graph: Editor, op: Op) -> Tensor | None:
    """Slices that cut one tensor into consecutive pieces are one SPLIT.

    One that XNNPACK would refuse is made only at an end of the model, where it parts nothing.
    """
    x, axis = op.operands[0], _only_cut_axis(op)
    if axis is None or any(op.integers(1)) or not takes("SPLIT", x):
        return None
    starting_at = {
        reader.integers(1)[axis]: reader
        for reader in graph.readers(x)
        if reader.kind == "SLICE" and _only_cut_axis(reader) == axis and reader.output.size
    } | {0: op}
    pieces, end = [], 0
    while end in starting_at:
        pieces.append(starting_at.pop(end))
        end += pieces[-1].output.shape[axis]
    sizes = [piece.output.shape[axis] for piece in pieces]
    is_even = len(set(sizes)) == 1
    is_delegated = is_even and len(sizes) <= MOST_DELEGATED_PIECES
    is_at_an_end = all(graph.is_output(piece.output) for piece in pieces) or not graph.producer(x)
    if end != x.shape[axis] or not (is_delegated or is_at_an_end):
        return None
    for piece in pieces:
        graph.credit(piece)
    if is_even:
        outputs = graph.ops("SPLIT", axis, x, num_splits=len(sizes))
    else:
        outputs = graph.ops("SPLIT_V", x, sizes, axis)
    for piece, output in zip(pieces[1:], outputs[1:], strict=True):
        graph.substitute(piece.output, output)
    return outputs[0]


def _only_cut_axis(op: Op) -> int | None:
    (cut,) = np.nonzero(np.not_equal(op.operands[0].shape, op.output.shape))
    return int(cut[0]) if cut.size == 1 else None


RULES = (
    slice_without_strides,
    merge_slices,
    slice_the_parts,
    slice_inside_padding,
    slice_before_flattening,
    slice_before_computing,
    merge_parts,
    merge_pads,
    select_by_padding,
    concatenate_padded_terms,
)
