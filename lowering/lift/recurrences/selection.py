"""Top-k by repeated selection: each turn finds the greatest value, and then strikes it out.

    for (r = 0; r < 4; r++) { ...(best, at) = argmax of a...; out[r] = at; a[at] = -1e30; }

The mark may also be a flag, as in `used[at] = true`. The winner of turn r is then the r-th
greatest of the values that the loop began with, for as long as that beats the seed and the marks.
"""

from __future__ import annotations

import functools

import numpy as np

from grammar.frozen import frozen
from lowering.formula.core.linear import coefficient_of, stride_along
from lowering.formula.core.logic import all_of, any_of, less, negate
from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import reduction, substitute, transform
from lowering.formula.core.scalar import apply, identity, select
from lowering.formula.core.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Const,
    Term,
    extent,
    integer,
    variable,
    walk,
)
from lowering.formula.floats.algebra import is_sentinel
from lowering.formula.floats.float_ranges import may_be_mask
from lowering.formula.indices.counting import interval
from lowering.formula.indices.tabulate import fitted
from lowering.formula.reductions.argmax import Run, contest_of
from lowering.formula.reductions.contests import Entrant, Flattener, is_winner
from lowering.formula.reductions.sorting import Top
from lowering.lift.lazy_loads import Resolver
from lowering.lift.recurrences.slots import Slot, assignment, change_of, reads_in

_NOTHING = identity("max", "float")


@frozen
class _Search:
    """One turn's contest: `run` reads the marks at `read`, and comes after `seed`."""

    run: Run
    seed: Entrant | None
    read: Term

    def in_rank(self, term: Term, place: Term) -> Term:
        """`term` at the point of the run that has this place among equal values."""
        order = fitted(self.run.ranks.argsort(kind="stable"), [self.run.axis])
        return substitute(term, {self.run.axis: substitute(order, {self.run.axis: place})})

    @property
    def floor(self) -> Term:
        return self.seed.value if self.seed else _NOTHING

    @property
    def greatest(self) -> Term:
        return apply(
            "max", self.floor, reduction("max", [self.run.axis], self.run.guard, self.run.value)
        )


