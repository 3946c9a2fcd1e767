"""The facts about an op that a profile's limits test. A fact is None where it has no meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import permutations
from operator import attrgetter
from typing import get_args

import numpy as np

from grammar.frozen import frozen
from lowering.devices import fault_facts as faults
from lowering.devices.op_context import OpContext, Origin
from lowering.graph.arrays import is_per_channel, quantization_key
from lowering.graph.ir import Shape, Tensor
from lowering.graph.kinds import ARG_REDUCTIONS, CONVOLUTIONS, REDUCTIONS
from lowering.graph.operation import QUANTIZED
from lowering.graph.releases import release_of
from lowering.graph.table import version

Value = bool | int | float | str

OPTION_PREFIX = "option:"
TYPES = (
    *("float16", "float32", "float64", "bool", "int2", "int4", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "complex64", "string", "resource"),
)
_ORIGINS: tuple[Origin, ...] = get_args(Origin)


@frozen
class Fact:
    """`values` is `int`, `bool`, or the strings that the fact can be."""

    values: type | tuple[str, ...]
    read: Callable[[OpContext], Value | None]


def fact(name: str, context: OpContext) -> Value | None:
    if not name.startswith(OPTION_PREFIX):
        return FACTS[name].read(context)
    value = context.op.options.get(name.removeprefix(OPTION_PREFIX))
    return value if isinstance(value, Value) else None


def _integers(tensor: Tensor | None) -> list[int] | None:
    """A list of axes or the like. In a model from elsewhere, it may be missing or computed."""
    if tensor is None or tensor.data is None or tensor.data.dtype.kind != "i" or tensor.size > 64:
        return None
    return tensor.data.reshape(-1).tolist()


def _working_axes(context: OpContext) -> list[int] | None:
    """The axes of the main operand that the op reduces, pads, reverses, strides or joins."""
    kind, main = context.op.kind, context.main
    axes = _integers(context.operand({"SPLIT": 0, "SPLIT_V": 2, "STRIDED_SLICE": 3}.get(kind, 1)))
    if kind in ("CONCATENATION", "PACK", "UNPACK", "GATHER"):
        axes = [context.op.options.get("axis", 0)]
    elif axes is None:
        return None
    elif kind in ("PAD", "PADV2", "MIRROR_PAD"):
        axes = [position // 2 for position, width in enumerate(axes) if width]
    elif kind == "STRIDED_SLICE":
        axes = [axis for axis, step in enumerate(axes) if step != 1]
    elif kind not in (*REDUCTIONS, *ARG_REDUCTIONS, "REVERSE_V2", "SPLIT", "SPLIT_V", "CUMSUM"):
        return None
    rank = 0 if main is None else main.rank + (kind == "PACK")
    return sorted({axis % rank for axis in axes}) if rank else None


def _shape(context: OpContext) -> Shape:
    return context.main.shape if context.main else ()


def _nhwc(shape: Shape) -> Shape:
    """`shape` as batch, height, width and depth. Missing axes are 1, and surplus ones batch."""
    padded = (1, 1, 1, 1, *shape)
    return (math.prod(padded[:-3]), *padded[-3:])


def _of(pick: Callable[[OpContext], Tensor | None], read: Callable[[Tensor], Value]) -> Callable:
    return lambda context: None if (tensor := pick(context)) is None else read(tensor)


def _largest(values: Iterable[int]) -> int | None:
    return max(values, default=None)


def _options(context: OpContext, *names: str) -> list[int]:
    return [context.op.options[name] for name in names if name in context.op.options]


def _strides(context: OpContext) -> list[int]:
    if context.op.kind == "STRIDED_SLICE":
        return _integers(context.operand(3)) or []
    return _options(context, "stride_h", "stride_w")


def _dilations(context: OpContext) -> list[int]:
    return _options(context, "dilation_h_factor", "dilation_w_factor")


def _kernel(context: OpContext) -> list[int]:
    if context.op.kind in CONVOLUTIONS and context.weights is not None:
        return list(context.weights.shape[1:3])
    return _options(context, "filter_height", "filter_width")


def _pads(context: OpContext) -> bool | None:
    """Whether a window ever hangs over the image's edge, which SAME does not imply."""
    kernel, strides = _kernel(context), _strides(context)
    if context.result is None or len(kernel) != 2 or len(strides) != 2:
        return None
    sides = _nhwc(_shape(context))[1:3], _nhwc(context.result.shape)[1:3]
    axes = zip(*sides, kernel, strides, _dilations(context) or [1, 1], strict=False)
    return any((new - 1) * stride + (taps - 1) * gap >= old for old, new, taps, stride, gap in axes)


