"""The merges that a tree over tuples may be: how to draw leaves for each, and its formula."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lowering.formula import monoids
from lowering.formula.index import WORD, lookup
from lowering.formula.linear import row_major, scaled, volume
from lowering.formula.logic import equal
from lowering.formula.rewrite import bind, reduction
from lowering.formula.scalar import apply, subtract
from lowering.formula.terms import REAL_ZERO, Term
from lowering.lift.networks.levels import Lanes

Random = np.random.Generator


Shape = tuple[int, int]


@dataclass(frozen=True)
class Merge:
    """A hypothesis: how to draw the leaves of each component, the result, and its formula."""

    draw: Callable[[Random, Shape], Sequence[np.ndarray]]
    expect: Callable[..., np.ndarray]
    formula: Callable[..., Term]
    counts: bool = False  # it was tried only where the first component is a natural number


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
            "best", value if value_sign > 0 else apply("neg", value), scaled(index, index_sign)
        )
        return scaled(
            monoids.part("best", 1, reduction("best", lanes.axes, lanes.guard, ranked)), index_sign
        )

    return Merge(_draw_contest, expect, formula)


def _first_in_tree(value_sign: int, priority: Callable[[int], np.ndarray]) -> Merge:
    """A tree that compares only values leaves a tie to the lane that comes first by `priority`."""

    def expect(values: np.ndarray, payloads: np.ndarray) -> np.ndarray:
        order = priority(values.shape[-1]).argsort()
        winners = (value_sign * values)[..., order].argmax(-1, keepdims=True)
        return np.take_along_axis(payloads[..., order], winners, -1)[..., 0]

    def formula(lanes: Lanes, value: Term, payload: Term) -> Term:
        rank = lookup(priority(volume(lanes.axes)), row_major(lanes.axes))
        value = value if value_sign > 0 else apply("neg", value)
        winner = bind("argmax", "ranked", lanes.axes, (lanes.guard, value, rank))
        return reduction("add", lanes.axes, equal(rank, winner), payload)

    return Merge(_draw_contest, expect, formula)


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
    merged = reduction(
        "moments", lanes.axes, lanes.guard, monoids.state("moments", size, mean, squares)
    )
    return monoids.part("moments", position, merged)


_MEAN = Merge(
    lambda *draw: _draw_moments(*draw)[:2],
    _mean,
    functools.partial(_merged_moments, 1),
    counts=True,
)


_SQUARES = Merge(
    _draw_moments,
    lambda counts, means, squares: (
        squares + counts * (means - _mean(counts, means)[..., None]) ** 2
    ).sum(-1),
    functools.partial(_merged_moments, 2),
    counts=True,
)


def _softmax_formula(lanes: Lanes, top: Term, mass: Term) -> Term:
    rescale = apply("exp", subtract(top, reduction("max", lanes.axes, lanes.guard, top)))
    return reduction("add", lanes.axes, lanes.guard, apply("mul", mass, rescale))


_SOFTMAX = Merge(
    lambda random, shape: (
        random.normal(size=shape) * 4,
        random.normal(size=shape) * random.integers(0, 2, shape),
    ),
    lambda tops, masses: (masses * np.exp(tops - tops.max(-1, keepdims=True))).sum(-1),
    _softmax_formula,
)


_COUNT = Merge(
    lambda random, shape: (random.integers(0, 4, shape),),
    lambda counts: counts.sum(-1),
    lambda lanes, count: reduction("add", lanes.axes, lanes.guard, count),
    counts=True,
)


def hypotheses(kinds: list[str]) -> list[Merge]:
    """For components of these kinds, of which the last is the one that is read."""
    match kinds:
        case [_]:
            return [_COUNT]
        case ["float", "int"]:
            by_index = [
                _ranked(*kind) for kind in itertools.product((1, -1), (1, -1), (False, True))
            ]
            return by_index + [_first_in_tree(sign, p) for p in _PRIORITIES for sign in (1, -1)]
        case [first, "float"]:
            return [_MEAN, _SOFTMAX] if first == "float" else [_MEAN]
        case [_, "float", "float"]:
            return [_SQUARES]
    return []
