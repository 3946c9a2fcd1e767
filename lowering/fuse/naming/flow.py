"""Finds the producers and consumers of a tensor, looking through reshapes and float casts."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import ELEMENTWISE, MOVES, VIEWS, having
from lowering.graph.shapes import without_units
from lowering.graph.traits import Trait

MATMULS = having(Trait.PRODUCT, without=Trait.IMAGE)
SCALES, SHIFTS = ("MUL", "DIV"), ("ADD", "SUB")
SEEN_THROUGH = (*VIEWS, "BROADCAST_TO")


def is_transparent(op: Op) -> bool:
    """Whether it keeps each value, as a view does, or a cast between float types."""
    floats = all(tensor.dtype.startswith("float") for tensor in (*op.operands, *op.outputs))
    return op.kind in SEEN_THROUGH or (op.kind == "CAST" and floats)


def is_per_element(op: Op) -> bool:
    """Whether each result comes from one element of each operand."""
    moves = op.kind in MOVES and not op.subgraphs
    return moves or op.kind in ELEMENTWISE or op.kind == "DEQUANTIZE"


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._producers = graph.producers()
        self._consumers = graph.consumers()
        self._given = set(graph.tensors()) - self._producers.keys()
        for op in graph.ops:
            if is_per_element(op) and self._given.issuperset(op.operands):
                self._given.update(op.outputs)

    def origin(self, tensor: Tensor) -> Tensor:
        while (op := self._producers.get(tensor)) and is_transparent(op):
            tensor = op.operands[0]
        return tensor

    def producer(self, tensor: Tensor) -> Op | None:
        return self._producers.get(self.origin(tensor))

    def consumers(self, tensor: Tensor) -> list[Op]:
        consumers = list(self._consumers[tensor])
        for op in consumers:  # grows as views are found
            if is_transparent(op):
                consumers.extend(self._consumers[op.output])
        return [op for op in dict.fromkeys(consumers) if not is_transparent(op)]

    def only_consumer(self, tensor: Tensor) -> Op | None:
        consumers = self.consumers(tensor)
        return consumers[0] if len(consumers) == 1 else None

    def above(self, tensors: Iterable[Tensor], follows: Callable[[Op], bool]) -> list[Op]:
        """The ops that `tensors` come from, as far as `follows` allows."""
        found: dict[Op, None] = {}
        stack = list(tensors)
        while stack:
            op = self._producers.get(stack.pop())
            if op and op not in found and (is_transparent(op) or follows(op)):
                found[op] = None
                stack.extend(op.operands)
        return list(found)

    def parameter(self, op: Op) -> tuple[Tensor, Tensor] | None:
        """The data and the parameter of a scale or a shift: one value, or one for each channel."""
        if op.kind not in (*SCALES, *SHIFTS):
            return None
        for x, other in (op.operands, op.operands[::-1]):
            if x.data is None and x.size == op.output.size and other in self._given:
                # With one row, a bias is as large as the data.
                is_row = len(without_units(op.output.shape)) <= 1 and x not in self._given
                if self.origin(other).size < x.size or is_row:
                    return x, self.origin(other)
        return None