def _groups(context: OpContext) -> int | None:
    if context.op.kind != "CONV_2D" or context.weights is None:
        return None
    return _nhwc(_shape(context))[3] // max(_nhwc(context.weights.shape)[3], 1)


def _bias(context: OpContext) -> str | None:
    return None if context.bias_index is None else context.origin(context.bias_index) or "none"


def _parameters(context: OpContext) -> str | None:
    origins = filter(None, (context.origin(index) for index in context.parameter_indices))
    return max(origins, key=_ORIGINS.index, default=None)


def _quantized(context: OpContext) -> bool:
    narrow = (tensor for tensor in context.data_tensors() if tensor.dtype in QUANTIZED)
    return all(tensor.quantization is not None for tensor in narrow)


def _one_quantization(context: OpContext) -> bool:
    return len({quantization_key(tensor.quantization) for tensor in context.data_tensors()}) == 1


def _block_scales(context: OpContext) -> bool:
    return any(tensor.quantization and tensor.quantization.block for tensor in context.op.operands)


def _resizable(context: OpContext) -> str:
    signatures = [tensor.signature or () for tensor in context.data_tensors()]
    if any(-1 in signature[1:] for signature in signatures):
        return "inner"
    return "first" if any(-1 in signature for signature in signatures) else "none"


def _axes_extent(context: OpContext, combine: Callable[[list[int]], int]) -> int | None:
    axes, shape = _working_axes(context), _shape(context)
    return combine([shape[axis] for axis in axes if axis < len(shape)] or [1]) if axes else None


def _along(context: OpContext, from_end: int) -> bool | None:
    axes = _working_axes(context)
    rank = len(_shape(context)) + (context.op.kind == "PACK")
    return None if axes is None else any(min(rank - axis, 4) == from_end for axis in axes)


def _broadcasts(context: OpContext) -> bool:
    """For a matrix product, only the batch axes count."""
    end = -2 if context.op.kind == "BATCH_MATMUL" else None
    return len({tensor.shape[:end] for tensor in context.data_inputs()}) > 1


def _mixed_ranks(context: OpContext) -> bool:
    return len({tensor.rank for tensor in context.data_inputs() if tensor.rank > 1}) > 1


def _broadcast_choices(context: OpContext) -> bool:
    choices = filter(None, (context.operand(1), context.operand(2)))
    shaped = (tensor for tensor in choices if tensor.shape not in ((), (1,)))
    return any(tensor.shape != context.result.shape for tensor in shaped if context.result)


def _resize_factors(context: OpContext) -> set[float]:
    """Of height and width. An axis with nothing to blend has none."""
    if context.result is None or not context.op.kind.startswith("RESIZE"):
        return set()
    before, after = _nhwc(_shape(context))[1:3], _nhwc(context.result.shape)[1:3]
    corner = int(bool(context.op.options.get("align_corners")))
    pairs = [] if before in (after, (1, 1)) else zip(before, after, strict=True)
    return {(new - corner) / max(old - corner, 1) for old, new in pairs if (old, new) != (1, 1)}


