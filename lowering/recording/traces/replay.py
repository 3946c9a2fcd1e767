"""Follows a trace through memory: what each dispatch was given, and what the host read back."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import assert_never

from grammar.diagnostics import BadInput, CompileError
from grammar.frozen import frozen
from grammar.ir import Variable
from grammar.types import BOOL, Scalar, scalar_types
from grammar.types import size_of as bytes_per
from lowering.launch.parameters import find_override
from lowering.recording.traces import events
from lowering.recording.traces.events import Buffer, Content, Counts, Range, Resource, Shader, Slot
from lowering.recording.traces.kernels import Kernel, Kernels, may_write
from lowering.recording.traces.memory import (
    Foreign,
    Memory,
    Pieces,
    Upload,
    Written,
    Zeros,
    bytes_of,
    from_host,
)
from lowering.recording.traces.reader import COUNTS_BYTES

PLACE_WORKGROUP = 64
PLACE_KERNEL = """\
{enable}// Stands for a copy, or a binding, whose offset changes from run to run.
struct Place {{ row: u32, pitch: u32, count: u32 }}

@group(0) @binding(0) var<uniform> place: Place;
@group(0) @binding(1) var<storage, read> source: array<{scalar}>;
@group(0) @binding(2) var<storage, read_write> destination: array<{scalar}>;

@compute @workgroup_size({workgroup})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
    if (id.x < place.count) {{
        destination[place.row * place.pitch + id.x] = source[id.x];
    }}
}}
"""


@frozen
class Use:
    """A binding of one dispatch, and what it held just before."""

    variable: Variable
    range: Range
    before: Pieces
    is_loaded: bool
    is_stored: bool

    @property
    def is_uniform(self) -> bool:
        return self.variable.space == "uniform"


@frozen
class Launch:
    """One dispatch. `workgroups` is None when a kernel computed them and no probe saw them."""

    kernel: Kernel
    constants: tuple[tuple[str, float], ...]
    workgroups: Counts | None
    uses: tuple[Use, ...]
    computed_counts: Pieces = ()

    @property
    def overrides(self) -> dict[str, bool | int | float]:
        """By name, each in its own type. WebGPU's API has them all as doubles."""
        overrides: dict[str, bool | int | float] = {}
        for key, number in self.constants:
            if override := find_override(key, self.kernel.module.overrides):
                kind = bool if override.type == BOOL else float if override.type.is_float else int
                overrides[override.name] = kind(number)
        return overrides


@frozen
class Readback:
    """`copies` are those into the buffer that was read, oldest first.

    It is event number `time` of the trace, and `launches` came before it.
    """

    source: Range
    pieces: Pieces
    content: Content
    copies: tuple[events.Copy, ...]
    time: int
    launches: int

    def holder(self, position: int) -> Buffer:
        """The buffer that this byte was copied out of, for the host to read."""
        for copy in reversed(self.copies):
            if 0 <= self.source.offset + position - copy.target.offset < copy.target.size:
                return copy.source.buffer
        return self.source.buffer


@dataclass(slots=True)
class Timeline:
    """`pauses` are the numbers of launches after which a result was on its way to the host."""

    launches: list[Launch] = field(default_factory=list)
    readbacks: list[Readback] = field(default_factory=list)
    pauses: set[int] = field(default_factory=set)
    foreign: list[Foreign] = field(default_factory=list)

    def writer_of(self, value: Written) -> Use:
        uses = self.launches[value.launch].uses
        return next(use for use in uses if use.variable.name == value.variable)


def replay(
    trace: Iterable[events.Event], kernels: Kernels, moving: Collection[Buffer] = ()
) -> Timeline:
    """What goes into a part of a `moving` buffer is put there by a kernel with a `row` param."""
    player = Player(kernels, moving)
    for event in trace:
        player.play(event)
    return player.finish()


def counts_in(data: bytes) -> Counts:
    x, y, z = struct.unpack("<3I", data)
    return x, y, z


