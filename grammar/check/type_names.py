"""Type specifiers: `f32`, `vec4h`, `array<T, N>`, `ptr<storage, T, read>`, and declared names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, cast, get_args

from grammar import ir
from grammar.check.properties import enforce_type_limits, has_fixed_size, is_opaque
from grammar.check.scope import Scope
from grammar.check.subgroup_matrices import MATRIX_TYPES, MATRIX_WORDS, matrix_type
from grammar.check.textures import PLAIN_HANDLES, SAMPLED_TYPES, STORAGE_TYPES, storage_type
from grammar.constants.numbers import INTEGERS, scalar_of, with_scalar
from grammar.diagnostics import InvalidSource, Span, Unsupported
from grammar.source import syntax
from grammar.types import (
    BOOL,
    BYTE,
    F16,
    F32,
    I32,
    U32,
    Array,
    Atomic,
    Handle,
    Matrix,
    Pointer,
    Scalar,
    Space,
    Type,
    Vector,
)

_SIZES = (2, 3, 4)
SHAPES: dict[str, Vector | Matrix] = {
    **{f"vec{count}": Vector(F32, count) for count in _SIZES},
    **{f"mat{c}x{r}": Matrix(Vector(F32, r), c) for c in _SIZES for r in _SIZES},
}
"""The names that take a scalar type as their template argument."""

_PREDECLARED: dict[str, Type] = {
    **{scalar.name: scalar for scalar in (BOOL, I32, U32, F32, F16)},
    **{
        name + suffix: with_scalar(shape, scalar)
        for name, shape in SHAPES.items()
        for suffix, scalar in {"f": F32, "h": F16, "i": I32, "u": U32}.items()
        if scalar.is_float or isinstance(shape, Vector)
    },
    **PLAIN_HANDLES,
}
TYPE_NAMES = frozenset(
    [*_PREDECLARED, *SHAPES, *SAMPLED_TYPES, *STORAGE_TYPES, *MATRIX_TYPES]
    + ["array", "atomic", "buffer", "ptr"]
)
IMMEDIATE_SPACES = ("immediate", "push_constant")
"""Uniform values that need no buffer. The second is an older name."""
_SPACES = tuple(space for space in get_args(Space) if space != "handle")
_EXTENSION_SPACES = ("task_payload", "ray_payload", "incoming_ray_payload", "pixel_local")


class Expressions(Protocol):
    """Checks the expressions that a type's template holds."""

    scope: Scope

    def constant(self, node: syntax.Node, role: str) -> ir.Literal: ...

    def override_expression(self, node: syntax.Node, role: str) -> ir.Expression: ...


def resolve_type(node: syntax.Node, expressions: Expressions) -> Type:
    if not isinstance(node, syntax.Name):
        raise InvalidSource("expected a type", node.span)
    scope = expressions.scope
    meaning = scope.lookup(node) or _PREDECLARED.get(node.name)
    if meaning is None:
        if node.name not in TYPE_NAMES:
            raise scope.unknown(node, "type", TYPE_NAMES)
        with scope.depth.descend(node.span):
            return _instantiate(node, expressions)
    if not isinstance(meaning, Type):
        raise InvalidSource(f"`{node.name}` is not a type", node.span)
    expect_template(node, 0, 0)
    if scalar_of(meaning) == F16:
        scope.require_f16(node.span)
    return meaning


def expect_template(node: syntax.Name, least: int, most: int) -> None:
    if not least <= len(node.template) <= most:
        wanted = f"{least} to {most}" if least < most else str(most or "no")
        raise InvalidSource(
            f"`{node.name}` takes {wanted} template argument(s), not {len(node.template)}",
            node.span,
        )


def address_space(words: Sequence[syntax.Node]) -> tuple[Space, bool]:
    """The space that `storage, read` or the like names, and whether it can be written."""
    space, *access = (word_of(word) for word in words)
    if space in IMMEDIATE_SPACES:
        space = "uniform"
    if space in _EXTENSION_SPACES:
        raise Unsupported(f"the address space `{space}` is not supported", words[0].span)
    if space not in _SPACES:
        raise InvalidSource(
            f"unknown address space `{space}`",
            words[0].span,
            help=f"use one of {', '.join(_SPACES)}",
        )
    if access and (space != "storage" or access not in (["read"], ["read_write"])):
        raise InvalidSource(
            f"`{', '.join(access)}` is not an access mode of the {space} address space",
            words[1].span,
            help="only `storage` takes one: `read` or `read_write`",
        )
    return cast(Space, space), space not in ("uniform", "storage") or access == ["read_write"]


