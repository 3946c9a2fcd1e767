"""Texture and sampler types, and the signatures of their functions (specification section 17.7)."""

from __future__ import annotations

from collections.abc import Sequence

from grammar import ir
from grammar.check.conversions import concretize, describe, try_coerce
from grammar.constants.numbers import scalar_of, with_scalar
from grammar.diagnostics import InvalidSource, Span, Unsupported
from grammar.texel_formats import PACKED_FORMATS, TEXEL_FORMATS
from grammar.types import F32, I32, U32, Handle, Scalar, Type, Vector

_SHAPES = ("1d", "2d", "2d_array", "3d")
SAMPLED_TYPES = tuple(f"texture_{shape}" for shape in _SHAPES)
STORAGE_TYPES = (*(f"texture_storage_{shape}" for shape in _SHAPES), "texel_buffer")
PLAIN_HANDLES = {
    name: Handle(name, F32)
    for name in ("sampler", "texture_external", "texture_depth_2d", "texture_depth_2d_array")
}
"""Those that take no template arguments."""

TEXTURE_FUNCTIONS = frozenset(
    f"texture{name}"
    for name in (
        *("Dimensions", "NumLayers", "NumLevels", "Load", "Store", "Gather"),
        *("SampleLevel", "SampleGrad", "SampleBaseClampToEdge"),
    )
)
_OPTIONAL = {"textureDimensions": "level", "textureGather": "offset"} | dict.fromkeys(
    ("textureSampleLevel", "textureSampleGrad"), "offset"
)
_OFFSETS = range(-8, 8)


def storage_type(name: str, format_: str, access: str, span: Span) -> Handle:
    if format_ in PACKED_FORMATS:
        raise Unsupported(f"the texel format `{format_}` is not supported", span)
    if format_ not in TEXEL_FORMATS:
        raise InvalidSource(f"unknown texel format `{format_}`", span)
    if access not in ("read", "write", "read_write"):
        raise InvalidSource(f"`{access}` is not an access mode", span)
    return Handle(name, TEXEL_FORMATS[format_].scalar, format_, access)


def roles_of(name: str, texture: Handle) -> list[str]:
    """What each argument of the function `name` is, for this kind of texture."""
    layer = ["layer"] * texture.is_array
    level = ["level"] * (not texture.format and texture.name != "texture_external")
    sampled = ["texture", "sampler", "position", *layer]
    return {
        "textureDimensions": ["texture", *level],
        "textureLoad": ["texture", "coordinates", *layer, *level],
        "textureStore": ["texture", "coordinates", *layer, "value"],
        "textureGather": [*["component"] * (not texture.is_depth), *sampled, "offset"],
        "textureSampleLevel": [*sampled, "level" if texture.is_depth else "lod", "offset"],
        "textureSampleGrad": [*sampled, "ddx", "ddy", "offset"],
        "textureSampleBaseClampToEdge": sampled,
    }.get(name, ["texture"])


def call_texture_function(
    name: str, arguments: Sequence[ir.Expression], span: Span
) -> ir.Expression:
    mismatch = f"type mismatch: `{name}` cannot take {describe(arguments)}"
    texture = next((one.type for one in arguments if isinstance(one.type, Handle)), None)
    if texture is None or not _applies(name, texture):
        raise InvalidSource(mismatch, span)
    roles = roles_of(name, texture)
    if len(arguments) == len(roles) - 1 and roles[-1] == _OPTIONAL.get(name):
        roles.pop()
    pairs = zip(arguments, roles, strict=False)
    converted = [one for value, role in pairs if (one := _as_role(value, role, texture))]
    if not len(converted) == len(arguments) == len(roles):
        raise InvalidSource(mismatch, span, help=f"it takes ({', '.join(roles)})")
    for value, role in zip(converted, roles, strict=True):
        if role in ("component", "offset"):
            _require_within(value, role, range(4) if role == "component" else _OFFSETS)
    return ir.Builtin(_result(name, texture), span, name, tuple(converted))


def _applies(name: str, texture: Handle) -> bool:
    is_external = texture.name == "texture_external"
    has_levels = not (texture.format or is_external)
    is_filtered = has_levels and texture.element == F32
    return (
        not texture.is_sampler
        and {
            "textureDimensions": True,
            "textureNumLayers": texture.is_array,
            "textureNumLevels": has_levels,
            "textureLoad": texture.access != "write",
            "textureStore": texture.access != "read",
            "textureGather": has_levels and texture.axes == 2,
            "textureSampleLevel": is_filtered,
            "textureSampleGrad": is_filtered and not texture.is_depth,
            "textureSampleBaseClampToEdge": is_external or texture == Handle("texture_2d", F32),
        }[name]
    )


def _along_axes(texture: Handle, scalar: Scalar) -> Type:
    return Vector(scalar, texture.axes) if texture.axes > 1 else scalar


def _as_role(value: ir.Expression, role: str, texture: Handle) -> ir.Expression | None:
    wanted: Type = {
        "texture": texture,
        "sampler": PLAIN_HANDLES["sampler"],
        "value": Vector(texture.element, 4),
        "lod": F32,
        **dict.fromkeys(("position", "ddx", "ddy"), _along_axes(texture, F32)),
        **dict.fromkeys(("coordinates", "offset"), _along_axes(texture, I32)),
    }.get(role, I32)
    if role in ("coordinates", "layer", "level", "component"):
        value = concretize(value)
        wanted = with_scalar(wanted, U32) if scalar_of(value.type) == U32 else wanted
    return try_coerce(value, wanted)


def _require_within(value: ir.Expression, role: str, allowed: range) -> None:
    known = value.value if isinstance(value, ir.Literal) else None
    if any(lane not in allowed for lane in (known if isinstance(known, tuple) else [known])):
        message = f"the {role} must be a const-expression from {allowed[0]} to {allowed[-1]}"
        raise InvalidSource(message, value.span)


def _result(name: str, texture: Handle) -> Type | None:
    if name == "textureDimensions":
        return _along_axes(texture, U32)
    if name.startswith("textureNum"):
        return U32
    if name == "textureStore":
        return None
    return F32 if texture.is_depth and name != "textureGather" else Vector(texture.element, 4)
