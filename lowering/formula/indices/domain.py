"""Changes of variables that make a domain a plain box and its index terms affine.

CLIP shrinks a variable to what the guard allows, PIN removes one that the guard fixes, FUSE merges
two that only occur as `n*v + u`, and SPLIT removes a division. Between them they undo workgroup
and lane ids, tiles, strided loops and flattened indices.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from grammar.frozen import frozen
from lowering.formula.core.index import floor_divide, modulo
from lowering.formula.core.linear import (
    coefficient_of,
    combine,
    data_part,
    linear,
    minus,
    scaled,
    shifted,
    stride_along,
    without_atom,
)
from lowering.formula.core.logic import all_of, in_range, is_zero, less, tests_of, without
from lowering.formula.core.nodes import Div, loads_of
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import Substitution
from lowering.formula.core.terms import (
    FALSE,
    TRUE,
    Operation,
    Term,
    by_age,
    extent,
    integer,
    node,
    variable,
    walk,
)


@frozen
class Domain:
    """The points of `axes` where `guard` holds. `mapping` gives the original variables in them."""

    axes: tuple[Term, ...]
    guard: Term
    mapping: dict[Term, Term]
    forms: tuple[Term, ...]  # the index terms that steer the changes


@frozen
class _Change:
    values: dict[Term, Term]
    axes: Sequence[Term]
    guard: Term = TRUE


def index_forms(terms: Iterable[Term], axes: Iterable[Term]) -> list[Term]:
    """The affine forms in `terms` that mention `axes`, the operands of their atoms included."""
    variables = frozenset(axes)
    forms: dict[Term, None] = {}
    roots = list(terms)
    forms.update((root, None) for root in roots if root.op in ("var", "lin", "div"))
    for term in walk(*roots, into=lambda term: not variables.isdisjoint(term.free)):
        if term.op != "lin":
            forms.update((arg, None) for arg in term.args if arg.op in ("var", "lin", "div"))
    return [form for form in forms if not variables.isdisjoint(form.free)]


def normalize(
    axes: Sequence[Term],
    guard: Term,
    terms: Iterable[Term],
    facts: Facts,
    *,
    keep_order: bool = False,
    fuse_all: bool = True,
) -> Domain:
    """The same points in better variables, steered by the indices in `guard` and `terms`.

    With `keep_order` the points stay in their row-major order. Without `fuse_all`, variables fuse
    only where a guard or a division ties them together.
    """
    axes = tuple(axis for axis in axes if axis.op == "var")
    forms = tuple(_outermost_indices(terms, frozenset(axes)))
    domain = Domain(axes, guard, {axis: axis for axis in axes}, forms)
    while domain.guard is not FALSE:
        change = _clip(domain, facts) or _pin(domain)
        if change is None:
            steering = index_forms([domain.guard, *domain.forms], domain.axes)
            change = (
                _fuse(domain, steering, keep_order, fuse_all)
                or _split(domain, steering, ragged=False)
                or (None if keep_order else _split(domain, steering, ragged=True))
            )
        if change is None:
            break
        domain = _changed(domain, change)
    return domain


def _outermost_indices(terms: Iterable[Term], axes: frozenset[Term]) -> Iterator[Term]:
    """Whole indices, less their data. A form inside a division must go when the division does."""
    stack, seen = list(terms), set[Term]()
    while stack:
        term = stack.pop()
        if term in seen or axes.isdisjoint(term.free):
            continue
        seen.add(term)
        if term.kind == "int" and (term.op == "lin" or not term.is_data):
            yield minus(term, data_part(term))
            stack += [atom for atom in linear(term)[1] if atom.is_data]
        else:
            stack += term.args


def _changed(domain: Domain, change: _Change) -> Domain:
    apply = Substitution(change.values)
    position = min(domain.axes.index(axis) for axis in change.values)
    after = [axis for axis in domain.axes[position:] if axis not in change.values]
    fresh = [axis for axis in change.axes if axis.op == "var"]
    return replace(
        domain,
        axes=(*domain.axes[:position], *fresh, *after),
        guard=all_of(apply(domain.guard), change.guard),
        mapping={old: apply(value) for old, value in domain.mapping.items()},
        forms=tuple(dict.fromkeys(map(apply, domain.forms))),
    )


def _clip(domain: Domain, facts: Facts) -> _Change | None:
    for condition in conjuncts(domain.guard):
        if condition.op != "ge0":
            continue
        for axis, k in linear(condition.args[0])[1].items():
            if axis not in domain.axes:
                continue
            rest = without_atom(condition.args[0], axis)
            reach = facts.bounds(rest)[1] // abs(k)
            low, high = (0, min(reach, extent(axis) - 1)) if k < 0 else (-reach, extent(axis) - 1)
            if high < max(low, 0):
                return _Change({axis: integer(0)}, (), FALSE)
            if low > 0 and rest.op == "const" or high < extent(axis) - 1:
                clipped = variable(high - low + 1)
                return _Change({axis: shifted(clipped, low)}, (clipped,))
    return None


def equalities(guard: Term) -> list[Term]:
    """The forms that `guard` sets to zero."""
    parts = conjuncts(guard)
    return [
        part.args[0]
        for part in parts
        if part.op == "eq0"
        or part.op == "ge0"
        and node(Operation, (scaled(part.args[0], -1),), "ge0", "bool") in parts
    ]


def _pin(domain: Domain) -> _Change | None:
    for form in equalities(domain.guard):
        coefficients = linear(form)[1]
        candidates = [axis for axis in domain.axes if stride_along(form, axis)]
        if candidates:
            # The largest stride first: that reads the variables off as digits.
            axis = max(candidates, key=lambda axis: extent(axis) * abs(coefficients[axis]))
            k = coefficients[axis]
            rest = scaled(without_atom(form, axis), -1 if k > 0 else 1)
            value = floor_divide(rest, abs(k))
            exact = is_zero(modulo(rest, abs(k)))
            return _Change({axis: value}, (), all_of(exact, in_range(value, extent(axis))))
    return None


def _fuse(domain: Domain, forms: list[Term], keep_order: bool, fuse_all: bool) -> _Change | None:
    rows = [linear(form)[1] for form in forms]
    strides = {axis: [row.get(axis, 0) for row in rows] for axis in domain.axes}
    ties = [part.free for part in conjuncts(domain.guard) if not part.is_data]
    ties += [atom.free for row in rows for atom in row if atom.op != "var"]
    # (8j + p - k) // 2 is kept as 4j + (p - k) // 2, which hides that it has j in it.
    divided = [atom.free for row in rows for atom in row if atom.op == "div"]
    ties += [tie.union(domain.axes) for tie in divided if not tie.issubset(domain.axes)]
    pairs = (
        itertools.pairwise(domain.axes) if keep_order else itertools.permutations(domain.axes, 2)
    )
    for outer, inner in pairs:
        size, is_tied = extent(inner), any(outer in tie and inner in tie for tie in ties)
        if not (fuse_all or is_tied) or not keep_order and not any(strides[inner]):
            continue
        agree = [
            mine == size * theirs
            for mine, theirs in zip(strides[outer], strides[inner], strict=True)
        ]
        if all(agree) or is_tied and any(map(operator.and_, agree, map(bool, strides[inner]))):
            both = variable(extent(outer) * size)
            change = _Change({outer: floor_divide(both, size), inner: modulo(both, size)}, (both,))
            # `id / 128` forgets the lane if there are 64, and gets it back here.
            wholes = (domain.guard, *domain.forms)
            after = map(Substitution(change.values), wholes)
            if all(agree) or len(_divisions(after, (both,))) <= len(
                _divisions(wholes, (outer, inner))
            ):
                return change
    return None


def _divisions(terms: Iterable[Term], axes: Iterable[Term]) -> list[Div]:
    variables = frozenset(axes)
    reached = walk(*terms, into=lambda term: not variables.isdisjoint(term.free))
    return [t for t in reached if isinstance(t, Div) and not variables.isdisjoint(t.free)]


def _split(domain: Domain, forms: list[Term], ragged: bool) -> _Change | None:
    for axis in domain.axes:
        divisions = _divisions(forms, (axis,))
        periods = {
            term.divisor // math.gcd(term.divisor, k)
            for term in divisions
            if (k := coefficient_of(term.args[0], axis))
        }
        for period in sorted(periods):
            if 1 < period < extent(axis) and (extent(axis) % period != 0) == ragged:
                split = Split(axis, variable(-(-extent(axis) // period)), variable(period))
                if split.removes_any(divisions):
                    value, size = split(axis), integer(extent(axis))
                    return _Change({axis: value}, (split.outer, split.inner), less(value, size))
    return None


def split_guard(guard: Term, axes: Iterable[Term]) -> tuple[Term, Term]:
    """The conjuncts that mention `axes`, and the others."""
    variables = frozenset(axes)
    inner = tests_of(guard, lambda test: not variables.isdisjoint(test.free))
    return inner, without(guard, inner)


@frozen
class Split:
    """axis + offset == outer * (extent of inner) + inner. Both ends may have spare points."""

    axis: Term
    outer: Term
    inner: Term
    offset: int = 0

    @property
    def is_exact(self) -> bool:
        return extent(self.outer) * extent(self.inner) == extent(self.axis)

    def __call__(self, term: Term) -> Term:
        index = combine(-self.offset, ((self.outer, extent(self.inner)), (self.inner, 1)))
        return Substitution({self.axis: index})(term)

    def removes_any(self, divisions: Sequence[Term]) -> bool:
        return len(_divisions(map(self, divisions), (self.outer, self.inner))) < len(divisions)


def split_only(term: Term, new_axis: Callable[[Term, int], Term]) -> tuple[list[Split], Term]:
    """`term` with axes split wherever that takes a division out of an address."""
    splits: list[Split] = []
    exact: tuple[list[Split], Term] = [], term
    while True:
        addresses = [part.args[0] for part in loads_of(term)]
        options = (
            split for axis in by_age(term.free) for split in _splits(axis, addresses, new_axis)
        )
        options = (s for s in options if s.is_exact or not _is_for_one_part(term, s.axis))
        found = min(options, key=lambda split: not split.is_exact, default=None)
        if found is None:  # spare points are worth having only if they make the addresses affine
            padded = (part for s in splits if not s.is_exact for part in (s.outer, s.inner))
            return exact if _divisions(addresses, padded) else (splits, term)
        splits.append(found)
        term = found(term)
        if all(split.is_exact for split in splits):
            exact = splits.copy(), term


def _is_for_one_part(term: Term, axis: Term) -> bool:
    """Is `axis` divided only in parts of a concatenation along it? Each is then split alone."""

    def is_whole(part: Term) -> bool:
        is_cut = part.op == "select" and part.args[0].op == "ge0" and part.args[0].free == {axis}
        return not is_cut or part.args[0].is_data or bool(_divisions(part.args[:1], (axis,)))

    outside = walk(term, into=lambda part: is_whole(part) and part.op != "reduce")
    return not _divisions((x for x in outside if x.op in ("load", "reduce")), (axis,))


def _splits(
    axis: Term, addresses: list[Term], new_axis: Callable[[Term, int], Term]
) -> Iterator[Split]:
    divisions = _divisions(addresses, (axis,))
    for division in divisions:
        offset, coefficients = linear(division.args[0])
        k = coefficients.get(axis, 0)
        period = division.divisor // math.gcd(division.divisor, k)
        shifts = (0, offset % period if k > 0 else (-offset - 1) % period) if abs(k) == 1 else (0,)
        for shift in dict.fromkeys(shifts) if 1 < period < extent(axis) else ():
            rows = -(-(extent(axis) + shift) // period)
            split = Split(axis, new_axis(axis, rows), new_axis(axis, period), shift)
            if split.removes_any(divisions):
                yield split