def word_of(node: syntax.Node) -> str:
    if not isinstance(node, syntax.Name) or node.template:
        raise InvalidSource("expected a name", node.span)
    return node.name


def type_or_word(node: syntax.Node, expressions: Expressions) -> Type | str:
    """An argument in the template list of a subgroup matrix, or of a function on one."""
    is_word = isinstance(node, syntax.Name) and node.name in MATRIX_WORDS
    if is_word and isinstance(node, syntax.Name) and expressions.scope.lookup(node) is None:
        return word_of(node)
    return resolve_type(node, expressions)


def positive_count(value: ir.Literal, what: str, span: Span) -> int:
    if not isinstance(value.value, int) or value.value < 1:
        raise InvalidSource(f"{what} must be at least 1, but is {value.value}", span)
    return value.value


def _instantiate(node: syntax.Name, expressions: Expressions) -> Type:
    if node.name == "array":
        expect_template(node, 1, 2)
        element = resolve_type(node.template[0], expressions)
        if is_opaque(element) or not has_fixed_size(element):
            raise InvalidSource(f"`array` cannot hold {element}", node.span)
        return _array(element, node.template[1:], node.span, expressions)
    if node.name == "buffer":
        expect_template(node, 0, 1)
        return _array(BYTE, node.template, node.span, expressions)
    if node.name in STORAGE_TYPES:
        expect_template(node, 2, 2)
        format_, access = map(word_of, node.template)
        return storage_type(node.name, format_, access, node.span)
    if node.name in MATRIX_TYPES:
        expect_template(node, 3, 3)
        component, role = str(type_or_word(node.template[0], expressions)), "a matrix's size"
        columns, rows = (
            positive_count(expressions.constant(size, role), role, size.span)
            for size in node.template[1:]
        )
        return matrix_type(MATRIX_TYPES[node.name], component, columns, rows, node.span)
    if node.name == "ptr":
        expect_template(node, 2, 3)
        space, writable = address_space(node.template[::2])
        target = resolve_type(node.template[1], expressions)
        if isinstance(target, Pointer | Handle):
            kind = "a pointer" if isinstance(target, Pointer) else target
            raise InvalidSource(f"a pointer cannot point to {kind}", node.span)
        return Pointer(space, target, writable)
    expect_template(node, 1, 1)
    element = resolve_type(node.template[0], expressions)
    shape = SHAPES.get(node.name)
    if node.name in SAMPLED_TYPES:
        if isinstance(element, Scalar) and element in (F32, I32, U32):
            return Handle(node.name, element)
    elif isinstance(element, Scalar):
        if shape and (isinstance(shape, Vector) or element.is_float):
            return with_scalar(shape, element)
        if not shape and element in (I32, U32):
            return Atomic(element)
        if not shape and element == F32:
            raise Unsupported(
                "the extension type `atomic<f32>` is not supported",
                node.span,
                help="add floats with a compare-exchange loop on an `atomic<u32>`",
            )
    raise InvalidSource(f"`{node.name}` cannot hold {element}", node.span)


def _array(
    element: Type, sizes: Sequence[syntax.Node], span: Span, expressions: Expressions
) -> Array:
    """`sizes` has one expression, or none."""
    array = Array(element, None)
    for size in sizes:
        count = expressions.override_expression(size, "an array's size")
        if count.type not in INTEGERS:
            raise InvalidSource(f"an array's size must be an integer, not {count.type}", size.span)
        if isinstance(count, ir.Literal):
            array = Array(element, positive_count(count, "an array's size", size.span))
        else:
            # Arrays sized by the same override have the same type, so they share its one node.
            named = expressions.scope.lookup(size) if isinstance(size, syntax.Name) else None
            array = Array(element, None, named if isinstance(named, ir.OverrideUse) else count)
    enforce_type_limits(array, span)
    return array
