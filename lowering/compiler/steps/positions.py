"""Makes a dynamic input of each unsaid uniform that picks a part of a buffer of known size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from grammar.diagnostics import BadInput, Diagnostic
from grammar.types import is_runtime_sized, size_of
from lowering.compiler.listener import Listener
from lowering.compiler.steps.lifter import Lifter
from lowering.launch.assume.guess import Analysis, Guess
from lowering.launch.assume.picks import maxima, pickers
from lowering.launch.assume.roles import Role
from lowering.launch.assume.terms import Unknown
from lowering.launch.drafts import Drafts
from lowering.launch.pipeline import Dispatch, within
from lowering.launch.step import Draft, Parameter


def with_positions(drafts: Drafts, extent: int, listener: Listener) -> Drafts:
    """`extent` is that of the sizes left unsaid. A value that steps share gets the least bound."""
    pipeline, bounds = drafts.pipeline, dict[str, int]()
    seen = set()
    for dispatch in pipeline.dispatches:
        with within(dispatch):
            draft = drafts.of(dispatch)
            if not any(map(_is_unsaid_integer, draft.parameters)):
                continue
            sizes = dict(_known_sizes(drafts, dispatch))
            if (key := (draft, *sizes.items())) in seen or not sizes:
                continue
            seen.add(key)
            analysis = Analysis([draft], extent, {} if pipeline.manifest else pipeline.shapes)
            for name in _sized_by_assumption(analysis):
                if dispatch.binding(name).buffer in pipeline.weights:
                    del sizes[name]  # that it is longer is then more likely a size left out
            for field, most in _positions(analysis, sizes):
                bounds[field.name] = min(most, bounds.get(field.name, most))
    for name, most in bounds.items():
        message = f"`{name}` picks a part of a buffer, so it is an input, from 0 to {most}"
        listener.show(Diagnostic("info", message))
    return drafts.with_dynamic(bounds) if bounds else drafts


def _is_unsaid_integer(field: Parameter) -> bool:
    return field.values is None and field.maximum is None and not field.scalar.is_float


def _known_sizes(drafts: Drafts, dispatch: Dispatch) -> Iterator[tuple[str, int]]:
    given = drafts.of(dispatch).sizes
    for variable in dispatch.entry.resources:
        binding = dispatch.binding(variable.name)
        if variable.name in given:
            yield variable.name, given[variable.name]
        elif binding.buffer in drafts.pipeline.weights:
            yield variable.name, drafts.weight(binding.buffer).size - binding.offset
        elif variable.space == "storage" and not is_runtime_sized(variable.type):
            yield variable.name, size_of(variable.type)


def _sized_by_assumption(analysis: Analysis) -> set[str]:
    """The buffers of no given size whose rows are as long as some unsaid value makes them."""
    trace, (draft,) = analysis.trace, analysis.drafts
    others = pickers(trace, analysis.unfitted, [access.buffer.name for access in trace.accesses])
    roles = analysis.unfitted.roles
    extents = (u for u in roles if roles[u] in (Role.EXTENT, Role.PITCH) and u not in others)
    bits = sum(trace.bits[unknown] for unknown in extents)
    names = {access.buffer.name for access in trace.accesses if access.address.sources & bits}
    return names - draft.sizes.keys()


def _positions(analysis: Analysis, sizes: Mapping[str, int]) -> Iterator[tuple[Parameter, int]]:
    (draft,) = analysis.drafts
    # Without the shapes first: a position that also bounds a loop must not be fitted to them.
    unknowns = pickers(analysis.trace, analysis.unfitted, sizes)
    if not unknowns:
        return
    analysis = Analysis([draft], analysis.size, analysis.shapes_given, unknowns)
    launched = _launched(analysis, unknowns)
    bounds = maxima(Analysis([launched], 1).trace, analysis.choice, unknowns, sizes)
    for field in draft.parameters:
        lanes = [bounds[unknown] for unknown in analysis.unknowns(field) if unknown in bounds]
        if lanes and len(field.offsets) > 1:
            raise BadInput(
                f"`{field.name}` has no value, and a part of it picks a part of a buffer",
                field.variable.span,
                help=f"give numbers with --param, or make it an input: --dynamic {field.name}=MAX",
            )
        if lanes:
            yield field, lanes[0]


def _launched(analysis: Analysis, positions: list[Unknown]) -> Draft:
    """The draft with its workgroup counts, which decide how large a part is."""
    (draft,), trace = analysis.drafts, analysis.trace
    if draft.workgroups:
        return draft
    bits = sum(trace.bits[unknown] for unknown in positions)
    picked = {access.buffer.name for access in trace.accesses if access.address.sources & bits}
    others = {name: size for name, size in draft.sizes.items() if name not in picked}
    lifter = Lifter(Guess(analysis), None)
    return replace(draft, workgroups=lifter.workgroups(draft, others))
