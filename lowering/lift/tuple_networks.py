"""Trees over tuples, such as (value, index), recognised by running them.

The stores of such a tree may only compare and combine what they read, so random leaves with ties
and empty states tell a monoid of the table from anything else, however its merge is spelled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.formula import monoids
from lowering.formula.algebra import is_sentinel
from lowering.formula.evaluate import Evaluator
from lowering.formula.linear import scaled
from lowering.formula.rewrite import reduction, substitute
from lowering.formula.scalar import apply, subtract
from lowering.formula.terms import REAL_ZERO, Term, walk
from lowering.lift.memory import Memory, Reader, Store, Version
from lowering.lift.networks import (
    Lanes,
    Level,
    NoNetwork,
    Readers,
    level_of,
    open_version,
    shared_read,
)

_TRIALS = 48
_MOST_CELLS = 1 << 11
Random = np.random.Generator
Shape = tuple[int, int]


@dataclass(frozen=True)
class _Merge:
    """A hypothesis: how to draw the leaves of each component, the result, and its formula."""

    draw: Callable[[Random, Shape], Sequence[np.ndarray]]
    expect: Callable[..., np.ndarray]
    formula: Callable[..., Term]


def _ranked(value_sign: int, index_sign: int) -> _Merge:
    def draw(random: Random, shape: Shape) -> Sequence[np.ndarray]:
        levels = random.integers(2, 2 * shape[1], (shape[0], 1))  # from all ties to nearly none
        indices = random.permuted(np.tile(np.arange(shape[1]), (shape[0], 1)), axis=1)
        return random.integers(-levels, levels, shape) / 4, indices

    def expect(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        wins = value_sign * values == (value_sign * values).max(-1, keepdims=True)
        return index_sign * np.where(wins, index_sign * indices, np.inf).min(-1)

    def formula(lanes: Lanes, value: Term, index: Term) -> Term:
        ranked = monoids.state(
            "best", value if value_sign > 0 else apply("neg", value), scaled(index, index_sign)
        )
        return scaled(
            monoids.part("best", 1, reduction("best", lanes.axes, lanes.guard, ranked)), index_sign
        )

    return _Merge(draw, expect, formula)


def _draw_moments(random: Random, shape: Shape) -> Sequence[np.ndarray]:
    counts = random.integers(0, 4, shape)
    counts[:, ::2] += 1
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


_MEAN = _Merge(lambda *draw: _draw_moments(*draw)[:2], _mean, functools.partial(_merged_moments, 1))
_SQUARES = _Merge(
    _draw_moments,
    lambda counts, means, squares: (
        squares + counts * (means - _mean(counts, means)[..., None]) ** 2
    ).sum(-1),
    functools.partial(_merged_moments, 2),
)


def _softmax_formula(lanes: Lanes, top: Term, mass: Term) -> Term:
    rescale = apply("exp", subtract(top, reduction("max", lanes.axes, lanes.guard, top)))
    return reduction("add", lanes.axes, lanes.guard, apply("mul", mass, rescale))


_SOFTMAX = _Merge(
    lambda random, shape: (random.normal(size=shape), random.random(shape) + 1),
    lambda tops, masses: (masses * np.exp(tops - tops.max(-1, keepdims=True))).sum(-1),
    _softmax_formula,
)
_COUNT = _Merge(
    lambda random, shape: (random.integers(0, 4, shape),),
    lambda counts: counts.sum(-1),
    lambda lanes, count: reduction("add", lanes.axes, lanes.guard, count),
)


def _hypotheses(
    memories: list[Memory], wanted: Memory
) -> Iterator[tuple[_Merge, Sequence[Memory]]]:
    for order in itertools.permutations(memories):
        kinds = [memory.kind for memory in order]
        if len(order) == 1:
            yield _COUNT, order
        elif kinds == ["float", "int"] and wanted is order[1]:
            yield from ((_ranked(*signs), order) for signs in itertools.product((1, -1), repeat=2))
        elif kinds == ["float", "float"] and wanted is order[1]:
            yield _SOFTMAX, order
        elif len(order) == 3 and kinds[1:] == ["float", "float"] and wanted is order[2]:
            yield _SQUARES, order
        if len(order) == 2 and kinds[1] == "float" and wanted is order[1]:
            yield _MEAN, order


class _Tree:
    def __init__(self, top: Store, reader: Reader) -> None:
        self.levels: dict[Version, Level] = {}
        self.bases: dict[Memory, Version] = {}
        self._reader = reader
        self._add(top)

    def _add(self, version: Version) -> None:
        version = open_version(version)
        if version in self.levels:
            return
        if not _reads_itself(version):
            if self.bases.setdefault(version.memory, version) is not version:
                raise NoNetwork
            return
        assert isinstance(version, Store)
        level = level_of(version, self._reader)
        self._add(version.previous)
        for term in walk(level.value, into=lambda term: term.op != "lazy"):
            if (
                (source := shared_read(term)) is not None
                and not term.args[0].is_data
                and term.args[0].free.issubset(level.axes)
            ):
                self._add(source)
            elif not _is_plain(term, level):
                raise NoNetwork
        self.levels[version] = level

    def run(
        self, contents: dict[Memory, np.ndarray], top: Version, *, links: bool = False
    ) -> np.ndarray:
        """[trial, cell] of `top`. With `links`, whether the cell depends on the trial's lane."""
        states = {version: contents[memory] for memory, version in self.bases.items()}
        for version, level in self.levels.items():
            cells = np.flatnonzero(level.writers >= 0)
            evaluate = Evaluator(
                dict.fromkeys(level.value.free, 0) | level.points(level.writers[cells]),
                lambda term, args: _looked_up(states, term, args),
                np.float64,
            )
            states[version] = states[open_version(level.store.previous)].copy()
            if links:
                reads = (
                    t for t in walk(level.value, into=lambda t: t.op != "lazy") if t.op == "lazy"
                )
                states[version][:, cells] = (
                    sum(_looked_up(states, t, [evaluate(t.args[0])]) for t in reads) > 0
                )
            else:
                states[version][:, cells] = evaluate(level.value)
        return states[top]


