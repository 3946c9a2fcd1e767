"""The textures and samplers that a host binds, as flags and manifests describe them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from grammar.diagnostics import BadInput, Diagnostic, Unsupported
from grammar.frozen import frozen
from grammar.ir import EntryPoint, Sampler, Texture, Variable
from grammar.texel_formats import TEXEL_FORMATS
from grammar.types import Handle
from lowering.launch.names import suggest
from lowering.launch.pipeline import Command, Dispatch, Pipeline, within
from lowering.launch.tables import Table

FILTERS = ("nearest", "linear")
ADDRESS_MODES = ("clamp-to-edge", "repeat", "mirror-repeat")
MAX_SIDE = 1 << 28
MAX_TEXTURE_BYTES = (1 << 31) - 1
ASSUMED_SIZE = (256, 256)
_ASSUMED_FORMATS = {"f32": "rgba8unorm", "u32": "rgba8uint", "i32": "rgba8sint"}


@frozen
class TextureOption:
    """What a user said of a texture: width, height and layers, and perhaps its format."""

    size: tuple[int, ...]
    format: str = ""


def read_textures(tables: Table) -> dict[str, TextureOption]:
    textures = {}
    for name in tables.items:
        table = tables.table(name)
        table.allow(("size", "format"))
        size = table.integers("size", 1, MAX_SIDE) if "size" in table.items else ()
        if not 1 <= len(size) <= 3:
            raise table.error("size", "expected a width, a height, and perhaps a count of layers")
        format_ = table.string("format") if "format" in table.items else ""
        if format_ and format_ not in TEXEL_FORMATS:
            advice = suggest(format_, TEXEL_FORMATS, "formats")
            raise table.error("format", f"the format `{format_}` is not supported", advice)
        textures[name] = TextureOption(size, format_)
    return textures


def read_samplers(tables: Table) -> dict[str, Sampler]:
    """What is left out is as in WebGPU, but a single address mode is for every axis."""
    samplers = {}
    for name in tables.items:
        table = tables.table(name)
        table.allow(("filter", "address"))
        filter_ = table.string("filter") if "filter" in table.items else FILTERS[0]
        if filter_ not in FILTERS:
            raise table.error("filter", f"`{filter_}` is unknown", suggest("", FILTERS, "filters"))
        given = table.items.get("address", [])
        modes = list(given) if isinstance(given, list | tuple) else [given]
        if len(modes) > 3 or any(mode not in ADDRESS_MODES for mode in modes):
            raise table.error(
                "address", "expected one to three modes", suggest("", ADDRESS_MODES, "modes")
            )
        modes = modes * 3 if len(modes) == 1 else [*modes, *Sampler().address]
        samplers[name] = Sampler(filter_, tuple(modes[:3]))
    return samplers


def _handles(pipeline: Pipeline) -> Iterator[tuple[Dispatch, str, Variable, Handle]]:
    """Each texture and sampler variable of each dispatch, with the name of what is bound to it."""
    for dispatch in pipeline.dispatches:
        for variable in dispatch.entry.resources:
            if isinstance(variable.type, Handle):
                yield dispatch, dispatch.binding(variable.name).buffer, variable, variable.type


def with_textures(
    pipeline: Pipeline, options: Mapping[str, TextureOption], samplers: Mapping[str, Sampler]
) -> tuple[Pipeline, list[Diagnostic]]:
    """`pipeline` with kernels that use buffers alone, and a warning if anything was assumed."""
    handles = list(_handles(pipeline))
    declared = {name: handle.format for _, name, _, handle in handles if handle.format}
    textures: dict[str, Texture] = {}
    samplers, assumed = dict(samplers), {}
    for dispatch, name, variable, handle in handles:
        if name in (samplers if handle.is_sampler else textures):
            continue
        if handle.is_sampler:
            samplers[name], unsaid = Sampler("linear"), f"--sampler {name}=linear"
        else:
            textures[name], unsaid = _texture(name, handle, options.get(name), declared.get(name))
        if unsaid and pipeline.manifest:
            with within(dispatch):
                raise _undescribed(name, variable, handle)
        if unsaid:
            assumed[unsaid] = variable.span
    for name in options.keys() - textures.keys():  # no kernel uses it, but a copy may
        if options[name].format and name in _buffers(pipeline):
            textures[name] = Texture(TEXEL_FORMATS[options[name].format], *options[name].size)
    for name in textures.keys() & pipeline.shapes.keys():
        raise BadInput(
            f"`{name}` is a texture, so it takes a size and no shape", help="see --texture"
        )
    binder = _Binder(textures, samplers)
    bound = replace(
        pipeline, commands=tuple(map(binder.command, pipeline.commands)), textures=textures
    )
    if not assumed:
        return bound, []
    advice = "the model is for these values only: give the real ones with those flags"
    span = next(iter(assumed.values()))
    return bound, [Diagnostic("warning", f"assumed {', '.join(assumed)}", span, help=advice)]


def _buffers(pipeline: Pipeline) -> set[str]:
    return {binding.buffer for command in pipeline.commands for binding in command.bindings()}


def _texture(
    name: str, handle: Handle, option: TextureOption | None, declared: str | None
) -> tuple[Texture, str]:
    """The texture, and the flag that says it if some of that was assumed."""
    size = option.size if option else ASSUMED_SIZE[: handle.axes]
    known = (option and option.format) or declared
    usual = "depth32float" if handle.is_depth else _ASSUMED_FORMATS[handle.element.name]
    texture = Texture(TEXEL_FORMATS[known or usual], *size)
    if texture.size > MAX_TEXTURE_BYTES:
        raise Unsupported(
            f"`{name}` would be {texture.size:,} bytes; the limit is {MAX_TEXTURE_BYTES:,}"
        )
    is_said = option and (known or handle.name == "texture_external")
    flag = f"--texture {name}={'x'.join(map(str, size))},{texture.format.name}"
    return texture, "" if is_said else flag


def _undescribed(name: str, variable: Variable, handle: Handle) -> BadInput:
    wanted, key = ("filter", "samplers") if handle.is_sampler else ("size and format", "textures")
    return BadInput(
        f"the {wanted} of `{name}` must be known, and a manifest assumes nothing",
        help=f"describe it in `{key}`",
        labels=[(variable.span, "the binding")],
    )


class _Binder:
    """Dispatches that are alike in all but their textures' names get the same entry point."""

    def __init__(self, textures: Mapping[str, Texture], samplers: Mapping[str, Sampler]) -> None:
        self._textures, self._samplers = textures, samplers
        self._entry = cache(_bound_entry)

    def command(self, command: Command) -> Command:
        if not isinstance(command, Dispatch):
            return command
        bound: dict[Variable, Texture | Sampler] = {}
        bind = dict(command.bind)
        with within(command):
            for variable in command.entry.resources:
                binding = command.binding(variable.name)
                if not isinstance(variable.type, Handle):
                    continue
                if variable.type.is_sampler:
                    bound[variable] = self._samplers[binding.buffer]
                    bind.pop(variable.name, None)
                    continue
                whole = self._textures[binding.buffer]
                bound[variable] = view = _view(whole, variable.type, binding.offset, binding.size)
                if view != whole:
                    bind[variable.name] = replace(binding, size=view.size)
            entry = self._entry(command.entry, tuple(bound.items())) if bound else command.entry
        return replace(command, entry=entry, bind=bind)


def _bound_entry(
    entry: EntryPoint, bound: tuple[tuple[Variable, Texture | Sampler], ...]
) -> EntryPoint:
    from grammar.expand.textures import bind_textures

    return bind_textures(entry, dict(bound))


def _view(texture: Texture, handle: Handle, offset: int, size: int | None) -> Texture:
    """The layers of `texture` that a range of its bytes holds."""
    layer = texture.size // texture.layers
    size = size or texture.size - offset
    if offset % layer or size % layer or not 0 < size <= texture.size - offset:
        raise BadInput(f"a binding of this texture must be some of its layers of {layer} bytes")
    if size > layer and not (handle.is_array or handle.axes == 3):
        raise BadInput(f"a {handle} has one layer, but this texture has {size // layer}")
    return replace(texture, layers=size // layer)
