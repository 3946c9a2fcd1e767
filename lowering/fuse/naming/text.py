"""From idioms and the remaining ops to one line of text."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import groupby

from lowering.fuse.naming.flow import (
    MATMULS,
    SCALES,
    SHIFTS,
    Flow,
    is_per_element,
    is_transparent,
)
from lowering.fuse.naming.idioms import BATCH_NORM, BIAS, idioms
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import CONVOLUTIONS, ELEMENTWISE, IMAGE_OPS, MOVES, PRODUCTS, SOFTMAXES
from lowering.graph.shapes import without_units

LONGEST_CHAIN = 8
CAMEL_CASED = (*ELEMENTWISE, *SOFTMAXES)
RENAMED = {"LOGISTIC": "Sigmoid", "SELECT_V2": "Select", "SPLIT_V": "SPLIT", "PADV2": "PAD"}
IN_A_CHAIN = {
    "CONV_2D": "Conv",
    "DEPTHWISE_CONV_2D": "DepthwiseConv",
    "TRANSPOSE_CONV": "ConvTranspose",
    BATCH_NORM: "BatchNorm",
}
FUSED = ("Gemm", "Conv+BatchNorm", "DepthwiseConv+BatchNorm", "ConvTranspose+BatchNorm")
# Beside arithmetic these only say where its operands lie.
ADDRESSING = ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "PAD", "PADV2", "BITCAST", "REVERSE_V2")
PACKED = ("int8", "uint8", "int4")
UNPACKING = frozenset({"FLOOR_DIV", "FLOOR_MOD", "RIGHT_SHIFT"})
NOT_ACTIVATIONS = (*SCALES, *SHIFTS, "NEG", "CAST")


def classification(canonical: Graph, optimized: Graph) -> str:
    """The name of a graph, from its canonical form and from what that became."""
    if all(op.kind in MOVES for op in canonical.ops):
        kinds = [op.kind for op in optimized.ops if op.kind != "RESHAPE"]
        return _joined([_op_name(kind) for kind, _ in groupby(kinds)] or ["RESHAPE"])
    flow = Flow(canonical)
    names = _with_biases_absorbed(_names(flow, optimized))
    packing = next(filter(None, (_packing(flow, op) for op in canonical.ops)), None)
    if len(names) > 1:
        names = [IN_A_CHAIN.get(name, name) for name in names]
    text = _joined(names)
    if packing:
        return f"{text} ({packing})"
    return f"{text} (fused)" if text in FUSED else text


def _names(flow: Flow, optimized: Graph) -> list[str]:
    found = idioms(flow)
    anchored = {idiom.anchor: idiom for idiom in found}
    hidden = {op for idiom in found for op in idiom.ops}
    widened = flow.graph.static()
    kept = {op.kind for op in optimized.ops}
    shows_transposes = "TRANSPOSE" in kept and kept.isdisjoint((*PRODUCTS, *IMAGE_OPS))
    became = defaultdict(list)
    for op in optimized.ops:
        for step in (op.steps or (None,)) if op.kind in PRODUCTS else ():
            became[step].append(op.kind)
    names: list[str] = []
    for op in flow.graph.ops:
        if op.output in widened and op.kind != "DEQUANTIZE":
            continue
        if op in anchored:
            names.append(anchored[op].name)
        elif op in hidden or _only_addresses(op):
            continue
        elif not is_transparent(op) or (op.kind == "TRANSPOSE" and shows_transposes):
            names += _op_names(op, became[op.steps[0] if op.steps else None])
    return list(filter(None, names)) or [_op_name(op.kind) for op in optimized.ops]


def _only_addresses(op: Op) -> bool:
    computed = sum(tensor.data is None for tensor in op.operands)
    return op.kind in ADDRESSING or (op.kind == "CONCATENATION" and computed == 1)


def _op_names(op: Op, became: list[str]) -> list[str]:
    """An op, with its bias and activation. `became` has the kinds of layer left of its step."""
    has_changed = op.kind in MATMULS and became and op.kind not in became
    names = [_op_name(became[0] if has_changed else op.kind)]
    biases = op.operands[2:] if op.kind == "FULLY_CONNECTED" else ()
    if any(bias.data is None or bias.data.any() for bias in biases):
        names.append(BIAS)
    return names if op.activation == "NONE" else [*names, _op_name(op.activation)]


def _op_name(kind: str) -> str:
    return RENAMED.get(kind) or (kind.title().replace("_", "") if kind in CAMEL_CASED else kind)


def _with_biases_absorbed(names: list[str]) -> list[str]:
    absorbed: list[str] = []
    for name in names:
        last = absorbed[-1] if absorbed else ""
        if name != BIAS:
            absorbed.append(name)
        elif last in MATMULS:
            absorbed[-1] = "Gemm"
        elif last not in (*CONVOLUTIONS, "Gemm"):
            absorbed.append("Add")
    return absorbed


def _joined(names: list[str]) -> str:
    if len(names) <= LONGEST_CHAIN:
        return "+".join(names)
    counts = Counter(names).most_common()
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts)


def _packing(flow: Flow, op: Op) -> str | None:
    """How the weights of a product or a convolution are stored, if they are packed."""
    if op.kind not in PRODUCTS:
        return None
    for side in op.operands[:2] if op.kind == "BATCH_MATMUL" else op.operands[1:2]:
        steps = flow.above([side], is_per_element)
        packed = next((s.operands[0] for s in steps if s.operands[0].dtype in PACKED), None)
        if packed is None:
            continue
        scalings, last = [step for step in steps if step.kind in SCALES], op
        while (after := flow.only_consumer(last.output)) and after.kind in SCALES:
            scalings.append(last := after)
        counts = [min(flow.origin(tensor).size for tensor in step.operands) for step in scalings]
        if packed.quantization:
            counts.append(packed.quantization.scales.size)
        name = packed.dtype if UNPACKING.isdisjoint(step.kind for step in steps) else "packed"
        return f"{name} weights{_granularity(max(counts, default=0), side)}"
    return None


def _granularity(scales: int, weights: Tensor) -> str:
    if scales <= 1:
        return ", per-tensor scale" if scales else ""
    return ", per-channel scale" if scales in weights.shape else ", per-block scale"


def is_epilogue(first: Graph, second: Graph) -> bool:
    """Whether `second` takes an output of `first` through a batch norm, a bias or an activation."""
    consumed = [key for key in second.inputs if key in first.outputs]
    if len(consumed) != 1 or len(second.outputs) != 1:
        return False
    x, (result,) = second.inputs[consumed[0]], second.outputs.values()
    if x.size != result.size:
        return False
    # Assumed sizes may differ between the two, and then only the second tells what a row is.
    made = first.outputs[consumed[0]]
    is_row = len(without_units((made if made.size == x.size else x).shape)) <= 1
    largest = x.size if is_row and any(op.kind in PRODUCTS for op in first.ops) else x.size - 1
    flow, data = Flow(second), {x}
    applied = []
    for op in second.ops:
        if data.isdisjoint(op.operands):
            continue
        parameters = [flow.origin(tensor) for tensor in op.operands if tensor not in data]
        if op.kind != "RESHAPE":
            if op.kind not in ELEMENTWISE or any(p.size > max(largest, 1) for p in parameters):
                return False
            has_vector = any(p.size > 1 or p.size == largest for p in parameters)
            applied.append(op.kind not in NOT_ACTIVATIONS or (op.kind in SHIFTS and has_vector))
        data.add(op.output)
    is_batch_norm = any(idiom.name == BATCH_NORM for idiom in idioms(flow))
    return result in data and (any(applied) or is_batch_norm)
