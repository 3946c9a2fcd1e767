"""The WGSL source of each texture function, for one format, size and sampler.

The source reads and writes a buffer called `texels`. Filtering follows the WebGPU specification,
with exact weights where a GPU keeps about eight bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from grammar import ir
from grammar.texel_formats import TexelFormat
from grammar.types import F16, U32, Array, Handle, Type, Vector

INTEGERS = ("coordinates", "layer", "level", "component")
"""The roles of the arguments that the source takes as i32, though a kernel may give u32."""

_WORD = 4
_ADDRESSING = {
    "clamp-to-edge": "clamp({i}, 0, {n} - 1)",
    "repeat": "({i} % {n} + {n}) % {n}",
    "mirror-repeat": "{n} - 1 - abs(2 * (({i} % (2 * {n}) + 2 * {n}) % (2 * {n}) - {n}) + 1) / 2",
}
_FROM_SRGB = (
    "select(pow((c.rgb + 0.055) / 1.055, vec3(2.4)), c.rgb / 12.92, c.rgb <= vec3(0.04045))"
)


def is_addressable(format_: TexelFormat) -> bool:
    """Whether a texel is a value of some WGSL type, and not just a part of a word."""
    return format_.size >= _WORD or format_.encoding == "float"


def buffer_type(texture: ir.Texture) -> Type:
    format_ = texture.format
    if not is_addressable(format_):
        return Array(U32, -(-texture.size // _WORD))
    scalar, count = U32, format_.size // _WORD
    if not _is_packed(format_):
        scalar, count = format_.scalar if format_.bits == 32 else F16, len(format_.channels)
    texel = Vector(scalar, count) if count > 1 else scalar
    return Array(Array(Array(texel, texture.width), texture.height), texture.layers)


def source(
    name: str,
    handle: Handle,
    texture: ir.Texture,
    sampler: ir.Sampler,
    arguments: Mapping[str, ir.Expression],
) -> str:
    """A module with the function `name`, which takes `arguments`, each named by its role."""
    parameters = ", ".join(f"{role}: {value.type}" for role, value in arguments.items())
    head, texel = f"fn {name}({parameters})", f"vec4<{handle.element}>"
    extents = (texture.width, texture.height, texture.layers)[: handle.axes]
    if name == "textureDimensions":
        result = f"vec{handle.axes}u" if handle.axes > 1 else "u32"
        return f"{head} -> {result} {{ return {result}({', '.join(map(str, extents))}); }}"
    if name.startswith("textureNum"):
        return f"{head} -> u32 {{ return {texture.layers if name.endswith('Layers') else 1}; }}"
    if name == "textureStore":
        return f"{head} {{ {_store(handle, texture)} }}"
    if name == "textureSampleBaseClampToEdge":
        sampler = replace(sampler, address=ir.Sampler().address)
    if name == "textureLoad":
        steps, value = "", f"read({', '.join(_place(handle, _lanes('coordinates', handle)))})"
    else:
        steps, value = _sample(name == "textureGather", handle, texture, sampler, arguments)
    is_scalar = handle.is_depth and name != "textureGather"
    return f"""
        fn read(x: i32, y: i32, z: i32) -> {texel} {{ {_read(texture)} }}
        {head} -> {"f32" if is_scalar else texel} {{ {steps} return {value}{".r" * is_scalar}; }}"""


def _is_packed(format_: TexelFormat) -> bool:
    return format_.bits < 32 and format_.encoding != "float"


def _lanes(name: str, handle: Handle) -> list[str]:
    return [f"{name}.{lane}" for lane in "xyz"[: handle.axes]] if handle.axes > 1 else [name]


def _place(handle: Handle, coordinates: Sequence[str]) -> list[str]:
    """The column, the row and the layer."""
    return [*coordinates, *["layer"] * handle.is_array, "0", "0"][:3]


def _read(texture: ir.Texture) -> str:
    """The body of `read`. A channel that the format lacks is 0, or 1 if it is alpha."""
    format_, steps = texture.format, "let stored = texels[z][y][x];"
    if not is_addressable(format_):
        steps = f"let at = u32((z * {texture.height} + y) * {texture.width} + x);"
    stored = dict(zip(format_.channels, _channels(format_), strict=True))
    parts = ", ".join(stored.get(name, str(int(name == "a"))) for name in "rgba")
    colour = f"vec4({_FROM_SRGB}, c.a)" if format_.is_srgb else "c"
    return f"{steps} let c = vec4<{format_.scalar}>({parts}); return {colour};"


def _channels(format_: TexelFormat) -> Iterator[str]:
    count, bits = len(format_.channels), format_.bits
    for number in range(count):
        if not _is_packed(format_):
            yield f"{format_.scalar}({f'stored[{number}]' if count > 1 else 'stored'})"
            continue
        word = "stored" if format_.size == _WORD else f"stored[{number * bits // 32}]"
        first = f"{number * bits % 32}u"
        if not is_addressable(format_):
            position = f"(at * {count} + {number})"
            word, first = (
                f"texels[{position} / {32 // bits}]",
                f"{position} % {32 // bits} * {bits}",
            )
        is_signed = format_.encoding[0] == "s"
        field = f"extractBits({f'i32({word})' if is_signed else word}, {first}, {bits}u)"
        most = (1 << bits - is_signed) - 1
        yield {
            "unorm": f"f32({field}) / {most}",
            "snorm": f"f32(max({field}, -{most})) / {most}",
        }.get(format_.encoding, field)


def _store(handle: Handle, texture: ir.Texture) -> str:
    """A store outside the texture does nothing."""
    x, y, z = _place(handle, _lanes("coordinates", handle))
    inside = f"u32({x}) < {texture.width} && u32({y}) < {texture.height}"
    inside += f" && u32({z}) < {texture.layers}"
    return f"if {inside} {{ texels[{z}][{y}][{x}] = {_encoded(texture.format)}; }}"


def _encoded(format_: TexelFormat) -> str:
    """`value` as it is stored. An integer that does not fit is clamped."""
    channels, encoding = format_.channels, format_.encoding
    if format_.bits == 32:
        return f"value.{channels}"
    if encoding == "float":
        return f"{f'vec{len(channels)}h' if channels[1:] else 'f16'}(value.{channels})"
    if format_.bits == 8:
        packing = {"uint": "4xU8Clamp", "sint": "4xI8Clamp"}.get(encoding, f"4x8{encoding}")
        return f"pack{packing}(value.{channels})"

    def word(pair: str) -> str:
        if encoding.endswith("norm"):
            return f"pack2x16{encoding}(value.{pair})"
        limits = "-32768, 32767" if encoding == "sint" else "0, 65535"
        low, high = (f"(u32(clamp(value.{name}, {limits})) & 0xffff)" for name in pair)
        return f"{low} | ({high} << 16)"

    return f"vec2({word('rg')}, {word('ba')})" if channels == "rgba" else word("rg")


def _sample(
    gathers: bool,
    handle: Handle,
    texture: ir.Texture,
    sampler: ir.Sampler,
    arguments: Mapping[str, ir.Expression],
) -> tuple[str, str]:
    """Statements that find the nearest texels along each axis, and what is made of those."""
    is_linear = gathers or sampler.filter == "linear"
    axes, steps = "xyz"[: handle.axes], []
    offsets = _lanes("offset", handle) if "offset" in arguments else ["0"] * handle.axes
    extents = (texture.width, texture.height, texture.layers)
    for axis, position, offset, extent, mode in zip(
        axes, _lanes("position", handle), offsets, extents, sampler.address, strict=False
    ):
        steps.append(f"let {axis} = {position} * {extent}{' - 0.5' * is_linear};")
        for tap in range(1 + is_linear):
            index = f"(i32(floor({axis})) + {offset} + {tap})"
            steps.append(f"let {axis}{tap} = {_ADDRESSING[mode].format(i=index, n=extent)};")
    layer = [f"clamp(layer, 0, {texture.layers - 1})"] * handle.is_array

    def read(taps: Sequence[int]) -> str:
        place = [f"{axis}{tap}" for axis, tap in zip(axes, taps, strict=True)]
        return f"read({', '.join([*place, *layer, '0', '0'][:3])})"

    def mixed(later: tuple[int, ...]) -> str:
        """Over the axes before those whose taps are `later`."""
        if len(later) == len(axes):
            return read(later)
        weight = f"fract({axes[-1 - len(later)]})"
        return f"mix({mixed((0, *later))}, {mixed((1, *later))}, {weight})"

    if gathers:
        component = "0" if handle.is_depth else "component"
        corners = (f"{read(taps)}[{component}]" for taps in ((0, 1), (1, 1), (1, 0), (0, 0)))
        return " ".join(steps), f"vec4({', '.join(corners)})"
    return " ".join(steps), mixed(()) if is_linear else read([0] * len(axes))
