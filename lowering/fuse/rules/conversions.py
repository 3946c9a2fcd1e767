"""Changes of type that cancel, and packed constants that can be rearranged while packed."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowering.fuse.queries import scalar
from lowering.graph.arrays import is_per_channel
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.table import takes


@rule("CAST", "BITCAST")
def drop_idle_conversion(graph: Editor, op: Op) -> Tensor | None:
    x = op.operands[0]
    return x if x.dtype == op.output.dtype and x.quantization is op.output.quantization else None


@rule("BITCAST")
def drop_bitcast_round_trip(graph: Editor, op: Op) -> Tensor | None:
    first = graph.made_by(graph.before_reshapes(op.operands[0]), "BITCAST")
    if not first or first.operands[0].dtype != op.output.dtype:
        return None
    x = first.operands[0]
    return graph.reshape(x, op.output.shape) if x.quantization is op.output.quantization else None


@rule("ADD")
def pack_halves_at_once(graph: Editor, op: Op) -> Tensor | None:
    """bits(f16(a)) + bits(f16(b)) * 65536 == bits(f16(a and b, side by side))"""
    high = graph.made_by(op.operands[1], "MUL") if op.output.dtype == "int32" else None
    if not high or scalar(high.operands[1]) != 1 << 16:
        return None
    halves = []
    for x in op.operands[0], high.operands[0]:
        for kind, dtype in ("CAST", "uint16"), ("BITCAST", "float16"), ("CAST", "float32"):
            step = graph.made_by(graph.before_reshapes(x), kind)
            if not step or (x := step.operands[0]).dtype != dtype or x.size != op.output.size:
                return None
        halves.append(graph.reshape(x, (x.size, 1)))
    both = graph.op("CAST", graph.op("CONCATENATION", *halves, axis=1), dtype="float16")
    return graph.reshape(graph.op("BITCAST", both, dtype="int32"), op.output.shape)


@rule("CAST")
def drop_cast_round_trip(graph: Editor, op: Op) -> Tensor | None:
    """There and back changes nothing, if the type between holds every value or every bit."""
    first = graph.made_by(op.operands[0], "CAST")
    if not first or first.operands[0].dtype != op.output.dtype or first.operands[0].quantization:
        return None
    outer, inner = np.dtype(op.output.dtype), np.dtype(first.output.dtype)
    keeps_bits = outer.kind in "iu" and inner.kind in "iu" and inner.itemsize >= outer.itemsize
    exact = keeps_bits or np.can_cast(outer, inner, "safe")
    return first.operands[0] if exact or is_finer_than_the_model(graph, first, op) else None


@rule("CAST")
def cast_before_slicing(graph: Editor, op: Op) -> Tensor | None:
    """The parts of an input are cut from one conversion, if all of it is converted anyway."""
    part = graph.made_by(op.operands[0], "SLICE", "GATHER")
    if not part or graph.producer(graph.before_reshapes(whole := part.operands[0])):
        return None

    def is_converted(tensor: Tensor) -> bool:
        casts = (reader for reader in graph.readers(tensor) if reader.kind == "CAST")
        return any(cast.output.dtype == op.output.dtype for cast in casts)

    parts = (reader.output for reader in graph.readers(whole) if reader.kind == "SLICE")
    is_covered = sum(each.size for each in parts if is_converted(each)) >= whole.size
    if whole.quantization or not (is_covered or is_converted(whole)):
        return None
    if not takes(part.kind, op.output):
        return None
    return graph.remake(part, [graph.remake(op, [whole]), *part.inputs[1:]])


def is_finer_than_the_model(graph: Editor, first: Op, second: Op) -> bool:
    """One step writes f16 and the next reads it, in a model that integers will round anyway."""
    return (
        graph.promises.quantized
        and (first.output.dtype, second.output.dtype) == ("float16", "float32")
        and bool(first.steps)
        and set(first.steps).isdisjoint(second.steps)
        and all(tensor.dtype == "float16" for tensor in graph.outputs.values())
        and not graph.feeds_a_jump(second.output)
    )


@rule("RESHAPE", "TRANSPOSE")
def rearrange_while_packed(graph: Editor, op: Op) -> Tensor | None:
    """view(dequantize(c)) == dequantize(view(c)), while the channel axis stays an axis."""
    unpack = graph.made_by(op.operands[0], "DEQUANTIZE")
    if not unpack or unpack.operands[0].data is None:
        return None
    packed = unpack.operands[0]
    if op.kind == "TRANSPOSE" or not is_per_channel(packed):
        moved: Tensor | None = graph.remake(op, [packed, op.inputs[1]])
    else:
        moved = _reshaped_per_channel(packed, op.output.shape)
    return moved and graph.remake(unpack, [moved])


def _reshaped_per_channel(packed: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    assert packed.quantization and packed.data is not None
    channel = packed.quantization.axis
    wanted = math.prod(packed.shape[:channel]), packed.shape[channel]
    for axis, extent in enumerate(shape):
        if (math.prod(shape[:axis]), extent) == wanted:
            quantization = replace(packed.quantization, axis=axis)
            data = packed.data.reshape(shape)
            return replace(packed, shape=shape, data=data, quantization=quantization)
    return None


RULES = (
    drop_idle_conversion,
    drop_bitcast_round_trip,
    pack_halves_at_once,
    drop_cast_round_trip,
    cast_before_slicing,
    rearrange_while_packed,
)
