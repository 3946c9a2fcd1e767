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
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.formula.core.linear import coefficient_of, combine, plus, row_major, volume
from lowering.formula.core.logic import all_of, index_tests
from lowering.formula.core.nodes import loads_of
from lowering.formula.core.rewrite import reduction, substitute, transform
from lowering.formula.core.terms import ZERO, Symbol, Term, extent, node, unknown, variable, walk
from lowering.formula.indices.bounds_checks import as_ranges
from lowering.formula.indices.tabulate import fitted, table_of
from lowering.formula.reductions.pieces import Piece
from lowering.formula.reductions.rerolling import MOST_ROWS, Pattern, Rolled, pattern_of, roll
from lowering.formula.reductions.spreading import as_spread

_MOST_TAPS_PER_TERM = 3  # a pixel of a 2 by 2 image has four of a window's nine
_FEWEST_CHANNELS = 8  # a shorter axis may be a row of taps, unless there are two more
_STRIDES = (2, 3, 4)


def as_window(op: str, pieces: Sequence[Piece], lanes: Sequence[Term], known: Term) -> Term | None:
    """The reduction of all `pieces`, wherever `known` holds. `lanes` are axes of the output."""
    matters = index_tests(known, lanes)
    channels, pieces = _without_channels(pieces)
    if sum(volume((*lanes, *piece.axes)) for piece in pieces) > MOST_ROWS:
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
    has_weights = op == "add" and rows.shape[1] > 1
    for factor in (1,) * (not any(map(is_transposed, pieces))) + _STRIDES * has_weights:
        for slopes, count in _slopes(places, points, factor * rows, factor):
            for n in range(1, len(lanes)) if factor > 1 else ():
                if not slopes[n].any():  # each tap meets just one value of the stride's own digit
                    slopes[n] = slopes[n - 1] // extent(lanes[n])
            taps, numbers = _numbered(factor * rows - points @ slopes)
            if len(taps) != count:
                continue
            present = np.zeros((volume(lanes), count), bool)
            present[places, numbers] = True
            moves = [combine(0, zip(lanes, column, strict=True)) for column in slopes.T.tolist()]
            fit = _Fit(first, taps, moves, lanes, present)
            if window := fit.spread(factor) if factor > 1 else fit.window(matters):
                return reduction(op, (*channels, *window.axes), window.guard, window.body)
    return None


def is_transposed(piece: Piece) -> bool:
    """Whether it divides a sum of a tap and an output, as a transposed convolution does."""
    divisions = (term for term in walk(piece.body) if term.op == "div")
    return any(term.free & {*piece.axes} and term.free - {*piece.axes} for term in divisions)


def _without_channels(pieces: Sequence[Piece]) -> tuple[list[Term], Sequence[Piece]]:
    """Axes that all pieces sum alike, and no test mentions, need not be listed."""

    def plain_axes(piece: Piece) -> dict[tuple[int, ...], Term]:
        addresses = [load.args[0] for load in loads_of(piece.body)]
        return {
            (extent(axis), *(coefficient_of(address, axis) for address in addresses)): axis
            for axis in piece.axes
            if axis not in piece.guard.free
        }

    own = [plain_axes(piece) for piece in pieces]
    keys = set.intersection(*map(set, own))
    key = max(keys, key=lambda key: key[1:], default=None)
    if not key or key[0] < _FEWEST_CHANNELS and any(len(piece.axes) < 3 for piece in pieces):
        return [], pieces
    channel = variable(key[0])
    moved = []
    for piece, axes in zip(pieces, own, strict=True):
        body = substitute(piece.body, {axes[key]: channel})
        moved.append(Piece(tuple(a for a in piece.axes if a is not axes[key]), piece.guard, body))
    return [channel], moved


def _numbered(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and which of them each row is. `np.unique` takes ten times as long."""
    order = np.lexsort((np.zeros(len(rows)), *rows.T))
    is_new = np.r_[True, np.diff(rows[order], axis=0).any(1)]
    numbers = np.empty_like(order)
    numbers[order] = is_new.cumsum() - 1
    return rows[order[is_new]], numbers


def _slopes(
    places: np.ndarray, points: np.ndarray, rows: np.ndarray, stride: int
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
        if counts.max() <= len(firsts) <= _MOST_TAPS_PER_TERM * stride**2 * counts.max():
            yield fit(points - points[firsts][numbers], rows - rows[firsts][numbers]), len(firsts)


@frozen
class _Fit:
    """Each lane has the rows of `taps` that are `present` in it, with its `moves` added to them."""

    pattern: Pattern
    taps: np.ndarray
    moves: Sequence[Term]
    lanes: Sequence[Term]
    present: np.ndarray

    def window(self, matters: Term) -> Piece | None:
        holes = self._holes()
        if not (found := self._boxed([*map(plus, holes, self.moves)], self.taps)):
            return None
        box, _, present = found
        axes, whole = [*self.lanes, *box.axes], Piece(tuple(box.axes), box.guard, box.terms[1])
        if (present == table_of(matters, axes)).all():
            return whole
        is_tested = [a in self.lanes or np.diff(present, axis=n).any() for n, a in enumerate(axes)]
        tested = [axis for axis, is_kept in zip(axes, is_tested, strict=True) if is_kept]
        present = present[tuple(slice(None) if is_kept else 0 for is_kept in is_tested)]
        cared = table_of(matters, tested)
        checks = (as_ranges(present, tested, x.args[0], cared) for x in loads_of(whole.body))
        check = next(filter(None, checks), None)
        return replace(whole, guard=all_of(box.guard, check)) if check else None

    def spread(self, factor: int) -> Piece | None:
        """The rows are `factor` times the indices, of which just one moves."""
        moving = [n for n, move in enumerate(self.moves) if move is not ZERO]
        if len(moving) != 1 or self.pattern.limits:
            return None
        (column,), indices, taps = moving, self._holes(), self.taps // factor
        indices[column], taps[:, column] = unknown("int"), self.taps[:, column]
        if not (found := self._boxed(indices, taps)):
            return None
        box, numbers, present = found
        multiple = plus(self.moves[column], fitted(taps[numbers, column], box.axes))
        if not (spread := as_spread(multiple, factor, self.lanes, box.axes, present)):
            return None
        guard, body = (
            transform(x, {indices[column]: spread[0]}.get) for x in (box.guard, box.terms[1])
        )
        return Piece(tuple(box.axes), all_of(guard, spread[1]), body)

    def _holes(self) -> list[Term]:
        """Those of the template, after the first, which is the lane's place."""
        return [node(Symbol, "hole", "int", n) for n in range(1, len(self.pattern.columns))]

    def _boxed(
        self, indices: Sequence[Term], taps: np.ndarray
    ) -> tuple[Rolled, np.ndarray, np.ndarray] | None:
        """`taps` as a box, the row at each of its points, and `present` over lanes and box."""
        pattern, count, numbers = self.pattern, len(indices), np.arange(len(taps))
        template = substitute(pattern.template, dict(zip(self._holes(), indices, strict=True)))
        forms = enumerate(pattern.limits, count)
        limits = {plus(form, self.moves[n]): taps[:, n] for n, form in forms}
        box = roll([Pattern(template, [0 * numbers, *taps.T[:count]], limits, numbers)])
        if not box.is_affine:
            return None
        numbers = table_of(box.weight, box.axes)
        shape = [*map(extent, (*self.lanes, *box.axes))]
        return box, numbers, self.present[:, numbers].reshape(shape)
