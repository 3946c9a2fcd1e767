"""Carries reshapes and transposes downward through every op that allows it.

Sinking a transpose may cancel it, but may also copy it into several branches. So the graph is
walked under each policy that may win, and each region between convolutions takes its cheapest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from lowering.fuse.layout.axes import ALONG_AXES, carry_along_axes, carry_reduction, carry_softmax
from lowering.fuse.layout.elementwise import carry_elementwise
from lowering.fuse.layout.images import BORDERS, carry_image
from lowering.fuse.layout.products import carry_batch_matmul, carry_fully_connected
from lowering.fuse.layout.values import Value
from lowering.fuse.layout.walk import Policy, Walk
from lowering.fuse.queries import has_as_many_axes, split_constant
from lowering.graph.arrays import is_per_channel
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import ELEMENTWISE, IMAGE_OPS, POOLS, REDUCTIONS, SOFTMAXES, VIEWS
from lowering.graph.table import OPERATIONS
from lowering.identities.graphs import justified

# Of equally cheap policies the first wins, since an op that ends beside its convolution can fuse.
POLICIES = (Policy.IF_FREE, Policy.ALWAYS, Policy.NEVER)
TRANSPOSE_COST = 10
# A product with a constant on the left is nearly as bad on an NPU. Its bias is one more op.
UNFUSED_PRODUCT_COST = 9
SHAPELESS = frozenset({*VIEWS, *ELEMENTWISE, *SOFTMAXES})


def _carry_view(walk: Walk, op: Op) -> list[Value]:
    x = op.operands[0]
    return [walk.value(x) if op.kind == "RESHAPE" else walk.transpose(x, x.shape, op.integers(1))]


# Each gives an op's results, computed where its operands lie, or None if it needs them in order.
CARRIERS: dict[str, Callable[[Walk, Op], list[Value] | None]] = justified(
    {
        **dict.fromkeys(VIEWS, _carry_view),
        **dict.fromkeys(ELEMENTWISE, carry_elementwise),
        **dict.fromkeys(REDUCTIONS, carry_reduction),
        **dict.fromkeys(ALONG_AXES, carry_along_axes),
        **dict.fromkeys(SOFTMAXES, carry_softmax),
        **dict.fromkeys((*POOLS, "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"), carry_image),
        "FULLY_CONNECTED": carry_fully_connected,
        "BATCH_MATMUL": carry_batch_matmul,
    }
)


def propagate_layouts(graph: Graph) -> Graph:
    region_of = _regions(graph)
    walk = _walk_with(POLICIES[0])
    first, cost = _attempt(graph, walk, region_of)
    # No policy rids a region of its last transpose, unless that serves a product.
    unsettled = [region for region in cost if cost[region] > TRANSPOSE_COST]
    has_products = any(map(_has_constant_on_the_left, graph.ops))
    given = Counter(region_of(op.output) for op in graph.ops if op.kind == "TRANSPOSE")
    may_win = {
        Policy.ALWAYS: walk.has_declined and bool(unsettled or has_products),
        # It leaves the transposes that there were, but for some that meet.
        Policy.NEVER: has_products
        or any(4 * cost[r] > TRANSPOSE_COST * given[r] for r in unsettled),
    }
    costs = {POLICIES[0]: cost}
    for policy in filter(may_win.get, POLICIES):
        costs[policy] = _attempt(graph, _walk_with(policy), region_of)[1]
    regions = {region for cost in costs.values() for region in cost}
    best = {region: min(costs, key=lambda p: costs[p][region]) for region in regions}
    if set(best.values()) <= {POLICIES[0]}:
        return first
    return _sink(graph, Walk(lambda tensor: best.get(region_of(tensor), POLICIES[0])))


def _walk_with(policy: Policy) -> Walk:
    return Walk(lambda _: policy)


def _attempt(
    graph: Graph, walk: Walk, region_of: Callable[[Tensor], Tensor]
) -> tuple[Graph, Counter[Tensor]]:
    result = _sink(graph, walk)
    costs: Counter[Tensor] = Counter()
    shifts = (split_constant(op) for op in result.ops if op.kind == "ADD")
    biased = {walk.out.before_reshapes(shift[0]) for shift in shifts if shift}
    for op in result.ops:
        # A transpose of packed weights is free: a rule moves it into the constant.
        if op.kind == "TRANSPOSE" and not walk.out.is_static(op.output):
            costs[region_of(walk.origins[op])] += TRANSPOSE_COST
        elif _has_constant_on_the_left(op):
            costs[region_of(walk.origins[op])] += UNFUSED_PRODUCT_COST + TRANSPOSE_COST * (
                op.output in biased
            )
    return result, costs


def _sink(graph: Graph, walk: Walk) -> Graph:
    borders, settled = _borders_beside_windows(graph), _settled_views(graph)
    for op in graph.ops:
        walk.out.spans, walk.out.steps = op.spans, op.steps
        is_free = op not in borders or borders[op] in POOLS and _has_channels_last(walk, op)
        values = CARRIERS[op.kind](walk, op) if is_free and _can_carry(walk, op) else None
        walk.values.update(zip(op.outputs, values or _keep(walk, op), strict=True))
        if op in settled and walk.value(op.output).order.is_plain:
            walk.values[op.output] = Value.of(walk.tensor(op.output))
    producers, outputs = graph.producers(), {}
    for key, tensor in graph.outputs.items():
        if last := producers.get(tensor):
            walk.out.spans, walk.out.steps = last.spans, last.steps
        outputs[key] = walk.tensor(tensor)
    return walk.out.finish(graph.inputs, outputs)


def _settled_views(graph: Graph) -> set[Op]:
    """Views that need not sink: they lose no axis, and an input or a reader wants them."""
    given = set(graph.inputs.values())
    wanted = {tensor for op in graph.ops if op.kind not in SHAPELESS for tensor in op.operands}
    return {
        op
        for op in graph.ops
        if op.kind in VIEWS
        and has_as_many_axes(op.output, op.operands[0])
        and (op.operands[0] in given or op.output in wanted)
    }


def _borders_beside_windows(graph: Graph) -> dict[Op, str]:
    """Pads and slices that stay where they are, as they may yet fold into this kind of window."""
    images: dict[Tensor, str] = {}
    borders = {}
    for op in reversed(graph.ops):
        if op.kind in BORDERS and op.output in images:
            borders[op] = images[op.output]
        if op.kind in IMAGE_OPS or op in borders:
            images[op.operands[0]] = borders.get(op, op.kind)
    return borders


def _has_channels_last(walk: Walk, border: Op) -> bool:
    """A batch that is mixed into a pool's channels can stay where it is, beside the pad too."""
    order, channels = walk.value(border.operands[0]).order, border.output.shape[-1]
    return (
        not order.is_plain and order.digits[-1].stride == 1 and order.digits[-1].extent < channels
    )


def _can_carry(walk: Walk, op: Op) -> bool:
    if op.kind not in CARRIERS or all(map(walk.is_static, op.operands)):
        return False
    movable = OPERATIONS["TRANSPOSE"].dtypes
    tensors = (*(op.operands[:1] if op.kind in VIEWS else op.operands), *op.outputs)
    return all(t.size and t.dtype in movable and not is_per_channel(t) for t in tensors)


def _keep(walk: Walk, op: Op) -> list[Value]:
    outputs = walk.out.adopt(op, [tensor and walk.tensor(tensor) for tensor in op.inputs])
    walk.note(outputs[0], op.output)
    return list(map(Value.of, outputs))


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
        if _has_constant_on_the_left(op) if op.kind == "BATCH_MATMUL" else op.kind in CARRIERS:
            for tensor in (*op.operands, *op.outputs[1:]):
                if tensor.data is None:
                    parents[find(tensor)] = find(op.output)
    return find
