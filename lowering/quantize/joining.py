"""Makes one product of several by integer weights that read the same tensor.

The runtime then rounds that tensor to int8 once, and wakes its threads once:

    q = FC(x, Wq); k = FC(x, Wk); v = FC(x, Wv)    →    q, k, v = SPLIT_V(FC(x, [Wq; Wk; Wv]))

Each row of weights keeps its own scales, so no value changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.graph.builder import Builder
from lowering.graph.edit import with_tensors
from lowering.graph.ir import Graph, Op, Tensor, prune
from lowering.graph.lazy import FEWEST_DEFERRED, deferred, sample

# With fewer weights, the copy that splits the result costs what the join saves.
FEWEST_JOINED = FEWEST_DEFERRED


@frozen
class _Layer:
    """A product, and perhaps the second one that `packed.fast_product` adds, with that ADD."""

    products: tuple[Op, ...]
    last: Op

    @property
    def order(self) -> tuple[int, bytes]:
        """By the weights alone, so that signatures which share them also share the joined ones."""
        weights = self.products[0].operands[1]
        assert weights.quantization is not None
        return -weights.shape[0], sample(weights.quantization.scales).tobytes()


def join_products(graph: Graph) -> Graph:
    families: dict[Hashable, list[_Layer]] = defaultdict(list)
    for key, layer in _layers(graph):
        families[key].append(layer)
    replacements: dict[Op, Sequence[Op]] = {}
    for layers in families.values():
        if len(layers) > 1 and sum(x.products[0].operands[1].size for x in layers) >= FEWEST_JOINED:
            replacements |= {layer.last: () for layer in layers}
            replacements[layers[0].last] = _joined(layers[0], sorted(layers, key=lambda x: x.order))
    if not replacements:
        return graph
    ops = (new for op in graph.ops for new in replacements.get(op, (op,)))
    return prune(replace(graph, ops=tuple(ops)))


def _layers(graph: Graph) -> Iterator[tuple[Hashable, _Layer]]:
    """Each layer when its result is made, with what those that it can join have in common."""
    producers, readers = graph.producers(), graph.consumers()
    exposed = set(graph.outputs.values())

    def source(tensor: Tensor) -> Hashable:
        """Equal for tensors that are reshaped and summed alike from one tensor."""
        if (op := producers.get(tensor)) and op.kind == "RESHAPE":
            return source(op.operands[0]), tensor.shape
        if op and op.kind == "SUM":
            return source(op.operands[0]), tensor.shape, tuple(op.integers(1))
        return tensor

    def product(tensor: Tensor) -> Op | None:
        op = producers.get(tensor)
        if not op or op.kind != "FULLY_CONNECTED" or tensor.dtype != "float32":
            return None
        weights = op.operands[1]
        # Weights that are used twice would be stored twice.
        is_own = weights.quantization is not None and len(readers[weights]) == 1
        is_constant = all(each.data is not None for each in op.operands[1:])
        return op if is_own and is_constant and _has_a_scale_by_row(weights) else None

    def parts(op: Op) -> tuple[Op, ...]:
        if op.kind != "ADD" or any(t.shape != op.output.shape for t in op.operands):
            return ()
        found = [product(t) for t in op.operands if len(readers[t]) == 1 and t not in exposed]
        return tuple(filter(None, found)) if len(found) == 2 and all(found) else ()

    sums = {op: found for op in graph.ops if (found := parts(op))}
    summed = {each for found in sums.values() for each in found}
    for op in graph.ops:
        products = sums.get(op) or ((op,) if op not in summed and product(op.output) else ())
        if products:
            kinds = [(source(each.operands[0]), _kind(each)) for each in products]
            yield (*kinds, op.activation, op.output.shape[:-1]), _Layer(products, op)


def _has_a_scale_by_row(weights: Tensor) -> bool:
    grid = weights.quantization
    if grid is None or grid.zero_points.any():
        return False
    return len(np.atleast_1d(grid.scales)) == weights.shape[0]


def _kind(product: Op) -> Hashable:
    weights = product.operands[1]
    assert weights.quantization is not None
    layout = weights.dtype, weights.shape[1], weights.quantization.block
    return layout, len(product.operands), frozenset(product.options.items())


def _joined(first: _Layer, layers: Sequence[_Layer]) -> tuple[Op, ...]:
    """Ops that read what `first` reads, and make the very result of each layer."""
    out = Builder()
    members = [op for layer in layers for op in (*layer.products, layer.last)]
    out.spans = tuple(dict.fromkeys(span for op in members for span in op.spans))
    out.steps = tuple(sorted({step for op in members for step in op.steps}))
    terms: list[Tensor] = []
    for position, op in enumerate(first.products):
        constants = zip(*(layer.products[position].operands[1:] for layer in layers), strict=True)
        terms += out.copy(op, [op.operands[0], *map(_stacked, constants)])
    (total,) = out.copy(first.last, terms) if len(terms) > 1 else terms
    widths = [layer.last.output.shape[-1] for layer in layers]
    pieces = out.ops("SPLIT_V", total, widths, np.int32(total.rank - 1))
    results = {piece: layer.last.output for piece, layer in zip(pieces, layers, strict=True)}
    return with_tensors(out.finish({}, {"": pieces[0]}), results).ops


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    assert first.data is not None
    shape = sum(each.shape[0] for each in tensors), *first.shape[1:]
    data = deferred(_rows, *(each.data for each in tensors), shape=shape, dtype=first.data.dtype)
    if grid := first.quantization:
        scales = _rows(*(each.quantization.scales for each in tensors if each.quantization))
        zero_points = grid.zero_points if grid.block else np.zeros(len(scales), np.int64)
        grid = replace(grid, scales=scales, zero_points=zero_points)
    return replace(first, shape=shape, data=data, quantization=grid)


def _rows(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays)
