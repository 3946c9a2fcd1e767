"""Rewrites each texture as a storage buffer, and each texture function as code that indexes it.

In go an entry point and what its host binds to each texture and sampler. Out comes an entry point
that has only buffers. Each holds its texture's own bytes, as [layer][row][column][channel].

    textureLoad(photo, at, 0)    becomes    unpack4x8unorm(photo[0][at.y][at.x])
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grammar import ir
from grammar.check.constructors import construct
from grammar.check.textures import TEXTURE_FUNCTIONS, roles_of
from grammar.constants.numbers import with_scalar
from grammar.diagnostics import BadInput, Span, Unsupported
from grammar.expand import texels
from grammar.expand.library import library_call
from grammar.expand.references import References
from grammar.limits import recursion_room
from grammar.types import I32, U32, Handle

Bound = Mapping[ir.Variable, ir.Texture | ir.Sampler]


def bind_textures(entry: ir.EntryPoint, bound: Bound) -> ir.EntryPoint:
    """`bound` has each texture and sampler among `entry.variables`."""
    buffers = {
        variable: _buffer(variable, texture)
        for variable, texture in bound.items()
        if isinstance(texture, ir.Texture)
    }
    with recursion_room():
        function = _Textures(bound, buffers).apply(entry.function)
    variables = (buffers.get(one, one) for one in entry.variables)
    return replace(
        entry,
        function=function,
        variables=tuple(one for one in variables if one.space != "handle"),
        handles=tuple(bound.items()),
    )


def _buffer(variable: ir.Variable, texture: ir.Texture) -> ir.Variable:
    handle, format_ = variable.type, texture.format
    assert isinstance(handle, Handle)
    if handle.element != format_.scalar or handle.format not in ("", format_.name):
        message = f"`{variable.name}` is a {handle}, so its format cannot be {format_.name}"
        raise BadInput(message, variable.span)
    if handle.axes == 1 and texture.height > 1:
        raise BadInput(f"`{variable.name}` is a {handle}, so it has just one row", variable.span)
    type_ = texels.buffer_type(texture)
    return replace(variable, type=type_, space="storage", writable=handle.access != "read")


def _as_i32(value: ir.Expression) -> ir.Expression:
    return construct(with_scalar(value.type, I32), [value], value.span)


class _Textures(References):
    residue = U32  # always 0: nothing of a handle is left at run time

    def __init__(self, bound: Bound, buffers: Mapping[ir.Variable, ir.Variable]) -> None:
        super().__init__()
        self._bound, self._buffers = bound, buffers

    def root(self, node: ir.Expression) -> ir.Variable | None:
        match node:
            case ir.Load(type=Handle(), pointer=ir.Address(variable=variable)):
                return variable
        return super().root(node)

    def rebuild(self, node: Any) -> Any:
        match node:
            case ir.Load(type=Handle()):
                return ir.Literal(U32, node.span, 0)
            case ir.Builtin() if node.name in TEXTURE_FUNCTIONS:
                return self._call(node)
        return super().rebuild(node)

    def _call(self, node: ir.Builtin) -> ir.Expression:
        handle = next(one.type for one in node.arguments if isinstance(one.type, Handle))
        given = dict(zip(roles_of(node.name, handle), node.arguments, strict=False))
        variable, span = self.root(given.pop("texture")), node.span
        assert variable is not None
        texture, sampler = self._bound[variable], self._sampler(given.pop("sampler", None))
        assert isinstance(texture, ir.Texture)
        _require_base_level(given, span)
        if node.name == "textureStore" and not texels.is_addressable(texture.format):
            raise Unsupported(
                f"storing to a texture of the format {texture.format.name} is not supported",
                span,
                help="use a format of at least four bytes to a texel, or r16float",
            )
        arguments = {
            role: _as_i32(self.apply(value)) if role in texels.INTEGERS else self.apply(value)
            for role, value in given.items()
        }
        text = texels.source(node.name, handle, texture, sampler, arguments)
        names = {"texels": self._buffers[variable]}
        return library_call(text, names, node.name, list(arguments.values()), span)

    def _sampler(self, node: ir.Expression | None) -> ir.Sampler:
        variable = node and self.root(node)
        sampler = self._bound[variable] if variable else ir.Sampler()
        assert isinstance(sampler, ir.Sampler)
        return sampler


def _require_base_level(given: Mapping[str, ir.Expression], span: Span) -> None:
    """A texture has one mip level. A kernel that names another was written for more."""
    for level in (given.get("level"), given.get("lod")):
        if isinstance(level, ir.Literal) and level.value != 0:
            raise Unsupported(
                "mip levels other than 0 are not supported",
                span,
                help="bind that level as a texture of its own",
            )
