"""Sums that are kept relative to a running maximum, as the online softmax keeps them.

With `m` the maximum before a turn and `m'` after it, such a sum satisfies, for any `top`,

    next * exp(c * (m' - top)) == old * exp(c * (m - top)) + contribution(top)

and so ends as the plain sum of the contributions at the last maximum. The identity is proved, so
the turn may be spelled in any way.
"""

from __future__ import annotations

import functools

from grammar.frozen import frozen
from lowering.formula.core.logic import negate
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import reduction, substitute, transform
from lowering.formula.core.scalar import apply, identity, select, subtract
from lowering.formula.core.terms import FALSE, REAL_ONE, REAL_ZERO, TRUE, Term, real, unknown, walk
from lowering.formula.floats.algebra import (
    addends,
    factors,
    is_sentinel,
    product,
    with_addends,
    with_factors,
)
from lowering.formula.floats.float_ranges import may_be_mask
from lowering.formula.floats.proofs import Prover, is_proved
from lowering.formula.floats.sentinels import (
    beats_its_seed,
    is_above_sentinels,
    sentinel_cases,
    tested_sentinels,
)
from lowering.lift.lazy_loads import Lazy, Resolver, Turn
from lowering.lift.recurrences.slots import (
    Slot,
    Update,
    as_reduction,
    mentions,
    reads_in,
    reduced,
    slots_in,
)

_RESCALED = "rescaled sum"


