"""Asks the lifter whether a kernel that loads its own output needs what was there before.

A softmax that stores exponentials and then scales them does not; an accumulator does. The text of
the two is alike, and taking the first for the second would give the model a needless state.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from grammar.diagnostics import CompileError
from grammar.ir import Variable
from grammar.specialize import specialize
from lowering.launch.parameters import override_values, with_value
from lowering.launch.step import Step
from lowering.lift import lift
from lowering.recording.inference.runs import signature
from lowering.recording.inference.uniforms import Knob, Setting
from lowering.recording.traces.replay import Launch


class TrueReads:
    def __init__(self) -> None:
        self.known: dict[Hashable, Collection[str] | None] = {}

    def includes(self, variable: Variable, launch: Launch, settings: Sequence[Setting]) -> bool:
        """In doubt, yes."""
        key = signature(launch), tuple(setting.items for setting in settings)
        if key not in self.known:
            self.known[key] = lifted_reads(launch, settings)
        reads = self.known[key]
        return reads is None or variable.name in reads


def lifted_reads(launch: Launch, settings: Sequence[Setting]) -> Collection[str] | None:
    if launch.workgroups is None or 0 in launch.workgroups:
        return None
    knobs = [knob for setting in settings for knob in setting.knobs]
    dynamic = {knob.name: knob.maximum for knob in knobs if knob.maximum is not None}
    try:
        parameters = [
            parameter
            for setting in settings
            for parameter in with_value(
                setting.field,
                tuple(item.name if isinstance(item, Knob) else item for item in setting.items),
                dynamic,
            )
        ]
        overrides = override_values(launch.overrides, launch.kernel.module.overrides)
        entry = specialize(launch.kernel.entry, overrides)
        sizes = {use.variable.name: use.range.size for use in launch.uses}
        return lift(Step(entry, launch.workgroups, tuple(parameters), sizes)).reads
    except CompileError:
        return None
