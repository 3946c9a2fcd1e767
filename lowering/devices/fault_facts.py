"""Facts that name the patterns which some runtime takes, and then gets wrong."""

from __future__ import annotations

import numpy as np

from lowering.devices.op_context import OpContext
from lowering.graph.ir import Tensor
from lowering.graph.kinds import CONVOLUTIONS, POOLS
from lowering.graph.shapes import with_rank

_NO_MAXIMUM = -1e30


def _tables(context: OpContext) -> list[Tensor]:
    """The constant operands of more than one element."""
    return [t for t in context.data_inputs() if t.data is not None and t.size > 1]


def _first_extent(tensor: Tensor, context: OpContext) -> int:
    """Along the result's first axis."""
    return (*with_rank(tensor.shape, context.op.output.rank), 1)[0]


def equal_ranks(context: OpContext) -> bool:
    """Operands of one element do not count."""
    return len({t.rank for t in context.data_tensors() if t.size > 1}) <= 1


def constant_varies_first(context: OpContext) -> bool:
    return any(_first_extent(tensor, context) > 1 for tensor in _tables(context))


def constant_widens(context: OpContext) -> bool:
    """Whether the result owes an axis, or the length of its first axis, to a constant."""
    computed = [tensor for tensor in context.data_inputs() if tensor.data is None]
    return any(
        table.rank > x.rank or _first_extent(table, context) > _first_extent(x, context)
        for table in _tables(context)
        for x in computed
    )


def integer_scalar(context: OpContext) -> int | None:
    """The size of an int32 constant of one element."""
    scalars = (t.data for t in context.data_inputs() if t.size == 1 and t.dtype == "int32")
    return max((abs(int(data.item())) for data in scalars if data is not None), default=None)


def reshaped_scalar(context: OpContext) -> bool:
    return any(op and op.kind == "RESHAPE" and not op.output.rank for op in context.producers)


def squares_a_mean(context: OpContext) -> bool:
    """As the variance in one pass does: mean(x²) - mean(x)²."""
    is_square = len(set(context.op.operands)) == 1
    return is_square and any(op and op.kind == "MEAN" for op in context.producers)


def rejoins_a_split(context: OpContext) -> bool:
    """Whether all operands are parts of one split, as when the two of each pair change places."""
    first, *others = context.producers or (None,)
    return bool(first and first.kind in ("SPLIT", "SPLIT_V") and all(op is first for op in others))


def pads_a_window(context: OpContext) -> bool:
    """Whether a pool or a convolution reads this pad, and could not add the same border itself."""
    op, kinds = context.op, {reader.kind for reader in context.readers}
    margins = context.operand(1)
    if margins is None or margins.data is None or margins.shape != (4, 2):
        return False
    fill = context.operand(2)
    if (
        kinds == {"MAX_POOL_2D"}
        and fill
        and fill.data is not None
        and fill.data.min() < _NO_MAXIMUM
    ):
        return False
    merging = (*POOLS, *CONVOLUTIONS) if op.kind == "PADV2" else POOLS
    return not kinds.isdisjoint(merging) and not margins.data[[0, 3]].any()


def zero_bias(context: OpContext) -> bool | None:
    if context.bias_index is None:
        return None
    bias = context.operand(context.bias_index)
    return bias is None or (bias.data is not None and not np.any(bias.data))


def rows(context: OpContext) -> str | None:
    """What a FULLY_CONNECTED does to the leading axes of its input."""
    x, weights = context.main, context.weights
    if context.op.kind != "FULLY_CONNECTED" or x is None or weights is None:
        return None
    if x.rank < 2 or x.shape[-1:] != weights.shape[-1:]:
        return "regrouped"
    return "kept" if x.rank == context.op.output.rank else "merged"


def updated_rows(context: OpContext) -> int | None:
    """n, if a DYNAMIC_UPDATE_SLICE writes [a, n, c, d] into [a, b, c, d], and otherwise 0."""
    whole, part = context.main, context.operand(1)
    if whole is None or part is None:
        return None
    is_rows = whole.rank == 4 and (part.shape[0], *part.shape[2:]) == (
        whole.shape[0],
        *whole.shape[2:],
    )
    return part.shape[1] if is_rows else 0
