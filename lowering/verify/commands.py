"""A pipeline as the verifier sees it: each dispatch with the graph that was made for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from lowering.graph.ir import Graph
from lowering.launch.pipeline import Binding as Range
from lowering.launch.pipeline import Clear, Copy
from lowering.launch.step import Step
from lowering.verify.gpu import Shader

__all__ = ["Clear", "Command", "Copy", "Dispatch", "Range"]


@dataclass(frozen=True, slots=True)
class Dispatch:
    """`graph` is the step's own fragment. `arguments` renames its open parameters."""

    step: Step
    graph: Graph
    label: str
    bindings: Mapping[str, Range] = field(default_factory=dict)
    arguments: Mapping[str, str] = field(default_factory=dict)
    shader: Shader | None = None

    def binding(self, variable: str) -> Range:
        return self.bindings.get(variable) or Range(variable)


Command = Dispatch | Copy | Clear
