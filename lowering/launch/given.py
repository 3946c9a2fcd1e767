"""The launch values that flags give, and the pipeline that they make of one kernel file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput, InvalidSource, Unsupported
from grammar.frontend import load
from grammar.frozen import frozen
from grammar.ir import EntryPoint, Module, Sampler
from grammar.types import Handle
from lowering.launch.names import suggest
from lowering.launch.parameters import check_names, find_override, named_fields, override_values
from lowering.launch.pipeline import Dispatch, Kernel, Pipeline
from lowering.launch.textures import TextureOption
from lowering.launch.values import Number, Value

if TYPE_CHECKING:
    from lowering.launch.files.arrays import Stored

MAX_WORKGROUPS = (1 << 31) - 1
EVERY_ENTRY = ""


@frozen
class Launch:
    """`dispatch` is by entry point name, or under EVERY_ENTRY.

    `kernels` are those that manifests have loaded so far, so that their steps can share work.
    """

    params: Mapping[str, Value] = field(default_factory=dict)
    overrides: Mapping[str, Number] = field(default_factory=dict)
    dispatch: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    entries: tuple[str, ...] = ()
    inout: tuple[str, ...] = ()
    dynamic: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, Stored] = field(default_factory=dict)
    textures: Mapping[str, TextureOption] = field(default_factory=dict)
    samplers: Mapping[str, Sampler] = field(default_factory=dict)
    subgroup_size: int | None = None
    assume_finite: bool = False
    defines: Mapping[str, str] = field(default_factory=dict)
    include: tuple[Path, ...] = ()
    kernels: dict[Hashable, Kernel] = field(default_factory=dict)

    def overrides_in(self, module: Module) -> dict[str, Number]:
        return {n: v for n, v in self.overrides.items() if find_override(n, module.overrides)}


def load_kernel(
    text: str, file: str, defines: Mapping[str, str], include: Sequence[Path]
) -> Kernel:
    module = load(text, file, defines=defines, include_dirs=include)
    return Kernel(module, file, text)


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
    entries = entry_points(kernel, launch.entries)
    overrides = launch.overrides_in(kernel.module)

    def dispatch(entry: EntryPoint) -> Dispatch:
        counts = launch.dispatch.get(entry.name) or launch.dispatch.get(EVERY_ENTRY)
        workgroups = workgroup_counts(counts) if counts else None
        return Dispatch(kernel, entry, launch.params, overrides, workgroups)

    return Pipeline(
        tuple(map(dispatch, entries)),
        inout=launch.inout,
        shapes=launch.shapes,
        dynamic=launch.dynamic,
        weights=launch.weights,
        subgroup_size=launch.subgroup_size,
        assume_finite=launch.assume_finite,
    )


def check_launch(launch: Launch, pipelines: Sequence[Pipeline]) -> None:
    """Flags apply to every input, and each name in them must mean something in at least one."""
    dispatches = [dispatch for pipeline in pipelines for dispatch in pipeline.dispatches]
    modules = [kernel.module for kernel in dict.fromkeys(d.kernel for d in dispatches)]
    overrides = [override for module in modules for override in module.overrides]
    fields = [field for module in modules for field in named_fields(module.variables)]
    named = {item for d in dispatches for value in d.params.values() for item in value}
    check_names([*launch.params, *(n for n in launch.dynamic if n not in named)], fields, overrides)
    override_values(launch.overrides, overrides, fields)
    entries = [entry.name for module in modules for entry in module.entry_points]
    buffers = [binding.buffer for p in pipelines for c in p.commands for binding in c.bindings()]
    if not all(pipeline.manifest for pipeline in pipelines):
        buffers += [v.name for module in modules for v in module.variables if v.slot is not None]
    handles = [
        (d.binding(v.name).buffer, v.type.is_sampler)
        for d in dispatches
        for v in d.kernel.module.variables
        if isinstance(v.type, Handle)
    ]
    for flag, names, kind, known in (
        (
            "--texture",
            launch.textures,
            "texture",
            [n for n, is_sampler in handles if not is_sampler],
        ),
        ("--sampler", launch.samplers, "sampler", [n for n, is_sampler in handles if is_sampler]),
        ("--dispatch", filter(None, launch.dispatch), "entry point", entries),
        ("--shape", launch.shapes, "buffer", buffers),
        ("--inout", launch.inout, "buffer", buffers),
    ):
        for name in names:
            if name not in known:
                advice = suggest(name, known, f"{kind}s")
                raise BadInput(f"{flag}: there is no {kind} `{name}`", help=advice)
