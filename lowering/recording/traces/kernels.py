"""The recorded shaders, checked once each."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from grammar.diagnostics import BadInput, CompileError, Unsupported
from grammar.expand.textures import bind_textures
from grammar.frontend import load
from grammar.frozen import frozen_by_identity
from grammar.ir import EntryPoint, Module, Sampler, Texture, Variable
from grammar.types import Handle
from lowering.recording.traces.effects import Effects, effects_of
from lowering.recording.traces.events import Buffer, Range, Resource, Shader, Slot

COMMENT = re.compile(r"//[^\n]*")
READ_WRITE = re.compile(r"\bvar\s*<\s*storage\s*,\s*read_write\b|\btexture_storage_")


@frozen_by_identity
class Kernel:
    shader: Shader
    module: Module
    entry: EntryPoint
    effects: Effects

    @property
    def resources(self) -> list[Variable]:
        return [variable for variable in self.entry.variables if variable.slot]

    @property
    def handles(self) -> dict[str, Texture | Sampler]:
        """What is bound to each texture and sampler variable, by its name."""
        return {variable.name: bound for variable, bound in self.entry.handles}


class Kernels:
    """Finds a dispatch's kernel. A shader that nxpu cannot read gives the reason instead."""

    def __init__(self) -> None:
        self.modules: dict[str, Module | CompileError] = {}
        self.kernels: dict[Hashable, Kernel] = {}

    def find(
        self, shader: Shader, entry_name: str | None, bound: Mapping[Slot, Resource]
    ) -> Kernel | CompileError:
        if shader.code not in self.modules:
            try:
                self.modules[shader.code] = load(shader.code, shader.label or "shader")
            except CompileError as error:
                self.modules[shader.code] = error
        module = self.modules[shader.code]
        if isinstance(module, CompileError):
            return module
        entries = [entry for entry in module.entry_points if entry_name in (None, entry.name)]
        for name, reason in module.unsupported:
            if entry_name in (None, name):
                return Unsupported(reason.message, reason.span)
        if len(entries) != 1:
            wanted = f"compute entry point `{entry_name}`" if entry_name else "single entry point"
            return BadInput(f"it has no {wanted}")
        try:
            key = shader.code, entries[0], tuple(handles_of(entries[0], bound))
            if key not in self.kernels:
                entry = bind_textures(entries[0], dict(key[2])) if key[2] else entries[0]
                self.kernels[key] = Kernel(shader, module, entry, effects_of(entry))
        except CompileError as error:
            return error
        return self.kernels[key]


def handles_of(
    entry: EntryPoint, bound: Mapping[Slot, Resource]
) -> Iterator[tuple[Variable, Texture | Sampler]]:
    for variable in (each for each in entry.variables if isinstance(each.type, Handle)):
        assert isinstance(variable.type, Handle) and variable.slot
        match bound.get(variable.slot), variable.type.is_sampler:
            case Sampler() as sampler, True:
                yield variable, sampler
            case Range(Buffer(texture=Texture() as texture), _, size), False:
                yield variable, replace(texture, layers=texture.layers * size // texture.size)
            case _:
                raise Unsupported(f"the trace does not describe `{variable.name}`")


def may_write(shader: Shader, slot: Slot) -> bool:
    """Whether a shader that was not parsed could write the buffer at `slot`. In doubt, yes."""
    if "@" not in COMMENT.sub("", shader.code):  # it is not WGSL
        return True
    for declaration in COMMENT.sub("", shader.code).split(";"):
        if READ_WRITE.search(declaration):
            numbers = [
                re.search(rf"@\s*{attribute}\s*\(\s*([0-9]{{1,9}})[iu]?\s*\)", declaration)
                for attribute in ("group", "binding")
            ]
            pairs = zip(numbers, slot, strict=True)
            if all(found is None or int(found[1]) == wanted for found, wanted in pairs):
                return True
    return False
