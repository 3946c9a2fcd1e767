"""An op together with what the rest of the graph says about its operands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

from grammar.frozen import frozen
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ARG_REDUCTIONS, REDUCTIONS, WEIGHTED, bias_position, data_position
from lowering.graph.table import OPERATIONS

Origin = Literal["constant", "dequantized", "shape", "runtime"]

CONTROL_FLOW = ("WHILE", "IF", "CALL", "STABLEHLO_WHILE", "STABLEHLO_CASE")

# Operands whose values decide the shape of the result.
_SHAPING_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*REDUCTIONS, *ARG_REDUCTIONS, "TOPK_V2", "ONE_HOT"), (1,)),
    **dict.fromkeys(("RESHAPE", "EXPAND_DIMS", "TRANSPOSE", "TILE", "BROADCAST_TO"), (1,)),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (1,)),
    **dict.fromkeys(("SPLIT_V", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), (1, 2)),
    **dict.fromkeys(("SPLIT", "TRANSPOSE_CONV", "FILL", "WHERE", "UNIQUE"), (0,)),
    **dict.fromkeys(("SLICE", "SCATTER_ND"), (2,)),
    "STRIDED_SLICE": (1, 2, 3),
    "RANGE": (0, 1, 2),
}

# Operands that steer the op but leave the shape of its result alone.
_STEERING_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("SLICE", "REVERSE_V2", "CUMSUM"), (1,)),
    "DYNAMIC_UPDATE_SLICE": (2,),
}


@frozen
class OpContext:
    """`origins` says, for each operand that is present, when its value becomes known.

    `data_dependent` is true if the shape of an operand or result depends on the model's data.
    `producers` has the op that computes each operand, and `readers` those that read a result.
    """

    op: Op
    origins: tuple[Origin | None, ...]
    data_dependent: bool
    producers: tuple[Op | None, ...] = ()
    readers: tuple[Op, ...] = ()

    def operand(self, index: int) -> Tensor | None:
        return self.op.inputs[index] if index < len(self.op.inputs) else None

    def origin(self, index: int) -> Origin | None:
        return self.origins[index] if index < len(self.origins) else None

    @property
    def main_index(self) -> int:
        """The operand whose elements the op works on. FILL is only in other converters' models."""
        return data_position(self.op) if self.op.kind in OPERATIONS else int(self.op.kind == "FILL")

    @property
    def main(self) -> Tensor | None:
        """The tensor that gives the op its type: the one worked on, or else the first result."""
        return self.operand(self.main_index) or self.result

    @property
    def result(self) -> Tensor | None:
        return self.op.outputs[0] if self.op.outputs else None

    @property
    def weights(self) -> Tensor | None:
        return self.operand(1) if self.op.kind in (*WEIGHTED, "BATCH_MATMUL") else None

    @property
    def bias_index(self) -> int | None:
        return bias_position(self.op) if self.op.kind in WEIGHTED else None

    @property
    def parameter_indices(self) -> tuple[int, ...]:
        """Positions of the operands that are shapes, axes or offsets, and not data."""
        kind = self.op.kind
        return _SHAPING_OPERANDS.get(kind, ()) + _STEERING_OPERANDS.get(kind, ())

    def data_inputs(self) -> Iterator[Tensor]:
        skipped = (*self.parameter_indices, self.bias_index)
        return (t for i, t in enumerate(self.op.inputs) if t is not None and i not in skipped)

    def data_tensors(self) -> Iterator[Tensor]:
        yield from self.data_inputs()
        yield from self.op.outputs


class Survey:
    """Follows a graph's ops in order, and learns where each tensor comes from."""

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        """`ops` are those that will be visited, which tells who reads each result."""
        self._readers: dict[Tensor, list[Op]] = {}
        for op in ops:
            for tensor in op.operands:
                self._readers.setdefault(tensor, []).append(op)
        self._producers: dict[Tensor | None, Op] = {}
        self._origins: dict[Tensor, Origin] = {}
        self._unsized: set[Tensor] = set()

    def visit(self, op: Op) -> OpContext:
        """The context of `op`. The ops that produce its operands must have been visited."""
        origins = tuple(None if t is None else self._origin(t) for t in op.inputs)
        shaping = [origins[i] for i in _SHAPING_OPERANDS.get(op.kind, ()) if i < len(origins)]
        data_dependent = "runtime" in shaping or not self._unsized.isdisjoint(op.inputs)
        for tensor in op.outputs:  # an earlier form of the op may have been visited
            self._origins.pop(tensor, None)
        if data_dependent:
            self._unsized.update(op.outputs)
        elif op.kind == "DEQUANTIZE" and origins == ("constant",):
            self._origins.update(dict.fromkeys(op.outputs, "dequantized"))
        elif op.kind == "SHAPE" or ("shape" in origins and "runtime" not in origins):
            self._origins.update(dict.fromkeys(op.outputs, "shape"))
        self._producers.update(dict.fromkeys(op.outputs, op))
        producers = tuple(map(self._producers.get, op.inputs))
        readers = tuple(reader for t in op.outputs for reader in self._readers.get(t, ()))
        return OpContext(op, origins, data_dependent, producers, readers)

    def _origin(self, tensor: Tensor) -> Origin:
        return "constant" if tensor.data is not None else self._origins.get(tensor, "runtime")
