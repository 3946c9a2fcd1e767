"""The axes over which a value is laid out, made as plain as its indices allow."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from lowering.formula.core.index import coordinates
from lowering.formula.core.linear import volume
from lowering.formula.core.logic import all_of
from lowering.formula.core.nodes import Binder
from lowering.formula.core.rewrite import Substitution, at_each_point, substitute, transform
from lowering.formula.core.scalar import guarded, is_index_choice, select
from lowering.formula.core.terms import FALSE, REAL_ZERO, TRUE, Term, extent, variable, walk
from lowering.formula.indices.domain import normalize
from lowering.formula.indices.lanes import without_lanes
from lowering.formula.reductions.edge_lanes import with_lanes_rejoined
from lowering.formula.reductions.linear_maps import with_bands_mixed
from lowering.formula.reductions.rerolling import as_function
from lowering.formula.simplify import Simplifier

_MOST_ROUNDS = 4
_MOST_CASES = 16
_MOST_TERMS = 1000  # a larger value is an unrolled recurrence, and each case would copy it


def framed(
    axes: Sequence[Term], value: Term, simplify: Simplifier, count: int | None = None
) -> tuple[tuple[Term, ...], Term]:
    """The same values in the same order, over axes in which as many indices as can be are affine.

    Only the first `count` values matter: the others are dropped if they make up whole rows.
    """
    axes, value = _normalized(axes, value, simplify, count)
    if flat := without_lanes(axes, value):
        other = _normalized(flat[:1], flat[1], simplify, count)
        if _oddities(other[1]) < _oddities(value):
            return other
    return axes, value


def without_spare_cells(
    axes: tuple[Term, ...], value: Term, simplify: Simplifier, count: int
) -> tuple[tuple[Term, ...], Term]:
    """Only the first `count` values, which end inside a row, if their indices are no less plain."""
    if sum(1 for _ in walk(value)) > _MOST_TERMS:
        return axes, value
    cell = variable(count)
    exact = framed((cell,), substitute(value, coordinates(cell, axes)), simplify)
    return exact if _divisions(exact[1]) <= _divisions(value) else (axes, value)


def _divisions(value: Term) -> int:
    return sum(term.op == "div" for term in walk(value))


def _oddities(value: Term) -> int:
    return sum(term.op in ("div", "select") for term in walk(value))


def _normalized(
    axes: Sequence[Term], value: Term, simplify: Simplifier, count: int | None
) -> tuple[tuple[Term, ...], Term]:
    axes, value = tuple(axis for axis in axes if axis.op == "var"), simplify(value)
    for _ in range(_MOST_ROUNDS):
        domain = normalize(axes, TRUE, (value,), simplify.no_facts, keep_order=True)
        if count is not None and domain.axes:
            rows = -(-count // volume(domain.axes[1:]))
            if 1 < rows < extent(domain.axes[0]):
                shorter = Substitution({domain.axes[0]: variable(rows)})
                domain = replace(
                    domain,
                    axes=tuple(map(shorter, domain.axes)),
                    mapping={a: shorter(v) for a, v in domain.mapping.items()},
                )
        changed = simplify(substitute(value, domain.mapping))
        changed = _with_cases_merged(domain.axes, changed, simplify)
        if changed is value and domain.axes == axes:
            break
        axes, value = domain.axes, changed
    return axes, value


def with_cases_joined(
    axes: tuple[Term, ...], value: Term, simplify: Simplifier
) -> tuple[tuple[Term, ...], Term]:
    """A finished value, whose unlike lanes may be one window, or the bands of one linear map."""
    for _ in range(_MOST_ROUNDS):  # rows that are whole again may let the columns join
        if (rejoined := _with_parts_chosen(with_lanes_rejoined(axes, value))) is value:
            break
        axes, value = framed(axes, rejoined, simplify)
    return with_bands_mixed(axes, value, simplify) or (axes, value)


def _with_parts_chosen(value: Term) -> Term:
    """A sum of parts that are each zero outside a range of their own is a choice between them."""

    @functools.cache
    def parts(term: Term) -> list[tuple[Term, Term]]:
        if is_index_choice(term) and REAL_ZERO in term.args[1:]:
            return [guarded(term, REAL_ZERO)]
        if term.op != "add" or not all(sides := [*map(parts, term.args)]):
            return []
        overlaps = (all_of(a[0], b[0]) for a, b in itertools.product(*sides))
        return sides[0] + sides[1] if all(overlap is FALSE for overlap in overlaps) else []

    def chosen(term: Term) -> Term | None:
        if not term.is_data or isinstance(term, Binder):
            return term
        if len(found := parts(term)) < 2:
            return None
        return functools.reduce(lambda rest, x: select(x[0], x[1], rest), found[::-1], REAL_ZERO)

    return transform(value, chosen) if sum(1 for _ in walk(value)) <= _MOST_TERMS else value


def _with_cases_merged(axes: Sequence[Term], value: Term, simplify: Simplifier) -> Term:
    """Lanes that were stored one by one, and are one function of the lane after all."""
    terms = list(walk(value))
    tested = {t.args[0].free for t in terms if is_index_choice(t)}
    for axis in axes if len(terms) <= _MOST_TERMS else ():
        if extent(axis) <= _MOST_CASES and frozenset((axis,)) in tested:
            cases = [simplify(at(value)) for at in at_each_point([axis])]
            if all(case.is_data for case in cases) and (found := as_function(cases)):
                value = simplify(substitute(found[1], {found[0]: axis}))
    return value
