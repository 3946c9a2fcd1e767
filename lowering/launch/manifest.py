"""A pipeline manifest: the commands of a WebGPU program, in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grammar.diagnostics import Unsupported
from grammar.ir import EntryPoint
from lowering.launch.files.arrays import open_arrays
from lowering.launch.files.reading import read_text
from lowering.launch.given import (
    MAX_WORKGROUPS,
    Launch,
    entry_points,
    load_kernel,
    workgroup_counts,
)
from lowering.launch.lengths import check_length, read_sizes
from lowering.launch.names import quoted, suggest
from lowering.launch.parameters import (
    check_names,
    matching,
    override_values,
)
from lowering.launch.pipeline import (
    MAX_BUFFER_BYTES,
    MAX_COMMANDS,
    Binding,
    Clear,
    Command,
    Copy,
    Dispatch,
    Kernel,
    Pipeline,
)
from lowering.launch.renaming import new_names, renamed
from lowering.launch.tables import Table
from lowering.launch.textures import read_samplers, read_textures, with_textures
from lowering.launch.values import Number, Value, as_value

VERSION = 1
TOP_KEYS = (
    *("version", "outputs", "inout", "shapes", "dynamic", "weights"),
    *("subgroup_size", "include", "samples", "textures", "samplers", "step"),
    *("growing", "names"),
)
DISPATCH_KEYS = ("kernel", "entry", "dispatch", "params", "overrides", "defines", "bind", "name")
RANGE_KEYS = ("buffer", "offset", "size")
COPY_KEYS = ("from", "from_offset", "to", "to_offset", "size")


@dataclass(frozen=True, slots=True)
class Source:
    """WGSL text that a Python caller gives in place of a file. `name` appears in messages."""

    text: str
    name: str = "kernel.wgsl"


def read_manifest(path: Path, launch: Launch) -> Pipeline:
    """The pipeline at `path`. The values of `launch` fill in what it leaves out."""
    return pipeline_from(Table.of_toml(read_text(path), str(path)), path.parent, launch)


def pipeline_from(top: Table, folder: Path, launch: Launch) -> Pipeline:
    top.allow(TOP_KEYS)
    if "version" in top.items and top.items["version"] != VERSION:
        raise top.error("version", f"this nxpu reads version {VERSION}", "upgrade nxpu")
    include = (*(_path(folder, name) for name in top.strings("include")), *launch.include)
    reader = _StepReader(folder, replace(launch, include=include))
    commands = tuple(reader.command(step) for step in _steps(top))
    shapes, dynamic = top.table("shapes").flattened(), top.table("dynamic").flattened()
    extents, limits, length = read_sizes(shapes, dynamic, top.table("growing").flattened())
    weights = {}
    if "weights" in top.items:
        path = _path(folder, top.string("weights"))
        with top.at("weights"):
            weights = open_arrays(path)
    subgroup_size = top.integer("subgroup_size", 1, 128) if "subgroup_size" in top.items else None
    if subgroup_size and subgroup_size.bit_count() != 1:
        raise top.error("subgroup_size", f"{subgroup_size} is not a power of two")
    pipeline = Pipeline(
        commands,
        outputs=top.strings("outputs") if "outputs" in top.items else None,
        inout=top.strings("inout"),
        shapes=extents,
        dynamic=limits,
        weights=weights,
        subgroup_size=launch.subgroup_size or subgroup_size,
        assume_finite=launch.assume_finite,
        manifest=top.file,
        samples=_path(folder, top.string("samples")) if "samples" in top.items else None,
        length=length,
    )
    _check_names(pipeline, top, shapes.items)
    names = new_names(top.table("names").flattened(), pipeline)
    pipeline = renamed(pipeline, names)
    check_length(pipeline, top, launch)
    pipeline = replace(
        pipeline,
        inout=tuple(dict.fromkeys((*pipeline.inout, *launch.inout))),
        shapes={**pipeline.shapes, **launch.shapes},
        dynamic={**pipeline.dynamic, **launch.dynamic},
        weights={**pipeline.weights, **launch.weights},
    )
    textures = {names.get(n, n): each for n, each in read_textures(top.table("textures")).items()}
    textures |= launch.textures
    samplers = {**read_samplers(top.table("samplers")), **launch.samplers}
    return with_textures(pipeline, textures, samplers)[0]


def _path(folder: Path, name: str) -> Path:
    """A manifest written on Windows has backslashes."""
    return folder / name.replace("\\", "/")


def _steps(top: Table) -> list[Table]:
    advice = "begin each step with `[[step]]`"
    if not (steps := top.rows("step", advice) if "step" in top.items else []):
        raise top.error(None, "the manifest has no steps", advice)
    if len(steps) > MAX_COMMANDS:
        raise Unsupported(f"{top.file} has {len(steps)} steps; the limit is {MAX_COMMANDS}")
    return [replace(step, label=_label(number, step.items)) for number, step in enumerate(steps, 1)]


def _label(number: int, step: Mapping[str, Any]) -> str:
    name = step.get("name") or step.get("kernel")
    name = name.name if isinstance(name, Source) else name
    return f"step {number} ({name})" if isinstance(name, str) else f"step {number}"


class _StepReader:
    def __init__(self, folder: Path, launch: Launch) -> None:
        self.folder = folder
        self.launch = launch

    def command(self, step: Table) -> Command:
        if "copy" in step.items:
            step.allow(("copy", "name"))
            table = step.table("copy")
            table.allow(COPY_KEYS)
            source, target = (_range(table, end, f"{end}_offset") for end in ("from", "to"))
            return Copy(source, target, label=step.label, span=step.span())
        if "clear" in step.items:
            step.allow(("clear", "name"))
            return Clear(_binding(step, "clear"), label=step.label, span=step.span())
        step.allow((*DISPATCH_KEYS, "copy", "clear"))
        kernel = self._kernel(step)
        entry = _entry(step, kernel)
        workgroups = None
        if "dispatch" in step.items:
            counts = step.integers("dispatch", 1, MAX_WORKGROUPS)
            with step.at("dispatch"):
                workgroups = workgroup_counts(counts)
        return Dispatch(
            kernel,
            entry,
            self._params(step.table("params").flattened(), kernel),
            self._overrides(step.table("overrides"), kernel),
            workgroups,
            _bindings(step.table("bind").flattened(RANGE_KEYS), kernel),
            name=step.string("name") if "name" in step.items else "",
            label=step.label,
            span=step.span(),
        )

    def _kernel(self, step: Table) -> Kernel:
        table = step.table("defines")
        defines = {**self.launch.defines, **{name: _macro(table, name) for name in table.items}}
        source = step.items.get("kernel")
        where = source if isinstance(source, Source) else (self.folder, step.string("kernel"))
        key, kernels = (where, self.launch.include, *sorted(defines.items())), self.launch.kernels
        if key not in kernels:
            with step.at("kernel"):
                if not isinstance(where, Source):
                    where = Source(read_text(_path(*where)), str(_path(*where)))
                kernels[key] = load_kernel(where.text, where.name, defines, self.launch.include)
        return kernels[key]

    def _params(self, table: Table, kernel: Kernel) -> dict[str, Value]:
        fields, params = kernel.fields, {}
        for name, item in table.items.items():
            with table.at(name):
                check_names([name], fields, kernel.module.overrides)
                params[name] = as_value(item)
        for field in fields:
            if not matching(field, params) and (flag := matching(field, self.launch.params)):
                params[field.path] = self.launch.params[flag]
        return params

    def _overrides(self, table: Table, kernel: Kernel) -> dict[str, Number]:
        overrides = kernel.module.overrides
        given = self.launch.overrides_in(kernel.module)
        for name, item in table.items.items():
            with table.at(name):
                value = as_value(item)
            if len(value) != 1 or isinstance(value[0], str):
                raise table.error(name, "expected one number")
            with table.at(name):
                override_values({name: value[0]}, overrides, kernel.fields)
            given[name] = value[0]
        return given


def _macro(table: Table, name: str) -> str:
    item = table.items[name]
    if not isinstance(item, bool | int | float | str):
        raise table.error(name, "expected a string, a number or a boolean")
    return str(item).lower() if isinstance(item, bool) else str(item)


def _entry(step: Table, kernel: Kernel) -> EntryPoint:
    names = [step.string("entry")] if "entry" in step.items else []
    with step.at("entry" if names else "kernel"):
        entries = entry_points(kernel, names)
    if len(entries) > 1:
        raise step.error(
            "kernel",
            "it has several entry points",
            f"set `entry` to one of {quoted(entry.name for entry in entries)}",
        )
    return entries[0]


def _bindings(table: Table, kernel: Kernel) -> dict[str, Binding]:
    """By variable name. Entry points of one module may each have a variable in the same slot."""
    named: dict[str, list[str]] = {}
    for variable in kernel.module.variables:
        if variable.slot is not None:
            for key in (variable.name, "{}.{}".format(*variable.slot)):
                named.setdefault(key, []).append(variable.name)
    bindings = {}
    for key in table.items:
        if key not in named:
            raise table.error(
                key, "the kernel has no such binding", suggest(key, named, "bindings")
            )
        for name in named[key]:
            if name in bindings:
                raise table.error(key, f"`{name}` is bound twice")
            bindings[name] = _binding(table, key, default=name)
    return bindings


def _binding(parent: Table, key: str, default: str | None = None) -> Binding:
    if not isinstance(parent.items[key], Mapping):
        return Binding(parent.string(key))
    table = parent.table(key)
    table.allow(RANGE_KEYS)
    if default:
        table = replace(table, items={"buffer": default, **table.items})
    return _range(table, "buffer", "offset")


def _range(table: Table, buffer: str, offset: str) -> Binding:
    def count(key: str, low: int) -> int | None:
        if key not in table.items:
            return None
        number = table.integer(key, low, MAX_BUFFER_BYTES)
        if number % 2:
            raise table.error(key, f"{number} is odd", "offsets and sizes count bytes")
        return number

    return Binding(table.string(buffer), count(offset, 0) or 0, count("size", 1))


def _check_names(pipeline: Pipeline, top: Table, shapes: Iterable[str]) -> None:
    buffers = dict.fromkeys(b.buffer for command in pipeline.commands for b in command.bindings())
    listed = {"outputs": pipeline.outputs or (), "inout": top.strings("inout"), "shapes": shapes}
    listed |= {key: top.table(key).items for key in ("textures", "samplers")}
    for key, names in listed.items():
        for name in names:
            if name not in buffers:
                advice = suggest(name, buffers, "buffers")
                raise top.error(key, f"no step binds the buffer `{name}`", advice)
    if pipeline.outputs == () and not pipeline.inout:
        raise top.error("outputs", "a model needs at least one output")
