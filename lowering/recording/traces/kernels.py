"""The recorded shaders, checked once each."""

from __future__ import annotations

import re
from dataclasses import dataclass

from grammar.diagnostics import BadInput, CompileError, Unsupported
from grammar.frontend import load
from grammar.ir import EntryPoint, Module, Variable
from lowering.recording.traces.effects import Effects, effects_of
from lowering.recording.traces.events import Shader, Slot

COMMENT = re.compile(r"//[^\n]*")
READ_WRITE = re.compile(r"\bvar\s*<\s*storage\s*,\s*read_write\b")


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    shader: Shader
    module: Module
    entry: EntryPoint
    effects: Effects

    @property
    def resources(self) -> list[Variable]:
        return [variable for variable in self.entry.variables if variable.slot]


class Kernels:
    """Finds a dispatch's kernel. A shader that nxpu cannot read gives the reason instead."""

    def __init__(self) -> None:
        self.modules: dict[str, Module | CompileError] = {}
        self.kernels: dict[tuple[str, EntryPoint], Kernel] = {}

    def find(self, shader: Shader, entry_name: str | None) -> Kernel | CompileError:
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
        if any(variable.space == "handle" for variable in entries[0].variables):
            return Unsupported("a trace does not hold textures")
        key = shader.code, entries[0]
        if key not in self.kernels:
            self.kernels[key] = Kernel(shader, module, entries[0], effects_of(entries[0]))
        return self.kernels[key]


def may_write(shader: Shader, slot: Slot) -> bool:
    """Whether a shader that was not parsed could write the buffer at `slot`. In doubt, yes."""
    if not shader.code:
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
