"""WGSL's concrete types and their memory layout (specification section 14.4)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field
from typing import Literal, assert_never

from grammar.diagnostics import Span
from grammar.frozen import frozen, frozen_by_identity

Space = Literal["function", "private", "workgroup", "uniform", "storage", "handle"]


@frozen
class Scalar:
    """`bool`, `i32`, `u32`, `f32` or `f16`. Abstract numbers do not outlive the checker."""

    name: str

    @property
    def is_float(self) -> bool:
        return self.name in ("f32", "f16")

    def __str__(self) -> str:
        return self.name


BOOL, I32, U32, F32, F16 = (Scalar(name) for name in ("bool", "i32", "u32", "f32", "f16"))
BYTE = Scalar("byte")
"""The type `buffer` is an array of these, until `expand.buffer_views` gives it a real type."""


@frozen
class Vector:
    element: Scalar
    count: int

    def __str__(self) -> str:
        return f"vec{self.count}<{self.element}>"


@frozen
class Matrix:
    """`count` columns, each an `element`."""

    element: Vector
    count: int

    def __str__(self) -> str:
        return f"mat{self.count}x{self.element.count}<{self.element.element}>"


@frozen_by_identity
class Expression:
    """The base of `ir`'s expressions. `type` is None only for a call that returns nothing."""

    type: Type | None
    span: Span


@frozen
class Array:
    """`count` is None for a run-time size, and until `specialize` resolves an `override_count`."""

    element: Type
    count: int | None
    override_count: Expression | None = None

    def __str__(self) -> str:
        if self.element == BYTE:
            return f"buffer<{self.count}>" if self.count else "buffer"
        return f"array<{self.element}{'' if self.count is None else f', {self.count}'}>"


@frozen
class Member:
    name: str
    type: Type
    offset: int


@frozen
class Struct:
    """`size` counts a trailing run-time array as one element."""

    name: str
    members: tuple[Member, ...]
    size: int
    alignment: int

    def __str__(self) -> str:
        return self.name


@frozen
class SubgroupMatrix(Struct):
    """A struct of one array of rows. Only the checker tells it from any other struct.

    `role` is left, right or result. `component` may be u8 or i8, and is held as a `scalar`.
    """

    role: str
    component: str
    scalar: Scalar
    columns: int
    rows: int


@frozen
class Handle:
    """A texture or a sampler, by its WGSL name. Only a storage texture has a `format`."""

    name: str
    element: Scalar
    format: str = ""
    access: str = "read"

    @property
    def is_sampler(self) -> bool:
        return self.name == "sampler"

    @property
    def is_array(self) -> bool:
        return self.name.endswith("_array")

    @property
    def is_depth(self) -> bool:
        return "_depth_" in self.name

    @property
    def axes(self) -> int:
        """How many coordinates a texel has, not counting a layer."""
        if self.name == "texel_buffer":
            return 1
        return {"1d": 1, "3d": 3}.get(self.name[-2:], 2)

    def __str__(self) -> str:
        if self.format:
            return f"{self.name}<{self.format}, {self.access}>"
        is_plain = self.is_sampler or self.is_depth or self.name == "texture_external"
        return self.name if is_plain else f"{self.name}<{self.element}>"


@frozen
class Atomic:
    element: Scalar

    def __str__(self) -> str:
        return f"atomic<{self.element}>"


@frozen
class Pointer:
    """A pointer or a reference: after checking they are the same thing."""

    space: Space
    target: Type
    writable: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        return f"ptr<{self.space}, {self.target}>"


Type = Scalar | Vector | Matrix | Array | Struct | Atomic | Pointer | Handle


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def align_of(type_: Type) -> int:
    match type_:
        case Scalar() | Atomic() | Pointer() | Handle():
            return size_of(type_)
        case Vector(element, count):
            return size_of(element) * (4 if count == 3 else count)
        case Matrix() | Array():
            return align_of(type_.element)
        case Struct():
            return type_.alignment
    assert_never(type_)


def size_of(type_: Type) -> int:
    """In bytes. A run-time array counts as one element."""
    match type_:
        case Scalar() | Atomic() | Pointer() | Handle():
            return 2 if type_ == F16 else 1 if type_ == BYTE else 4
        case Vector() | Matrix() | Array():
            return stride_of(type_) * (type_.count or 1)
        case Struct():
            return type_.size
    assert_never(type_)


def stride_of(type_: Vector | Matrix | Array) -> int:
    """The bytes from one element to the next."""
    return round_up(size_of(type_.element), align_of(type_.element))


def scalars_of(type_: Type, offset: int = 0) -> Iterator[tuple[int, Scalar]]:
    """The byte offset and type of each scalar, in order. A run-time array gives one element."""
    match type_:
        case Scalar():
            yield offset, type_
        case Atomic():
            yield offset, type_.element
        case Vector() | Matrix() | Array():
            for index in range(type_.count or 1):
                yield from scalars_of(type_.element, offset + index * stride_of(type_))
        case Struct():
            for member in type_.members:
                yield from scalars_of(member.type, offset + member.offset)


def scalar_types(type_: Type | None) -> tuple[Scalar, ...]:
    """The different scalar types that `type_` is made of, in order."""
    match type_:
        case Scalar():
            return (type_,)
        case Vector() | Matrix() | Array() | Atomic():
            return scalar_types(type_.element)
        case Struct():
            found = (scalar for member in type_.members for scalar in scalar_types(member.type))
            return tuple(dict.fromkeys(found))
    return ()


def scalar_type(type_: Type | None) -> Scalar:
    """Of a type that has just one."""
    return scalar_types(type_)[0]


def has_array(type_: Type) -> bool:
    if isinstance(type_, Struct):
        return any(has_array(member.type) for member in type_.members)
    return isinstance(type_, Array)


def is_byte_buffer(type_: Type | None) -> bool:
    return isinstance(type_, Array) and type_.element == BYTE


def is_runtime_sized(type_: Type) -> bool:
    """Also true of an array whose size an override has yet to give."""
    if isinstance(type_, Struct):
        return is_runtime_sized(type_.members[-1].type)
    return isinstance(type_, Array) and type_.count is None


def runtime_array(type_: Type) -> tuple[int, int]:
    """The offset and the stride in bytes of the run-time array that ends a buffer."""
    offset = 0
    if isinstance(type_, Struct):
        offset, type_ = type_.members[-1].offset, type_.members[-1].type
    return offset, stride_of(type_) if isinstance(type_, Array) else size_of(type_)
