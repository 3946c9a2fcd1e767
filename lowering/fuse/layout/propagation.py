"""Chooses, for each region of a graph, how far its transposes sink.

Sinking a transpose may cancel it, but may also copy it into several branches. So the graph is
walked once under each policy, and each region between convolutions takes its cheapest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from lowering.fuse.layout.sinking import CARRIERS, Policy, Sinker
from lowering.graph.ir import Graph, Op, Tensor

# Of equally cheap policies the first wins, since an op that ends beside its convolution can fuse.
POLICIES = (Policy.FREE, Policy.ALWAYS, Policy.NEVER)
TRANSPOSE_COST = 10
# A product with a constant on the left takes no bias or activation, so it costs nearly as much.
UNFUSED_PRODUCT_COST = 9


def propagate_layouts(graph: Graph) -> Graph:
    region_of = _regions(graph)
    results: dict[Policy, Graph] = {}
    costs: dict[Policy, Counter[Tensor]] = {}
    for policy in POLICIES:
        results[policy], costs[policy] = _attempt(graph, policy, region_of)
        if not costs[policy]:
            return results[policy]
    regions = {region for cost in costs.values() for region in cost}
    best = {region: min(POLICIES, key=lambda p: costs[p][region]) for region in regions}
    if set(best.values()) == {POLICIES[0]}:
        return results[POLICIES[0]]
    return Sinker(graph, lambda tensor: best.get(region_of(tensor), POLICIES[0])).run()


def _attempt(
    graph: Graph, policy: Policy, region_of: Callable[[Tensor], Tensor]
) -> tuple[Graph, Counter[Tensor]]:
    sinker = Sinker(graph, lambda _: policy)
    result = sinker.run()
    costs: Counter[Tensor] = Counter()
    for op in result.ops:
        if op.kind == "TRANSPOSE" and op in sinker.origins:
            costs[region_of(sinker.origins[op])] += TRANSPOSE_COST
        elif _has_constant_on_the_left(op):
            costs[region_of(sinker.origins.get(op, op.output))] += UNFUSED_PRODUCT_COST
    return result, costs


def _has_constant_on_the_left(op: Op) -> bool:
    return op.kind == "BATCH_MATMUL" and op.operands[0].data is not None


def _regions(graph: Graph) -> Callable[[Tensor], Tensor]:
    """One tensor for each set of tensors that a transpose could travel between."""
    parents: dict[Tensor, Tensor] = {}

    def find(tensor: Tensor) -> Tensor:
        while (parent := parents.get(tensor, tensor)) is not tensor:
            parents[tensor] = parents.get(parent, parent)
            tensor = parents[tensor]
        return tensor

    for op in graph.ops:
        if op.kind in CARRIERS or op.kind == "FULLY_CONNECTED" or _has_constant_on_the_left(op):
            for tensor in (*op.operands, *op.outputs[1:]):
                if tensor.data is None:
                    parents[find(tensor)] = find(op.output)
    return find
