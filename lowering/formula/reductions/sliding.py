"""One sliding window from the pieces of it that the lanes of a kernel compute.

In go reductions of one template, each over some taps and for some lanes. Out comes one reduction
over all taps, with a bounds check:

    lane 0:  sum{k<2} x[4p + k] * w[k + 1]  +  (p >= 1) x[4p - 1] * w[0]
    others:  sum{k<3} x[4p + q + k - 1] * w[k]
    all:     sum{k<3 | 4p + q + k >= 1} x[4p + q + k - 1] * w[k]

Every term of every lane is listed, as a row of indices. Less what the lane adds to them, the rows
must be a box of taps. The taps that each lane has then make a table, which must be a range of a
part of an address. Each step is checked on the whole list, so nothing rests on a guess.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from lowering.formula.core.linear import combine, plus, row_major, volume
from lowering.formula.core.logic import all_of
from lowering.formula.core.nodes import loads_of
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import reduction, substitute
from lowering.formula.core.terms import Symbol, Term, extent, node
from lowering.formula.indices.bounds_checks import as_ranges
from lowering.formula.indices.tabulate import table_of
from lowering.formula.reductions.pieces import Piece
from lowering.formula.reductions.rerolling import MOST_ROWS, Pattern, pattern_of, roll

_MOST_TAPS_PER_TERM = 3  # a pixel of a 2 by 2 image has four of a window's nine


def as_window(op: str, pieces: Sequence[Piece], lanes: Sequence[Term], known: Term) -> Term | None:
    """The reduction of all `pieces`, wherever `known` holds. `lanes` are axes of the output."""
    tests = (t for t in conjuncts(known) if not t.is_data and t.free.issubset(lanes))
    matters = all_of(*tests)
    if sum(volume((*lanes, *piece.axes)) for piece in pieces) > 2 * MOST_ROWS:
        return None
    found = [
        pattern_of((*lanes, *p.axes), all_of(p.guard, matters), (row_major(lanes), p.body))
        for p in pieces
    ]
    patterns = [pattern for pattern in found if pattern and pattern.size]
    if None in found or len({(p.template, frozenset(p.limits)) for p in patterns}) != 1:
        return None
    first = patterns[0]
    rows = np.concatenate(
        [np.stack([*p.columns, *(p.limits[form] for form in first.limits)], 1) for p in patterns]
    )
    if len(rows) > len(distinct := _numbered(rows)[0]) and op == "add":
        return None
    places, rows = distinct[:, 0], distinct[:, 1:]
    points = np.stack(np.unravel_index(places, [*map(extent, lanes)]), 1)
    for slopes, count in _slopes(places, points, rows):
        taps, numbers = _numbered(rows - points @ slopes)
        if len(taps) == count:
            present = np.zeros((volume(lanes), count), bool)
            present[places, numbers] = True
            moves = [combine(0, zip(lanes, column, strict=True)) for column in slopes.T.tolist()]
            return _boxed(op, _moved(first, taps, moves), lanes, present, matters)
    return None


def _numbered(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and which of them each row is. `np.unique` takes ten times as long."""
    order = np.lexsort((np.zeros(len(rows)), *rows.T))
    is_new = np.r_[True, np.diff(rows[order], axis=0).any(1)]
    numbers = np.empty_like(order)
    numbers[order] = is_new.cumsum() - 1
    return rows[order[is_new]], numbers


def _slopes(
    places: np.ndarray, points: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Guesses at what a step along each lane axis adds to a row, and at the count of taps."""

    def fit(steps: np.ndarray, changes: np.ndarray) -> np.ndarray:
        solution = np.linalg.lstsq(steps.T @ steps, steps.T @ changes, rcond=None)[0]
        return np.rint(solution).astype(np.int64)

    # The lanes that have every tap differ only by their place.
    counts = np.bincount(places)
    is_inner = counts[places] == counts.max()
    yield fit(points[is_inner] - points[is_inner].mean(0), rows[is_inner]), int(counts.max())
    # In a small image no lane has, but the index of a weight tells the taps apart.
    for column in rows.T if rows.shape[1] > 1 else ():
        _, firsts, numbers = np.unique(column, return_index=True, return_inverse=True)
        if counts.max() <= len(firsts) <= _MOST_TAPS_PER_TERM * counts.max():
            yield fit(points - points[firsts][numbers], rows - rows[firsts][numbers]), len(firsts)


def _moved(pattern: Pattern, taps: np.ndarray, moves: Sequence[Term]) -> Pattern:
    """`pattern` with a row for each tap, and `moves` added to its indices. Its weights count."""
    count = len(pattern.columns) - 1
    holes = (node(Symbol, "hole", "int", n + 1) for n in range(count))
    template = substitute(pattern.template, {h: plus(h, moves[n]) for n, h in enumerate(holes)})
    limits = {plus(form, moves[n]): taps[:, n] for n, form in enumerate(pattern.limits, count)}
    numbers = np.arange(len(taps))
    return Pattern(template, [0 * numbers, *taps.T[:count]], limits, numbers)


def _boxed(
    op: str, pattern: Pattern, lanes: Sequence[Term], present: np.ndarray, matters: Term
) -> Term | None:
    """`present` says, for each lane, which rows of `pattern` it has."""
    box = roll([pattern])
    if not box.is_affine:
        return None
    axes, body = [*lanes, *box.axes], box.terms[1]
    present = present[:, table_of(box.weight, box.axes)].reshape([*map(extent, axes)])
    if (present == table_of(matters, axes)).all():
        return reduction(op, box.axes, box.guard, body)
    is_tested = [axis in lanes or np.diff(present, axis=n).any() for n, axis in enumerate(axes)]
    tested = [axis for axis, is_kept in zip(axes, is_tested, strict=True) if is_kept]
    present = present[tuple(slice(None) if is_kept else 0 for is_kept in is_tested)]
    cared = table_of(matters, tested)
    checks = (as_ranges(present, tested, load.args[0], cared) for load in loads_of(body))
    check = next(filter(None, checks), None)
    return check and reduction(op, box.axes, all_of(box.guard, check), body)
