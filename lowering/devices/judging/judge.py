"""Sends the final bytes through each device's real runtime or compiler, and acts on what it does.

If the device refuses the model or gives wrong values, bisection finds the first op at fault. The
op's other forms are tried on the device, and the first right one replaces it and all ops like it.
If there is none, the compile fails at the op's line. Last, the placement is corrected to what the
device really took.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from grammar.diagnostics import Diagnostic, Unsupported
from lowering.devices.advice import counted
from lowering.devices.judging.trial import (
    Subject,
    Trial,
    fails,
    first_fault,
    left_by_compiler,
    try_model,
)
from lowering.devices.op_context import Survey
from lowering.devices.placement import Placement, Verdict, place
from lowering.devices.profile import Decline, Profile
from lowering.devices.rewrites.agreement import agrees
from lowering.devices.rewrites.driver import Form, Search, likeness, takes, with_forms
from lowering.devices.rewrites.rules import RULES
from lowering.devices.samples import draw
from lowering.graph.ir import Graph, Op
from lowering.runtimes.backends import COMPILERS
from lowering.runtimes.outcome import Absent, Outcome

MOST_REPAIRS = 12
MOST_FORMS = 6

Placements = Mapping[str, Placement]
"""By signature."""


class Judge:
    """`write` gives the final bytes. Without `bounds`, by signature, no values are compared."""

    def __init__(
        self,
        placements: Placements,
        write: Callable[[Placements], bytes],
        bounds: Mapping[str, Mapping[str, int]] | None,
    ) -> None:
        self.placements, self._write, self._bounds = dict(placements), write, bounds
        self.notes: list[Diagnostic] = []
        self._targets = next(iter(placements.values())).targets
        self._measured: dict[tuple[str, Op], Decline | None] = {}

    def run(self) -> None:
        """Raises Unsupported if no form of some op is right on a device."""
        profiles = [p for p in self._targets.available() if p.tool not in ("", "interpreter")]
        verdicts: dict[str, Verdict] = {}
        notes: dict[str, Diagnostic] = {}
        repairs = 0
        while profile := next((p for p in profiles if p.name not in verdicts), None):
            given = {key: self._given(profile, key) for key in self.placements}
            if not any(given.values()):
                verdicts[profile.name] = Verdict("predicted", reason="it is given no op")
                continue
            try:
                subjects = {key: self._subject(profile, key) for key in given}
                parts, trial = self._try(profile, subjects, given)
                if trial.outcome is None or trial.fault:
                    self._repair(profile, subjects, given, trial, repairs < MOST_REPAIRS)
                    verdicts, repairs = {}, repairs + 1  # the bytes have changed for every device
                    continue
            except Absent as absent:
                verdicts[profile.name] = Verdict("predicted", reason=str(absent))
                message = f"{profile.name} was only predicted, not run: {absent}"
                notes[profile.name] = Diagnostic("info", message, help=absent.diagnostic.help)
                continue
            verdicts[profile.name] = self._verdict(profile, parts, given, trial.outcome)
            notes[profile.name] = _note(profile, verdicts[profile.name])
        self.notes += notes.values()
        self.placements = {k: replace(p, verdicts=verdicts) for k, p in self.placements.items()}

    def _given(self, profile: Profile, key: str) -> list[Op]:
        """An accelerator sees all that earlier devices leave. A CPU runs only its own ops."""
        sees_all = profile.kind != "cpu" and not self._targets.split
        return [
            each.context.op
            for each in self.placements[key].assignments
            if each.device is profile or (sees_all and profile.name in each.declined)
        ]

    def _subject(self, profile: Profile, key: str) -> Subject:
        graph = self.placements[key].graph
        if self._bounds is None or profile.tool in COMPILERS:
            return Subject(graph, [])
        return Subject(graph, draw(graph, self._bounds[key]))

    def _try(
        self, profile: Profile, subjects: Mapping[str, Subject], given: Mapping[str, list[Op]]
    ) -> tuple[Mapping[str, Subject], Trial]:
        if all(len(given[key]) == len(each.graph.ops) for key, each in subjects.items()):
            return subjects, try_model(profile, subjects, self._write(self.placements))
        parts = {key: each.part(given[key]) for key, each in subjects.items() if given[key]}
        return parts, try_model(profile, parts)

    def _repair(
        self,
        profile: Profile,
        subjects: Mapping[str, Subject],
        given: Mapping[str, list[Op]],
        trial: Trial,
        may_rewrite: bool,
    ) -> None:
        found = ((key, first_fault(profile, each, given[key])) for key, each in subjects.items())
        key, op = next((pair for pair in found if pair[1]), ("", None))
        advice = "`--verify none` writes the model without asking the device"
        if op is None:
            raise Unsupported(f"{profile.name} {trial.fault}", help=advice)
        form = _right_form(profile, subjects[key], given[key], op) if may_rewrite else None
        if form is None:
            message = f"{profile.name} {trial.fault}; the first op at fault is this {op.kind}"
            raise Unsupported(
                message, op.span, help=f"no other form of it is right there; {advice}"
            )
        graph = subjects[key].graph
        search = Search(Survey(graph.ops), partial(takes, profile, ()))
        forms = {op: form}
        for other in given[key]:
            search.survey.visit(other)
            if other is not op and likeness(other) == likeness(op):
                alike = (f for f in search.other_forms(other, RULES) if f.rules == form.rules)
                forms.update((other, each) for each in islice(alike, 1))
        note = form.note(op, profile.name)
        self.notes.append(replace(note, message=f"{note.message}, since it {trial.fault}"))
        self.placements[key] = place(with_forms(graph, forms), self._targets, self._measured)

    def _verdict(
        self,
        profile: Profile,
        subjects: Mapping[str, Subject],
        given: Mapping[str, list[Op]],
        outcome: Outcome,
    ) -> Verdict:
        mispredicted = 0
        for key, subject in subjects.items():
            placement = self.placements[key]
            taken = {a.context.op for a in placement.assignments if a.device is profile}
            left = _left(outcome, subject.graph, key, {op for op in given[key] if op not in taken})
            for op in (op for op in given[key] if (op in taken) == (op in left)):
                reason = outcome.declined.get(op.kind, "its compiler leaves this op to the CPU")
                decline = Decline("measured", reason, outcome.tool) if op in left else None
                self._measured[profile.name, op] = decline
                mispredicted += 1
            if mispredicted:
                self.placements[key] = place(placement.graph, self._targets, self._measured)
        if outcome.compiled is not None:
            return Verdict("compiled", outcome.tool, "", mispredicted, outcome.figures)
        is_run = all(subject.samples for subject in subjects.values())
        return Verdict(
            "run" if is_run else "loaded", outcome.tool, "", mispredicted, outcome.figures
        )


def _left(outcome: Outcome, graph: Graph, key: str, predicted: set[Op]) -> set[Op]:
    """The ops that the device left to the CPU. A runtime names only their kinds."""
    if outcome.compiled is not None:
        return left_by_compiler(graph, outcome.compiled, key)
    unforeseen = outcome.declined.keys() - {op.kind for op in predicted}
    foreseen = predicted if outcome.ops_on_cpu else set()
    return foreseen | {op for op in graph.ops if op.kind in unforeseen}


def _right_form(profile: Profile, subject: Subject, given: list[Op], op: Op) -> Form | None:
    """The first form of `op` with which the device is right as far as that op."""
    graph, before = subject.graph, given[: given.index(op)]
    search = Search(Survey(graph.ops), partial(takes, profile, ()))
    position = graph.ops.index(op)
    for earlier in graph.ops[:position]:
        search.survey.visit(earlier)
    for form in islice(search.other_forms(op, RULES), MOST_FORMS):
        ops = (*graph.ops[:position], *form.ops, *graph.ops[position + 1 :])
        changed = Subject(replace(graph, ops=ops), subject.samples)
        if agrees(op, form.ops, form.error) and not fails(profile, changed, [*before, *form.ops]):
            return form
    return None


def _note(profile: Profile, verdict: Verdict) -> Diagnostic:
    done = {"run": "ran the model, and gave the right values"}.get(verdict.status)
    message = f"{profile.name}: {verdict.tool} {done or f'{verdict.status} the model'}"
    if verdict.mispredicted:
        message += f"; it placed {counted(verdict.mispredicted, 'op')} otherwise than predicted"
    return Diagnostic("info", message)
