"""The gates of a recurrent cell, which a kernel computes one by one, as one wide layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.fuse.queries import is_plain_float
from lowering.fuse.weights import Layer
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule


@rule("ADD")
def stack_gates(graph: Editor, op: Op) -> Tensor | None:
    """Several sums W @ x + U @ h, of one x and one h, are slices of one such sum."""
    if not (own := _layers_of_gate(graph, op)):
        return None
    x, h = own
    sums = (add for layer in graph.readers(x) for add in graph.readers(layer.output))
    gates = {
        add: layers
        for add in dict.fromkeys([op, *sums])
        if add.output.shape == op.output.shape
        and (layers := _layers_of_gate(graph, add)).keys() == own.keys()
    }
    if len(gates) < 2:
        return None
    wide = [_stacked(graph, [layers[source] for layers in gates.values()]) for source in (x, h)]
    total, (rows, units) = graph.op("ADD", *wide), op.output.shape
    pieces = [graph.op("SLICE", total, [0, n * units], [rows, units]) for n in range(len(gates))]
    for add, piece in zip(list(gates)[1:], pieces[1:], strict=True):
        graph.substitute(add.output, piece)
    return pieces[0]


def _layers_of_gate(graph: Editor, add: Op) -> dict[Tensor, Op]:
    """The two layers that `add` sums, by their inputs. It is empty for any other op."""
    if add.kind != "ADD" or not is_plain_float(add) or add.output.rank != 2:
        return {}
    layers = {}
    for term in add.operands:
        op = graph.made_by(term, "FULLY_CONNECTED")
        if not op or not graph.is_private(term) or term.shape != add.output.shape:
            return {}
        is_constant = all(t.data is not None and t.dtype == "float32" for t in op.operands[1:])
        if not is_plain_float(op) or not is_constant or Layer(op).bias is None:
            return {}
        layers[op.operands[0]] = op
    return layers if len(layers) == 2 else {}


def _stacked(graph: Editor, layers: Sequence[Op]) -> Tensor:
    for layer in layers:
        graph.credit(layer)
    first = layers[0]
    weights = np.concatenate([np.asarray(op.operands[1].data) for op in layers])
    bias = np.concatenate([np.asarray(Layer(op).bias, np.float32) for op in layers])
    named = graph.constant(weights, name=first.operands[1].name)
    return graph.remake(first, [first.operands[0], named, bias])


RULES = (stack_gates,)
