"""What a WGSL expression evaluates to while a kernel runs on symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from grammar import types
from grammar.frozen import frozen
from grammar.ir import Constant, Variable
from grammar.types import Array, Matrix, Scalar, Struct, Type, Vector, scalar_type
from lowering.formula.core.index import in_ring, lookup
from lowering.formula.core.logic import less
from lowering.formula.core.ranges import bounds
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import Const, Integer, Kind, Term, constant, integer
from lowering.formula.reductions.rerolling import as_function


@frozen
class Elements:
    """An array value. It is a function of the index, so that copying one costs nothing."""

    at: Callable[[Term], Value]


@frozen
class Pointer:
    """A step of `path` is a member's number, or an element's index."""

    variable: Variable
    path: tuple[int | Term, ...] = ()


Value = Term | tuple["Value", ...] | Elements | Pointer
"""An integer term is equal to its WGSL value modulo 2^32; `wrap` gives the value itself."""


def kind_of(scalar: Scalar) -> Kind:
    return "float" if scalar.is_float else "bool" if scalar == types.BOOL else "int"


def as_term(value: Value | None) -> Term:
    assert isinstance(value, Term)
    return value


def as_tuple(value: Value | None) -> tuple[Value, ...]:
    assert isinstance(value, tuple)
    return value


def leaves(value: Value) -> Iterator[Term]:
    if isinstance(value, tuple):
        for part in value:
            yield from leaves(part)
    else:
        yield as_term(value)


def lanewise(function: Callable[..., Term], *values: Value) -> Value:
    """`function` on each scalar. A scalar beside a composite serves for all of its parts."""
    for value in values:
        if isinstance(value, tuple):
            columns = [
                other if isinstance(other, tuple) else (other,) * len(value) for other in values
            ]
            return tuple(lanewise(function, *parts) for parts in zip(*columns, strict=True))
        if isinstance(value, Elements):
            return Elements(lambda index: lanewise(function, *(element(v, index) for v in values)))
    return function(*values)


def chosen(condition: Term, then: Value, otherwise: Value) -> Value:
    if then is otherwise:
        return then
    return lanewise(lambda first, second: select(condition, first, second), then, otherwise)


def element(value: Value, index: Term) -> Value:
    if isinstance(value, Elements):
        return value.at(index)
    return _one_of(value, index) if isinstance(value, tuple) else value


def _one_of(options: Sequence[Value], index: Term) -> Value:
    if isinstance(index, Integer):
        return options[min(max(index.value, 0), len(options) - 1)]
    return lanewise(lambda *cases: _one_scalar_of(cases, index), *options)


def _one_scalar_of(cases: Sequence[Term], index: Term) -> Term:
    numbers = [case.value for case in cases if isinstance(case, Const) and case.kind != "bool"]
    if len(numbers) == len(cases):
        return lookup(np.array(numbers), index)
    low, high = bounds(index)
    if found := as_function(cases):
        return substitute(found[1], {found[0]: index})
    return _search(cases, index, max(low, 0), max(min(high, len(cases) - 1), 0))


def _search(cases: Sequence[Term], index: Term, low: int, high: int) -> Term:
    if low >= high:
        return cases[high]
    middle = (low + high + 1) // 2
    below, above = _search(cases, index, low, middle - 1), _search(cases, index, middle, high)
    return select(less(index, integer(middle)), below, above)


def array_of(parts: Sequence[Value]) -> Elements:
    return Elements(lambda index: _one_of(parts, index))


def literal(value: Constant, type_: Type) -> Value:
    if not isinstance(value, tuple):
        term = constant(value, kind_of(scalar_type(type_)))
        return in_ring(term) if term.kind == "int" else term
    if isinstance(type_, Struct):
        return tuple(literal(v, m.type) for v, m in zip(value, type_.members, strict=True))
    assert isinstance(type_, Vector | Matrix | Array)
    parts = tuple(literal(part, type_.element) for part in value)
    return array_of(parts) if isinstance(type_, Array) else parts


def zero(type_: Type) -> Value:
    match type_:
        case Struct():
            return tuple(zero(member.type) for member in type_.members)
        case Vector() | Matrix():
            return (zero(type_.element),) * type_.count
        case Array():
            return Elements(lambda _: zero(type_.element))
    return constant(0, kind_of(scalar_type(type_)))
