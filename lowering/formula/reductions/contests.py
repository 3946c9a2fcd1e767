"""Nested searches for a greatest value, as one flat list of entrants.

A kernel may find a winner in each lane and then among the lanes, in each row and then among the
rows, or by a chain of `if (v > best)`. Each is one contest, in which equal values are told apart
by a rank. With 64 lanes that each scan `x[lane + 64k]`, the entrants are

    {lane < 64, k < 11}  value x[lane + 64k]   rank (place of lane, k)   payload lane + 64k
    {lane < 64}          value -1e30           rank (place of lane, -1)  payload 0
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from grammar.frozen import frozen
from lowering.formula.core.linear import combine, minus, scaled
from lowering.formula.core.logic import all_of, without
from lowering.formula.core.nodes import Binder, Part, is_reduction
from lowering.formula.core.ranges import Facts, bounds, conjuncts
from lowering.formula.core.rewrite import opened, rebuild, reduction, transform
from lowering.formula.core.scalar import apply, branches, identity, join_all, select, when_ordered
from lowering.formula.core.terms import FALSE, ONE, TRUE, ZERO, Term, walk
from lowering.formula.floats.sentinels import operands
from lowering.formula.reductions import monoids

Simplify = Callable[[Term, Facts], Term]
Winner = Callable[[Term, Facts], Term | None]
CONTESTS = ("best", "pick")
_MOST_ENTRANTS = 256
_MOST_RANKS = 1 << 62


@frozen
class Entrant:
    """One for each point of `axes` where `guard` holds. Of equal values the least `rank` wins."""

    axes: tuple[Term, ...]
    guard: Term
    value: Term
    rank: tuple[Term, ...]
    payload: Term

    def within(self, axes: Sequence[Term], guard: Term, *rank: Term) -> Entrant:
        guard = all_of(guard, self.guard)
        return replace(self, axes=(*axes, *self.axes), guard=guard, rank=(*rank, *self.rank))

    @property
    def greatest(self) -> Term:
        return reduction("max", self.axes, self.guard, self.value)


def with_one_rank(entrants: Sequence[Entrant]) -> list[Entrant] | None:
    """Each rank as one number, of which its parts are the digits."""
    if any(digit.is_data for entrant in entrants for digit in entrant.rank):
        return None
    depth = max((len(entrant.rank) for entrant in entrants), default=0)
    ranks = [(*entrant.rank, *[ZERO] * (depth - len(entrant.rank))) for entrant in entrants]
    ends = [
        [end for digit in column for end in bounds(digit)] for column in zip(*ranks, strict=True)
    ]
    radices = [max(column) - min(column) + 1 for column in ends]
    if math.prod(radices) > _MOST_RANKS:
        return None
    units = [math.prod(radices[n + 1 :]) for n in range(depth)]
    return [
        replace(entrant, rank=(combine(0, zip(rank, units, strict=True)),))
        for entrant, rank in zip(entrants, ranks, strict=True)
    ]


def as_states(entrants: Sequence[Entrant]) -> Term:
    """The `pick` among entrants that have one rank each."""
    states = (
        reduction("pick", e.axes, e.guard, monoids.state(e.value, *e.rank, e.payload))
        for e in entrants
    )
    return join_all("pick", [identity("pick", "tuple"), *states])


def is_winner(term: Term) -> bool:
    return isinstance(term, Part) and term.monoid in CONTESTS


def is_nested_choice(choice: Term) -> bool:
    """Does a select choose between the results of other searches?"""
    parts = walk(*choice.args[1:], into=lambda term: term.op in ("lin", "wrap", "to_float"))
    return any(is_winner(term) or term.op == "select" and term.is_data for term in parts)


class Flattener:
    """`simplify` must leave winners as they are."""

    def __init__(self, simplify: Simplify) -> None:
        self._simplify = simplify
        self._behind = functools.cache(self._find_behind)

    def of_states(self, combined: Term, facts: Facts) -> list[Entrant]:
        """The entrants of a `best` or a `pick`."""
        match combined.op:
            case "nothing":
                return []
            case "tuple" if len(combined.args) == 2:
                value, index = combined.args
                inner = self.behind(value, index, facts)
                is_by_index = all(entrant.rank == (entrant.payload,) for entrant in inner)
                return inner if is_by_index else [Entrant((), TRUE, value, (index,), index)]
            case "tuple":
                value, rank, payload = combined.args
                return [e.within((), TRUE, rank) for e in self.behind(value, payload, facts)]
            case "reduce":
                axes, (guard, body) = opened(combined, fresh=True)
                return [e.within(axes, guard) for e in self.of_states(body, facts.given(guard))]
            case "select":
                return [
                    entrant.within((), test)
                    for test, branch, _ in branches(combined)
                    for entrant in self.of_states(branch, facts.given(test))
                ]
        return [entrant for arg in combined.args for entrant in self.of_states(arg, facts)]

    def behind(self, value: Term, payload: Term, facts: Facts) -> list[Entrant]:
        """Entrants whose winner has this value and this payload. At worst it is the only one."""
        if value.kind == "float":
            found = self._behind(value, payload, facts)
            if found and len(found) <= _MOST_ENTRANTS:
                return found
        return [Entrant((), TRUE, value, (), payload)]

    def of_choice(self, choice: Term, facts: Facts) -> list[Entrant]:
        """The entrants of a select on a comparison, whose greatest value is not asked for."""
        return max((self._both(duel, facts) for duel in _duels(choice)), key=len, default=[])

    def second_pass(self, search: Binder, facts: Facts, winner: Winner) -> Term | None:
        """A search among the values that equal their maximum, as a contest.

        `min{k | x[k] == max(seed, max x)} k` is the argmax, unless the seed beats all values.
        """
        axes, (guard, body) = opened(search)
        otherwise = identity(search.name, search.kind)
        choice = body.args[0] if body.op == "wrap" else body
        if choice.op == "select" and choice.args[2].op == "const" and guard is TRUE:
            guard, body, otherwise = (
                choice.args[0],
                *(rebuild(body, (x,)) if choice is not body else x for x in choice.args[1:]),
            )
        sign = 1 if search.name == "min" else -1
        if search.kind == "int" and facts.bounds(scaled(minus(otherwise, body), sign))[0] < 0:
            return None
        for test in conjuncts(guard):
            rest = without(guard, test)
            for value, peak in _tested_against_peak(test, axes):
                top = reduction("max", axes, rest, value)
                parts = operands(self._simplify(_as_maximum(peak), facts))
                seed = functools.reduce(_greater, (x for x in parts if x.op == "const"), _NOTHING)
                if not self.are_equal(peak, _greater(seed, top), facts):
                    continue
                least = apply("le", seed, monoids.maximum(axes, rest, value))
                exists = all_of(
                    reduction("or", axes, rest, TRUE), TRUE if seed is _NOTHING else least
                )
                if search.kind == "bool":
                    return exists if body is TRUE else None
                best = reduction("best", axes, rest, monoids.state(value, scaled(body, sign)))
                index = winner(best, facts)
                return index and select(exists, scaled(index, sign), otherwise)
        return None

    def _find_behind(self, value: Term, payload: Term, facts: Facts) -> list[Entrant] | None:
        for duel in _duels(payload):
            top = apply("max", duel.holder[0], select(duel.entered, duel.rival[0], _NOTHING))
            if self.are_equal(value, top, facts):
                return self._both(duel, facts)
        if payload.op == "select" and payload.is_data:
            return [
                entrant.within((), test)
                for test, branch, _ in branches(payload)
                for inside in [facts.given(test)]
                for entrant in self.behind(self._simplify(value, inside), branch, inside)
            ]
        reached = walk(payload, into=lambda term: term.is_data and not is_winner(term))
        winners = [term for term in reached if is_winner(term)]
        outside = walk(payload, into=lambda term: term not in winners)
        if len(winners) != 1 or any(isinstance(term, Binder) for term in outside):
            return None
        entrants = self.of_states(winners[0].args[0], facts)
        tops = (entrant.greatest for entrant in entrants if entrant.value.kind == "float")
        if not self.are_equal(value, functools.reduce(_greater, tops, _NOTHING), facts):
            return None
        return [
            replace(e, payload=transform(payload, {winners[0]: e.payload}.get)) for e in entrants
        ]

    def _both(self, duel: _Duel, facts: Facts) -> list[Entrant]:
        ranks = (ONE, ZERO) if duel.wins_ties else (ZERO, ONE)
        held = self.behind(*duel.holder, facts)
        rivals = self.behind(*duel.rival, facts.given(duel.entered))
        return [
            *(entrant.within((), TRUE, ranks[0]) for entrant in held),
            *(entrant.within((), duel.entered, ranks[1]) for entrant in rivals),
        ]

    def are_equal(self, first: Term, second: Term, facts: Facts) -> bool:
        """Are two maxima the same, however they are grouped?"""
        maxima = (self._simplify(_as_maximum(term), facts) for term in (first, second))
        return first is second or len({frozenset(operands(term)) for term in maxima}) == 1


_NOTHING = identity("max", "float")
_greater = functools.partial(apply, "max")


@frozen
class _Duel:
    """The (value, payload) `rival` replaces `holder` if it has `entered`, and is greater."""

    holder: tuple[Term, Term]
    rival: tuple[Term, Term]
    entered: Term
    wins_ties: bool


def _duels(choice: Term) -> Iterator[_Duel]:
    """Each way to read a select as a duel: for the greater value, or for the greater negation."""
    for condition, taken, kept in branches(choice):
        for test in conjuncts(condition):
            comparison = test.args[0] if test.op == "not" else test
            entered = without(condition, test)
            if comparison.op not in ("lt", "le") or test.op == "not" and entered is TRUE:
                continue
            low, high = comparison.args[:: 1 if test is comparison else -1]
            wins_ties = when_ordered(test, low, high, is_tie=True) is not FALSE
            yield _Duel((low, kept), (high, taken), entered, wins_ties)
            yield _Duel((apply("neg", high), kept), (apply("neg", low), taken), entered, wins_ties)


def _tested_against_peak(test: Term, axes: Sequence[Term]) -> Iterator[tuple[Term, Term]]:
    """(value, peak), where `test` says that the value reaches a peak that is free of `axes`."""
    if test.op in ("eq", "le"):
        for low, high in (test.args, test.args[::-1])[: 2 if test.op == "eq" else 1]:
            if low.height and low.free.isdisjoint(axes):
                yield high, low
            if high.height and high.free.isdisjoint(axes):
                yield apply("neg", low), apply("neg", high)


def _as_maximum(term: Term) -> Term:
    """-min(a, b) as max(-a, -b)."""
    op, inner = ("min", term.args[0]) if term.op == "neg" else ("max", term)

    def inside(part: Term) -> Term:
        return _as_maximum(part if inner is term else apply("neg", part))

    if is_reduction(inner, op):
        axes, (guard, body) = opened(inner)
        return reduction("max", axes, guard, inside(body))
    if inner.op == "select":
        return select(inner.args[0], *map(inside, inner.args[1:]))
    return _greater(*map(inside, inner.args)) if inner.op == op else term
