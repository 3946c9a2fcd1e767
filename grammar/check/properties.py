"""What may be done with a type (specification section 6.5), and the layout of a struct."""

from collections.abc import Iterable, Iterator

from grammar import limits
from grammar.diagnostics import Span
from grammar.types import (
    BOOL,
    Array,
    Atomic,
    Handle,
    Matrix,
    Member,
    Pointer,
    Struct,
    Type,
    Vector,
    align_of,
    is_byte_buffer,
    is_runtime_sized,
    round_up,
    size_of,
)


def lay_out(name: str, members: Iterable[tuple[str, Type, int | None, int | None]]) -> Struct:
    """A struct from each member's name, type, `@align` and `@size`."""
    placed, end, alignment = [], 0, 1
    for member, type_, align, size in members:
        align = align or align_of(type_)
        placed.append(Member(member, type_, round_up(end, align)))
        end = placed[-1].offset + (size or size_of(type_))
        alignment = max(alignment, align)
    return Struct(name, tuple(placed), round_up(end, alignment), alignment)


def _levels(type_: Type) -> Iterator[list[Type]]:
    """`type_`, the types directly inside it, those inside them, and so on."""
    level = [type_]
    while level:
        yield level
        inner: list[Type] = []
        for outer in level:
            if isinstance(outer, Struct):
                inner += [member.type for member in outer.members]
            elif isinstance(outer, Vector | Matrix | Array):
                inner.append(outer.element)
        level = list({id(one): one for one in inner}.values())


def _parts(type_: Type) -> Iterator[Type]:
    return (part for level in _levels(type_) for part in level)


def has_fixed_size(type_: Type) -> bool:
    """Whether the size is known before overrides and buffers are."""
    return not is_runtime_sized(type_)


def is_override_sized(type_: Type) -> bool:
    return isinstance(type_, Array) and type_.override_count is not None


def has_atomic(type_: Type) -> bool:
    return any(isinstance(part, Atomic) for part in _parts(type_))


def is_constructible(type_: Type) -> bool:
    if isinstance(type_, Array | Struct):
        return has_fixed_size(type_) and not (has_atomic(type_) or is_byte_buffer(type_))
    return not isinstance(type_, Atomic | Pointer | Handle)


def is_opaque(type_: Type) -> bool:
    """Whether no array or struct can hold it."""
    return isinstance(type_, Pointer | Handle) or is_byte_buffer(type_)


def is_host_shareable(type_: Type) -> bool:
    if isinstance(type_, Pointer | Handle):
        return False
    return not is_override_sized(type_) and BOOL not in _parts(type_)


def enforce_type_limits(type_: Type, span: Span) -> None:
    depth = sum(1 for _ in _levels(type_))
    limits.enforce(depth, limits.TYPE_NESTING, "types inside one another", span)
    limits.enforce(size_of(type_), limits.TYPE_BYTES, "bytes in one type", span)


def enforce_value_limit(type_: Type, span: Span) -> None:
    what = "bytes in a value outside a buffer"
    limits.enforce(size_of(type_), limits.VALUE_BYTES, what, span, "keep it in a storage buffer")
