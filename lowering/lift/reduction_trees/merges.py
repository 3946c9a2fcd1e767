"""The merges that a tree over tuples may be: how to prove each, and write its formula."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.formula.core.index import WORD, lookup, wrap
from lowering.formula.core.linear import row_major, scaled, shifted, volume
from lowering.formula.core.logic import all_of, any_of, equal, less
from lowering.formula.core.nodes import Signed
from lowering.formula.core.rewrite import reduction
from lowering.formula.core.scalar import apply, join, select, subtract
from lowering.formula.core.terms import FALSE, ONE, REAL_ZERO, ZERO, Term, unknown, variable, walk
from lowering.formula.floats.algebra import LOWEST
from lowering.formula.floats.sentinels import beats_its_seed, sentinel_cases
from lowering.formula.reductions import monoids
from lowering.lift.reduction_trees.levels import Lanes

State = tuple[Term, ...]
_MOST_SAMPLES = 1 << 24


@frozen
class Merge:
    """A monoid, whose result over some lanes is `formula`.

    For the proof, `combine` merges two states, and `cases(leaves, tested sentinels)` gives
    symbols for every kind of state that can occur. `priority` ranks the lanes where order matters.
    """

    formula: Callable[..., Term]
    combine: Callable[[State, State], State]
    cases: Callable[[Sequence[Term], set[float]], list[State]]
    counts: bool = False  # the first component must be a natural number
    is_idempotent: bool = False
    has_peaks: bool = False  # a symbol in a case stands for a value above every sentinel
    signed: bool | None = None  # how indices are compared
    priority: Callable[[int], np.ndarray] | None = None

    def stand_in(self, term: Term, given: Mapping[Term, Term]) -> Term | None:
        """The symbols for a read. That of an index is the number that the merge compares."""
        is_compared = isinstance(term, Signed) and term.op == "wrap" and term.signed == self.signed
        found = given.get(term.args[0] if is_compared else term)
        is_value = (
            is_compared
            and found
            and any(t.op == "var" for t in walk(found, into=lambda t: t.kind == "int"))
        )
        return None if is_value else found

    def is_free(self, state: State, position: int) -> bool:
        """An empty set has no mean, so any will do."""
        return self.counts and position == 1 and state[0] in (ZERO, REAL_ZERO)


def _any_state(leaves: Sequence[Term], _: set[float]) -> list[State]:
    return [tuple(unknown(leaf.kind) for leaf in leaves)]


def _contest(
    value_sign: int, wins_tie: Callable[[Term, Term], Term], first: State, second: State
) -> State:
    """`wins_tie` says from their indices whether the second beats an equal first."""
    low, high = (first[0], second[0])[::value_sign]
    is_tie = equal(low, high) if low.kind == "int" else apply("eq", low, high)
    wins = any_of(monoids.below(low, high), all_of(is_tie, wins_tie(first[1], second[1])))
    return select(wins, second[0], first[0]), select(wins, second[1], first[1])


def _ranked(value_sign: int, index_sign: int, signed: bool) -> Merge:

    def formula(lanes: Lanes, value: Term, index: Term) -> Term:
        ranked = monoids.state(
            value if value_sign > 0 else monoids.reversed_order(value), scaled(index, index_sign)
        )
        return scaled(
            monoids.part("best", 1, reduction("best", lanes.axes, lanes.guard, ranked)), index_sign
        )

    combine = functools.partial(_contest, value_sign, lambda *two: less(*two[::-index_sign]))
    return Merge(formula, combine, _any_state, is_idempotent=True, signed=signed)


def _first_in_tree(value_sign: int, priority: Callable[[int], np.ndarray]) -> Merge:
    """A tree that compares only values leaves a tie to the lane that comes first by `priority`."""

    def formula(lanes: Lanes, value: Term, payload: Term) -> Term:
        rank = lookup(priority(volume(lanes.axes)), row_major(lanes.axes))
        value = value if value_sign > 0 else monoids.reversed_order(value)
        states = reduction("pick", lanes.axes, lanes.guard, monoids.state(value, rank, payload))
        return monoids.part("pick", 2, states, payload.kind)

    combine = functools.partial(_contest, value_sign, lambda *_: FALSE)
    return Merge(formula, combine, _any_state, priority=priority)


def _over_integers(merge: Merge, signed: bool) -> Merge:
    """A contest over floats, as one over i32 or u32 values."""

    def formula(lanes: Lanes, value: Term, payload: Term) -> Term:
        return merge.formula(lanes, wrap(value, signed), payload)

    def cases(leaves: Sequence[Term], _: set[float]) -> list[State]:
        return [(shifted(variable(WORD), -WORD // 2 * signed), unknown(leaves[1].kind))]

    return replace(merge, formula=formula, cases=cases)


def _bits_reversed(count: int) -> np.ndarray:
    """The order of a tree whose gaps halve: even lanes before odd ones, and so on within each."""
    return np.array([f"{lane:032b}"[::-1] for lane in range(count)]).argsort().argsort()


_PRIORITIES: tuple[Callable[[int], np.ndarray], ...] = (
    _bits_reversed,
    np.arange,
    lambda count: count - 1 - _bits_reversed(count),
    lambda count: np.arange(count)[::-1],
)


def _merged_moments(position: int, lanes: Lanes, count: Term, *moments: Term) -> Term:
    if not position:
        return reduction("add", lanes.axes, lanes.guard, count)
    size = count if count.kind == "float" else apply("to_float", count)
    state = monoids.state(*(size, *moments, REAL_ZERO)[:3])
    return monoids.part("moments", position, reduction("moments", lanes.axes, lanes.guard, state))


def counting_up_to(merge: Merge, most: float) -> Merge:
    """`merge`, to be proved only for so many samples. A product of two counts may not wrap."""
    limit = int(min(most, _MOST_SAMPLES))
    return replace(merge, cases=functools.partial(_counted_states, most=limit))


def _counted_states(
    leaves: Sequence[Term], _: set[float], most: int = _MOST_SAMPLES
) -> list[State]:
    """Of no sample, of one, and of more. An empty state may have any mean, but has no spread."""
    counts = (ZERO, ONE, shifted(variable(max(most, 2)), 2))
    mean, squares = unknown("float"), unknown("float")
    return [
        (
            n if leaves[0].kind == "int" else apply("to_float", n),
            mean,
            REAL_ZERO if n is ZERO else squares,
        )[: len(leaves)]
        for n in counts
    ]


def _combined_moments(first: State, second: State) -> State:
    count = join("add", first[0], second[0])
    if count in (ZERO, REAL_ZERO) or len(first) == 1:
        return (count, *first[1:])
    sizes = (x[0] if x[0].kind == "float" else apply("to_float", x[0]) for x in (first, second))
    states = ((size, *x[1:], REAL_ZERO) for size, x in zip(sizes, (first, second), strict=True))
    return (count, *monoids.merged_moments(*states)[1:])[: len(first)]


def _softmax_formula(lanes: Lanes, top: Term, mass: Term) -> Term:
    rescale = apply("exp", subtract(top, reduction("max", lanes.axes, lanes.guard, top)))
    return reduction("add", lanes.axes, lanes.guard, apply("mul", mass, rescale))


def _combined_masses(first: State, second: State) -> State:
    top = apply("max", first[0], second[0])
    parts = (apply("mul", mass, apply("exp", subtract(own, top))) for own, mass in (first, second))
    return top, apply("add", *parts)


def _softmax_states(leaves: Sequence[Term], tested: set[float]) -> list[State]:
    """A maximum may be a sentinel. If no score is a mask, its lane has then summed nothing."""
    top, mass = leaves
    is_empty = beats_its_seed(top) is not None and mass.op == "reduce"
    lows = sentinel_cases(tested, LOWEST) if tested else []
    live = unknown("float"), unknown("float")
    return [live, *((low, REAL_ZERO if is_empty else live[1]) for low in lows)]


_SOFTMAX = Merge(_softmax_formula, _combined_masses, _softmax_states, has_peaks=True)


_COUNT, _MEAN, _SQUARES = (
    Merge(functools.partial(_merged_moments, n), _combined_moments, _counted_states, counts=True)
    for n in range(3)
)


def hypotheses(kinds: list[str]) -> list[Merge]:
    """For components of these kinds, of which the last is the one that is read."""
    by_order = [_first_in_tree(sign, p) for p in _PRIORITIES for sign in (1, -1)]
    match kinds:
        case _ if "bool" in kinds:
            return []
        case [_]:
            return [_COUNT]
        case [first, "int"]:
            by_index = [
                _ranked(*kind) for kind in itertools.product((1, -1), (1, -1), (False, True))
            ]
            if first == "float":
                return by_index + by_order
            return [
                _over_integers(m, signed) for m in by_index + by_order for signed in (True, False)
            ]
        case [first, "float"]:
            return [_MEAN, _SOFTMAX, *by_order] if first == "float" else [_MEAN]
        case [_, "float", "float"]:
            return [_SQUARES]
    return []
