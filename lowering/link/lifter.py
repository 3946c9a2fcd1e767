"""From a dispatch to its formulas. Steps that are alike are lifted once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from grammar.diagnostics import BadInput, Unsupported
from grammar.ir import Override, Variable
from grammar.specialize import specialize
from lowering.launch.assume.guess import Analysis, Guess
from lowering.launch.assume.trace import Draft
from lowering.launch.names import quoted
from lowering.launch.step import Step
from lowering.launch.values import Number
from lowering.lift import Formulas, MissingSize, lift, smallest_dispatch


@dataclass(frozen=True, slots=True, eq=False)
class Lifted:
    """`unbounded` are the axes of an inferred dispatch that nothing in the kernel bounds."""

    step: Step
    formulas: Formulas
    overrides: Mapping[Override, Number]
    unbounded: tuple[int, ...]


class Lifter:
    """Without a `guess` nothing may be assumed. `explains` looks for the truest reason to refuse."""

    def __init__(self, guess: Guess | None, explains: bool) -> None:
        self.guess = guess
        self.explains = explains
        self._steps: dict[Draft, tuple[Step, dict[Override, Number]]] = {}
        self._lifted: dict[Hashable, Lifted | MissingSize] = {}

    def lifted(self, draft: Draft, sizes: Mapping[str, int]) -> Lifted:
        """`sizes` add to those of the draft. Raises MissingSize if they are not enough."""
        key = draft, *sizes.items()
        if key not in self._lifted:
            try:
                self._lifted[key] = self._lift(draft, sizes)
            except MissingSize as missing:
                self._lifted[key] = missing
        result = self._lifted[key]
        if isinstance(result, MissingSize):
            raise result
        return result

    def assumed_size(self, variable: Variable) -> int:
        if self.guess is None:
            raise BadInput(
                f"the size of `{variable.name}` is needed, and a manifest assumes nothing",
                help="give the buffer in `shapes`, or give its binding a `size`",
                labels=[(variable.span, "the binding")],
            )
        return self.guess.size(variable)

    def _lift(self, draft: Draft, sizes: Mapping[str, int]) -> Lifted:
        if draft not in self._steps:
            self._steps[draft] = self._complete(draft)
        step, overrides = self._steps[draft]
        step = replace(step, sizes={**step.sizes, **sizes})
        unbounded: tuple[int, ...] = ()
        try:
            if draft.workgroups is None:
                counts = smallest_dispatch(step)
                unbounded = tuple(axis for axis, count in enumerate(counts) if count is None)
                x, y, z = (count or 1 for count in counts)
                step = replace(step, dispatch=(x, y, z))
                self._assume_dispatch(step, unbounded)
            return Lifted(step, lift(step), overrides, unbounded)
        except Unsupported:
            if self.explains:
                from lowering.verify.check import diagnose

                diagnose(step)
            raise

    def _complete(self, draft: Draft) -> tuple[Step, dict[Override, Number]]:
        unset = [o for o in draft.entry.overrides if not o.default and o not in draft.overrides]
        if self.guess is None:
            _require_said(draft, unset)
            parameters, overrides = draft.parameters, dict(draft.overrides)
        else:
            parameters = tuple(map(self.guess.parameter, draft.parameters))
            overrides = {**draft.overrides, **{o: self.guess.override(o) for o in unset}}
        entry = specialize(draft.entry, overrides)
        workgroups = draft.workgroups or (1, 1, 1)
        return Step(entry, workgroups, parameters, draft.sizes, draft.subgroup_size), overrides

    def _assume_dispatch(self, step: Step, unbounded: tuple[int, ...]) -> None:
        if not unbounded:
            return
        axes = " and ".join("xyz"[axis] for axis in unbounded)
        if self.guess is None:
            raise BadInput(
                f"nothing in the kernel bounds the dispatch along {axes}, "
                "and a manifest assumes nothing",
                help="give the step a `dispatch`",
            )
        name = step.entry.name if len(self.guess.analysis.drafts) > 1 else ""
        role = f"nothing bounds {axes}"
        self.guess.note("--dispatch", name, step.dispatch, role, step.entry.function.span)


def _require_said(draft: Draft, overrides: list[Override]) -> None:
    if overrides:
        raise BadInput(
            f"no value for the override {quoted(override.name for override in overrides)}",
            help="give it in the step's `overrides`",
            labels=[(overrides[0].span, "it has no default")],
        )
    open_fields = [p for p in draft.parameters if p.values is None and p.maximum is None]
    analysis = Analysis([draft], 1)
    if shaping := [field for field in open_fields if analysis.shapes(field)]:
        raise BadInput(
            f"no value for {quoted(field.name for field in shaping)}, "
            "which the kernel's indices, loops or guards depend on",
            help="give it in the step's `params`, or give its largest value in `dynamic`",
            labels=[(shaping[0].variable.span, "the uniform")],
        )