class Player:
    def __init__(self, kernels: Kernels, moving: Collection[Buffer]) -> None:
        self.kernels = kernels
        self.moving = moving
        self.memory = Memory()
        self.timeline = Timeline()
        self.probed: dict[Pieces, Counts] = {}
        self.touched: set[Buffer] = set()
        self.submitted: dict[Buffer, int] = {}  # launches so far, when it was last written
        self.copies: dict[Buffer, dict[Range, events.Copy]] = {}
        self.scratch_count = self.time = 0

    def finish(self) -> Timeline:
        self.timeline.launches[:] = [
            replace(launch, workgroups=self.probed.get(launch.computed_counts))
            if launch.computed_counts
            else launch
            for launch in self.timeline.launches
        ]
        return self.timeline

    def play(self, event: events.Event) -> None:
        self.time += 1
        match event:
            case events.Write(target, content):
                self.memory.fill(target, Upload(content, target.buffer.label, self.time))
            case events.Clear(target):
                self.memory.fill(target, Zeros())
            case events.Opaque(target, what):
                self.spoil([target], Foreign(what))
            case events.Copy(source, target):
                self.copy(source, target)
            case events.Read():
                self.read(event)
            case events.Dispatch():
                self.dispatch(event)
            case events.Render(shaders, bindings, targets):
                self.spoil([*targets, *writable(shaders, bindings)], Foreign("a render pass"))
            case events.Submit():
                self.submitted.update(dict.fromkeys(self.touched, len(self.timeline.launches)))
                self.touched.clear()
            case _:
                assert_never(event)

    def spoil(self, targets: Iterable[Range], reason: Foreign) -> None:
        if reason not in self.timeline.foreign:
            self.timeline.foreign.append(reason)
        for target in targets:
            self.memory.fill(target, reason)

    def read(self, event: events.Read) -> None:
        pieces = self.memory.read(event.source)
        if event.probe and event.content.size == COUNTS_BYTES:
            self.probed[pieces] = counts_in(b"".join(event.content.chunks(0, COUNTS_BYTES)))
        elif not event.probe:
            copies = tuple(self.copies.get(event.source.buffer, {}).values())
            now = len(self.timeline.launches)
            readback = Readback(event.source, pieces, event.content, copies, self.time, now)
            self.timeline.readbacks.append(readback)
            if any(isinstance(piece.origin, Written) for piece in pieces):
                self.timeline.pauses |= {now, self.submitted.get(event.source.buffer, now)}

    def copy(self, source: Range, target: Range) -> None:
        pieces = self.memory.read(source)
        self.touched.add(target.buffer)
        copies = self.copies.setdefault(target.buffer, {})
        copies.pop(target, None)
        copies[target] = events.Copy(source, target)
        written = [piece.origin for piece in pieces if isinstance(piece.origin, Written)]
        if written and self.is_moving(target):
            self.place(source, target, self.scalar_of(written[0]))
        else:
            self.memory.write(target, pieces)

    def is_moving(self, target: Range) -> bool:
        return (
            target.buffer in self.moving
            and not target.buffer.texture
            and target.size < target.buffer.size
        )

    def scalar_of(self, value: Written) -> Scalar:
        return scalar_types(self.timeline.writer_of(value).variable.type)[0]

    def scratch(self, size: int, label: str) -> Range:
        self.scratch_count += 1
        return Range(Buffer(-self.scratch_count, size, label), 0, size)

    def immediates(self, content: Content, size: int) -> Range:
        """As a uniform buffer that is filled for this one dispatch."""
        target = self.scratch(size, "")
        parts = *content.cut(0, size).parts, bytes(max(size - content.size, 0))
        self.memory.fill(target, Upload(Content(parts), ""))
        return target

    def place(self, source: Range, target: Range, scalar: Scalar) -> None:
        count, offset = target.size // bytes_per(scalar), target.offset // bytes_per(scalar)
        pitch = count if count and offset % count == 0 else 1
        if max(count, offset) >= 2**32:
            raise BadInput(f"a copy into buffer {target.buffer.id} is beyond a kernel's reach")
        uniform = self.scratch(12, "")
        data = struct.pack("<3I", offset // pitch, pitch, count)
        self.memory.fill(uniform, Upload(Content((data,)), ""))
        enable = "enable f16;\n" if bytes_per(scalar) == 2 else ""
        code = PLACE_KERNEL.format(enable=enable, scalar=scalar, workgroup=PLACE_WORKGROUP)
        ranges = uniform, source, Range(target.buffer, 0, target.buffer.size)
        bindings = tuple(((0, binding), bound) for binding, bound in enumerate(ranges))
        workgroups = -(-count // PLACE_WORKGROUP), 1, 1
        self.dispatch(events.Dispatch(Shader("place", code), None, (), bindings, workgroups))

    def dispatch(self, event: events.Dispatch) -> None:
        kernel = self.kernels.find(event.shader, event.entry, dict(event.bindings))
        if isinstance(kernel, CompileError):
            self.spoil(writable([event.shader], event.bindings), unreadable(event, kernel))
            return
        bound, uses, redirected = dict(event.bindings), [], []
        for variable in kernel.resources:
            target = bound.get(variable.slot or (0, 0))
            if variable.is_immediate:
                target = self.immediates(event.immediates, bytes_per(variable.type))
            if not isinstance(target, Range):
                raise BadInput(f"the trace dispatches with no buffer for `{variable.name}`")
            loaded, stored = kernel.effects.loads(variable), kernel.effects.stores(variable)
            if stored and not loaded and self.is_moving(target):
                redirected.append((variable, self.scratch(target.size, ""), target))
                target = redirected[-1][1]
            uses.append(Use(variable, target, self.memory.read(target), loaded, stored))
        number = len(self.timeline.launches)
        self.timeline.launches.append(self.launch(event, kernel, tuple(uses)))
        for use in uses:
            if use.is_stored:
                self.memory.fill(use.range, Written(number, use.variable.name))
                self.touched.add(use.range.buffer)
        for variable, source, target in redirected:
            self.place(source, target, self.scalar_of(Written(number, variable.name)))

    def launch(self, event: events.Dispatch, kernel: Kernel, uses: tuple[Use, ...]) -> Launch:
        if not isinstance(event.workgroups, Range):
            return Launch(kernel, event.constants, event.workgroups, uses)
        counts = self.memory.read(event.workgroups)
        if from_host(counts):
            return Launch(kernel, event.constants, counts_in(bytes_of(counts)), uses)
        return Launch(kernel, event.constants, None, uses, counts)


def writable(shaders: Iterable[Shader], bindings: Iterable[tuple[Slot, Resource]]) -> list[Range]:
    return [
        bound
        for slot, bound in dict.fromkeys(bindings)
        if isinstance(bound, Range) and any(may_write(shader, slot) for shader in shaders)
    ]


def unreadable(event: events.Dispatch, error: CompileError) -> Foreign:
    name = event.shader.label or event.entry
    kernel = f"kernel '{name}'" if name else "a kernel"
    for (group, binding), bound in event.bindings:
        if isinstance(bound, str):
            return Foreign(f"the {bound} at @group({group}) @binding({binding}) of {kernel}")
    if not event.shader.code:
        return Foreign(f"{kernel}, which is not WGSL")
    line = f"line {error.diagnostic.span.line}: " if error.diagnostic.span else ""
    return Foreign(f"{kernel}, which nxpu cannot read ({line}{error})")
