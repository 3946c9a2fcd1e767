"""Keeps LiteRT from overwriting a tensor that is still needed.

LiteRT lets a view share its operand's memory, and arithmetic write its result over an operand that
has no other reader. Of a chain of tensors in one piece of memory it counts the readers of the first
and the last only, so one in the middle can be lost to its other readers.

A delegate changes which ops LiteRT runs, and their order. So any tensor that may share memory is
taken to, and one op is known to run before another only if the other depends on it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from lowering.graph.arrays import byte_size
from lowering.graph.edit import copy_op
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import having
from lowering.graph.traits import Trait

# SQUEEZE and EXPAND_DIMS are views too, but nxpu never writes them.
_VIEWS = frozenset({"RESHAPE", "BITCAST"})
_IN_PLACE = having(Trait.IN_PLACE)
# LiteRT writes over no tensor of up to this size.
_SCALAR_BYTES = 4


def prevent_overwrites(graph: Graph) -> Graph:
    """Gives a copy to each op that could write over what another op still has to read.

    Removing an op or adding a view can bring the danger back, so every stage ends with this.
    """
    memory = _Memory(graph)
    ops = []
    for op in graph.ops:
        written = memory.reused_by(op) if op.kind in _IN_PLACE else ()
        copies = {x: replace(x, name="") for x in written if memory.is_needed_after(x, op)}
        ops += [replace(copy_op(*pair), spans=op.spans, steps=op.steps) for pair in copies.items()]
        ops.append(replace(op, inputs=op.inputs_through(copies)) if copies else op)
    return replace(graph, ops=tuple(ops)) if len(ops) > len(graph.ops) else graph


class _Memory:
    def __init__(self, graph: Graph) -> None:
        self._producers, self._readers = graph.producers(), graph.consumers()
        self._outputs = set(graph.outputs.values())
        self._positions = {op: position for position, op in enumerate(graph.ops)}

    def reused_by(self, op: Op) -> list[Tensor]:
        """The operands whose memory LiteRT may give to the op's result."""
        if op.output in self._outputs:
            return []
        computed = [x for x in op.operands if x in self._producers]
        if op.kind in _VIEWS:
            return computed
        if op.kind not in _IN_PLACE or byte_size(op.output) <= _SCALAR_BYTES:
            return []
        return [
            x
            for x in computed
            if x.size == op.output.size and len(self._readers[x]) == 1 and x not in self._outputs
        ]

    def is_needed_after(self, operand: Tensor, writer: Op) -> bool:
        """Whether a reader that LiteRT does not count may want these bytes after `writer`."""
        middle, tensor = [], operand
        while (view := self._producers[tensor]).kind in _VIEWS and self.reused_by(view):
            tensor = view.operands[0]
            if self.reused_by(self._producers[tensor]):
                middle.append(tensor)
        if not middle:
            return False
        # The readers of the others are among those of the highest.
        readers = set(self._readers_of_bytes(middle[-1]))
        first = min(self._positions[op] for op in readers)
        return not readers <= self._needed_by(writer, first)

    def _readers_of_bytes(self, tensor: Tensor) -> Iterator[Op]:
        for op in self._readers[tensor]:
            yield op
            if op.kind in _VIEWS and self.reused_by(op):
                yield from self._readers_of_bytes(op.output)

    def _needed_by(self, last: Op, first: int) -> set[Op]:
        """`last` and the ops that it depends on, as far back as the position `first`."""
        found, stack = {last}, [last]
        while stack:
            for op in map(self._producers.get, stack.pop().operands):
                if op and op not in found and self._positions[op] >= first:
                    found.add(op)
                    stack.append(op)
        return found
