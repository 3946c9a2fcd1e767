"""The table of operations, by schema name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from lowering.graph.ir import Op, Tensor
from lowering.graph.operation import Call, InvalidGraph, Operation, Result, require
from lowering.graph.ops import (
    control,
    conversions,
    elementwise,
    indexing,
    movement,
    products,
    reductions,
    windows,
)

_FAMILIES = (elementwise, conversions, reductions, products, windows, movement, indexing, control)
OPERATIONS: Mapping[str, Operation] = MappingProxyType(
    {operation.kind: operation for family in _FAMILIES for operation in family.OPERATIONS}
)


def operation_of(kind: str) -> Operation:
    require(kind in OPERATIONS, f"{kind} is not in the table of operations")
    return OPERATIONS[kind]


def takes(kind: str, tensor: Tensor) -> bool:
    """Whether the interpreter runs `kind` on data of this type and rank."""
    return tensor.dtype in OPERATIONS[kind].dtypes and tensor.rank <= OPERATIONS[kind].max_rank


def with_defaults(op: Op) -> Op:
    """`op` with a value for each of its options."""
    defaults = OPERATIONS[op.kind].defaults if op.kind in OPERATIONS else {}
    if defaults.keys() <= op.options.keys():
        return op
    return replace(op, options={**defaults, **op.options})


def infer(kind: str, call: Call) -> list[Result]:
    """The shape and dtype of each output. `call` has a value for each option."""
    operation = operation_of(kind)
    arity = operation.arity
    try:
        count = len(call.inputs)
        require(count == arity if isinstance(arity, int) else count in arity, "wrong operand count")
        return operation.infer(call)
    except InvalidGraph as error:
        operands = ", ".join(f"{t.dtype}{list(t.shape)}" if t else "none" for t in call.inputs)
        raise InvalidGraph(f"{kind}({operands}): {error}") from None


def version(op: Op) -> int:
    """The lowest version of the op that means what `op` does, or the one that its file gave."""
    if op.foreign and "version" in op.foreign:
        return op.foreign["version"]
    return operation_of(op.kind).version(with_defaults(op))
