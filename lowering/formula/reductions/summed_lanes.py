"""Lanes of a window whose results are summed, as by a global mean after a convolution.

In go the sums that the lanes were rolled into, each over the same rows. Out come the single lanes,
from left to right, so that they can be the cases of one more axis.

    sum{r, e<2} f(r, 6e) + sum{r, c<5} f(r, c + 1)   ->   f(r, 0), f(r, 1), ..., f(r, 6)
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.formula.contexts import loads_in
from lowering.formula.core.linear import volume
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import at_each_point, substitute
from lowering.formula.core.terms import TRUE, Term, extent, is_bound
from lowering.formula.indices.tabulate import extremes
from lowering.formula.reductions.pieces import Piece
from lowering.formula.reductions.rerolling import skeleton

_MOST_LANES = 32


def lanes_in_order(op: str, pieces: Sequence[Piece]) -> tuple[Term, list[Term]] | None:
    """The axis of the rows, and the body of each lane."""
    if any(piece.guard is not TRUE or not piece.axes for piece in pieces):
        return None
    rows = pieces[0].axes[0]
    if any(extent(piece.axes[0]) != extent(rows) for piece in pieces):
        return None
    if sum(volume(piece.axes[1:]) for piece in pieces) > _MOST_LANES:
        return None
    lanes = [
        at(substitute(body, {piece.axes[0]: rows}))
        for piece in pieces
        for body in _lanes_of(op, piece.body)
        for at in at_each_point(piece.axes[1:])
    ]
    return rows, sorted(lanes, key=lambda lane: _middle(lane, rows))


def _lanes_of(op: str, body: Term) -> list[Term]:
    """Sums over boxes of one shape may have been made one."""
    if body.op == op and len(set(map(skeleton, body.args))) == 1:
        return [lane for arg in body.args for lane in _lanes_of(op, arg)]
    return [body]


def _middle(lane: Term, rows: Term) -> int:
    """Twice the middle of the addresses that its window reads of the image."""
    found = loads_in([(lane, Facts())])
    loads = ((x, facts) for x, facts in found if rows in x.free and any(map(is_bound, x.free)))
    ends = [end for load, facts in loads for end in extremes(load.args[0], facts) or ()]
    return min(ends, default=0) + max(ends, default=0)
