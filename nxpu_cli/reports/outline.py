"""What `nxpu check` lists: entry points, bindings, and the values that a compile wants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from grammar.ir import EntryPoint, Literal, Variable
from grammar.printer import format_expression
from lowering.launch.assume.guess import Analysis, Guess
from lowering.launch.drafts import Drafts
from lowering.launch.pipeline import Dispatch, Pipeline, within
from lowering.launch.values import spell


def outline(pipeline: Pipeline) -> dict[str, Any]:
    """A manifest's steps are checked too, but each of its entry points is listed once."""
    drafts, entries = Drafts(pipeline), {}
    for dispatch in pipeline.dispatches:
        with within(dispatch):
            analysis = Analysis([drafts.of(dispatch)], 1)
            if pipeline.manifest:
                analysis.require_said()
            if dispatch.entry not in entries:
                entries[dispatch.entry] = _entry(dispatch, analysis)
    file = pipeline.manifest or pipeline.dispatches[0].kernel.file
    return {"file": file, "entry_points": list(entries.values())}


def _entry(dispatch: Dispatch, analysis: Analysis) -> dict[str, Any]:
    return {
        "name": dispatch.entry.name,
        "file": dispatch.kernel.file,
        "workgroup_size": [
            str(size.value) if isinstance(size, Literal) else format_expression(size)
            for size in dispatch.entry.workgroup_size
        ],
        "bindings": _bindings(dispatch.entry, analysis),
        "values": list(_values(dispatch, analysis)),
    }


def _bindings(entry: EntryPoint, analysis: Analysis) -> list[dict[str, Any]]:
    """A texture is listed as it was declared, not as the buffer that it has become."""
    declared = {one.slot: one for one in (*entry.resources, *dict(entry.handles))}
    return [_binding(declared[slot], analysis) for slot in sorted(filter(None, declared))]


def _binding(variable: Variable, analysis: Analysis) -> dict[str, Any]:
    stores = {a.is_store for a in analysis.trace.accesses if a.buffer.name == variable.name}
    uses = [use for use, is_store in (("read", False), ("written", True)) if is_store in stores]
    group, binding = variable.slot or (0, 0)
    return {
        "name": variable.name,
        "group": group,
        "binding": binding,
        "space": variable.space,
        "type": str(variable.type),
        "use": " and ".join(uses) or "read",
    }


def _values(dispatch: Dispatch, analysis: Analysis) -> Iterator[dict[str, Any]]:
    def wanted(flag: str, name: str, type_: object, role: str, default: str) -> dict[str, Any]:
        return {"flag": flag, "name": name, "type": str(type_), "role": role, "default": default}

    guess, (draft,) = Guess(analysis), analysis.drafts
    for field in draft.parameters:
        type_ = f"{len(field.offsets)} x {field.scalar}".removeprefix("1 x ")
        if analysis.shapes(field):
            values = spell(guess.parameter(field).values or ())
            yield wanted("--param", field.name, type_, analysis.role(field), values)
        elif field.values is None and analysis.is_used(field):
            yield wanted("--param", field.name, type_, "data", "a model input")
    for override in dispatch.entry.overrides:
        if override.default:
            default = format_expression(override.default)
            yield wanted("--override", override.name, override.type, "optional", default)
        elif override not in draft.overrides:
            value = spell((guess.override(override),))
            role = guess.assumptions["--override", override.name].role
            yield wanted("--override", override.name, override.type, role, value)
    for variable in dispatch.entry.resources:
        if analysis.needs_size(variable) and not dispatch.label:
            guess.size(variable)
            scalars = spell(guess.assumptions["--shape", variable.name].values)
            yield wanted("--shape", variable.name, "scalars", "size", scalars)


def outline_text(described: dict[str, Any]) -> str:
    lines = []
    for entry in described["entry_points"]:
        size = ", ".join(entry["workgroup_size"])
        lines.append(f"{entry['file']}: entry point '{entry['name']}', workgroup size {size}")
        for binding in entry["bindings"]:
            lines.append("  {group}.{binding} {name}: {type}, {space}, {use}".format(**binding))
        for value in entry["values"]:
            lines.append("  {flag} {name}: {type}, {role}; if unsaid, {default}".format(**value))
    return "\n".join(lines)
