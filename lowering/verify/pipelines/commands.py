"""A pipeline as the verifier sees it: each dispatch with the graph that was made for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from grammar.frozen import frozen_by_identity
from lowering.graph.ir import Graph
from lowering.launch.pipeline import Binding, Clear, Copy
from lowering.launch.step import Parameter, Step
from lowering.verify.gpu import Shader


@frozen_by_identity
class Dispatch:
    """`graph` is the step's own fragment. An open parameter is held like a buffer of its name."""

    step: Step
    graph: Graph
    label: str
    bindings: Mapping[str, Binding] = field(default_factory=dict)
    shader: Shader | None = None
    is_inferred: bool = False

    @property
    def fields(self) -> dict[str, Parameter]:
        """The open parameters that the graph takes."""
        open_ = (each for each in self.step.parameters if each.values is None)
        return {each.name: each for each in open_ if each.name in self.graph.inputs}

    def binding(self, variable: str) -> Binding:
        return self.bindings.get(variable) or Binding(variable)


Command = Dispatch | Copy | Clear
