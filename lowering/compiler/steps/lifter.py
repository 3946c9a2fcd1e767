"""From a dispatch to its formulas. Steps that are alike are lifted once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from grammar.diagnostics import BadInput, Unsupported
from grammar.frozen import frozen_by_identity
from grammar.ir import Override
from grammar.specialize import specialize
from lowering.formula.budget import Budget
from lowering.launch.assume.guess import Analysis, Guess, unset_overrides
from lowering.launch.assume.room import Counts, filling_counts, spanned_buffers
from lowering.launch.names import quoted
from lowering.launch.step import Draft, Step
from lowering.launch.values import Number
from lowering.lift import Formulas, MissingSize, lift, smallest_dispatch


@frozen_by_identity
class Lifted:
    step: Step
    formulas: Formulas
    overrides: Mapping[Override, Number]


class Lifter:
    """Without a `guess` nothing may be assumed. A `budget` is for all steps together."""

    def __init__(self, guess: Guess | None, budget: Budget | None) -> None:
        self.guess = guess
        self._budget = budget
        self._steps: dict[Draft, tuple[Step, dict[Override, Number]]] = {}
        self._lifted: dict[Hashable, Lifted | MissingSize] = {}

    def lifted(self, draft: Draft, known_size: Callable[[str], int]) -> Lifted:
        """`known_size` gives the bytes that earlier commands left in a variable's buffer, or 0."""
        sizes: dict[str, int] = {}
        while True:
            try:
                return self._with_sizes(draft, sizes)
            except MissingSize as missing:
                if (name := missing.buffer) in sizes:
                    raise
                sizes[name] = known_size(name) or self._assumed_size(draft, name)

    def _with_sizes(self, draft: Draft, sizes: Mapping[str, int]) -> Lifted:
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

    def workgroups(self, draft: Draft, to_fill: Mapping[str, int]) -> Counts:
        """The dispatch that `draft` gets, if only the buffers `to_fill` have a say in it."""
        step, overrides = self._complete(draft)
        while True:
            try:
                return self._dispatch(step, to_fill, overrides)[0]
            except MissingSize as missing:
                if missing.buffer in step.sizes:
                    raise
                size = self._assumed_size(draft, missing.buffer)
                step = replace(step, sizes={**step.sizes, missing.buffer: size})

    def _assumed_size(self, draft: Draft, name: str) -> int:
        variable = next(v for v in draft.entry.resources if v.name == name)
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
        try:
            filled: list[str] = []
            if draft.workgroups is None:
                counts, filled = self._dispatch(step, draft.sizes, overrides)
                step = replace(step, dispatch=counts)
            formulas = lift(step, self._budget)
            _require_filled(step, formulas, filled)
            return Lifted(step, formulas, overrides)
        except Unsupported:
            if self._budget is None:  # running the kernel may show a truer reason
                from lowering.verify.check import diagnose

                diagnose(step)
            raise

    def _complete(self, draft: Draft) -> tuple[Step, dict[Override, Number]]:
        if self.guess is None:
            Analysis([draft], 1).require_said()
            parameters, overrides = draft.parameters, dict(draft.overrides)
        else:
            parameters = tuple(map(self.guess.parameter, draft.parameters))
            unset = unset_overrides(draft)
            overrides = {**draft.overrides, **{o: self.guess.override(o) for o in unset}}
        entry = specialize(draft.entry, overrides)
        workgroups = draft.workgroups or (1, 1, 1)
        subgroup_size = entry.fixed_subgroup_size or draft.subgroup_size
        step = Step(entry, workgroups, parameters, draft.sizes, subgroup_size, draft.assume_finite)
        return replace(step, size_tables=draft.size_tables), overrides

    def _dispatch(
        self, step: Step, sizes: Mapping[str, int], overrides: Mapping[Override, Number]
    ) -> tuple[Counts, list[str]]:
        """The counts, and the buffers among those of given `sizes` that they are meant to fill."""
        counts = smallest_dispatch(step, self._budget)
        unbounded = " and ".join(name for name, n in zip("xyz", counts, strict=True) if n is None)
        guess, local_size = self.guess, step.entry.local_size
        if unbounded and guess is None:
            raise BadInput(
                f"nothing in the kernel bounds the dispatch along {unbounded}, "
                "and a manifest assumes nothing",
                help="give the step a `dispatch`",
            )
        x, y, z = (
            count or (guess.workgroups(axis, local_size[axis]) if guess else 1)
            for axis, count in enumerate(counts)
        )
        filled: list[str] = []
        if unbounded and guess:
            axes = [axis for axis, count in enumerate(counts) if count is None]
            draft = Draft(step.entry, step.parameters, overrides, None, sizes, step.subgroup_size)
            if sizes and (filled := spanned_buffers(draft, axes)):
                x, y, z = filling_counts(draft, (x, y, z), axes, filled, local_size)
            name = step.entry.name if len(guess.analysis.drafts) > 1 else ""
            role = f"to fill {quoted(filled)}" if filled else f"nothing bounds {unbounded}"
            guess.note("--dispatch", name, (x, y, z), role, step.entry.function.span)
        return (x, y, z), filled


def _require_filled(step: Step, formulas: Formulas, names: Sequence[str]) -> None:
    """The counts came from an estimate. No workgroup's share of a buffer may be left over."""
    ranges = formulas.read_ranges | formulas.write_ranges
    for name in (name for name in names if name in ranges):
        start, end = ranges[name]
        if (step.sizes[name] - end) * max(step.dispatch) >= end - start:
            raise BadInput(
                f"cannot tell how many workgroups cover the shape of `{name}`",
                step.entry.function.span,
                help="give --dispatch",
            )
