"""Follows a pipeline command by command, to find which bytes each one reads and who wrote them.

In: the commands in order, each dispatch with its formulas and its graph. Out: for each input of
each graph, the pieces that it is made of. After `a` writes bytes 0 to 64 of `t` and a copy moves
them to byte 64 of `u`, a step that reads 128 bytes of `u` gets 64 zeros and then `a`'s result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from grammar.frozen import frozen
from lowering.formula.formulas import Formulas
from lowering.graph.arrays import byte_size
from lowering.graph.ir import Graph, Shape
from lowering.launch.drafts import Drafts
from lowering.launch.pipeline import (
    MAX_BUFFER_BYTES,
    Binding,
    Command,
    Copy,
    Dispatch,
    Pipeline,
)
from lowering.launch.step import Step
from lowering.link.memory import Buffer, Piece, Result, Weight


@dataclass(slots=True)
class Node:
    """One dispatch. `reads` has the bytes of each buffer that its graph uses, by variable."""

    dispatch: Dispatch
    step: Step
    formulas: Formulas
    graph: Graph = Graph({}, {}, ())
    reads: dict[str, tuple[Piece, ...]] = field(default_factory=dict)

    @property
    def buffers_read(self) -> list[str]:
        return [name for name in self.formulas.reads if name not in self.step.open_fields]


@frozen
class Bound:
    """What a dispatch finds in its bindings, by variable.

    `weights` are the bindings that are a range of one weight. A write to a part of a binding in
    `keep` must leave the rest as it was. `shapes` were given by the user.
    """

    weights: Mapping[str, Piece]
    keep: tuple[str, ...]
    shapes: Mapping[str, Shape]


class LateState(Exception):
    """A buffer turned out to be state after a step wrote to it. Start again with `pipeline`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline


