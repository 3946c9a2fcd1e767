"""A product with the patches of an image (im2col, then a matrix product) is a convolution.

In goes a product with constant weights, whose other side is cut, padded and joined from one tensor.
Those ops are run on the numbers of its elements. That shows which pixel each row and column of the
side holds, however it was put together, and the window is read off:

    PAD, 3 SLICE, CONCATENATION, 3 SLICE, CONCATENATION, TRANSPOSE, FULLY_CONNECTED  ->  CONV_2D
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import VIEWS
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.shapes import with_rank
from lowering.graph.table import OPERATIONS

CUTS = ("SLICE", "STRIDED_SLICE")
MOVES = (*VIEWS, *CUTS, "PAD", "CONCATENATION")
MOST_MOVES, MOST_ELEMENTS = 64, 1 << 25
TO_NHWC = ([0, 1, 2, 3], [0, 2, 3, 1])


@frozen
class Window:
    """`columns` has the column of each tap, in the order of a filter. Pairs are down and across."""

    columns: np.ndarray
    strides: list[int]
    dilations: list[int]
    margins: list[list[int]]


@rule("FULLY_CONNECTED", "BATCH_MATMUL")
def convolve_patches(graph: Editor, op: Op) -> Tensor | None:
    is_dense = op.kind == "FULLY_CONNECTED"
    x, matrix = op.operands[:2] if is_dense else op.operands[::-1]
    if matrix.data is None or matrix.dtype != "float32" or x.dtype != "float32":
        return None
    moves: dict[Op, None] = {}
    source = _source(graph, x, moves)
    is_cut = len(moves) <= MOST_MOVES and any(move.kind in CUTS for move in moves)
    if not is_cut or max(x.size, source.size) > MOST_ELEMENTS or graph.is_static(x) or not x.size:
        return None
    if not is_dense and (op.output.size != np.prod(op.output.shape[-2:]) or op.options["adj_x"]):
        return None
    units, inner = matrix.shape[-2:]
    if not (images := [*_images(graph, source, moves, inner)]):
        return None
    numbers = {source: np.arange(1, source.size + 1, dtype=np.int32).reshape(source.shape)}
    table = _numbered(graph, x, numbers)
    is_by_row = is_dense or op.options["adj_y"]
    table = table.reshape(-1, inner) if is_by_row else table.reshape(inner, -1).T
    for shape, order in images:
        if window := _window(numbers[source].reshape(shape).transpose(order), table):
            for move in moves:
                graph.credit(move)
            image = graph.op("TRANSPOSE", graph.reshape(source, shape), order)
            taps = np.reshape(matrix.data, (units, inner)).take(window.columns, axis=1)
            rows = _convolved(graph, op, image, graph.constant(taps, name=matrix.name), window)
            result = rows if is_dense else graph.op("TRANSPOSE", rows, [3, 0, 1, 2])
            return graph.reshape(result, op.output.shape)
    return None


def _source(graph: Editor, tensor: Tensor, moves: dict[Op, None]) -> Tensor:
    """The one tensor whose elements `tensor` holds. The ops in between are added to `moves`."""
    sources: dict[Tensor, Tensor] = {}

    def above(part: Tensor) -> Tensor:
        op = graph.made_by(part, *MOVES)
        if op and part not in sources and len(moves) <= MOST_MOVES:
            moves[op] = None
            found = set(map(above, op.operands if op.kind == "CONCATENATION" else op.operands[:1]))
            sources[part] = found.pop() if len(found) == 1 else part
        return sources.get(part, part)

    return above(tensor)


def _numbered(graph: Editor, tensor: Tensor, known: dict[Tensor, np.ndarray]) -> np.ndarray:
    """Which element of the source each one is. Padding is 0."""
    if tensor not in known:
        op = graph.producer(tensor)
        assert op
        operands = [_numbered(graph, x, known) if x.data is None else x.data for x in op.operands]
        known[tensor] = OPERATIONS[op.kind].reference(op, *operands)
    return known[tensor]


def _images(
    graph: Editor, source: Tensor, moves: dict[Op, None], inner: int
) -> Iterator[tuple[Shape, list[int]]]:
    """The shapes in which the graph has `source` as an image, each with its order as NHWC."""
    views = (move.output for move in moves if graph.before_reshapes(move.output) is source)
    for shape in dict.fromkeys(with_rank(x.shape, 4) for x in (source, *views) if 2 < x.rank <= 4):
        yield from ((shape, order) for order in TO_NHWC if inner % shape[order[3]] == 0)


def _window(image: np.ndarray, table: np.ndarray) -> Window | None:
    """The window whose patches of `image` are the rows of `table`, if there is one."""
    whole = table[table.all(axis=1)][:1].ravel()
    if not whole.size:
        return None
    places = np.unravel_index(image.ravel().argsort(), image.shape)
    columns = np.lexsort([place[whole - 1] for place in places[::-1]])
    first = (table != 0).argmax(axis=1)
    seen = table[np.arange(len(table)), first] - 1
    sizes, strides, dilations, margins = [], [], [], []
    for axis in (1, 2):
        offsets = places[axis][whole - 1] - places[axis][whole - 1].min()
        taps, starts = np.unique(offsets), np.unique(places[axis][seen] - offsets[first])
        sizes.append(len(taps))
        strides.append(int(np.diff(starts).min(initial=starts[-1] - starts[0]) or 1))
        dilations.append(int(taps[:2].max() or 1))
        margins.append(
            [-int(starts[0]), max(int(starts[-1] + taps[-1]) + 1 - image.shape[axis], 0)]
        )
    is_box = sizes[0] * sizes[1] * image.shape[3] == len(whole)
    if not is_box or np.min(margins) < 0 or max(*sizes, *strides) == 1:
        return None
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=True)]
    padded = np.pad(image, [[0, 0], *margins, [0, 0]])
    patches = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    patches = patches[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    if patches.size != table.size:
        return None
    if (np.moveaxis(patches, 3, 5).reshape(table.shape) != table[:, columns]).any():
        return None
    return Window(columns.reshape(*sizes, -1), strides, dilations, margins)


def _convolved(graph: Editor, op: Op, image: Tensor, weights: Tensor, window: Window) -> Tensor:
    return graph.op(
        "CONV_2D",
        graph.op("PAD", image, [[0, 0], *window.margins, [0, 0]]),
        weights,
        op.operands[2] if op.operands[2:] else np.zeros(weights.shape[0], np.float32),
        stride_h=window.strides[0],
        stride_w=window.strides[1],
        dilation_h_factor=window.dilations[0],
        dilation_w_factor=window.dilations[1],
        fused_activation_function=op.activation,
    )


RULES = (convolve_patches,)
