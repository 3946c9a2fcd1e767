"""Without `--device`, an op takes the form that every runtime gets right, if that costs nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from lowering.devices.op_context import OpContext, Survey
from lowering.devices.profile import Limit
from lowering.devices.profile_file import load_portable
from lowering.devices.rewrites.driver import Form, Search, with_forms
from lowering.devices.rewrites.packed import dequantize_at_rank_4
from lowering.devices.rewrites.rules import FREE_RULES
from lowering.graph.edit import expand
from lowering.graph.ir import Graph, Op


def portable(graph: Graph, *, is_final: bool = True) -> Graph:
    """`graph` with no more ops than it had, but for RESHAPEs.

    The quantizer goes by the shapes of packed weights, and rebuilds their layers, so those
    change only if it `is_final`.
    """
    search = Search(Survey(graph.ops), _is_portable)
    forms = dict(_packed_images(graph)) if is_final else {}
    static = graph.static()
    packed = (op for op in graph.ops if op.kind == "FULLY_CONNECTED" and op.operands[1] in static)
    unsettled = set() if is_final else set(packed)
    for op in graph.ops:
        if op in unsettled or (form := search.form(op, FREE_RULES)) is None:
            search.survey.visit(op)
        elif form.rules:
            forms[op] = form
    result = with_forms(graph, forms)
    if _work(result) > _work(graph):
        # An update's start was not at hand, and had to be sliced out of its coordinates.
        kept = {op: form for op, form in forms.items() if op.kind != "DYNAMIC_UPDATE_SLICE"}
        result = with_forms(graph, kept)
    return result if _work(result) <= _work(graph) else graph


def _packed_images(graph: Graph) -> Iterator[tuple[Op, Form]]:
    """The GPU accelerator loads packed weights only at rank 4, which is free before a RESHAPE."""
    widening = [op for op in graph.ops if op.kind == "DEQUANTIZE"]
    readers = graph.consumers() if widening else {}
    for op in widening:
        views = readers[op.output]
        layers = [reader for view in views for reader in readers[view.output]]
        is_free = all(view.kind == "RESHAPE" for view in views) and all(
            layer.kind == "FULLY_CONNECTED" for layer in layers
        )
        if is_free and (parts := expand(op, dequantize_at_rank_4)):
            yield op, Form(parts)


def _work(graph: Graph) -> int:
    return sum(op.kind != "RESHAPE" for op in graph.ops)


def _is_portable(context: OpContext) -> bool:
    return not any(limit.objection(context) for limit in _limits_on(context.op.kind))


@cache
def _limits_on(kind: str) -> list[Limit]:
    return [limit for limit in load_portable().limits if limit.scope.covers(kind, 0)]
