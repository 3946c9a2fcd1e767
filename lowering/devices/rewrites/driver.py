"""Replaces an op by parts where that brings it onto a device of higher priority."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grammar.diagnostics import Diagnostic
from lowering.devices.op_attributes import fact
from lowering.devices.op_context import Survey
from lowering.devices.profile import Profile
from lowering.devices.rewrites.agreement import agrees, subgraph
from lowering.devices.rewrites.rules import RULES, Rule
from lowering.devices.targets import Targets
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import prune
from lowering.graph.check import check
from lowering.graph.edit import expand
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.operation import InvalidGraph

# How many rules may be applied, one to the parts of another.
_DEPTH = 3


@dataclass(frozen=True, slots=True)
class _Form:
    """Ops that compute the results of one op, and the rules that led to them."""

    ops: tuple[Op, ...]
    rules: tuple[Rule, ...] = ()


def rewrite(
    graph: Graph, targets: Targets, rules: Sequence[Rule] = RULES
) -> tuple[Graph, list[Diagnostic]]:
    """The rewritten graph, and a note on each rewrite. Rules write sizes, so none may be open."""
    survey, profiles = Survey(), targets.available()
    ops: list[Op] = []
    notes: list[Diagnostic] = []
    for op in graph.ops:
        parts, note = _replacement(op, profiles, rules, survey)
        ops += parts
        if note:
            notes.append(note)
    if notes:
        graph = prevent_overwrites(_join_reshapes(replace(graph, ops=tuple(ops))))
    return graph, [
        replace(note, message=f"{note.message} ({count} times)") if count > 1 else note
        for note, count in Counter(notes).items()
    ]


def _replacement(
    op: Op, profiles: Sequence[Profile], rules: Sequence[Rule], survey: Survey
) -> tuple[Sequence[Op], Diagnostic | None]:
    for profile in profiles:
        form = _form_for(op, profile, rules, survey, _DEPTH)
        if form is None:
            continue
        if not form.rules:
            break
        names = ", ".join(dict.fromkeys(rule.name for rule in form.rules))
        error = sum(rule.error for rule in form.rules)
        if not agrees(op, form.ops, error):
            message = f"{op.kind} is left whole: its rewrite ({names}) gave other values"
            return [op], Diagnostic("warning", message, op.span, help="report this bug")
        kinds = "+".join(dict.fromkeys(part.kind for part in form.ops))
        accuracy = f"approximate, within {error:g}" if error else "exact"
        message = f"{op.kind} rewritten as {kinds} for {profile.name} ({names}; {accuracy})"
        return form.ops, Diagnostic("info", message, op.span)
    return [op], None


def _form_for(
    op: Op, profile: Profile, rules: Sequence[Rule], survey: Survey, depth: int
) -> _Form | None:
    """The op in a form that the device takes."""
    context = survey.visit(op)
    if profile.decline(context) is None:
        return _Form((op,))
    if depth == 0 or not profile.has_type(fact("type", context)):
        return None
    for rule in rules:
        if (parts := _parts(op, rule)) is None:
            continue
        others = [other for other in rules if other.name != rule.name]
        forms = []
        for part in parts:
            # Such a RESHAPE cancels against its neighbour's, or is left at the model's edge.
            excused = part.kind == "RESHAPE" and _touches(part, op) and len(parts) > 1
            form = (
                _Form((part,)) if excused else _form_for(part, profile, others, survey, depth - 1)
            )
            if form is None:
                break
            forms.append(form)
        else:
            used = (rule, *(inner for form in forms for inner in form.rules))
            return _Form(tuple(part for form in forms for part in form.ops), used)
    return None


def _touches(reshape: Op, op: Op) -> bool:
    """Whether a RESHAPE leads from or to a tensor of `op` whose rank is 0, or above 4."""
    ends = (reshape.operands[0], reshape.output)
    return any(not 0 < end.rank <= 4 and end in (*op.operands, *op.outputs) for end in ends)


def _parts(op: Op, rule: Rule) -> tuple[Op, ...] | None:
    """What `rule` makes of `op`, if that is a valid graph."""
    try:
        if rule.suits(op) and (parts := expand(op, rule.expansion)):
            check(subgraph(op, parts))
            return parts
    except InvalidGraph:
        pass
    return None


def _join_reshapes(graph: Graph) -> Graph:
    """A RESHAPE of a RESHAPE reads the first one's operand, and goes if that has its shape."""
    outputs = set(graph.outputs.values())
    sources: dict[Tensor, Tensor] = {}
    aliases: dict[Tensor, Tensor] = {}
    ops = []
    for op in graph.ops:
        inputs = list(op.inputs_through(aliases))
        if op.kind == "RESHAPE" and inputs[0] is not None:
            inputs[0] = source = sources[op.output] = sources.get(inputs[0], inputs[0])
            if source.shape == op.output.shape and op.output not in outputs:
                aliases[op.output] = source
        ops.append(replace(op, inputs=tuple(inputs)))
    return prune(replace(graph, ops=tuple(ops)))
