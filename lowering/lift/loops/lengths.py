"""How long a loop can run whose length comes from a buffer.

The caller promises that such a length keeps the kernel's reads inside their buffers. So
`for (j = 0; j < n[0]; j++) { ... keys[16 * j + d] ... }` runs at most 70 turns if `keys` has 70
rows, and from then on `n[0] <= 70` is known to the loops that follow.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

from grammar.frozen import frozen
from lowering.formula.core.index import WORD, extreme
from lowering.formula.core.linear import (
    affine,
    coefficient_of,
    data_part,
    exact_quotient,
    linear,
    minus,
    plus,
    scaled,
    shifted,
    stride_along,
    without_atom,
)
from lowering.formula.core.logic import all_of, at_least_zero, negate, without
from lowering.formula.core.nodes import Div, Signed, loads_of
from lowering.formula.core.ranges import INT32, Facts, bounds, conjuncts
from lowering.formula.core.rewrite import Substitution, substitute, transform
from lowering.formula.core.terms import FALSE, TRUE, ZERO, Term, extent, integer, walk
from lowering.formula.indices.cases import as_division, is_never_negative
from lowering.formula.indices.tabulate import extremes
from lowering.lift.loops.trips import slope
from lowering.lift.machine.state import State

_ROUNDING = 1 << 16  # the largest block that a length is rounded to


@frozen
class Read:
    """A read at byte `offset` of a buffer of `size` bytes, in the turns where `test` holds."""

    test: Term
    offset: Term
    size: int


def promised_facts(state: State) -> Facts:
    """What holds on the current path, if the caller keeps the promises of the loops so far."""
    kept = (fact for path, fact in state.promised if without(path, state.path) is TRUE)
    return state.facts.given(*kept)


def plain_guard(guard: Term, counter: Term, state: State) -> Term:
    """`guard` as bounds on the counter that need no wrap and no division, where that can be had.

    A length that keeps the promise leaves room to be rounded up, as in `b < (n + 15) / 16`.
    """
    guard = _without_signs(transform(guard, _without_wrap), state)
    promised = promised_facts(state)

    def plain(test: Term) -> Term:
        if test.op != "ge0" or not test.is_data:
            return test
        form = transform(test.args[0], as_division)
        if coefficient_of(form, counter) == 1:  # start just where the loop before has ended
            first = minus(counter, form)
            if (last := promised.bounds(first)[1]) < min(bounds(first)[1], extent(counter)):
                return at_least_zero(minus(counter, extreme("min", first, integer(last))))
        for atom, k in linear(form)[1].items():
            if isinstance(atom, Div) and k == 1:
                return at_least_zero(plus(atom.args[0], scaled(minus(form, atom), atom.divisor)))
        return test

    return all_of(*map(plain, conjuncts(guard)))


def _without_wrap(term: Term) -> Term | None:
    """`last + 1` keeps its wrap in a u32, since a `last` of -1 is a usual way to say "none"."""
    if term.op != "wrap" or not isinstance(term, Signed) or not term.is_data:
        return None
    inner = transform(term.args[0], _without_wrap)
    low, high = bounds(inner)
    if term.signed:
        return inner if INT32[0] - _ROUNDING <= low and high <= INT32[1] + _ROUNDING else None
    return inner if low > 1 and high < WORD + _ROUNDING else None


def _without_signs(guard: Term, state: State) -> Term:
    """An i32 division has a case for a negative length, with which no turn runs anyway."""
    choices = (term.args[0] for term in walk(guard) if term.op == "select")
    for test in [test for choice in choices for test in conjuncts(choice) if test.op == "ge0"]:
        plain = transform(guard, {test: FALSE}.get)
        if all(_is_false(each, state.facts.given(test)) for each in (guard, plain)):
            guard = plain
    return guard


def _is_false(guard: Term, facts: Facts) -> bool:
    tests = (negate(test) for test in conjuncts(guard) if test.op == "ge0")
    return guard is FALSE or any(is_never_negative(test.args[0], facts) for test in tests)


def tail_start(reads: Sequence[Read], guard: Term, counter: Term) -> Term | None:
    """Where `for (i = 0; i < n % 8; i++) { x[n / 8 * 8 + i] }` begins, counted in its turns."""
    for read in reads:
        moving = data_part(read.offset)
        step = coefficient_of(read.offset, counter)
        if step > 0 and moving.is_data and {*loads_of(moving)} == {*loads_of(guard)}:
            return exact_quotient(moving, step)
    return None


def sure_reads(reads: Sequence[Read], guard: Term, state: State) -> Iterator[Read]:
    """The reads that each turn makes, in every lane or else in the first."""
    facts, lanes = state.facts.given(guard), state.grid.lanes
    first_lane = Substitution(dict.fromkeys(lanes, ZERO))
    lanes_run_alike = (guard.free | state.path.free).isdisjoint(lanes)
    for read in reads:
        if state.simplify(read.test, facts) is TRUE:
            yield read
        elif lanes_run_alike and state.simplify(first_lane(read.test), facts) is TRUE:
            yield Read(TRUE, first_lane(read.offset), read.size)


def turns_within(reads: Sequence[Read], guard: Term, counter: Term, facts: Facts) -> int | None:
    counts = (_turns_within(read, guard, counter, facts) for read in reads)
    return min((count for count in counts if count is not None), default=None)


def turns_of_first_lane(
    reads: Sequence[Read], guard: Term, counter: Term, state: State
) -> int | None:
    """In `for (i = lane; i < n; i += 64)` no lane runs longer than the first."""
    lanes = [lane for lane in state.grid.lanes if lane in guard.free]
    signs = (
        slope(t.args[0], lane) if t.op == "ge0" else None
        for t in conjuncts(guard)
        for lane in lanes
    )
    if state.path.free.isdisjoint(lanes) and all(sign in (0, -1) for sign in signs):
        place = Substitution(dict.fromkeys(lanes, ZERO))
        reads, guard = [Read(TRUE, place(r.offset), r.size) for r in reads], place(guard)
    return turns_within(reads, guard, counter, state.facts)


def promise(reads: Sequence[Read], guard: Term, counter: Term, turns: int, state: State) -> None:
    """Note that the loop has ended after `turns`, or sooner for a lane that starts further in."""
    ended = [substitute(guard, {counter: integer(turns)})]
    lanes = guard.free.intersection(state.grid.lanes)
    if len(lanes) == 1 and lanes.isdisjoint(state.path.free):
        (lane,) = lanes

        def is_shorter(number: int) -> bool:
            place = Substitution({lane: integer(number)})
            own = [Read(TRUE, place(read.offset), read.size) for read in reads]
            count = turns_within(own, place(guard), counter, state.facts)
            return count is not None and count < turns

        ended.append(substitute(ended[0], {lane: ZERO}))
        number = bisect.bisect_left(range(extent(lane)), True, key=is_shorter)
        if number < extent(lane):
            ended.append(substitute(guard, {counter: integer(turns - 1), lane: integer(number)}))
    state.promised += [(state.path, state.simplify(negate(test))) for test in ended]


def within_promise(guard: Term, state: State) -> Term:
    """`i < n` and also `i < 700`, if `n` is at most that: the last turn may be a ragged one."""
    facts, limits = promised_facts(state), []
    for form in (test.args[0] for test in conjuncts(guard) if test.op == "ge0" and test.is_data):
        length = data_part(form)
        if (most := facts.bounds(length)[1]) < bounds(length)[1] and len(form.free) > 1:
            limits.append(at_least_zero(shifted(minus(form, length), most)))
    return all_of(guard, *limits)


def _before_wrapping(term: Term) -> Term | None:
    """An index such as `(64 * turn + d) / 2` leaves its buffer long before the dividend wraps."""
    is_counted = term.op == "wrap" and not term.is_data and bounds(term.args[0])[0] >= 0
    return term.args[0] if is_counted else None


def _turns_within(read: Read, guard: Term, counter: Term, facts: Facts) -> int | None:
    offset, size = transform(read.offset, _before_wrapping), read.size
    step, rest = stride_along(offset, counter), without_atom(offset, counter)
    if step <= 0 or offset.is_data or not (reach := extremes(rest, facts)):
        return None

    def turns_from(start: int) -> int:
        return max(0, (size - 1 - start) // step + 1)

    # The reader that starts furthest in bounds them all only if it surely runs, and as long.
    tests = [test for test in (*conjuncts(guard), *facts.ordered) if test.is_data]
    own_lengths = (part for part in walk(*tests) if part.op in ("load", "lazy") and part.free)
    if any(own_lengths) or any(not test.free.isdisjoint(rest.free) for test in tests):
        return turns_from(reach[0])
    # Its reads may be thrown away too, as a prefetch is, so a whole row is always allowed.
    strides = linear(rest)[1]
    pitches = [abs(k) for k in strides.values() if abs(k) > step]
    low, high = facts.bounds(affine(0, {atom: k for atom, k in strides.items() if abs(k) <= step}))
    row = -(-min(pitches) // step) if pitches and high - low < step else turns_from(reach[0])
    return max(turns_from(reach[1]), min(row, turns_from(reach[0])))
