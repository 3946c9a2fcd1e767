"""The launch values that flags give, and the pipeline that they make of one kernel file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput, InvalidSource, Unsupported
from grammar.frontend import load
from grammar.ir import EntryPoint
from lowering.launch.names import suggest
from lowering.launch.parameters import check_names, named_fields
from lowering.launch.pipeline import Dispatch, Kernel, Pipeline
from lowering.launch.values import Number, Value

if TYPE_CHECKING:
    from lowering.launch.arrays import Stored

MAX_WORKGROUPS = (1 << 31) - 1
EVERY_ENTRY = ""


@dataclass(frozen=True, slots=True)
class Launch:
    """`dispatch` is by entry point name, or under EVERY_ENTRY."""

    params: Mapping[str, Value] = field(default_factory=dict)
    overrides: Mapping[str, Number] = field(default_factory=dict)
    dispatch: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    entries: tuple[str, ...] = ()
    inout: tuple[str, ...] = ()
    dynamic: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, Stored] = field(default_factory=dict)
    subgroup_size: int | None = None
    defines: Mapping[str, str] = field(default_factory=dict)
    include: tuple[Path, ...] = ()


def load_kernel(
    text: str, file: str, defines: Mapping[str, str], include: Sequence[Path]
) -> Kernel:
    module = load(text, file, defines=defines, include_dirs=include)
    return Kernel(module, file, text, defines)


def entry_points(kernel: Kernel, names: Sequence[str] = ()) -> list[EntryPoint]:
    """The entry points with these names, or all of them."""
    known = {entry.name: entry for entry in kernel.module.entry_points}
    if not known:
        raise InvalidSource(
            "no entry points in module",
            kernel.module.span,
            help="nxpu compiles functions that are marked `@compute`",
        )
    left_out = dict(kernel.module.unsupported)
    for name in names:
        if reason := left_out.get(name):
            raise Unsupported(reason.message, reason.span, labels=reason.labels, help=reason.help)
        if name not in known:
            raise BadInput(
                f"{kernel.file} has no compute entry point `{name}`",
                help=suggest(name, known, "entry points"),
            )
    return [known[name] for name in names or known]


def workgroup_counts(counts: Sequence[int]) -> tuple[int, int, int]:
    if not 1 <= len(counts) <= 3 or min(counts) < 1:
        raise BadInput("a dispatch is one to three workgroup counts, each at least 1")
    if max(counts) > MAX_WORKGROUPS:
        raise Unsupported(f"a dispatch of {max(counts)} workgroups is past the limit")
    x, y, z = (*counts, 1, 1)[:3]
    return x, y, z


def entry_pipeline(kernel: Kernel, launch: Launch) -> Pipeline:
    """The chosen entry points of `kernel`, one after the other."""
    module = kernel.module
    entries = entry_points(kernel, launch.entries)
    entry_points(kernel, [name for name in launch.dispatch if name != EVERY_ENTRY])
    check_names([*launch.params, *launch.dynamic], named_fields(module.variables), module.overrides)
    buffers = [variable.name for variable in module.variables if variable.slot is not None]
    for flag, names in (("--shape", launch.shapes), ("--inout", launch.inout)):
        for name in names:
            if name not in buffers:
                raise BadInput(
                    f"{flag}: there is no buffer `{name}`", help=suggest(name, buffers, "buffers")
                )

    def dispatch(entry: EntryPoint) -> Dispatch:
        counts = launch.dispatch.get(entry.name) or launch.dispatch.get(EVERY_ENTRY)
        workgroups = workgroup_counts(counts) if counts else None
        return Dispatch(kernel, entry, launch.params, launch.overrides, workgroups)

    return Pipeline(
        tuple(map(dispatch, entries)),
        inout=launch.inout,
        shapes=launch.shapes,
        dynamic=launch.dynamic,
        weights=launch.weights,
        subgroup_size=launch.subgroup_size,
    )
