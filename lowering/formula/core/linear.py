"""The normal form of integers: a constant plus multiples of atoms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from lowering.formula.core.nodes import Lin
from lowering.formula.core.terms import Integer, Term, extent, integer, node

Coefficients = dict[Term, int]


def linear(term: Term) -> tuple[int, Coefficients]:
    if isinstance(term, Integer):
        return term.value, {}
    if isinstance(term, Lin):
        return term.offset, dict(zip(term.args, term.factors, strict=True))
    return 0, {term: 1}


def affine(offset: int, coefficients: Coefficients) -> Term:
    atoms = [atom for atom, factor in coefficients.items() if factor]
    if not atoms:
        return integer(offset)
    if len(atoms) == 1 and offset == 0 and coefficients[atoms[0]] == 1:
        return atoms[0]
    atoms.sort(key=lambda atom: atom.serial)
    return node(Lin, tuple(atoms), offset, tuple([coefficients[a] for a in atoms]))


def combine(offset: int, parts: Iterable[tuple[Term, int]]) -> Term:
    """offset + the sum of term * factor."""
    total: Coefficients = {}
    for term, factor in parts:
        if isinstance(term, Integer):
            offset += factor * term.value
        elif isinstance(term, Lin):
            offset += factor * term.offset
            for atom, coefficient in zip(term.args, term.factors, strict=True):
                total[atom] = total.get(atom, 0) + factor * coefficient
        else:
            total[term] = total.get(term, 0) + factor
    return affine(offset, total)


def plus(left: Term, right: Term) -> Term:
    return combine(0, ((left, 1), (right, 1)))


def minus(left: Term, right: Term) -> Term:
    return combine(0, ((left, 1), (right, -1)))


def shifted(term: Term, offset: int) -> Term:
    return combine(offset, ((term, 1),))


def scaled(term: Term, factor: int) -> Term:
    return combine(0, ((term, factor),))


def coefficient_of(term: Term, atom: Term) -> int:
    return linear(term)[1].get(atom, 0)


def part_of(term: Term, is_kept: Callable[[Term], object]) -> Term:
    """The sum of some of the atoms of `term`, with their factors, and without its constant."""
    return affine(0, {atom: k for atom, k in linear(term)[1].items() if is_kept(atom)})


def data_part(term: Term) -> Term:
    return part_of(term, lambda atom: atom.is_data)


def without_atom(term: Term, atom: Term) -> Term:
    return combine(0, ((term, 1), (atom, -coefficient_of(term, atom))))


def stride_along(term: Term, axis: Term) -> int:
    """The coefficient of `axis`, or 0 if `term` depends on it in any other way too."""
    return 0 if axis in without_atom(term, axis).free else coefficient_of(term, axis)


def common_divisor(term: Term) -> int:
    """A number that divides every value of `term`; 0 for the constant 0."""
    offset, coefficients = linear(term)
    return math.gcd(offset, *coefficients.values())


def exact_quotient(term: Term, divisor: int) -> Term | None:
    if common_divisor(term) % divisor:
        return None
    offset, coefficients = linear(term)
    return affine(offset // divisor, {atom: k // divisor for atom, k in coefficients.items()})


def volume(axes: Iterable[Term]) -> int:
    return math.prod(extent(axis) for axis in axes)


def row_major(axes: Sequence[Term], indices: Sequence[Term] | None = None) -> Term:
    """The position of `indices` (by default the axes themselves) in a dense array over `axes`."""
    parts, stride = [], 1
    for axis, index in zip(axes[::-1], (axes if indices is None else indices)[::-1], strict=True):
        parts.append((index, stride))
        stride *= extent(axis)
    return combine(0, parts)