def _resize_factor(context: OpContext) -> int | None:
    """The whole factor that the axes share, or else 0."""
    if not (factors := _resize_factors(context)):
        return None
    return int(max(factors)) if len(factors) == 1 and max(factors).is_integer() else 0


def _exact_upscale(context: OpContext) -> bool | None:
    """Whether a transposed convolution's result is the smallest that holds all it should."""
    kernel, strides = _kernel(context), _strides(context)
    if context.op.kind != "TRANSPOSE_CONV" or context.result is None:
        return None
    valid = context.op.options.get("padding") == "VALID"
    sides = _nhwc(_shape(context))[1:3], _nhwc(context.result.shape)[1:3]
    axes = zip(*sides, kernel, strides, strict=False)
    return all(new == old * step + valid * max(taps - step, 0) for old, new, taps, step in axes)


def _permutation(context: OpContext) -> str | None:
    order = _integers(context.operand(1)) if context.op.kind == "TRANSPOSE" else None
    if order is None:
        return None
    added = 4 - len(order)
    axes = [*range(added), *(axis % len(order) + added for axis in order)]
    return "".join("NHWC"[axis] for axis in axes) if added >= 0 else "other"


def _indices(context: OpContext) -> Tensor | None:
    return context.operand(0) if context.op.kind == "SCATTER_ND" else None


def _skipped_axes(context: OpContext) -> int | None:
    axes = _working_axes(context) if context.op.kind == "GATHER" else None
    return axes[0] - context.op.options.get("batch_dims", 0) if axes else None


def _is_distinct(tensor: Tensor) -> bool:
    if tensor.data is None or tensor.data.dtype.kind != "i":
        return False
    return np.unique(tensor.data).size == tensor.size


def _zero_constants(context: OpContext) -> bool | None:
    constants = [tensor for tensor in context.data_inputs() if tensor.data is not None]
    zeros = [t.quantization.zero_points.flat[0] if t.quantization else 0 for t in constants]
    return all(np.all(t.data == zero) for t, zero in zip(constants, zeros, strict=True))


_main, _result, _weights = map(attrgetter, ("main", "result", "weights"))


def _second(context: OpContext) -> Tensor | None:
    return context.operand(1)


