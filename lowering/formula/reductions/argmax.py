"""The winner of a contest, in terms of one `argmax` and plain reductions.

The entrants (`contests.py`) are pooled into one run of values, and at most one seed. A seed such
as (-1e30, -1) wins if no value beats it. It is dropped only where that cannot happen, or cannot
change the result:

    x[k] for k < 700, after the seed (0, 0)     gives   argmax{k<700} max(x[k], 0)
    the same, after the seed (0, 99)            gives   select(0 < max x, argmax x, 99)
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.formula.core.index import coordinates, in_ring, lookup
from lowering.formula.core.linear import minus, part_of, plus, volume
from lowering.formula.core.logic import all_of, any_of, at_least_zero, equal, negate
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.rewrite import Substitution, bind, reduction, substitute, transform
from lowering.formula.core.scalar import apply, identity, join, select
from lowering.formula.core.terms import (
    FALSE,
    TRUE,
    ZERO,
    Const,
    Integer,
    Kind,
    Term,
    integer,
    located,
    variable,
)
from lowering.formula.floats.sentinels import is_above_sentinels, is_seed
from lowering.formula.indices.counting import is_never_empty
from lowering.formula.indices.domain import split_guard
from lowering.formula.indices.tabulate import refitted, table_of
from lowering.formula.reductions import monoids
from lowering.formula.reductions.contests import Entrant, Simplify, with_one_rank
from lowering.formula.reductions.rerolling import Pattern, pattern_of, roll

# WGSL has no literal for infinity, so kernels write the largest float, to a few digits.
_INFINITE = 3.3999e38


def winner_of(entrants: Sequence[Entrant], simplify: Simplify, facts: Facts) -> Term | None:
    """The winner's payload, if the entrants are one run and at most one seed."""
    if (found := contest_of(entrants)) is None:
        return None
    run, seed = found
    return run.after(seed, simplify, facts) if seed else run.winner(run.value)


def contest_of(entrants: Sequence[Entrant]) -> tuple[Run, Entrant | None] | None:
    if (ranked := with_one_rank(entrants)) is None:
        return None
    ranked = [_first_of(entrant) for entrant in ranked]
    seeds = _strongest([e for e in ranked if e.value.op == "const" and not e.axes])
    others = [e for e in ranked if e.value.op != "const" or e.axes]
    pooled = sorted(_pooled(others), key=lambda e: -volume(e.axes))
    seeds += pooled[1:]
    if not pooled or not pooled[0].axes or len(seeds) > 1 or any(seed.axes for seed in seeds):
        return None
    run = Run.of(pooled[0])
    return None if run is None else (run, next(iter(seeds), None))


def least_index(combined: Term) -> Term:
    """The index of any `best`: the least among those of its greatest values."""
    top, nothing = monoids.greatest(combined), identity("min", "int")
    return monoids.over_states(
        combined, "min", "int", lambda v, index: select(monoids.at_most(top, v), index, nothing)
    )


def picked(combined: Term, kind: Kind) -> Term:
    """The payload of any `pick`: that of the one state with the winning rank."""
    rank = monoids.part("best", 1, monoids.over_states(combined, "best", "tuple", _without_payload))
    return monoids.over_states(
        combined, "add", kind, lambda _, own, x: select(equal(own, rank), x, identity("add", kind))
    )


def _without_payload(value: Term, rank: Term, _: Term) -> Term:
    return monoids.state(value, rank)


def _split_rank(entrant: Entrant) -> tuple[Term, Term] | None:
    """A term over the axes alone, and one without them, whose sum is the rank."""
    others = part_of(entrant.rank[0], lambda atom: atom.free.isdisjoint(entrant.axes))
    own = minus(entrant.rank[0], others)
    return (own, others) if own.free.issubset(entrant.axes) else None


def _own_ranks(entrant: Entrant) -> tuple[np.ndarray, Term] | None:
    split = _split_rank(entrant)
    return split and (table_of(split[0], entrant.axes).ravel(), split[1])


