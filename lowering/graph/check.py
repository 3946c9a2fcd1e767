"""Finds what the interpreter would refuse, die on, or silently run wrongly."""

from __future__ import annotations

import numpy as np

from lowering.graph.arrays import CODES_IN_A_BYTE, integer_range, quantization_key, storage
from lowering.graph.ir import ACTIVATION, Graph, Op, Tensor
from lowering.graph.operation import FUSIBLE, Call, InvalidGraph, require
from lowering.graph.table import infer, operation_of, with_defaults

MAX_ELEMENTS = 2**31 - 1


def check(graph: Graph) -> None:
    """Raises InvalidGraph, which names the first op at fault."""
    defined = set(graph.inputs.values())
    require(len(defined) == len(graph.inputs), "two inputs are the same tensor")
    require(all(tensor.data is None for tensor in defined), "an input is a constant")
    for position, op in enumerate(graph.ops):
        try:
            _check_order(op, defined)
            _check_op(with_defaults(op))
        except InvalidGraph as error:
            message = f"invalid graph: op {position} ({op.kind}): {error}"
            raise InvalidGraph(message, op.span) from None
    for key, tensor in graph.outputs.items():
        require(tensor in defined or tensor.data is not None, f"nothing computes output '{key}'")
    for tensor in graph.tensors():
        _check_tensor(tensor)


def _check_order(op: Op, defined: set[Tensor]) -> None:
    for tensor in op.operands:
        require(tensor in defined or tensor.data is not None, "an operand is not computed yet")
    for tensor in op.outputs:
        require(tensor not in defined and tensor.data is None, "an output already has a value")
        defined.add(tensor)


def _check_op(op: Op) -> None:
    operation = operation_of(op.kind)
    declared = [(tensor.shape, tensor.dtype) for tensor in op.outputs]
    inferred = infer(op.kind, Call(op.inputs, op.options, op.output.dtype))
    require(declared == inferred, f"it gives {inferred}, not {declared}")
    source = op.operands[operation.data]
    require(source.dtype in operation.dtypes, f"the interpreter does not take {source.dtype}")
    rank = max(tensor.rank for tensor in (*op.operands, *op.outputs))
    require(rank <= operation.max_rank, f"the interpreter does not take rank {rank}")
    fusible = FUSIBLE if ACTIVATION in operation.defaults else ("NONE",)
    require(op.activation in fusible, f"the interpreter ignores a fused {op.activation}")
    if operation.moves and not op.subgraphs:
        moved = [t for t in (*op.operands, *op.outputs) if t.quantization or t in op.outputs]
        kinds = {quantization_key(tensor.quantization) for tensor in (source, *moved)}
        require(len(kinds) == 1, "its operands and results must share one quantization")
    for subgraph in op.subgraphs.values():
        check(subgraph)


def _check_tensor(tensor: Tensor) -> None:
    what = f"invalid graph: tensor '{tensor.name}' {tensor.dtype}{list(tensor.shape)}"
    require(tensor.size <= MAX_ELEMENTS, f"{what} has too many elements")
    if tensor.signature is not None:
        agrees = len(tensor.signature) == tensor.rank and all(
            free in (-1, extent)
            for free, extent in zip(tensor.signature, tensor.shape, strict=True)
        )
        require(agrees, f"{what} has the signature {tensor.signature}")
    if (data := tensor.data) is not None:
        agrees = (data.shape, data.dtype) == (tensor.shape, storage(tensor.dtype))
        require(agrees, f"{what} holds {data.dtype}{list(data.shape)}")
        if tensor.dtype in CODES_IN_A_BYTE:
            low, high = integer_range(tensor.dtype)
            require(low <= data.min() and data.max() <= high, f"{what} holds wider values")
    if (quantization := tensor.quantization) is not None:
        count, axis = np.size(quantization.scales), quantization.axis
        if quantization.block:
            agrees = count * quantization.block == tensor.size
        else:
            agrees = count == 1 or tensor.shape[axis : axis + 1] == (count,)
        require(agrees, f"{what} has {count} scales")
        require(np.all(np.isfinite(quantization.scales)), f"{what} has a scale that is not finite")
