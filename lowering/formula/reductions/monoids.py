"""Reductions whose state is a tuple. They flatten like sums, and are expanded last of all.

`best` keeps the (value, index) with the greatest value, and of those the least index.
`pick` keeps the (value, rank, payload) with the greatest value, and of those the least rank.
`moments` merges (count, mean, sum of squared deviations).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering.formula.core.index import WORD
from lowering.formula.core.linear import minus, shifted
from lowering.formula.core.logic import less, negate
from lowering.formula.core.nodes import Part
from lowering.formula.core.ranges import INT32, Facts, bounds
from lowering.formula.core.rewrite import opened, reduction, transform
from lowering.formula.core.scalar import apply, identity, join, select, subtract, when_ordered
from lowering.formula.core.terms import REAL_ZERO, Kind, Operation, Term, integer, node, walk

MONOIDS = ("best", "moments")  # the states of a `pick` are pooled later, by `argmax.py`


def state(*parts: Term) -> Term:
    return node(Operation, parts, "tuple", "tuple")


def part(monoid: str, position: int, combined: Term, kind: Kind | None = None) -> Term:
    """`kind` is needed only if `combined` may have no state at all."""
    if combined.op == "tuple":
        return combined.args[position]
    kind = kind or ("int" if monoid == "best" else _kind_at(position, combined))
    return node(Part, (combined,), kind, monoid, position)


def is_part(term: Term, monoid: str) -> bool:
    return isinstance(term, Part) and term.monoid == monoid


def _kind_at(position: int, combined: Term) -> Kind:
    states = (t for t in walk(combined, into=lambda t: t.kind == "tuple") if t.op == "tuple")
    return next((each.args[position].kind for each in states), "float")


def over_states(combined: Term, op: str, kind: Kind, value: Callable[..., Term]) -> Term:
    """`value` of each state that went into `combined`, combined by `op` instead."""
    match combined.op:
        case "tuple":
            return value(*combined.args)
        case "nothing":
            return identity(op, kind)
        case "reduce":
            axes, (guard, body) = opened(combined, fresh=True)
            return reduction(op, axes, guard, over_states(body, op, kind, value))
        case "select":
            then, otherwise = (over_states(arg, op, kind, value) for arg in combined.args[1:])
            return select(combined.args[0], then, otherwise)
    left, right = (over_states(arg, op, kind, value) for arg in combined.args)
    return join(op, left, right)


def greatest(combined: Term) -> Term:
    return over_states(combined, "max", _kind_at(0, combined), lambda value, *_: value)


def maximum(axes: Sequence[Term], guard: Term, value: Term) -> Term:
    """That of negated values is a minimum, so that an argmin negates no tensor."""
    if value.op == "neg":
        return apply("neg", reduction("min", axes, guard, value.args[0]))
    return reduction("max", axes, guard, value)


def reversed_order(value: Term, like: Term | None = None) -> Term:
    """A value that is greater where `value` is less. An integer keeps the range of its type.

    That type is told from `like`, if `value` has too narrow a range to tell it.
    """
    if value.kind == "float":
        return apply("neg", value)
    return minus(integer(WORD - 1 if bounds(like or value)[1] > INT32[1] else -1), value)


def below(left: Term, right: Term) -> Term:
    return less(left, right) if left.kind == "int" else apply("lt", left, right)


def at_most(left: Term, right: Term) -> Term:
    return negate(less(right, left)) if left.kind == "int" else apply("le", left, right)


def count(combined: Term) -> Term:
    return over_states(combined, "add", "float", lambda size, *_: size)


def is_seed(combined: Term) -> bool:
    """Is this a `best` state whose value is a constant?"""
    if combined.op == "best":
        return all(map(is_seed, combined.args))
    if combined.op in ("reduce", "select"):
        return is_seed(combined.args[1])
    return combined.op == "tuple" and combined.args[0].op == "const"


def ranked_before(index: Term, others: Term, facts: Facts | None = None) -> Term:
    """The same 32 bits, as a number that wins every tie with `others`."""
    gap = bounds(minus(index, others), facts)[1]
    return shifted(index, -WORD * -(-gap // WORD)) if gap > 0 else index


def entrants(combined: Term) -> list[Term]:
    """The operands of a `best`."""
    if combined.op == "best":
        return [entrant for arg in combined.args for entrant in entrants(arg)]
    return [combined]


def rivals_in(combined: Term) -> list[Term]:
    return [entrant for entrant in entrants(combined) if not is_seed(entrant)]


def contest_in(choice: Term) -> Term | None:
    """The `best` whose index is `choice`: one of two winners by value, and on a tie the lower."""
    if choice.op != "select" or choice.kind != "int" or choice.is_lazy or not choice.height:
        return None
    if not (compared := _compared(choice.args[0])):
        return None
    one, other = compared[0]

    def outcome(term: Term, smaller: Term, larger: Term, is_tie: bool = False) -> Term:
        if term.op != "select" or {one, other} not in map(set, _compared(term.args[0])):
            return _unwrapped(term)
        test = _unwrapped(when_ordered(term.args[0], smaller, larger, is_tie))
        return select(test, *(outcome(arg, smaller, larger, is_tie) for arg in term.args[1:]))

    indices = outcome(choice, other, one), outcome(choice, one, other)
    tie = outcome(choice, one, other, is_tie=True)
    if tie.op != "min" or {*tie.args} != {*indices} or not all(is_part(i, "best") for i in indices):
        return None
    return join("best", state(one, indices[0]), state(other, indices[1]))


def _compared(condition: Term) -> list[tuple[Term, ...]]:
    tests = walk(condition, into=lambda test: test.op in ("and", "or", "not"))
    return [test.args for test in tests if test.op in ("lt", "le", "eq")]


def _unwrapped(term: Term) -> Term:
    """The index of a winner is a natural number."""

    def rule(inner: Term) -> Term | None:
        if inner.op == "wrap" and is_part(inner.args[0], "best"):
            return inner.args[0]
        return inner if inner.op == "part" or inner.kind == "float" else None

    return transform(term, rule)


def moment(position: int, combined: Term) -> Term:
    """The mean (1) or the sum of squared deviations (2), in two passes of plain sums."""
    size = count(combined)
    weighted = over_states(combined, "add", "float", lambda n, mean, _: apply("mul", n, mean))
    mean = select(apply("eq", size, REAL_ZERO), REAL_ZERO, apply("divide", weighted, size))
    if position == 1:
        return mean

    def spread(n: Term, own_mean: Term, squares: Term) -> Term:
        gap = subtract(own_mean, mean)
        return apply("add", squares, apply("mul", n, apply("mul", gap, gap)))

    return over_states(combined, "add", "float", spread)


def merged_moments(first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, Term, Term]:
    """Chan's formula for the (count, mean, sum of squared deviations) of two sets together."""
    size, gap = apply("add", first[0], second[0]), subtract(second[1], first[1])
    shift = apply("divide", apply("mul", gap, second[0]), size)
    spread = apply("mul", apply("mul", gap, shift), first[0])
    squares = apply("add", apply("add", first[2], second[2]), spread)
    return size, apply("add", first[1], shift), squares