def _first_of(entrant: Entrant) -> Entrant:
    """Of entrants with one value, such as the seeds of all lanes, only the first can win."""
    axes, ranks = frozenset(entrant.axes), _own_ranks(entrant)
    own = split_guard(entrant.guard, axes)[0]
    if not axes or ranks is None or axes & entrant.value.free or own.is_data or own.free - axes:
        return entrant
    points = np.flatnonzero(table_of(own, entrant.axes))
    first = int(points[ranks[0][points].argmin()]) if len(points) else 0
    at = Substitution(coordinates(integer(first), entrant.axes))
    return Entrant(
        (), at(entrant.guard), entrant.value, (at(entrant.rank[0]),), at(entrant.payload)
    )


def _strongest(seeds: list[Entrant]) -> list[Entrant]:
    """`seeds`, less those that one which always takes part beats."""

    def beats(seed: Entrant, other: Entrant) -> bool:
        assert isinstance(seed.value, Const) and isinstance(other.value, Const)
        is_first = bounds(minus(seed.rank[0], other.rank[0]))[1] <= 0
        wins = seed.value.value > other.value.value or seed.value is other.value and is_first
        return seed.guard is TRUE and wins

    kept: list[Entrant] = []
    for seed in seeds:
        if seed.guard is not FALSE and not any(beats(other, seed) for other in kept):
            kept = [seed, *(other for other in kept if not beats(seed, other))]
    return kept


def _pooled(entrants: Sequence[Entrant]) -> list[Entrant]:
    """Entrants that differ only in their indices as one, in the order in which they lie."""
    result: list[Entrant] = []
    alike: dict[tuple[Term, ...], list[tuple[Entrant, Pattern]]] = {}
    for entrant in entrants:
        split = _split_rank(entrant) if len(entrants) > 1 or len(entrant.axes) > 1 else None
        terms = (entrant.value, entrant.payload)
        pattern = split and pattern_of(entrant.axes, entrant.guard, terms, weight=split[0])
        if split is None or pattern is None:
            result.append(entrant)
        elif pattern.size:
            alike.setdefault((split[1], pattern.template, *pattern.limits), []).append(
                (entrant, pattern)
            )
    for (base, *_), members in alike.items():
        rolled = roll([_by_rank([pattern for _, pattern in members])], distinct=True)
        runs = [entrant for entrant, _ in members if entrant.axes]
        if rolled.is_affine:
            rank = (plus(base, rolled.weight),)
            axes = tuple(axis for axis in rolled.axes if axis.op == "var")
            result.append(Entrant(axes, rolled.guard, rolled.terms[0], rank, rolled.terms[1]))
        else:  # such as a run, and a seed that is its first value with another payload
            result += _pooled(runs) if 0 < len(runs) < len(members) else runs
            result += [entrant for entrant, _ in members if not entrant.axes]
    return result


def _by_rank(patterns: list[Pattern]) -> Pattern:
    """The rows of all, best rank first, so that of two equal rows the first is kept."""
    ranks = np.concatenate([pattern.weights for pattern in patterns])
    order = ranks.argsort(kind="stable")
    columns = [np.concatenate(x)[order] for x in zip(*(p.columns for p in patterns), strict=True)]
    limits = {
        form: np.concatenate([p.limits[form] for p in patterns])[order]
        for form in patterns[0].limits
    }
    return Pattern(patterns[0].template, columns, limits, ranks[order])


