"""The merges that a tree over tuples may be: how to guess each, prove it, and write its formula."""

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

Random = np.random.Generator
Shape = tuple[int, int]
State = tuple[Term, ...]
_MOST_SAMPLES = 1 << 24


@frozen
class Merge:
    """A monoid. `draw` and `expect` try it on numbers, which rules out most trees quickly.

    For the proof, `combine` merges two states, and `cases(leaves, tested sentinels)` gives
    symbols for every kind of state that can occur. `priority` ranks the lanes where order matters.
    """

    draw: Callable[[Random, Shape], Sequence[np.ndarray]]
    expect: Callable[..., np.ndarray]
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


def _draw_contest(random: Random, shape: Shape) -> Sequence[np.ndarray]:
    levels = random.integers(2, 2 * shape[1], (shape[0], 1))  # from all ties to nearly none
    near_ties = random.integers(0, 2, shape) * random.integers(0, 2, (shape[0], 1)) * 1e-10
    indices = random.permuted(np.tile(np.arange(shape[1]), (shape[0], 1)), axis=1)
    below_zero = random.integers(0, 2, (shape[0], 1)) * (shape[1] // 2)
    return random.integers(-levels, levels, shape) / 4 + near_ties, indices - below_zero


def _ranked(value_sign: int, index_sign: int, signed: bool) -> Merge:

    def expect(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        wins = value_sign * values == (value_sign * values).max(-1, keepdims=True)
        ranks = np.where(wins, index_sign * (indices if signed else indices % WORD), np.inf)
        return np.take_along_axis(indices, ranks.argmin(-1, keepdims=True), -1)[..., 0]

    def formula(lanes: Lanes, value: Term, index: Term) -> Term:
        ranked = monoids.state(
            value if value_sign > 0 else monoids.reversed_order(value), scaled(index, index_sign)
        )
        return scaled(
            monoids.part("best", 1, reduction("best", lanes.axes, lanes.guard, ranked)), index_sign
        )

    combine = functools.partial(_contest, value_sign, lambda *two: less(*two[::-index_sign]))
    return Merge(
        _draw_contest, expect, formula, combine, _any_state, is_idempotent=True, signed=signed
    )


def _first_in_tree(value_sign: int, priority: Callable[[int], np.ndarray]) -> Merge:
    """A tree that compares only values leaves a tie to the lane that comes first by `priority`."""

    def expect(values: np.ndarray, payloads: np.ndarray) -> np.ndarray:
        order = priority(values.shape[-1]).argsort()
        winners = (value_sign * values)[..., order].argmax(-1, keepdims=True)
        return np.take_along_axis(payloads[..., order], winners, -1)[..., 0]

    def formula(lanes: Lanes, value: Term, payload: Term) -> Term:
        rank = lookup(priority(volume(lanes.axes)), row_major(lanes.axes))
        value = value if value_sign > 0 else monoids.reversed_order(value)
        states = reduction("pick", lanes.axes, lanes.guard, monoids.state(value, rank, payload))
        return monoids.part("pick", 2, states, payload.kind)

    combine = functools.partial(_contest, value_sign, lambda *_: FALSE)
    return Merge(_draw_contest, expect, formula, combine, _any_state, priority=priority)


def _over_integers(merge: Merge, signed: bool) -> Merge:
    """A contest over floats, as one over i32 or u32 values."""

    def draw(random: Random, shape: Shape) -> Sequence[np.ndarray]:
        values, indices = merge.draw(random, shape)
        return np.abs(np.rint(4 * values)), indices

    def formula(lanes: Lanes, value: Term, payload: Term) -> Term:
        return merge.formula(lanes, wrap(value, signed), payload)

    def cases(leaves: Sequence[Term], _: set[float]) -> list[State]:
        return [(shifted(variable(WORD), -WORD // 2 * signed), unknown(leaves[1].kind))]

    return replace(merge, draw=draw, formula=formula, cases=cases)


def _bits_reversed(count: int) -> np.ndarray:
    """The order of a tree whose gaps halve: even lanes before odd ones, and so on within each."""
    return np.array([f"{lane:032b}"[::-1] for lane in range(count)]).argsort().argsort()


_PRIORITIES: tuple[Callable[[int], np.ndarray], ...] = (
    _bits_reversed,
    np.arange,
    lambda count: count - 1 - _bits_reversed(count),
    lambda count: np.arange(count)[::-1],
)


def _draw_moments(random: Random, shape: Shape) -> Sequence[np.ndarray]:
    counts = random.integers(0, 4, shape)
    counts[:, : -(-shape[1] // 2)] += 1  # the later lanes may be empty
    return counts, random.normal(size=shape) * (counts > 0), random.random(shape) * (counts > 1)


def _mean(counts: np.ndarray, means: np.ndarray) -> np.ndarray:
    return (counts * means).sum(-1) / counts.sum(-1)


def _merged_moments(
    position: int, lanes: Lanes, count: Term, mean: Term, squares: Term = REAL_ZERO
) -> Term:
    size = count if count.kind == "float" else apply("to_float", count)
    merged = reduction("moments", lanes.axes, lanes.guard, monoids.state(size, mean, squares))
    return monoids.part("moments", position, merged)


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


_MEAN = Merge(
    lambda *draw: _draw_moments(*draw)[:2],
    _mean,
    functools.partial(_merged_moments, 1),
    _combined_moments,
    _counted_states,
    counts=True,
)


_SQUARES = Merge(
    _draw_moments,
    lambda counts, means, squares: (
        squares + counts * (means - _mean(counts, means)[..., None]) ** 2
    ).sum(-1),
    functools.partial(_merged_moments, 2),
    _combined_moments,
    _counted_states,
    counts=True,
)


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


_SOFTMAX = Merge(
    lambda random, shape: (
        random.normal(size=shape) * 4,
        random.normal(size=shape) * random.integers(0, 2, shape),
    ),
    lambda tops, masses: (masses * np.exp(tops - tops.max(-1, keepdims=True))).sum(-1),
    _softmax_formula,
    _combined_masses,
    _softmax_states,
    has_peaks=True,
)


_COUNT = Merge(
    lambda random, shape: (random.integers(0, 4, shape),),
    lambda counts: counts.sum(-1),
    lambda lanes, count: reduction("add", lanes.axes, lanes.guard, count),
    _combined_moments,
    _counted_states,
    counts=True,
)


def hypotheses(kinds: list[str]) -> list[Merge]:
    """For components of these kinds, of which the last is the one that is read."""
    by_order = [_first_in_tree(sign, p) for p in _PRIORITIES for sign in (1, -1)]
    match kinds:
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
