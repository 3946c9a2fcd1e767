"""Reductions over runs whose ends move with the output. Neighbouring runs are one run.

That is what makes a prefix sum of `carry + x[i]`, or of whole blocks and the start of the next.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from grammar.frozen import frozen
from lowering.formula.core.index import extreme
from lowering.formula.core.linear import (
    coefficient_of,
    combine,
    exact_quotient,
    minus,
    plus,
    shifted,
    volume,
)
from lowering.formula.core.logic import all_of, at_least_zero
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import ZERO, Term, extent, is_bound, variable
from lowering.formula.indices.cases import are_equal, is_never_negative
from lowering.formula.indices.counting import interval
from lowering.formula.indices.domain import index_forms
from lowering.formula.indices.tabulate import extremes, refitted
from lowering.formula.reductions.pieces import Piece, Simplify
from lowering.formula.reductions.rerolling import skeleton

_MOST_PIECES = 8


@frozen
class _Run:
    """`piece`, which has at most one axis, from `first` to `last` where `rest` holds."""

    piece: Piece
    first: Term
    last: Term
    rest: Term


def with_runs_joined(pieces: list[Piece], simplify: Simplify, facts: Facts) -> list[Piece]:
    if not 1 < len(pieces) <= _MOST_PIECES or not any(map(_has_moving_end, pieces)):
        return pieces
    plainest_first = sorted(
        enumerate(pieces), key=lambda item: len(item[1].body.free - set(item[1].axes))
    )
    runs = {n: run for n, piece in plainest_first if (run := _as_run(piece, facts))}
    for (mine, first), (theirs, second) in itertools.permutations(runs.items(), 2):
        if first.piece.axes and (joined := _joined(first, second, simplify, facts)):
            others = [joined if n == mine else p for n, p in enumerate(pieces) if n != theirs]
            return with_runs_joined(others, simplify, facts)
    return pieces


def _has_moving_end(piece: Piece) -> bool:
    axes = frozenset(piece.axes)
    return any(t.free & axes and (t.free - axes or t.is_data) for t in conjuncts(piece.guard))


def _as_run(piece: Piece, facts: Facts) -> _Run | None:
    """Whole blocks of a run, where only the block number is guarded, are a run too."""
    axes = sorted(piece.axes, key=lambda axis: axis not in piece.guard.free)
    if not axes:
        return _Run(piece, ZERO, ZERO, piece.guard)
    span = interval(axes[0], piece.guard)
    if span is None or not span.rest.free.isdisjoint(axes) or len(axes) > 2:
        return None
    block, position = volume(axes[1:]), variable(volume(axes))
    if any(
        coefficient_of(f, axes[0]) != block * coefficient_of(f, axes[-1])
        for f in index_forms((piece.body,), axes)
    ):
        return None
    body = substitute(piece.body, {axes[0]: ZERO} | {axes[-1]: position})
    first, last = combine(0, ((span.first, block),)), combine(block - 1, ((span.last, block),))
    if not (first.is_data or last.is_data):  # or else `_follows` allows for an empty run
        sizes = extremes(minus(last, first), facts.given(span.rest))
        if sizes is None or sizes[0] < -1:
            return None
    return _Run(replace(piece, axes=(position,), body=body), first, last, span.rest)


def _joined(mine: _Run, theirs: _Run, simplify: Simplify, facts: Facts) -> Piece | None:
    (axis,), body, other = mine.piece.axes, mine.piece.body, theirs.piece
    if (skeleton(body), mine.piece.weight, mine.rest) != (
        skeleton(other.body),
        other.weight,
        theirs.rest,
    ):
        return None
    at = position_of(body, other.body, axis)
    if at is None or simplify(substitute(body, {axis: at}), facts) is not simplify(
        other.body, facts
    ):
        return None
    offset = minus(at, other.axes[0] if other.axes else ZERO)
    if not offset.free.isdisjoint(other.axes):
        return None
    start, end = plus(theirs.first, offset), plus(theirs.last, offset)
    inside = facts.given(mine.rest)
    if _follows((mine.first, mine.last), (start, end), inside):
        start = mine.first
    elif _follows((start, end), (mine.first, mine.last), inside):
        end = mine.last
    else:
        return None
    start, end = refitted(start), refitted(end)
    lowest, highest = extremes(start, inside), extremes(end, inside)
    if (
        lowest is None
        or highest is None
        or highest[1] - lowest[0] > 2 * (extent(axis) + volume(other.axes))
    ):
        return None
    position = variable(highest[1] - lowest[0] + 1)
    index = shifted(position, lowest[0])
    guard = all_of(mine.rest, at_least_zero(minus(index, start)), at_least_zero(minus(end, index)))
    return Piece((position,), simplify(guard, facts), substitute(body, {axis: index}), other.weight)


def _follows(earlier: tuple[Term, Term], later: tuple[Term, Term], facts: Facts) -> bool:
    """Are two runs, each given by its ends, together the run from the first end to the last?"""
    if not any(end.is_data for end in (*earlier, *later)):
        return extremes(minus(later[0], earlier[1]), facts) == (1, 1)
    ends = [extreme("max", run[1], shifted(earlier[0], -1)) for run in (earlier, later)]
    is_next = are_equal(later[0], shifted(ends[0], 1), facts)
    return is_next and is_never_negative(minus(ends[1], ends[0]), facts)


def position_of(general: Term, special: Term, axis: Term) -> Term | None:
    """A guess at the value of `axis` for which `general` is `special`."""
    if general.kind == special.kind == "int" and (k := coefficient_of(general, axis)):
        return exact_quotient(minus(special, substitute(general, {axis: ZERO})), k)
    if general.op == "select" and special.op != "select":
        pairs = [(branch, special) for branch in general.args[1:]]
    elif general.op == special.op and len(general.args) == len(special.args):
        pairs = list(zip(general.args, special.args, strict=True))[::-1]
    else:
        return None
    guesses = (position_of(mine, theirs, axis) for mine, theirs in pairs if axis in mine.free)
    return next((at for at in guesses if at is not None and not any(map(is_bound, at.free))), None)
