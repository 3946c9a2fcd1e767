"""Finds the look-ups of a table that is also a product's weights, as a tied embedding is.

Where `int8-weights` stores packed weights anew, a look-up would keep the old codes or scales in
the model beside the new ones. It can take its rows from the new ones instead:

    MUL(EMBEDDING_LOOKUP(ids, codes), GATHER(scales, ids))    →    EMBEDDING_LOOKUP(ids, rounded)
"""

from __future__ import annotations

import numpy as np

from lowering.graph.arrays import same_bits
from lowering.graph.builder import Producers
from lowering.graph.ir import Tensor
from lowering.quantize.packed import adjusted, per_run


def ids_of_rows(result: Tensor, weights: Tensor, producers: Producers) -> Tensor | None:
    """The ids for which `result` is those rows of the packed `weights`, if there are any."""
    (lookup, steps), (widening, own_steps) = (adjusted(x, producers) for x in (result, weights))
    if (
        not lookup
        or not widening
        or (lookup.kind, widening.kind) != ("EMBEDDING_LOOKUP", "DEQUANTIZE")
    ):
        return None
    (places, table), stored, rows = lookup.operands, widening.operands[0], weights.shape[0]
    if (
        table.data is None
        or stored.data is None
        or table.size != weights.size
        or table.shape[0] % rows
    ):
        return None
    ids = _ids(places, table.shape[0] // rows, producers)
    if ids is None or result.size != ids.size * weights.shape[1]:
        return None
    tables = [(kind, whole) for kind, x in steps if (whole := _whole(x, ids, rows, producers))]
    looked_up = per_run(table, rows, tables) if len(tables) == len(steps) else None
    widened = per_run(stored, rows, own_steps)
    if not looked_up or not widened or looked_up[0].shape != widened[0].shape:
        return None
    forms = [(scales, offsets - zeros * scales) for scales, offsets, zeros in (looked_up, widened)]
    return (
        ids if np.array_equal(forms[0], forms[1]) and same_bits(table.data, stored.data) else None
    )


def _ids(places: Tensor, each: int, producers: Producers) -> Tensor | None:
    """A table with a scale for each block is looked up at `ids * each + [0, 1, ...]`."""
    places = producers.before_reshapes(places)
    for kind, wanted in [("ADD", np.arange(each)), ("MUL", np.array([each]))] if each > 1 else ():
        op = producers.made_by(places, kind)
        if not op or op.activation != "NONE":
            return None
        constant, source = sorted(op.operands, key=lambda tensor: tensor.data is None)
        is_last_axis = constant.size == (constant.shape or (1,))[-1]
        if constant.data is None or not is_last_axis or source.size * constant.size != places.size:
            return None
        if not np.array_equal(constant.data.ravel(), wanted):
            return None
        places = producers.before_reshapes(source)
    return places


def _whole(operand: Tensor, ids: Tensor, rows: int, producers: Producers) -> Tensor | None:
    """The table that `operand` is those rows of, or itself if it is one number."""
    op = producers.made_by(producers.before_reshapes(operand), "GATHER")
    if not op or op.options.get("axis") or op.options.get("batch_dims"):
        return operand if operand.size == 1 else None
    table, chosen = op.operands
    return table if producers.before_reshapes(chosen) is ids and table.shape[0] == rows else None