class Run:
    """Entrants along one axis. The rank at a point is `ranks` there, plus `base`."""

    def __init__(self, entrant: Entrant, ranks: np.ndarray, base: Term) -> None:
        axes = entrant.axes
        self.axis = axes[0] if len(axes) == 1 else variable(volume(axes))
        flat = Substitution(coordinates(self.axis, axes))
        self.guard, self.value = flat(entrant.guard), flat(entrant.value)
        self.payload, self.ranks, self.base = flat(entrant.payload), ranks, base

    @staticmethod
    def of(entrant: Entrant) -> Run | None:
        ranks = _own_ranks(entrant)
        return ranks and Run(entrant, *ranks)

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.ranks) >= 0).all())

    def comes_after(self, seed: Entrant, facts: Facts) -> bool:
        """Does `seed` always take part, and win every tie?"""
        lead = facts.bounds(minus(seed.rank[0], self.base))[1]
        return seed.guard is TRUE and lead <= self.ranks.min()

    def winner(self, value: Term, is_finite: bool = False) -> Term:
        """With `is_finite` it matters only if it is, so it ties with no point that is left out."""
        steps, args = np.diff(self.ranks), [self.guard, value]
        if is_finite and value.op == "neg":
            args = [TRUE, apply("neg", select(self.guard, value.args[0], identity("min", "float")))]
        elif is_finite:
            args = [TRUE, select(self.guard, value, identity("max", "float"))]
        name = "first" if self.is_in_order else "last" if (steps <= 0).all() else "ranked"
        if name == "ranked":
            args.append(lookup(self.ranks.argsort(kind="stable").argsort(), self.axis))
        point = located(bind("argmax", name, (self.axis,), args), value.span)
        return substitute(_plain(self.payload), {self.axis: point})

    def after(self, seed: Entrant, simplify: Simplify, facts: Facts) -> Term | None:
        """The winner, if `seed` takes part too."""
        floor, gap, axes = seed.value, minus(seed.rank[0], self.base), [self.axis]
        top = monoids.maximum(axes, self.guard, self.value)
        if is_seed(floor) and is_above_sentinels(
            reduction("max", axes, self.guard, self.value), facts
        ):
            return self.winner(self.value)
        low, high = facts.bounds(gap)
        if self.comes_after(seed, facts) and self._begins_with(seed, simplify, facts):
            is_idle = (
                floor.kind == "float" and isinstance(floor, Const) and floor.value <= -_INFINITE
            )
            if is_idle or floor is simplify(self._at_first(self.value), facts):
                return self.winner(self.value)
            return self.winner(_at_least(self.value, floor))
        wins = monoids.below(floor, top)
        if low >= self.ranks.max():
            wins = monoids.at_most(floor, top)
        elif high > self.ranks.min():  # only some of the run win a tie with the seed
            if not isinstance(gap, Integer):
                return None
            earlier = at_least_zero(lookup((self.ranks < gap.value) - 1, self.axis))
            ties = all_of(self.guard, earlier), monoids.at_most(floor, self.value)
            wins = any_of(wins, reduction("or", axes, *ties))
        is_reached = floor.kind == "int" or not isinstance(floor, Const) or math.isinf(floor.value)
        if is_reached and not is_never_empty(axes, self.guard, facts):
            wins = all_of(wins, reduction("or", axes, self.guard, TRUE))
        return select(
            any_of(wins, negate(seed.guard)),
            self.winner(self.value, not is_reached and seed.guard is TRUE),
            seed.payload,
        )

    def _at_first(self, term: Term) -> Term:
        return substitute(term, {self.axis: integer(int(self.ranks.argmin()))})

    def _begins_with(self, seed: Entrant, simplify: Simplify, facts: Facts) -> bool:
        """Does the first in rank always take part, with the seed's payload?"""
        first = self._at_first(self.payload)
        is_same = first is seed.payload or (
            first.kind == "int" and in_ring(minus(first, seed.payload)) is ZERO
        )
        return is_same and simplify(self._at_first(self.guard), facts) is TRUE


def _plain(payload: Term) -> Term:
    return transform(payload, lambda t: refitted(t) if t.kind == "int" and not t.is_data else None)


def _at_least(value: Term, floor: Term) -> Term:
    if value.op == "neg":  # an argmin
        return apply("neg", apply("min", value.args[0], apply("neg", floor)))
    return join("max", value, floor)
