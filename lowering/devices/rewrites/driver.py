"""Replaces an op by parts where that brings it onto a device of higher priority.

A rule's parts may be rewritten in turn, each by a rule of another name. The search deepens step by
step, so that no rule is used where the others would do without it:

    FULLY_CONNECTED(x, int4 blocks) → FULLY_CONNECTED(x, DEQUANTIZE(rows)) → ... MUL(codes, scales)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.devices.op_attributes import fact
from lowering.devices.op_context import OpContext, Survey
from lowering.devices.profile import Profile
from lowering.devices.rewrites.agreement import agrees
from lowering.devices.rewrites.rules import RULES, Rule
from lowering.devices.rewrites.tidying import tidy
from lowering.devices.targets import Targets
from lowering.graph import edit
from lowering.graph.check import check
from lowering.graph.ir import Graph, Op
from lowering.graph.operation import InvalidGraph

# How many rules may be applied, one to the parts of another.
_DEPTH = 4

Accepts = Callable[[OpContext], bool]


@frozen
class Form:
    """Ops that compute the results of one op, and the rules that led to them."""

    ops: tuple[Op, ...]
    rules: tuple[Rule, ...] = ()

    @property
    def error(self) -> float:
        return sum(rule.error for rule in self.rules)

    @property
    def names(self) -> str:
        return ", ".join(dict.fromkeys(rule.name for rule in self.rules))

    def note(self, op: Op, device: str) -> Diagnostic:
        kinds = "+".join(dict.fromkeys(part.kind for part in self.ops))
        accuracy = f"approximate, within {self.error:g}" if self.error else "exact"
        message = f"{op.kind} rewritten as {kinds} for {device} ({self.names}; {accuracy})"
        return Diagnostic("info", message, op.span)


@frozen
class Search:
    """Looks for forms of an op whose parts are all accepted. `survey` has seen the ops before."""

    survey: Survey
    accepts: Accepts

    def form(self, op: Op, rules: Sequence[Rule], depth: int = _DEPTH) -> Form | None:
        """The op itself if it is accepted, and otherwise the shallowest form that is."""
        if self.accepts(self.survey.visit(op)):
            return Form((op,))
        deepening = (self.other_forms(op, rules, most) for most in range(1, depth + 1))
        return next(chain.from_iterable(deepening), None)

    def other_forms(self, op: Op, rules: Sequence[Rule], depth: int = _DEPTH) -> Iterator[Form]:
        for rule in rules:
            if (parts := _parts(op, rule)) is None:
                continue
            others = [other for other in rules if other.name != rule.name]
            forms = []
            for part in parts:
                # Such a RESHAPE cancels against its neighbour's, or is left at the model's edge.
                if part.kind == "RESHAPE" and _touches(part, op) and len(parts) > 1:
                    self.survey.visit(part)
                    forms.append(Form((part,)))
                elif form := self.form(part, others, depth - 1):
                    forms.append(form)
                else:
                    break
            else:
                used = (rule, *(inner for form in forms for inner in form.rules))
                yield Form(tuple(part for form in forms for part in form.ops), used)


def rewrite(
    graph: Graph, targets: Targets, rules: Sequence[Rule] = RULES
) -> tuple[Graph, list[Diagnostic]]:
    """The rewritten graph, and a note on each rewrite. Rules write sizes, so none may be open."""
    survey = Survey(graph.ops)
    forms: dict[Op, Form] = {}
    notes: list[Diagnostic] = []
    checked: dict[Hashable, bool] = {}
    for op in graph.ops:
        form, device, _ = _best_form(op, targets, rules, survey)
        if form.rules:
            key = likeness(op), form.names
            if key not in checked:
                checked[key] = agrees(op, form.ops, form.error)
            if checked[key]:
                forms[op] = form
                notes.append(form.note(op, device))
            else:
                message = f"{op.kind} is left whole: its rewrite ({form.names}) gave other values"
                notes.append(Diagnostic("warning", message, op.span, help="report this bug"))
        # The search has shown the survey parts that were not chosen.
        for part in forms[op].ops if op in forms else [op]:
            survey.visit(part)
    return with_forms(graph, forms), counted(notes)


def likeness(op: Op) -> Hashable:
    """Equal for ops that differ only in the values of their constants, such as two layers'."""
    tensors = tuple((t.shape, t.dtype, t.data is None) for t in (*op.operands, *op.outputs))
    return op.kind, tensors, frozenset(op.options.items())


def with_forms(graph: Graph, forms: Mapping[Op, Form]) -> Graph:
    ops = tuple(part for op in graph.ops for part in (forms[op].ops if op in forms else [op]))
    return tidy(replace(graph, ops=ops)) if forms else graph


def counted(notes: Sequence[Diagnostic]) -> list[Diagnostic]:
    return [
        replace(note, message=f"{note.message} ({count} times)") if count > 1 else note
        for note, count in Counter(notes).items()
    ]


def device_ranks(graph: Graph, targets: Targets) -> list[int]:
    """For each op, the position of the first device that takes it in any form."""
    survey, ranks = Survey(graph.ops), []
    for op in graph.ops:
        ranks.append(_best_form(op, targets, RULES, survey)[2])
        survey.visit(op)
    return ranks


def _best_form(
    op: Op, targets: Targets, rules: Sequence[Rule], survey: Survey
) -> tuple[Form, str, int]:
    """A form, the device for whose sake it is written, and the position of the one that runs it."""
    context, profiles = survey.visit(op), targets.available()
    for position, profile in enumerate(profiles):
        # An earlier device is given the whole model, with the ops that it is not meant to run.
        exposed = [] if targets.split else profiles[:position]
        search = Search(survey, partial(takes, profile, exposed))
        has_type = profile.has_type(fact("type", context)) or op.kind in _CHANGING_TYPES
        if form := search.form(op, rules, _DEPTH if has_type else 0):
            return (
                form,
                next((each for each in exposed if each.fault(context)), profile).name,
                position,
            )
    return Form((op,)), "", len(profiles)


_CHANGING_TYPES = ("DEQUANTIZE", "EMBEDDING_LOOKUP", "RIGHT_SHIFT")


def takes(profile: Profile, exposed: Sequence[Profile], context: OpContext) -> bool:
    return profile.decline(context) is None and not any(each.fault(context) for each in exposed)


def _touches(reshape: Op, op: Op) -> bool:
    """Whether a RESHAPE leads from or to a tensor of `op` whose rank is 0, or above 4."""
    ends = (reshape.operands[0], reshape.output)
    return any(not 0 < end.rank <= 4 and end in (*op.operands, *op.outputs) for end in ends)


def _parts(op: Op, rule: Rule) -> tuple[Op, ...] | None:
    """What `rule` makes of `op`, if that is a valid graph."""
    try:
        if rule.suits(op) and (parts := edit.expand(op, rule.expansion)):
            check(edit.part(parts, op.outputs))
            return parts
    except InvalidGraph:
        pass
    return None
