"""A pipeline whose steps have been lifted and classified, but not yet linked."""

from __future__ import annotations

from collections.abc import Mapping

from grammar.frozen import frozen
from lowering.classify import Fragment
from lowering.compiler.steps.lifter import Lifted
from lowering.launch.assume.guess import Guess
from lowering.launch.pipeline import Dispatch, Pipeline
from lowering.link.dataflow import Dataflow


@frozen
class Lowered:
    """One dispatch, with its formulas and its own graph."""

    dispatch: Dispatch
    lifted: Lifted
    fragment: Fragment


@frozen
class Program:
    """`steps` are by position among the commands. `guess` has the values that were assumed."""

    steps: Mapping[int, Lowered]
    flow: Dataflow
    guess: Guess | None

    @property
    def pipeline(self) -> Pipeline:
        return self.flow.pipeline

    def step_names(self) -> list[list[str]]:
        """What a user may call each command: its entry point, its name, or a buffer of its own."""
        names: list[list[str]] = [[] for _ in self.pipeline.commands]
        for position, node in self.flow.nodes.items():
            dispatch = node.dispatch
            read = (dispatch.binding(name).buffer for name in node.buffers_read)
            names[position] = [
                *filter(None, [dispatch.entry.name, dispatch.name]),
                *(dispatch.binding(name).buffer for name in node.formulas.writes),
                *(name for name in read if not self.flow.buffers[name].is_written),
            ]
        return names
