"""Follows a pipeline command by command: what each step computes, and from which bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from lowering.classify import Fragment, classify
from lowering.formula.budget import Budget
from lowering.graph.arrays import byte_size
from lowering.graph.ir import Shape, Tensor
from lowering.launch.assume.guess import Guess
from lowering.launch.drafts import Drafts
from lowering.launch.names import quoted
from lowering.launch.pipeline import (
    MAX_BUFFER_BYTES,
    Binding,
    Clear,
    Command,
    Copy,
    Dispatch,
    Pipeline,
    placed,
    within,
)
from lowering.launch.step import Draft
from lowering.lift import MissingSize
from lowering.link.axes import Pitches, misfit, pitches_of, pitches_read, slab_shape
from lowering.link.coverage import covering_counts
from lowering.link.lifter import Lifted, Lifter
from lowering.link.listener import Listener
from lowering.link.memory import Buffer, Piece, Result, Weight


@dataclass(frozen=True, slots=True)
class Lowered:
    """One dispatch. `reads` has the bytes of each buffer that its fragment uses, by variable."""

    dispatch: Dispatch
    lifted: Lifted
    fragment: Fragment
    constants: Mapping[str, np.ndarray]
    reads: Mapping[str, tuple[Piece, ...]]


@dataclass(slots=True)
class Program:
    """`steps` are by position. `buffers` are as the last command leaves them."""

    pipeline: Pipeline
    drafts: Drafts
    guess: Guess | None
    steps: dict[int, Lowered] = field(default_factory=dict)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    copies: dict[int, int] = field(default_factory=dict)  # the bytes that each one moves
    consumed: set[Result] = field(default_factory=set)
    used_weights: dict[str, np.ndarray] = field(default_factory=dict)

    def step_names(self) -> list[list[str]]:
        """What a user may call each command: its entry point, its name, or a buffer of its own."""
        names: list[list[str]] = [[] for _ in self.pipeline.commands]
        for position, step in self.steps.items():
            dispatch = step.dispatch
            read = (dispatch.binding(name).buffer for name in step.lifted.buffers_read)
            names[position] = [
                *filter(None, [dispatch.entry.name, dispatch.name]),
                *(dispatch.binding(name).buffer for name in step.lifted.formulas.writes),
                *(name for name in read if not self.buffers[name].is_written),
            ]
        return names


def follow(
    drafts: Drafts, guess: Guess | None, listener: Listener, budget: Budget | None = None
) -> Program:
    """Lift and classify each step. Without a `guess`, nothing is assumed.

    A compile that is only a trial has a `budget` for all of its steps.
    """
    follower = _Follower(Program(drafts.pipeline, drafts, guess), listener, budget)
    commands = drafts.pipeline.commands
    position = 0
    while position < len(commands):
        listener.progress("lifting", position, len(commands))
        try:
            with within(commands[position]):
                follower.run(position, commands[position])
            position += 1
        except _LateState:
            follower.program, position = Program(follower.pipeline, drafts, guess), 0
    return follower.program


class _LateState(Exception):
    """A buffer has turned out to be state after a step wrote to it as if it were not."""


class _Follower:
    def __init__(self, program: Program, listener: Listener, budget: Budget | None) -> None:
        self.program = program
        self.pipeline = program.pipeline
        self.listener = listener
        self.budget = budget
        self.lifter = Lifter(program.guess, budget)
        self.fragments: dict[Hashable, Fragment] = {}
        self.pitches: dict[Lifted, dict[str, list[Pitches]]] = {}
        self.covering: dict[Draft, Draft] = {}
        self.told: set[Diagnostic] = set()
        self.bindings_of = Counter(b.buffer for c in self.pipeline.commands for b in c.bindings())

    def run(self, position: int, command: Command) -> None:
        match command:
            case Dispatch():
                self._dispatch(position, command)
            case Copy():
                self._copy(position, command)
            case Clear(target):
                size = target.size or self._remaining(target, declared_only=True)
                end = target.offset + size if size else MAX_BUFFER_BYTES
                self._write(target, [Piece(target.offset, end)], is_sized=bool(size))

    def _tell(self, diagnostic: Diagnostic, command: Command) -> None:
        """Once, however many steps run the same kernel."""
        if diagnostic not in self.told:
            self.told.add(diagnostic)
            self.listener.show(placed(diagnostic, command))

    def _buffer(self, name: str) -> Buffer:
        buffers = self.program.buffers
        if name not in buffers:
            is_weight = name in self.pipeline.weights
            buffers[name] = Buffer(name, is_input=name in self.pipeline.inout and not is_weight)
            if is_weight:
                data = self._weight(name)
                buffers[name].pieces.append(Piece(0, data.size, Weight(name)))
                buffers[name].extent = data.size
        return buffers[name]

    def _weight(self, name: str) -> np.ndarray:
        data = self.program.used_weights[name] = self.program.drafts.weight(name)
        declared = self.program.drafts.declared_bytes(name)
        if not data.size or declared not in (None, data.size):
            wanted = f"its shape needs {declared}" if declared else "a buffer cannot be empty"
            raise BadInput(
                f"wrong size: `{name}` has {data.size} bytes in "
                f"{self.pipeline.weights[name].origin}, but {wanted}"
            )
        return data

    def _remaining(self, binding: Binding, declared_only: bool = False) -> int:
        """The bytes from a binding's start to its buffer's end, as far as that is known, or 0."""
        whole = self.program.drafts.declared_bytes(binding.buffer)
        if whole is None:
            whole = 0 if declared_only else self._buffer(binding.buffer).extent
        return max(whole - binding.offset, 0)

    def _dispatch(self, position: int, dispatch: Dispatch) -> None:
        lifted, fragment, constants = self._lower(dispatch)
        for diagnostic in (*lifted.formulas.warnings, *fragment.promises):
            self._tell(diagnostic, dispatch)
        graph = fragment.graph
        _check_aliases(dispatch, lifted, {**graph.inputs, **graph.outputs})
        used = {*graph.outputs.values(), *(tensor for op in graph.ops for tensor in op.operands)}
        reads = {}
        for name, tensor in graph.inputs.items():
            binding = replace(dispatch.binding(name), size=byte_size(tensor))
            if name in lifted.buffers_read:
                self._note_read(binding, lifted.formulas.read_ranges.get(name), dispatch)
            if tensor in used and name not in lifted.open_fields:
                reads[name] = self._contents(binding)
        for name, tensor in graph.outputs.items():
            binding, result = dispatch.binding(name), Result(position, name)
            whole = Piece(binding.offset, binding.offset + byte_size(tensor), result, 0, result)
            if name in graph.inputs:
                # The rest is what the buffer held, and still has its earlier writers.
                start, end = lifted.formulas.write_ranges.get(name, (0, 0))
                if self._buffer(binding.buffer).is_written and start < end:
                    whole = whole.cut(binding.offset + start, binding.offset + end)
            self._write(binding, [whole])
        self.program.steps[position] = Lowered(dispatch, lifted, fragment, constants, reads)

    def _lower(self, dispatch: Dispatch) -> tuple[Lifted, Fragment, dict[str, np.ndarray]]:
        draft = self.program.drafts.of(dispatch)
        if self.pipeline.manifest:
            draft = self._covering(dispatch, draft)
        sizes: dict[str, int] = {}
        while True:
            try:
                lifted = self.lifter.lifted(draft, sizes)
                # Before classifying, since another binding may write to a part of the same buffer.
                for name in lifted.buffers_read:
                    self._note_input(dispatch.binding(name))
                for name in lifted.formulas.appended:
                    self._note_append(dispatch, lifted, name)
                constants = self._constants(dispatch, lifted)
                return lifted, self._classify(dispatch, lifted, constants), constants
            except MissingSize as missing:
                if missing.buffer in sizes:
                    raise
                variable = next(v for v in dispatch.entry.resources if v.name == missing.buffer)
                known = self._remaining(dispatch.binding(variable.name))
                sizes[variable.name] = known or self.lifter.assumed_size(variable)

    def _covering(self, dispatch: Dispatch, draft: Draft) -> Draft:
        """A recording's counts are extended. Those that a user wrote are theirs to change."""
        if draft not in self.covering:
            counts = covering_counts(draft)
            self.covering[draft] = draft
            if counts and draft.workgroups and counts != draft.workgroups:
                names = quoted(field.name for field in draft.parameters if field.maximum)
                message = (
                    f"{list(draft.workgroups)} workgroups do not cover the limit of {names}, "
                    f"which needs {list(counts)}"
                )
                if not self.pipeline.samples:
                    raise BadInput(message, help="raise the step's `dispatch`, or lower the limit")
                self._tell(Diagnostic("info", f"{message}; the model uses those"), dispatch)
                self.covering[draft] = replace(draft, workgroups=counts)
        return self.covering[draft]

    def _constants(self, dispatch: Dispatch, lifted: Lifted) -> dict[str, np.ndarray]:
        """The bindings that are a range of one weight."""
        constants = {}
        for name in lifted.buffers_read:
            binding = dispatch.binding(name)
            pieces = self._buffer(binding.buffer).known(binding.offset, _end(binding))
            if len(pieces) == 1 and pieces[0].start == binding.offset:
                (piece,) = pieces
                if isinstance(piece.source, Weight):
                    data = self.program.used_weights[piece.source.buffer]
                    constants[name] = data[piece.offset : piece.offset + piece.size]
                    self.program.consumed.update(filter(None, [piece.writer]))
                    self._check_axes(dispatch, lifted, name, piece.source.buffer, piece)
        return constants

    def _check_axes(
        self, dispatch: Dispatch, lifted: Lifted, name: str, weight: str, piece: Piece
    ) -> None:
        stored, whole = self.program.drafts.weight_shapes[weight], self.program.used_weights[weight]
        shape = len(stored) > 1 and slab_shape(stored, whole.size, piece.offset, piece.size)
        if not shape:
            return
        if lifted not in self.pitches:
            self.pitches[lifted] = pitches_read(lifted.formulas)
        bits, is_whole = 8 * piece.size, lifted.formulas.read_ranges[name] == (0, piece.size)
        uses = list(self.pitches[lifted].get(name, ()))
        if piece.size == whole.size and weight in self.pipeline.shapes:
            uses.append(pitches_of(self.pipeline.shapes[weight], bits))
        for pitches in uses:
            if wanted := misfit(shape, bits, pitches, is_whole):
                raise BadInput(
                    f"wrong shape: `{weight}` is {list(stored)} in "
                    f"{self.pipeline.weights[weight].origin}, but is indexed as {list(wanted)}",
                    next(v.span for v in dispatch.entry.resources if v.name == name),
                    help="transpose it; or, if its elements are already in that order, "
                    "reshape it or save it flat",
                )

    def _note_append(self, dispatch: Dispatch, lifted: Lifted, name: str) -> None:
        """A buffer that is appended to is state, unless the pipeline has filled it."""
        binding, pipeline = dispatch.binding(name), self.pipeline
        buffer = self._buffer(binding.buffer)
        # A recording has seen what each buffer holds, and lists its own state.
        if buffer.name in pipeline.inout or buffer.name in pipeline.weights or pipeline.samples:
            return
        reach = (binding.offset + edge for edge in lifted.formulas.write_ranges.get(name, (0, 0)))
        if not self._is_left_open(buffer, *reach):
            return
        self.pipeline = replace(pipeline, inout=(*pipeline.inout, buffer.name))
        self.program.pipeline, buffer.is_input = self.pipeline, True
        message = f"`{buffer.name}` is appended to, so it is an input too, and keeps the rest"
        self._tell(Diagnostic("info", message), dispatch)
        if buffer.is_written:
            raise _LateState

    def _is_left_open(self, buffer: Buffer, start: int, end: int) -> bool:
        """Has the range bytes that no command stored? A result pads its stores with zeros."""
        for piece in buffer.known(start, end):
            if isinstance(source := piece.source, Result) and piece.writer == source:
                formulas = self.program.steps[source.position].lifted.formulas
                first, last = formulas.write_ranges[source.variable]
                if piece.offset < first or piece.offset + piece.size > last:
                    return True
        return bool(buffer.gaps(start, end))

    def _classify(
        self, dispatch: Dispatch, lifted: Lifted, constants: Mapping[str, np.ndarray]
    ) -> Fragment:
        keep = tuple(name for name in lifted.formulas.writes if self._holds(dispatch.binding(name)))
        shapes: dict[str, Shape] = {}
        for variable in dispatch.entry.resources:
            binding = dispatch.binding(variable.name)
            is_whole = binding == Binding(binding.buffer) and self.bindings_of[binding.buffer] == 1
            if is_whole and binding.buffer in self.pipeline.shapes:
                shapes[variable.name] = self.pipeline.shapes[binding.buffer]
        key = lifted, keep, *shapes.items()
        if not constants and key in self.fragments:
            return self.fragments[key]
        fragment = classify(
            lifted.formulas, constants=constants, keep=keep, shapes=shapes, budget=self.budget
        )
        if not constants:
            self.fragments[key] = fragment
        return fragment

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
        self.program.consumed.update(p.writer for p in buffer.known(start, end) if p.writer)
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
        declared = self.program.drafts.declared_bytes(buffer.name)
        if declared and pieces[-1].end > declared:
            raise BadInput(f"it writes past the end of `{buffer.name}`, which has {declared} bytes")
        buffer.write(pieces)
        if is_sized:
            buffer.extent = max(buffer.extent, pieces[-1].end)

    def _copy(self, position: int, copy: Copy) -> None:
        size = copy.source.size or self._remaining(copy.source)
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
        self.program.copies[position] = size


def _end(binding: Binding) -> int:
    return binding.offset + binding.size if binding.size else MAX_BUFFER_BYTES


def _check_aliases(dispatch: Dispatch, lifted: Lifted, tensors: Mapping[str, Tensor]) -> None:
    """WebGPU forbids binding the same bytes twice if either binding is written."""
    formulas = lifted.formulas
    names = [
        name for name in dict.fromkeys((*formulas.writes, *lifted.buffers_read)) if name in tensors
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