class Dataflow:
    """`nodes` and `copies`, the bytes that each copy moves, are by position among the commands.

    `buffers` are as the last command left them. `consumed` are the results that some step read.
    """

    def __init__(
        self, pipeline: Pipeline, drafts: Drafts, tell: Callable[[Diagnostic, Command], None]
    ) -> None:
        self.pipeline, self.drafts, self._tell = pipeline, drafts, tell
        self.nodes: dict[int, Node] = {}
        self.copies: dict[int, int] = {}
        self.buffers: dict[str, Buffer] = {}
        self.consumed: set[Result] = set()
        self.used_weights: dict[str, np.ndarray] = {}
        self._bindings_of = Counter(b.buffer for c in pipeline.commands for b in c.bindings())

    def _buffer(self, name: str) -> Buffer:
        buffers = self.buffers
        if name not in buffers:
            is_weight = name in self.pipeline.weights
            buffers[name] = Buffer(name, is_input=name in self.pipeline.inout and not is_weight)
            if is_weight:
                data = self._weight(name)
                buffers[name].pieces.append(Piece(0, data.size, Weight(name)))
                buffers[name].extent = data.size
        return buffers[name]

    def _weight(self, name: str) -> np.ndarray:
        data = self.used_weights[name] = self.drafts.weight(name)
        declared = self.drafts.declared_bytes(name)
        if not data.size or declared not in (None, data.size):
            wanted = f"its shape needs {declared}" if declared else "a buffer cannot be empty"
            raise BadInput(
                f"wrong size: `{name}` has {data.size} bytes in "
                f"{self.pipeline.weights[name].origin}, but {wanted}"
            )
        return data

    def remaining(self, binding: Binding, declared_only: bool = False) -> int:
        """The bytes from a binding's start to its buffer's end, as far as that is known, or 0."""
        whole = self.drafts.declared_bytes(binding.buffer)
        if whole is None:
            whole = 0 if declared_only else self._buffer(binding.buffer).extent
        return max(whole - binding.offset, 0)

    def bind(self, position: int, dispatch: Dispatch, step: Step, formulas: Formulas) -> Bound:
        """Start a dispatch. Its graph depends on the answer, and `run` then takes that graph."""
        node = self.nodes[position] = Node(dispatch, step, formulas)
        # First, since another binding may write to a part of the same buffer.
        for name in (*node.buffers_read, *step.size_tables):
            self._note_input(dispatch.binding(name))
        for name in formulas.appended:
            self._note_append(node, name)
        shapes: dict[str, Shape] = {}
        for variable in dispatch.entry.resources:
            binding = dispatch.binding(variable.name)
            is_whole = binding == Binding(binding.buffer) and self._bindings_of[binding.buffer] == 1
            if is_whole and binding.buffer in self.pipeline.shapes:
                shapes[variable.name] = self.pipeline.shapes[binding.buffer]
            texture = self.pipeline.textures.get(binding.buffer)
            # A step's own graph keeps 16-bit integers in words.
            if (
                texture
                and binding == Binding(binding.buffer)
                and "int16" not in texture.format.dtype
            ):
                shapes[variable.name] = texture.shape
        keep = tuple(name for name in formulas.writes if self._holds(dispatch.binding(name)))
        return Bound(self._weights_read(node), keep, shapes)

    def run(self, position: int, graph: Graph) -> None:
        """Finish the dispatch that `bind` started."""
        node = self.nodes[position]
        node.graph, dispatch, formulas = graph, node.dispatch, node.formulas
        _check_aliases(node)
        used = {*graph.outputs.values(), *(tensor for op in graph.ops for tensor in op.operands)}
        for name, tensor in graph.inputs.items():
            binding = replace(dispatch.binding(name), size=byte_size(tensor))
            if name in node.buffers_read:
                self._note_read(binding, formulas.read_ranges.get(name), dispatch)
            if tensor in used and name not in node.step.open_fields:
                node.reads[name] = self._contents(binding)
        for name, tensor in graph.outputs.items():
            binding, result = dispatch.binding(name), Result(position, name)
            whole = Piece(binding.offset, binding.offset + byte_size(tensor), result, 0, result)
            if name in graph.inputs:
                # The rest is what the buffer held, and still has its earlier writers.
                start, end = formulas.write_ranges.get(name, (0, 0))
                if self._buffer(binding.buffer).is_written and start < end:
                    whole = whole.cut(binding.offset + start, binding.offset + end)
            self._write(binding, [whole])

    def _weights_read(self, node: Node) -> dict[str, Piece]:
        weights = {}
        for name in node.buffers_read:
            binding = node.dispatch.binding(name)
            pieces = self._buffer(binding.buffer).known(binding.offset, _end(binding))
            if len(pieces) == 1 and pieces[0].start == binding.offset:
                (piece,) = pieces
                if isinstance(piece.source, Weight):
                    weights[name] = piece
                    self.consumed.update(filter(None, [piece.writer]))
        return weights

    def bytes_of(self, piece: Piece) -> np.ndarray:
        """Those of a piece of a weight."""
        assert isinstance(piece.source, Weight)
        return self.used_weights[piece.source.buffer][piece.offset : piece.offset + piece.size]

    def _note_append(self, node: Node, name: str) -> None:
        """A buffer that is appended to is state, unless the pipeline has filled it."""
        binding, pipeline = node.dispatch.binding(name), self.pipeline
        buffer = self._buffer(binding.buffer)
        # A recording has seen what each buffer holds, and lists its own state.
        if buffer.name in pipeline.inout or buffer.name in pipeline.weights or pipeline.samples:
            return
        reach = (binding.offset + edge for edge in node.formulas.write_ranges.get(name, (0, 0)))
        if not self._is_left_open(buffer, *reach):
            return
        self.pipeline = replace(pipeline, inout=(*pipeline.inout, buffer.name))
        buffer.is_input = True
        message = f"`{buffer.name}` is appended to, so it is an input too, and keeps the rest"
        self._tell(Diagnostic("info", message), node.dispatch)
        if buffer.is_written:
            raise LateState(self.pipeline)

    def _is_left_open(self, buffer: Buffer, start: int, end: int) -> bool:
        """Has the range bytes that no command stored? A result pads its stores with zeros."""
        for piece in buffer.known(start, end):
            if isinstance(source := piece.source, Result) and piece.writer == source:
                formulas = self.nodes[source.position].formulas
                first, last = formulas.write_ranges[source.variable]
                if piece.offset < first or piece.offset + piece.size > last:
                    return True
        return bool(buffer.gaps(start, end))

    def _holds(self, binding: Binding) -> bool:
        """Is there anything in the range that a write to part of it must keep?"""
        buffer = self._buffer(binding.buffer)
        return buffer.is_input or any(p.source for p in buffer.known(binding.offset, _end(binding)))

    def _note_input(self, binding: Binding) -> None:
        """A buffer that is read before anything is in it is the caller's."""
        buffer = self._buffer(binding.buffer)
        if not buffer.is_written and not buffer.pieces:
            buffer.is_input = True

    def _note_read(self, binding: Binding, part: tuple[int, int] | None, command: Command) -> None:
        buffer = self._buffer(binding.buffer)
        start, end = (binding.offset + edge for edge in part or (0, binding.size or 0))
        self.consumed.update(p.writer for p in buffer.known(start, end) if p.writer)
        if not buffer.is_input and (gaps := buffer.gaps(start, end)):
            message = (
                f"reads bytes {gaps[0][0]} to {gaps[0][1]} of `{buffer.name}`, "
                "which nothing wrote, so they are zero"
            )
            advice = f"if they come from an earlier run, list `{buffer.name}` in `inout`"
            self._tell(Diagnostic("warning", message, help=advice), command)

    def _contents(self, binding: Binding) -> tuple[Piece, ...]:
        return self._buffer(binding.buffer).contents(binding.offset, _end(binding))

    def _write(self, binding: Binding, pieces: list[Piece], is_sized: bool = True) -> None:
        buffer = self._buffer(binding.buffer)
        declared = self.drafts.declared_bytes(buffer.name)
        if declared and pieces[-1].end > declared:
            raise BadInput(f"it writes past the end of `{buffer.name}`, which has {declared} bytes")
        buffer.write(pieces)
        buffer.is_written = True
        if is_sized:
            buffer.extent = max(buffer.extent, pieces[-1].end)

    def clear(self, target: Binding) -> None:
        size = target.size or self.remaining(target, declared_only=True)
        end = target.offset + size if size else MAX_BUFFER_BYTES
        self._write(target, [Piece(target.offset, end)], is_sized=bool(size))

    def copy(self, position: int, copy: Copy) -> None:
        size = copy.source.size or self.remaining(copy.source)
        if not size:
            raise BadInput(
                f"the size of `{copy.source.buffer}` is not known", help="give the copy a `size`"
            )
        source = replace(copy.source, size=size)
        self._note_input(source)
        self._note_read(source, None, copy)
        shift, writer = copy.target.offset - source.offset, Result(position, "")
        moved = [
            replace(piece, start=piece.start + shift, end=piece.end + shift, writer=writer)
            for piece in self._contents(source)
        ]
        self._write(copy.target, moved)
        self.copies[position] = size


def _end(binding: Binding) -> int:
    return binding.offset + binding.size if binding.size else MAX_BUFFER_BYTES


def _check_aliases(node: Node) -> None:
    """WebGPU forbids binding the same bytes twice if either binding is written."""
    dispatch, formulas = node.dispatch, node.formulas
    tensors = {**node.graph.inputs, **node.graph.outputs}
    names = [
        name for name in dict.fromkeys((*formulas.writes, *node.buffers_read)) if name in tensors
    ]
    for written, other in combinations(names, 2):
        first, second = dispatch.binding(written), dispatch.binding(other)
        if written not in formulas.writes or first.buffer != second.buffer:
            continue
        end = min(
            first.offset + byte_size(tensors[written]), second.offset + byte_size(tensors[other])
        )
        if max(first.offset, second.offset) < end:
            raise BadInput(
                f"`{written}` is written, and `{other}` is bound to the same bytes of "
                f"`{first.buffer}`, so the result is not defined",
                help="bind one of them to another buffer or range",
            )
