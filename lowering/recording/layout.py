"""Gives every value of a program a place in a named buffer, and lists the manifest's steps.

A stored binding gets a buffer of its own, unless it can take over that of the value that it
replaces. The program's own copies and clears come back only where a binding is made of pieces.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from grammar.frozen import frozen
from grammar.ir import Sampler, Texture
from grammar.types import Scalar
from lowering.launch.parameters import named_fields
from lowering.launch.values import FORMATS
from lowering.recording.inference.choices import Names, plain
from lowering.recording.inference.outputs import Output
from lowering.recording.inference.program import Bound, Program, Step
from lowering.recording.inference.sources import Role, Source, Value, Values
from lowering.recording.inference.uniforms import Knob
from lowering.recording.traces.kernels import Kernel
from lowering.recording.traces.memory import Piece, Written, Zeros, size_of

Table = dict[str, Any]


@frozen
class Layout:
    """The manifest's steps, and the text of each kernel file by its path."""

    steps: list[Table]
    kernels: dict[str, str]
    textures: Table
    samplers: Table


def lay_out(program: Program) -> Layout:
    planner = Planner(program)
    for step in program.steps:
        planner.dispatch(step)
    planner.deliver()
    textures = {
        name: {"size": [each.width, each.height, each.layers], "format": each.format.name}
        for name, each in planner.textures.items()
    }
    samplers = {
        name: {"filter": each.filter, "address": list(each.address)}
        for each, name in planner.samplers.items()
    }
    kernels = {path: code for code, path in planner.files.items()}
    return Layout(planner.steps, kernels, textures, samplers)


def endings(program: Program) -> dict[str, Values]:
    """What each output and each state must hold when a run is over."""
    state = {source.name: source.following for source in program.kept}
    return {**{output.name: output.values for output in program.outputs}, **state}


def taken_over(program: Program) -> dict[Written, Source | Written]:
    """The values that are stored in place of one that nothing needs any more."""
    sizes: dict[Value, int] = {source: source.size for source in program.sources}
    remaining = Counter(p.origin for values in endings(program).values() for p in values)
    remaining.update(p.origin for s in program.steps for b in s.bindings for p in b.before)
    heirs, kept = {}, set(program.kept)
    for step in program.steps:
        for bound in (bound for bound in step.bindings if bound.is_stored):
            value, size = Written(step.number, bound.variable), size_of(bound.before)
            sizes[value] = size
            old = bound.before[0].origin if len(bound.before) == 1 else Zeros()
            if isinstance(old, Zeros) or remaining[old] > 1 or sizes[old] != size:
                continue
            is_updated = bound.is_loaded and isinstance(old, Source) and old.role is Role.INPUT
            if isinstance(old, Written) or old in kept or is_updated:
                heirs[value] = old
        remaining.subtract(piece.origin for bound in step.bindings for piece in bound.before)
    return heirs


