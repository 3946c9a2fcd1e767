"""A sum, or any other reduction, as a flat list of pieces: a body over a guarded box."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from grammar.frozen import frozen
from lowering.formula.core.linear import linear, scaled
from lowering.formula.core.logic import all_of, is_zero, less, negate, tests_of, without
from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.ranges import Facts, bounds, conjuncts
from lowering.formula.core.rewrite import opened, reduction, transform
from lowering.formula.core.scalar import apply, branches, identity, select
from lowering.formula.core.terms import (
    BINDERS,
    ONE,
    REAL_ONE,
    REAL_ZERO,
    TRUE,
    ZERO,
    Term,
    located,
    walk,
)
from lowering.formula.floats.algebra import (
    SENTINEL,
    addends,
    factors,
    is_sentinel,
    product,
    with_addends,
    with_factors,
)
from lowering.formula.floats.float_ranges import is_finite
from lowering.formula.floats.sentinels import is_above_sentinels
from lowering.formula.indices.tabulate import decided
from lowering.formula.reductions import monoids
from lowering.formula.reductions.rerolling import skeleton
from lowering.formula.reductions.summands import may_separate

Simplify = Callable[[Term, Facts], Term]
_MOST_PADDING_TESTS = 4


@frozen
class Piece:
    """`weight` times the reduction of `body`. Only sums have weights."""

    axes: tuple[Term, ...]
    guard: Term
    body: Term
    weight: float = 1

    def term(self, op: str) -> Term:
        whole = reduction(op, self.axes, self.guard, self.body)
        if self.weight == 1:
            return whole
        if whole.kind == "int":
            return scaled(whole, int(self.weight))
        return product(self.weight, (whole,))


class Splitter:
    """Takes a term apart into pieces of `op`. The sentinels of a max or min go to `seeds`.

    `whole` are additions that stay in one piece.
    """

    def __init__(self, op: str, simplify: Simplify, facts: Facts) -> None:
        self.op, self._simplify, self._facts = op, simplify, facts
        self.seeds: list[Term] = []
        self.whole: frozenset[Term] = frozenset()

    def split(self, piece: Piece) -> Iterator[Piece]:
        body, op = piece.body, self.op
        if op == "add" and body.kind == "int" and piece.guard.is_data:
            piece = replace(piece, guard=_unless_zero(piece.guard, body))
        if body is identity(op, body.kind):
            return
        if op in ("min", "max") and is_sentinel(body, op):
            self._seed(piece, TRUE, body)
        elif body.op == op and self._may_split(piece.axes, body):
            for operand in body.args:
                yield from self.split(replace(piece, body=operand))
        elif body.op == "lin" and op == "add" and body.is_data:
            offset, coefficients = linear(body)
            for atom, k in (*coefficients.items(), *([(ONE, offset)] if offset else ())):
                yield from self.split(replace(piece, body=atom, weight=piece.weight * k))
        elif is_reduction(body, op):
            axes, (guard, inner) = opened(body, fresh=True)
            yield from self.split(
                Piece((*piece.axes, *axes), all_of(piece.guard, guard), inner, piece.weight)
            )
        elif found := self._guarded(piece, body):
            yield from self.split(
                replace(piece, guard=all_of(piece.guard, found[0]), body=found[1])
            )
        elif body.op == "tuple":
            yield from self._split_state(piece)
        elif op == "add" and body.kind == "float":
            yield from self._split_product(piece)
        else:
            yield piece

    def _may_split(self, axes: tuple[Term, ...], term: Term) -> bool:
        if term.op != "add" or term.kind != "float" or not term.is_data:
            return True
        return may_separate(term, axes) if axes else term not in self.whole

    def _seed(self, piece: Piece, test: Term, seed: Term) -> None:
        """`seed` takes part if `test` holds at any point of `piece`."""
        takes_part = reduction("or", piece.axes, all_of(piece.guard, test), TRUE)
        takes_part = decided(self._simplify(takes_part, self._facts), self._facts)
        self.seeds.append(select(takes_part, seed, identity(self.op, "float")))

    def _guarded(self, piece: Piece, term: Term) -> tuple[Term, Term] | None:
        """A select against the identity is a guard."""
        for test, kept, other in branches(term):
            if other is identity(self.op, term.kind):
                return test, kept
            is_tail = not test.is_data and piece.axes and test.free.issubset(piece.axes)
            is_floor = is_tail and other.op == "const" and other.kind == "float"
            if self.op in ("min", "max") and (is_floor or is_sentinel(other, self.op)):
                self._seed(piece, negate(test), other)
                return test, kept
        return None

    def _split_product(self, piece: Piece) -> Iterator[Piece]:
        coefficient = factors(piece.body)[0]
        body = located(_with_cancelled_exponents(with_factors(piece.body)), piece.body.span)
        _, above, below = factors(body)
        piece = replace(piece, body=body, weight=piece.weight * coefficient)
        if piece.guard.is_data and not below and not _gathers(body):
            skips = (is_nonzero(f) for f in above if all(is_finite(o) for o in above if o is not f))
            piece = replace(piece, guard=without(piece.guard, all_of(*skips)))
        for position, factor in enumerate(above):
            others = above[:position] + above[position + 1 :]
            if factor not in below and (found := self._guarded(piece, factor)):
                guard = all_of(piece.guard, found[0])
                body = with_factors(body, partial(_swapped, factor, found[1]))
                yield from self.split(replace(piece, guard=guard, body=body))
                return
            is_sum = is_reduction(factor, "add")
            if not is_sum and not (factor.op == "add" and self._may_split(piece.axes, factor)):
                continue
            if not others and not below:
                yield from self.split(piece)
                return
            if (inner := self._absorbing(piece, factor, [*others, *below])) is not None:
                for part in inner:
                    scaled_part = with_factors(body, partial(_swapped, factor, part.body))
                    yield from self.split(replace(part, body=scaled_part))
                return
        padding = self._padding_test(piece.axes, body)
        if padding is None:
            yield piece
        else:
            body = self._simplify(body, self._facts.given(piece.guard, padding))
            yield from self.split(replace(piece, guard=all_of(piece.guard, padding), body=body))

    def _absorbing(self, piece: Piece, inner_sum: Term, others: list[Term]) -> list[Piece] | None:
        """The pieces of a partial sum, if `others` can move inside without making a factor grow."""
        axes = frozenset(piece.axes)
        if axes.isdisjoint(inner_sum.free) or inner_sum in others:
            return None
        moving = frozenset().union(*(t.free for t in others if not axes.isdisjoint(t.free)))
        inner = list(self.split(replace(piece, body=inner_sum)))
        for part in inner:
            above = factors(part.body)[1]
            is_like_the_rest = len(inner) > 1 and len({skeleton(p.body) for p in inner}) == 1
            if len(part.axes) == len(axes) and len(above) < 2 and not is_like_the_rest:
                return None  # such as x - mean, which is no partial sum
            if not any(moving <= factor.free for factor in above):
                return None
        return inner

    def _padding_test(self, axes: tuple[Term, ...], body: Term) -> Term | None:
        """A test on the reduced variables alone, without which the body is zero."""
        variables = frozenset(axes)
        selects = (
            term
            for term in walk(body, into=lambda t: t.op not in BINDERS and t.is_data)
            if term.op == "select" and any(arg.op == "const" for arg in term.args[1:])
        )
        tests = [
            test
            for term in selects
            for test in conjuncts(
                term.args[0] if term.args[2].op == "const" else negate(term.args[0])
            )
            if test.free <= variables and (not test.is_data or _masks_a_score(test, term))
        ]
        for test in list(dict.fromkeys(tests))[:_MOST_PADDING_TESTS]:
            outside = self._simplify(body, self._facts.given(negate(test)))
            if transform(outside, partial(_underflow, self._facts)) is REAL_ZERO:
                return test
        return None

    def _split_state(self, piece: Piece) -> Iterator[Piece]:
        """A state made of the parts of an inner reduction is that reduction."""
        first, second = piece.body.args[:2]
        facts = self._facts.given(piece.guard)
        if self.op == "best" and first.op == "select" and any(map(is_sentinel, first.args)):
            for test, value, _ in branches(first):
                case = monoids.state(value, self._simplify(second, facts.given(test)))
                yield from self.split(replace(piece, guard=all_of(piece.guard, test), body=case))
        elif (
            self.op != "pick"
            and monoids.is_part(second, self.op)
            and self._restates(piece.body, second.args[0], facts)
        ):
            yield from self.split(replace(piece, body=second.args[0]))
        elif self.op == "best" and (states := _seed_and_rival(first, second)):
            for each in states:
                yield from self.split(replace(piece, body=each))
        else:
            yield piece

    def _restates(self, state: Term, inner: Term, facts: Facts) -> bool:
        if self.op == "best":
            values = (state.args[0], monoids.greatest(inner))
            if state.args[0].op == "neg":  # an argmin
                least = monoids.over_states(
                    inner, "min", "float", lambda value, _: apply("neg", value)
                )
                values = (state.args[0].args[0], least)
            first, second = (self._simplify(value, facts) for value in values)
            return first is second
        # A merge that is asked only for its mean has no sums of squares.
        if state.args[1] is not monoids.part("moments", 1, inner) or state.args[2] not in (
            REAL_ZERO,
            monoids.part("moments", 2, inner),
        ):
            return False
        sizes = (state.args[0], self._simplify(monoids.count(inner), facts))
        return sizes[0] is sizes[1] or decided(apply("eq", *sizes), facts) is TRUE


def _swapped(old: Term, new: Term, term: Term) -> Term:
    return new if term is old else term


def _seed_and_rival(value: Term, index: Term) -> list[Term] | None:
    """The two states of which this one is the best, if one is a seed that must be beaten."""
    if index.op != "select" or index.args[0].op != "lt" or index.args[2].is_data:
        return None
    (seed, rival), winner, otherwise = index.args[0].args, *index.args[1:]
    flipped = [apply("neg", x) for x in (rival, seed)]
    if rival.op == "const" and value is apply("neg", apply("min", rival, seed)):
        seed, rival = flipped
    elif seed.op != "const" or value is not apply("max", seed, rival):
        return None
    rank = monoids.ranked_before(otherwise, winner)
    return [monoids.state(seed, rank), monoids.state(rival, winner)]


def _masks_a_score(test: Term, choice: Term) -> bool:
    """As a window that ends at a position does, which arrives at run time."""
    return test.op == "ge0" and bool(test.free) and any(map(is_sentinel, choice.args[1:]))


def _underflow(facts: Facts, term: Term) -> Term | None:
    """exp(sentinel - peak) is zero, if the peak is above every sentinel."""
    if term.op != "exp":
        return None
    offset, weights = addends(term.args[0])
    is_live = all(is_above_sentinels(peak, facts) for peak in weights)
    return REAL_ZERO if offset <= -SENTINEL / 10 and is_live else None


def _with_cancelled_exponents(body: Term) -> Term:
    """exp(x - m) * exp(m - top) == exp(x - top), which joins partial softmax sums."""
    _, above, below = factors(body)
    powers = [factor for factor in above if factor.op == "exp"]
    if len(powers) != 2 or any(power in below for power in powers):
        return body
    for own, rescale in (powers, powers[::-1]):
        offset, weights = addends(rescale.args[0])
        if offset or len(weights) != 2 or sum(weights.values()):
            continue
        peak, top = sorted(weights, key=weights.__getitem__, reverse=True)
        if addends(own.args[0])[1].get(peak) == weights[top]:
            exponent = with_addends(own.args[0], partial(_swapped, peak, top))
            if addends(exponent) == (0, {}):
                exponent = REAL_ZERO
            joined = located(apply("exp", exponent), own.span)
            body = with_factors(body, partial(_swapped, rescale, REAL_ONE))
            return with_factors(body, partial(_swapped, own, joined))
    return body


def rescaled_inside(term: Term) -> Term | None:
    """sum(exp(x - m) * v) * exp(m - top) == sum(exp(x - top) * v), where `top` is a maximum."""
    coefficient, above, below = factors(term)
    sums = [factor for factor in above if is_reduction(factor, "add")]
    powers = [factor for factor in above if factor.op == "exp"]
    if len(sums) != 1 or len(powers) != 1 or not powers[0].free <= sums[0].free:
        return None
    tops = addends(powers[0].args[0])[1]
    if {*sums, *powers} & {*below} or not all(
        t.op == "max" or is_reduction(t, "max") for t in tops
    ):
        return None
    axes, (guard, body) = opened(sums[0])
    both = apply("mul", body, powers[0])
    if (joined := _with_cancelled_exponents(both)) is both:
        return None
    whole = located(reduction("add", axes, guard, joined), sums[0].span)
    rest = with_factors(term, lambda f: {sums[0]: whole, powers[0]: REAL_ONE}.get(f, f))
    return product(coefficient, (rest,))


def is_nonzero(factor: Term) -> Term:
    """Tests that only skip the terms of a sum that this factor makes zero anyway."""
    tests = [apply("eq", factor, REAL_ZERO), apply("eq", REAL_ZERO, factor)]
    positive = apply("lt", REAL_ZERO, factor) if factor.op == "exp" else TRUE
    return all_of(positive, *map(negate, tests)) if factor.is_data else TRUE


def _gathers(term: Term) -> bool:
    """Then a test may be all that keeps an index in range."""
    return any(part.op == "load" and part.args[0].is_data for part in walk(term))


def _unless_zero(guard: Term, summand: Term) -> Term:
    """`guard`, less a test that only skips an integer summand of 0."""
    skips = [negate(is_zero(summand)), *([less(ZERO, summand)] if bounds(summand)[0] >= 0 else [])]
    return tests_of(guard, lambda test: test not in skips)