FACTS: dict[str, Fact] = {
    # Types and quantization
    "type": Fact(TYPES, _of(_main, lambda t: t.dtype)),
    "output_type": Fact(TYPES, _of(_result, lambda t: t.dtype)),
    "weights_type": Fact(TYPES, _of(_weights, lambda t: t.dtype)),
    "quantized": Fact(bool, _quantized),
    "per_channel": Fact(bool, lambda s: any(map(is_per_channel, s.data_tensors()))),
    "block_scales": Fact(bool, _block_scales),
    "same_quantization": Fact(bool, _one_quantization),
    "version": Fact(int, lambda s: version(s.op)),
    "release": Fact(int, lambda s: 100 * release_of(s.op)[0] + release_of(s.op)[1]),
    # What is known before the model runs
    "input": Fact(_ORIGINS, lambda s: s.origin(s.main_index)),
    "weights": Fact(_ORIGINS, lambda s: s.origin(1) if s.weights else None),
    "bias": Fact((*_ORIGINS, "none"), _bias),
    "distinct_indices": Fact(bool, _of(_indices, _is_distinct)),
    "parameters": Fact(_ORIGINS, _parameters),
    "inputs": Fact(int, lambda s: sum(1 for _ in s.data_inputs())),
    "constant_inputs": Fact(int, lambda s: sum(t.data is not None for t in s.data_inputs())),
    "zero_constants": Fact(bool, _zero_constants),
    "resizable": Fact(("none", "first", "inner"), _resizable),
    # Shapes
    "rank": Fact(int, lambda s: _largest(t.rank for t in s.data_tensors())),
    "input_rank": Fact(int, _of(_main, lambda t: t.rank)),
    "second_rank": Fact(int, _of(_second, lambda t: t.rank)),
    "output_rank": Fact(int, _of(_result, lambda t: t.rank)),
    "batch": Fact(int, _of(_main, lambda t: _nhwc(t.shape)[0])),
    "output_batch": Fact(int, _of(_result, lambda t: _nhwc(t.shape)[0])),
    "area": Fact(int, _of(_main, lambda t: math.prod(_nhwc(t.shape)[1:3]))),
    "depth": Fact(int, _of(_main, lambda t: _nhwc(t.shape)[3])),
    "depth_mod_4": Fact(int, _of(_main, lambda t: _nhwc(t.shape)[3] % 4)),
    "thinnest": Fact(int, _of(_main, lambda t: min(_nhwc(t.shape)[1:]))),
    "output_depth": Fact(int, _of(_result, lambda t: _nhwc(t.shape)[3])),
    "output_rows": Fact(int, _of(_result, lambda t: math.prod(t.shape[:-1]))),
    "longest": Fact(int, _of(_main, lambda t: max(t.shape, default=1))),
    "largest_slab": Fact(int, _of(_main, lambda t: math.prod(sorted(t.shape)[2:]))),
    "scalars": Fact(bool, lambda s: any(t.data is None and not t.rank for t in s.data_tensors())),
    "broadcasts": Fact(bool, _broadcasts),
    "mixed_ranks": Fact(bool, _mixed_ranks),
    "broadcasts_choices": Fact(bool, _broadcast_choices),
    # Axes
    "along_batch": Fact(bool, lambda s: _along(s, 4)),
    "along_first": Fact(bool, lambda s: None if (axes := _working_axes(s)) is None else 0 in axes),
    "along_depth": Fact(bool, lambda s: _along(s, 1)),
    "axes": Fact(int, lambda s: None if (axes := _working_axes(s)) is None else len(axes)),
    "skipped_axes": Fact(int, _skipped_axes),
    "index_depth": Fact(int, _of(_indices, lambda t: _nhwc(t.shape)[3])),
    "permutation": Fact((*map("".join, permutations("NHWC")), "other"), _permutation),
    "longest_axis": Fact(int, lambda s: _axes_extent(s, max)),
    "axes_elements": Fact(int, lambda s: _axes_extent(s, math.prod)),
    # Windows
    "stride": Fact(int, lambda s: _largest(_strides(s))),
    "least_stride": Fact(int, lambda s: min(_strides(s), default=None)),
    "dilation": Fact(int, lambda s: _largest(_dilations(s)) or 1),
    "equal_dilation": Fact(bool, lambda s: len(set(_dilations(s))) <= 1),
    "kernel_side": Fact(int, lambda s: _largest(_kernel(s))),
    "kernel_height": Fact(int, lambda s: _largest(_kernel(s)[:1])),
    "kernel_area": Fact(int, lambda s: math.prod(_kernel(s))),
    "pads": Fact(bool, _pads),
    "groups": Fact(int, _groups),
    "exact_upscale": Fact(bool, _exact_upscale),
    "resize_factor": Fact(int, _resize_factor),
    "resizes_by_doubling": Fact(bool, lambda s: _resize_factors(s) <= {2**n for n in range(11)}),
    # Patterns that some runtime gets wrong
    "equal_ranks": Fact(bool, faults.equal_ranks),
    "constant_varies_first": Fact(bool, faults.constant_varies_first),
    "constant_widens": Fact(bool, faults.constant_widens),
    "integer_scalar": Fact(int, faults.integer_scalar),
    "reshaped_scalar": Fact(bool, faults.reshaped_scalar),
    "squares_a_mean": Fact(bool, faults.squares_a_mean),
    "rejoins_a_split": Fact(bool, faults.rejoins_a_split),
    "pads_a_window": Fact(bool, faults.pads_a_window),
    "zero_bias": Fact(bool, faults.zero_bias),
    "rows": Fact(("kept", "merged", "regrouped"), faults.rows),
    "updated_rows": Fact(int, faults.updated_rows),
}