def solve_rescaled_slot(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    turn = slot.turn
    if slot.initial.kind != "float":
        return False
    resolver = turn.frozen()
    inside = resolver.no_facts.given(*facts.ordered, turn.guard)
    following = resolver(slot.following, inside)
    own = resolver(slot.term, inside)
    if (update := as_reduction(following, own)) and not slots_in(update.change, turn):
        slot.op, slot.following = update.op, transform(following, {own: slot.term}.get)
        slot.settle(functools.partial(reduced, turn, update, slot.initial))
        return True
    slot.after = rescaled_sum(turn, own, following, slot.initial, resolver, inside)
    slot.op = _RESCALED if slot.after else ""
    return slot.after is not None


def rescaled_sum(
    turn: Turn, old: Term, following: Term, initial: Term, resolver: Resolver, facts: Facts
) -> Term | None:
    """A sum that is kept relative to a running maximum m: each turn scales it by exp(m - m')."""
    for test in _ownership_tests(turn, following):
        if resolver(following, facts.given(negate(test))) is old:
            owned = facts.given(test)
            inner = rescaled_sum(turn, old, resolver(following, owned), initial, resolver, owned)
            return inner and select(test, inner, initial)
    if (mean := _weighted_mean(turn, old, following, initial, resolver, facts)) is not None:
        return mean
    return _relative_sum(turn, old, following, following, initial, resolver, facts)


def _weighted_mean(
    turn: Turn, old: Term, following: Term, initial: Term, resolver: Resolver, facts: Facts
) -> Term | None:
    """Such a sum over another, divided anew at every turn. Times that other, it is such a sum."""
    reads = reads_in(following, turn)
    totals = [t for t in reads if t is not old and reads[t].op == _RESCALED]
    if len(totals) != 1 or (slot := reads[total := totals[0]]).initial is not REAL_ZERO:
        return None
    assert slot.after is not None
    next_total, last_total = (
        _as_read(total, slot, term, resolver, facts) for term in (slot.following, slot.after)
    )
    fresh = _times(transform(following, {old: REAL_ZERO}.get), next_total)
    if fresh is None or mentions(fresh, total) or turn.counter in last_total.free:
        return None
    # The total's value must cancel, so any positive function of the old sum can stand for it.
    some_total = apply("exp", old)
    step = apply("mul", following, next_total)
    step = transform(step, {old: apply("divide", old, some_total), total: some_total}.get)
    weighted = _relative_sum(turn, old, step, fresh, REAL_ZERO, resolver, facts)
    has_run = reduction("or", (turn.counter,), turn.guard, TRUE)
    return weighted and select(has_run, apply("divide", weighted, last_total), initial)


def _times(term: Term, divisor: Term) -> Term | None:
    """`term` * `divisor`, if each of its addends is divided by that."""
    offset, weights = addends(term)
    if offset or any(factors(addend)[2].count(divisor) != 1 for addend in weights):
        return None
    return with_addends(
        term, lambda addend: with_factors(addend, lambda f: REAL_ONE if f is divisor else f)
    )


def _as_read(read: Term, slot: Slot, term: Term, resolver: Resolver, facts: Facts) -> Term:
    """A term of `slot`, for the invocation and the turn at which `read` reads that slot."""
    return resolver(substitute(term, dict(zip(slot.scope, read.args, strict=True))), facts)


def _relative_sum(
    turn: Turn,
    old: Term,
    following: Term,
    fresh: Term,
    initial: Term,
    resolver: Resolver,
    facts: Facts,
) -> Term | None:
    """`fresh` is `following`, or any term that equals it where `old` is zero."""
    reads = reads_in(following, turn)
    peaks = [t for t in reads if t is not old]
    if len({reads[t] for t in peaks}) != 1 or (leader := reads[peaks[0]]).op != "max":
        return None
    assert leader.after is not None
    finals = {_as_read(peak, leader, leader.after, resolver, facts) for peak in peaks}
    if len(finals) > 1 or turn.counter in (final := finals.pop()).free:
        return None
    peak, top = unknown("float"), unknown("float")

    def with_state(term: Term, values: dict[Term, Term]) -> Term:
        return transform(
            term, lambda t: values.get(peak if isinstance(t, Lazy) and t.source is leader else t)
        )

    step = with_state(following, {peak: peak})
    raised = with_state(_as_read(peaks[0], leader, leader.following, resolver, facts), {peak: peak})
    contribution = _at_the_top(with_state(fresh, {old: REAL_ZERO, peak: top}), top)
    seed = _as_read(peaks[0], leader, leader.initial, resolver, facts)
    rescaling = _Rescaling(step, raised, contribution, old, peak, top)
    is_live = is_above_sentinels(final, facts)
    rate = next((c for c in rescaling.rates() if rescaling.holds(c, seed, initial, is_live)), None)
    if rate is None:
        return None
    gap = product(rate, (subtract(seed, final),))
    start = apply("mul", initial, apply("exp", gap))
    return reduced(turn, Update("add", with_state(contribution, {top: final})), start, turn.guard)


def _at_the_top(term: Term, top: Term) -> Term:
    """Simplify for a `top` that no value exceeds."""

    def rule(part: Term) -> Term | None:
        if not part.is_data:
            return part
        if part.op not in ("max", "lt", "le", "eq", "add"):
            return None
        left, right = (_at_the_top(arg, top) for arg in part.args)
        if part.op == "add":
            return (
                REAL_ZERO
                if left is top and right is apply("neg", top)
                else apply("add", left, right)
            )
        if top not in (left, right):
            return apply(part.op, left, right)
        other = right if left is top else left
        if part.op == "max":
            return top
        if is_sentinel(other):  # a test for a row that is masked all along
            is_live = apply("lt", other, top)
            return is_live if part.op != "eq" and right is top else negate(is_live)
        if (part.op, left) == ("lt", top) or (part.op, right) == ("le", top):
            return FALSE if part.op == "lt" else TRUE
        return apply(part.op, left, right)

    return transform(term, rule)


@frozen
class _Rescaling:
    """One turn: `step` is the next sum and `raised` the next maximum, from `old` and `peak`."""

    step: Term
    raised: Term
    contribution: Term
    old: Term
    peak: Term
    top: Term

    def rates(self) -> list[float]:
        """What the old maximum is multiplied by in an exponent."""
        exponents = (part.args[0] for part in walk(self.step) if part.op == "exp")
        found = (addends(exponent)[1].get(self.peak, 0) for exponent in exponents)
        return [rate for rate in dict.fromkeys(found) if rate > 0]

    def holds(self, rate: float, seed: Term, initial: Term, ends_live: bool) -> bool:
        """Is the identity proved, also for the turns in which the maximum is still a sentinel?"""
        tested = tested_sentinels(self.step)
        lows = sentinel_cases(tested, seed) if tested else []
        if not self._is_proved(rate, self.peak, self.top, self.old):
            return False
        for position, low in enumerate(lows):
            if not self._is_proved(rate, low, self.top, self.old, above=lows[-1]):
                return False
            for last in () if ends_live else lows[position:]:
                # If such turns leave a zero as it is, the sum is still the zero that it began as.
                stays_zero = initial is REAL_ZERO and self._is_proved(rate, low, last, REAL_ZERO)
                if not stays_zero and not self._is_proved(rate, low, last, self.old):
                    return False
        return True

    def _is_proved(
        self, rate: float, peak: Term, top: Term, old: Term, above: Term | None = None
    ) -> bool:
        """For a turn that ends `above` a sentinel, or that ends at a `top` which is one."""
        given = {self.peak: peak, self.top: top, self.old: old}
        step, raised, fresh = (
            transform(term, given.get) for term in (self.step, self.raised, self.contribution)
        )

        def relative(value: Term, maximum: Term) -> Term:
            return apply(
                "mul", value, apply("exp", apply("mul", subtract(maximum, top), real(rate)))
            )

        def claim(prover: Prover) -> bool:
            if above is not None and prover.compare(raised, above) <= 0:
                return True
            if top is not self.top and prover.compare(raised, top) != 0:
                return True
            if old is REAL_ZERO and not prover.are_equal(fresh, REAL_ZERO):
                return False
            return prover.are_equal(
                relative(step, raised), apply("add", relative(old, peak), fresh)
            )

        scores = transform(self.raised, {self.peak: identity("max", "float")}.get)
        return is_proved(
            claim,
            (self.old, self.peak, self.top, peak),
            live=(self.peak, self.top),
            has_no_masks=beats_its_seed(scores) is not None or not may_be_mask(scores),
        )


def _ownership_tests(turn: Turn, following: Term) -> list[Term]:
    """Tests that are the same in every turn, and may say whether this sum is kept at all."""
    reached = walk(following, into=lambda part: part.op in ("select", "add", "mul"))
    conditions = [part.args[0] for part in reached if part.op == "select"]
    tests = (test for c in conditions for test in (*conjuncts(c), *conjuncts(negate(c))))
    return [t for t in dict.fromkeys(tests) if turn.counter not in t.free and not t.is_lazy]
