"""The signatures of `bufferView`, `bufferArrayView` and `bufferLength`."""

from collections.abc import Sequence

from grammar import ir
from grammar.check.conversions import concretize, describe
from grammar.check.properties import has_atomic, has_fixed_size, is_host_shareable
from grammar.diagnostics import InvalidSource, Span
from grammar.types import I32, U32, Array, Pointer, Type, align_of, is_byte_buffer, size_of

VIEW_FUNCTIONS = {
    "bufferLength": (),
    "bufferView": ("an offset",),
    "bufferArrayView": ("an offset", "a size"),
}
"""What each takes after the pointer to a buffer."""


def call_view_function(
    name: str, target: Type | None, arguments: Sequence[ir.Expression], span: Span
) -> ir.Expression:
    """`target` is the type that the buffer is viewed as."""
    pointer = arguments[0].type if arguments else None
    numbers = [concretize(value) for value in arguments[1:]]
    if (
        not (isinstance(pointer, Pointer) and is_byte_buffer(pointer.target))
        or len(numbers) != len(VIEW_FUNCTIONS[name])
        or any(value.type not in (I32, U32) for value in numbers)
    ):
        raise InvalidSource(
            f"type mismatch: `{name}` cannot take {describe(arguments)}",
            span,
            help=f"it takes {', '.join(['a pointer to a `buffer`', *VIEW_FUNCTIONS[name]])}",
        )
    if target is None:
        return ir.Builtin(U32, span, name, (arguments[0],))
    is_plain = is_host_shareable(target) and not (has_atomic(target) or is_byte_buffer(target))
    if not is_plain or (name == "bufferArrayView" and has_fixed_size(target)):
        raise InvalidSource(f"`{name}` cannot view a buffer as {target}", span)
    assert isinstance(pointer.target, Array)
    _check_range(target, numbers, pointer.target.count, span)
    view = Pointer(pointer.space, target, pointer.writable)
    return ir.Builtin(view, span, name, (arguments[0], *numbers))


def _check_range(
    target: Type, numbers: Sequence[ir.Expression], room: int | None, span: Span
) -> None:
    """As far as the offset and the size are constants."""
    offset, *size = (
        value.value if isinstance(value, ir.Literal) and isinstance(value.value, int) else 0
        for value in numbers
    )
    if offset < 0 or offset % align_of(target):
        raise InvalidSource(
            f"the offset of {target} must be a multiple of {align_of(target)}", span
        )
    end = offset + max([size_of(target), *size])
    if room is not None and end > room:
        raise InvalidSource(f"this view ends at byte {end} of a buffer of {room}", span)