def _looked_up(states: dict[Version, np.ndarray], term: Term, args: Sequence[Any]) -> np.ndarray:
    return states[open_version(term.attr.version)].take(np.atleast_1d(args[0]), axis=1, mode="clip")


def _reads_itself(version: Version) -> bool:
    if not isinstance(version, Store):
        return False
    reads = map(
        shared_read, walk(version.write.value, into=lambda term: term.op not in ("lazy", "reduce"))
    )
    return any(read is not None and read.memory is version.memory for read in reads)


def _is_plain(term: Term, level: Level) -> bool:
    """No outside data, and no threshold that random leaves might never reach."""
    if term.op in ("lt", "le", "eq", "min", "max"):
        return all(arg.op != "const" or abs(arg.attr) <= 1 or is_sentinel(arg) for arg in term.args)
    if term.op in ("ge0", "eq0") and term.is_data:
        return term.args[0].op != "lin" or abs(term.args[0].attr[0]) <= 1
    return term.op not in ("lazy", "load", "reduce", "unknown") and (
        term.op != "var" or term in level.axes
    )


def tuple_network_value(store: Store, reader: Reader) -> Term | None:
    if not _reads_itself(store) or (size := store.memory.measure()) > _MOST_CELLS:
        return None
    try:
        readers, tree = Readers(reader), _Tree(store, reader)
        memories = list(tree.bases)
        if len(memories) > 3 or any(memory.measure() != size for memory in memories):
            return None
        if not all(0 <= cell < size for cell in readers.addresses):
            return None
        feeds = tree.run(dict.fromkeys(memories, np.eye(size, dtype=bool)), store, links=True)
        origins, sources = np.nonzero(feeds[:, readers.addresses].T)
        lanes = readers.lanes(origins, sources)
    except NoNetwork:
        return None
    if len(set(np.bincount(origins))) > 1:
        return None
    sources = sources.reshape(len(readers.addresses), -1)
    for merge, order in _hypotheses(memories, store.memory):
        drawn = merge.draw(np.random.default_rng(0), (_TRIALS, size))
        typed = [
            x.astype(float if m.kind == "float" else int) for x, m in zip(drawn, order, strict=True)
        ]
        got = tree.run(dict(zip(order, typed, strict=True)), store)[:, readers.addresses]
        with np.errstate(all="ignore"):
            agrees = np.allclose(got, merge.expect(*(x[:, sources] for x in typed)), 1e-9, 1e-9)
        if agrees:
            leaves = [
                substitute(tree.bases[m].at(m.cell), reader.scope | {m.cell: lanes.lane})
                for m in order
            ]
            return merge.formula(lanes, *leaves)
    return None
