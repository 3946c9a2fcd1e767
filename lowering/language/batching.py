"""Runs the ops of a step for several tokens at once, as JAX's `vmap` does.

A tensor that differs from token to token gains a first axis, and all others stay as they are:

    FULLY_CONNECTED(x: [1,576], w)  →  FULLY_CONNECTED(x: [128,576], w)
    MEAN(x: [18,32], [0, 1])        →  MEAN(x: [128,18,32], [1, 2])

Each token's values are those that the step gives it. The count appears only in the shapes of
RESHAPE and SLICE, so the graph can be opened to any count.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from grammar.diagnostics import Unsupported
from lowering.graph.builder import Builder, Operand
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.table import OPERATIONS, with_defaults
from lowering.graph.traits import Trait

Results = Sequence[Tensor]


class Batch:
    """`varying` has, for tensors of the step, those of `out` with all tokens' values in order."""

    def __init__(self, out: Builder, count: int, varying: Mapping[Tensor, Tensor]) -> None:
        self.out, self.count, self.varying = out, count, dict(varying)
        self._shared: dict[Tensor, Tensor] = {}
        self._numbers = next(each for each in varying.values() if each.dtype == "int32")

    def add(self, op: Op) -> None:
        op = with_defaults(op)
        self.out.spans, self.out.steps = op.spans, op.steps
        varies = any(tensor in self.varying for tensor in op.operands)
        if varies and self.count > 1:
            results = self._batched(op)
        else:
            inputs = (
                each and self.out.reshape(self._value(each), each.shape) for each in op.inputs
            )
            results = self.out.copy(op, list(inputs))
        (self.varying if varies else self._shared).update(zip(op.outputs, results, strict=True))

    def rows(self, tensor: Tensor, shape: Iterable[int] | None = None) -> Tensor:
        """Its value for each token, as [count, *shape]."""
        shape = tuple(tensor.shape if shape is None else shape)
        if tensor in self.varying or self.count == 1:
            return self.out.reshape(self._value(tensor), (self.count, *shape))
        # Unlike BROADCAST_TO, adding zeros does not spell out the count.
        zeros = self.out.op("MUL", self._numbers, np.int32(0))
        if tensor.dtype != zeros.dtype:
            zeros = self.out.op("CAST", zeros, dtype=tensor.dtype)
        zeros = self.out.reshape(zeros, (self.count, *[1] * len(shape)))
        return self.out.op("ADD", self.out.reshape(self._value(tensor), shape), zeros)

    def _value(self, tensor: Tensor) -> Tensor:
        return self.varying.get(tensor) or self._shared.get(tensor, tensor)

    def _broadcast(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor in self.varying:
            return self.rows(tensor, shape)
        return self.out.reshape(self._value(tensor), shape if tensor.size > 1 else tensor.shape)

    def _batched(self, op: Op) -> Results:
        traits = OPERATIONS[op.kind].traits
        if traits & (Trait.ELEMENTWISE | Trait.CONVERSION):
            return self._elementwise(op)
        if op.kind == "BATCH_MATMUL":
            rank = op.output.rank
            return self.out.copy(op, [self._broadcast(t, _padded(t, rank)) for t in op.operands])
        if op.kind == "FULLY_CONNECTED" and op.operands[1] in self.varying:
            return [self._by_own_weights(op)]
        if op.kind == "CONCATENATION":
            axis = op.options["axis"] % op.output.rank
            return self.out.copy(op, list(map(self.rows, op.operands)), axis=axis + 1)
        if op.kind in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP") and (found := self._lookup(op)):
            return found
        data = op.operands[OPERATIONS[op.kind].data]
        others_vary = any(t in self.varying for t in op.operands if t is not data)
        if not others_vary and (found := self._of_one_operand(op, data)):
            return found
        raise Unsupported(f"this {op.kind} cannot be run for several tokens at once", op.span)

    def _elementwise(self, op: Op) -> Results:
        rank = op.output.rank
        axes = [axis for axis, extent in enumerate(op.output.shape) if extent > 1]
        widen = self.rows if OPERATIONS[op.kind].traits & Trait.ONE_SHAPE else self._broadcast
        shapes = [tuple(_padded(t, rank)[axis] for axis in axes) or (1,) for t in op.operands]
        return self.out.copy(op, list(map(widen, op.operands, shapes)))

    def _by_own_weights(self, op: Op) -> Tensor:
        """As in a mixture of experts, where each token picks its matrix."""
        x, weights, *bias = op.operands
        rows = self.rows(x, (x.size // weights.shape[1], weights.shape[1]))
        product = self.out.op("BATCH_MATMUL", rows, self.rows(weights), adj_y=True)
        addend = self._broadcast(bias[0], (1, bias[0].size)) if bias else np.float32(0)
        return self.out.op("ADD", product, addend, fused_activation_function=op.activation)

    def _lookup(self, op: Op) -> Results:
        if op.kind == "EMBEDDING_LOOKUP":
            rows, table = op.operands
            flat = self.out.reshape(self.rows(rows), [self.count * rows.size])
            return () if table in self.varying else self.out.copy(op, [flat, self._value(table)])
        table, indices = op.operands
        if op.options.get("batch_dims") or (op.kind == "GATHER_ND" and table in self.varying):
            return ()
        axis = op.options.get("axis", 0) % table.rank
        if table in self.varying:
            varies = indices in self.varying
            picks = self.rows(indices) if varies else self._value(indices)
            return self.out.copy(op, [self.rows(table), picks], axis=axis + 1, batch_dims=+varies)
        picks = self.rows(indices)
        if op.kind == "GATHER":  # LiteRT's GPU accelerator takes only a list
            picks = self.out.reshape(picks, [picks.size])
        (picked,) = self.out.copy(op, [self._value(table), picks])
        if axis:
            shape = *table.shape[:axis], self.count, *op.output.shape[axis:]
            picked = self.out.reshape(picked, shape)
        order = [axis, *(other for other in range(picked.rank) if other != axis)]
        return [self.out.op("TRANSPOSE", picked, order) if axis else picked]

    def _of_one_operand(self, op: Op, data: Tensor) -> Results:
        """Only `data` varies, and the operands that name its axes move up by one."""
        operation, options = OPERATIONS[op.kind], {}
        inputs: list[Operand] = [each and self._value(each) for each in op.inputs]
        if op.kind == "RESHAPE":
            return [self._value(data)]
        if op.kind == "FULLY_CONNECTED":
            width = op.operands[1].shape[1]
            inputs[0] = self.out.reshape(
                self._value(data), (self.count * data.size // width, width)
            )
            return self.out.copy(op, inputs)
        inputs[operation.data] = self.rows(data)
        names_axes = operation.traits & (Trait.REDUCTION | Trait.POSITION) or op.kind == "TRANSPOSE"
        if (at := 1 if names_axes else operation.axis) is not None:
            axes = np.asarray(op.operands[at].data) % data.rank + np.int32(1)
            inputs[at] = [0, *axes.tolist()] if op.kind == "TRANSPOSE" else axes
        elif operation.per_axis and not op.options.get("ellipsis_mask"):
            for at, idle in operation.per_axis.items():
                whole = self.count if op.kind == "SLICE" else 0
                inputs[at] = [whole if idle is None else idle, *np.asarray(op.operands[at].data)]
            if op.kind == "STRIDED_SLICE":
                options = {name: bits << 1 for name, bits in op.options.items()}
                options["end_mask"] |= 1
        elif op.kind == "BROADCAST_TO":
            shape = _padded(data, op.output.rank)
            times = [1, *(a // b for a, b in zip(op.output.shape, shape, strict=True))]
            return [self.out.op("TILE", self.rows(data, shape), times)]
        elif not operation.traits & Trait.SOFTMAX and op.kind not in ("BITCAST", "TOPK_V2"):
            return ()
        return self.out.copy(op, inputs, **options)


def _padded(tensor: Tensor, rank: int) -> Shape:
    return (1,) * (rank - tensor.rank) + tensor.shape