class Selection:
    """`closed` takes a turn's winners out of a term, and puts their closed forms in."""

    def __init__(self, slot: Slot, resolver: Resolver, facts: Facts) -> None:
        self._slot, self._resolver, self._facts = slot, resolver, facts
        self._contests = Flattener(resolver)

    def solve(self) -> bool:
        """Gives the slot its closed form, if it holds the marks of such a loop."""
        slot, turn, cell = self._slot, self._slot.turn, self._slot.scope[0]
        assigned, turns = assignment(slot.following, slot.term), interval(turn.counter, turn.guard)
        if slot.initial.kind == "bool":
            assigned = _flag_update(slot)
        if not assigned or assigned[1].op != "const" or not turns or turns.first is not ZERO:
            return False
        when, mark = assigned
        winners = [t for t in walk(when, into=lambda t: not is_winner(t)) if is_winner(t)]
        if len(winners) != 1 or not (search := self._search(winners[0])):
            return False
        # Each point of the run that wins must be marked, and no other cell.
        run = search.run
        at_point = transform(when, {winners[0]: run.payload}.get)
        hits = [
            t
            for t in conjuncts(when)
            if t.op == "eq0" and abs(coefficient_of(t.args[0], cell)) == 1
        ]
        is_marked = self._simplified(substitute(at_point, {cell: search.read.args[0]})) is TRUE
        if not hits or not is_marked or not stride_along(search.read.args[0], run.axis):
            return False
        guard, value = self._with_marks(
            search, substitute(slot.initial, {cell: search.read.args[0]})
        )
        still_in, struck = self._with_marks(search, mark)
        struck = _NOTHING if still_in is FALSE else struck
        if not isinstance(struck, Const) or reads_in(guard, turn) or reads_in(value, turn):
            return False
        self._first, self._struck = search, struck
        self._top = Top(
            run.axis,
            search.in_rank(guard, run.axis),
            search.in_rank(value, run.axis),
            extent(turn.counter),
        )
        if self._top.count > extent(run.axis) or not search.seed and guard is not TRUE:
            return False
        if self._do_marks_compete and not (len(conjuncts(when)) == 1 and self._is_whole(search)):
            return False
        slot.settle(functools.partial(self._marked, self.closed(when), mark))
        return True

    def closed(self, term: Term) -> Term:
        def rule(part: Term) -> Term | None:
            if self._slot not in reads_in(part, self._slot.turn).values():
                return part
            if is_winner(part) and (search := self._search(part)) and self._is_same(search):
                return self._payload(search)
            if part.kind == "float" and part.op in ("max", "min", "reduce") and part.height:
                is_least = part.op == "min" or is_reduction(part, "min")
                key = apply("neg", part) if is_least else part
                if self._contests.are_equal(key, self._first.greatest, self._facts):
                    return apply("neg", self._value()) if is_least else self._value()
            return None

        return transform(term, rule)

    def _marked(self, when: Term, mark: Term, guard: Term) -> Term:
        is_marked = reduction("or", (self._slot.turn.counter,), all_of(guard, when), TRUE)
        return select(is_marked, mark, self._slot.initial)

    def _simplified(self, term: Term) -> Term:
        return self._resolver(term, self._facts)

    def _search(self, winner: Term) -> _Search | None:
        """The contest, if it has no seed, or a constant one that wins every tie."""
        found = contest_of(self._contests.of_states(winner.args[0], self._facts))
        if found is None or found[0].value.kind != "float":
            return None
        run, seed = found
        if seed and not (seed.value.op == "const" and run.comes_after(seed, self._facts)):
            return None
        reads = reads_in(run.guard, self._slot.turn) | reads_in(run.value, self._slot.turn)
        return _Search(run, seed, *reads) if list(reads.values()) == [self._slot] else None

    def _is_same(self, search: _Search) -> bool:
        mine, first = (each.run.ranks.argsort() for each in (search, self._first))
        is_alike = search.greatest is self._first.greatest and np.array_equal(mine, first)
        return is_alike and (not self._do_marks_compete or self._is_whole(search))

    def _is_whole(self, search: _Search) -> bool:
        """Do all points take part, and does the seed stand for the first?"""
        first = search.in_rank(search.run.payload, ZERO)
        return self._top.guard is TRUE and (not search.seed or search.seed.payload is first)

    def _with_marks(self, search: _Search, cell: Term) -> list[Term]:
        """The run's guard and value, if `cell` is what it reads."""
        terms = search.run.guard, search.run.value
        return [self._simplified(transform(term, {search.read: cell}.get)) for term in terms]

    @property
    def _do_marks_compete(self) -> bool:
        """May a value that was struck out win again, as a mark of -1 can among logits?"""
        floor, struck = self._first.floor, self._struck
        assert isinstance(floor, Const)
        return struck.value > floor.value and not self._is_below_all(struck)

    def _is_below_all(self, limit: Term) -> bool:
        if self._top.guard is not TRUE or not isinstance(limit, Const):
            return False
        body = self._top.body
        return limit.value < 0 and _is_share(body) or is_sentinel(limit) and not may_be_mask(body)

    def _value(self) -> Term:
        counter, floor = self._slot.turn.counter, self._first.floor
        if self._do_marks_compete:
            floor = select(less(counter, ONE), floor, self._struck)
        value = self._top.value(counter)
        return value if self._is_below_all(floor) else apply("max", floor, value)

    def _payload(self, search: _Search) -> Term:
        top, counter, seed = self._top, self._slot.turn.counter, search.seed

        def unless_seed(place: Term, won: Term, otherwise: Term) -> Term:
            if seed is None or self._is_below_all(seed.value):
                return won
            return select(apply("lt", seed.value, top.value(place)), won, otherwise)

        if not self._do_marks_compete:
            won = search.in_rank(search.run.payload, top.point(counter))
            return unless_seed(counter, won, seed.payload) if seed else won
        # Once nothing beats the marks, the first of the cells that equal a mark wins every turn.
        place = variable(top.count)
        point, last = unless_seed(place, top.point(place), ZERO), integer(extent(top.axis) - 1)
        is_level = any_of(less(place, ONE), apply("le", self._struck, top.value(place)))
        again = reduction("min", (place,), TRUE, select(is_level, point, last))
        is_fresh = any_of(less(counter, ONE), apply("lt", self._struck, top.value(counter)))
        point = select(is_fresh, substitute(point, {place: counter}), again)
        return search.in_rank(search.run.payload, point)


def _flag_update(slot: Slot) -> tuple[Term, Term] | None:
    """(when, the mark) for a flag that is only ever set, or only ever cleared."""
    if (when := change_of(slot.following, slot.term, "or")) is not None:
        return when, TRUE
    stays = change_of(slot.following, slot.term, "and")
    return None if stays is None else (negate(stays), FALSE)


def _is_share(term: Term) -> bool:
    """Is it made of powers and positive constants, as a softmax and a sigmoid are?"""
    if term.op in ("add", "mul", "divide") or is_reduction(term, "add"):
        return all(_is_share(arg) for arg in term.args if arg.kind == "float")
    return term.op in ("exp", "abs") or isinstance(term, Const) and term.value >= 0