class Planner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.heirs = taken_over(program)
        self.homes: dict[Value, str] = {source: source.name for source in program.sources}
        self.sizes: dict[str, int] = {source.name: source.size for source in program.sources}
        self.weights = {source.name for source in program.having(Role.WEIGHT)}
        interface: list[Source | Knob | Output] = [
            *program.sources,
            *program.fields,
            *program.outputs,
        ]
        self.names = Names(named.name for named in interface)
        self.kernel_names = Names()
        self.files: dict[str, str] = {}
        self.steps: list[Table] = []
        self.textures: dict[str, Texture] = {}
        self.samplers: dict[Sampler, str] = {}
        self.wanted = dict(self.output_homes())

    def output_homes(self) -> Iterator[tuple[Value, str]]:
        """An output that is all of one value is computed in the buffer that has its name."""
        whole = {
            Piece(Written(step.number, bound.variable), 0, size_of(bound.before))
            for step in self.program.steps
            for bound in step.bindings
        }
        for output in self.program.outputs:
            if len(output.values) == 1 and output.values[0] in whole:
                value = output.values[0].origin
                while isinstance(value, Written) and value in self.heirs:
                    value = self.heirs[value]
                if output.name not in self.sizes:
                    yield value, output.name

    def assemble(self, name: str, values: Values) -> None:
        offset = 0
        for piece in values:
            if isinstance(piece.origin, Zeros):
                self.steps.append({"clear": place(name, offset, piece.size)})
            else:
                self.copy(self.homes[piece.origin], piece.offset, name, offset, piece.size)
            offset += piece.size

    def copy(self, source: str, start: int, target: str, offset: int, size: int) -> None:
        ends = {"from": source, "from_offset": start, "to": target, "to_offset": offset}
        self.steps.append({"copy": {**{k: v for k, v in ends.items() if v != 0}, "size": size}})

    def bind(self, step: Step, bound: Bound) -> str | Table:
        size, value = size_of(bound.before), Written(step.number, bound.variable)
        only = bound.before[0] if len(bound.before) == 1 else Piece(None, 0, size)
        texture = step.launch.kernel.handles.get(bound.variable)
        assert not isinstance(texture, Sampler)
        if value in self.heirs and self.can_be(self.homes[self.heirs[value]], texture):
            name = self.homes[value] = self.homes[self.heirs[value]]
        elif (
            not bound.is_stored
            and isinstance(only.origin, Source | Written)
            and self.can_be(name := self.homes[only.origin], texture)
        ):
            if not texture:
                is_whole_weight = name in self.weights and self.sizes[name] == size
                return name if is_whole_weight else place(name, only.offset, size)
        else:
            name = self.homes[value] = self.wanted.get(value) or self.names.claim(bound.name)
            self.sizes[name] = size
            if bound.is_loaded or bound.is_kept or not isinstance(only.origin, Zeros):
                self.assemble(name, bound.before)
        if texture:
            self.textures[name] = texture
        return name if texture else place(name, 0, size)

    def can_be(self, name: str, texture: Texture | None) -> bool:
        """A buffer of the manifest is at most one texture, and all of it."""
        is_free = self.textures.get(name, texture) == texture
        return not texture or (is_free and self.sizes[name] == texture.size)

    def file_of(self, kernel: Kernel) -> str:
        code = kernel.shader.code
        if code not in self.files:
            stem = plain(kernel.shader.label).removesuffix(".wgsl") or kernel.entry.name
            self.files[code] = f"kernels/{self.kernel_names.claim(stem)}.wgsl"
        return self.files[code]

    def dispatch(self, step: Step) -> None:
        bind = {bound.variable: self.bind(step, bound) for bound in step.bindings}
        kernel, workgroups = step.launch.kernel, step.launch.workgroups
        if workgroups is None or 0 in workgroups:
            return
        for variable, sampler in kernel.handles.items():
            if isinstance(sampler, Sampler):
                if sampler not in self.samplers:
                    self.samplers[sampler] = self.names.claim(variable)
                bind[variable] = self.samplers[sampler]
        table = {
            "kernel": self.file_of(kernel),
            "entry": kernel.entry.name if len(kernel.module.entry_points) > 1 else None,
            "dispatch": list(workgroups),
            "overrides": step.launch.overrides,
            "params": params_of(step),
            "bind": bind,
        }
        self.steps.append({key: value for key, value in table.items() if value})

    def deliver(self) -> None:
        """Fills the outputs and the state. None is overwritten while another is made from it."""
        pending = {
            name: values
            for name, values in endings(self.program).items()
            if not self.is_home(name, values)
        }
        needed = {self.homes.get(piece.origin) for values in pending.values() for piece in values}
        staged = {name: self.names.claim(f"{name}_next") for name in pending if name in needed}
        for name, values in pending.items():
            self.assemble(staged.get(name, name), values)
        for name, source in staged.items():
            self.copy(source, 0, name, 0, size_of(pending[name]))

    def is_home(self, name: str, values: Values) -> bool:
        first = values[0]
        return len(values) == 1 and first.offset == 0 and self.homes.get(first.origin) == name


def place(buffer: str, offset: int, size: int) -> Table:
    return {"buffer": buffer, **({"offset": offset} if offset else {}), "size": size}


def params_of(step: Step) -> Table:
    """The fields that the kernel uses, each by the shortest name that means only it."""
    short = {field.path: field.name for field in named_fields(step.launch.kernel.module.variables)}
    params = {}
    for setting in (setting for setting in step.settings if setting.is_used):
        scalar = setting.field.scalar
        items = [i.name if isinstance(i, Knob) else shortest(i, scalar) for i in setting.items]
        params[short[setting.field.path]] = items[0] if len(items) == 1 else items
    return params


def shortest(number: int | float, scalar: Scalar) -> int | float:
    """The float with the fewest digits that is stored as the same bits: 1e-05, not 9.99999e-06."""
    if isinstance(number, int) or not math.isfinite(number):
        return number
    stored = np.dtype(FORMATS[scalar.name]).type
    rounded = float(np.format_float_scientific(stored(number)))
    return rounded if stored(rounded) == stored(number) else number
