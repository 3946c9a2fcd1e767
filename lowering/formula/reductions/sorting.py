"""The greatest few of a run of values, in order, and the test that a term only compares."""

from __future__ import annotations

from collections.abc import Callable

from grammar.frozen import frozen
from lowering.formula.core.linear import linear
from lowering.formula.core.rewrite import bind
from lowering.formula.core.scalar import identity
from lowering.formula.core.terms import Term, integer, located

_INFINITIES = (identity("max", "float"), identity("min", "float"))


@frozen
class Top:
    """The `count` greatest of `body` along `axis`. Where `guard` fails, it is minus infinity."""

    axis: Term
    guard: Term
    body: Term
    count: int

    def value(self, place: Term) -> Term:
        return self._at("sorted", place)

    def point(self, place: Term) -> Term:
        """Of equal values, the first comes first."""
        return self._at("argmax", place)

    def _at(self, op: str, place: Term) -> Term:
        args = (self.guard, self.body, place, integer(self.count))
        return located(bind(op, "sorted", (self.axis,), args), self.body.span)


def only_compares(term: Term, is_operand: Callable[[Term], bool]) -> bool:
    """Is `term` one of its operands, chosen by nothing but their order?

    Then running it once for each order of the operands shows what it does for all numbers.
    """
    seen: set[tuple[Term, Callable[[Term], bool]]] = set()

    def check(role: Callable[[Term], bool], *parts: Term) -> bool:
        fresh = [part for part in parts if (part, role) not in seen]
        seen.update((part, role) for part in fresh)
        return all(map(role, fresh))

    def is_choice(part: Term) -> bool:
        if part.op == "select":
            return check(is_test, part.args[0]) and check(is_choice, *part.args[1:])
        if part.op in ("min", "max") and part.is_lazy:
            return check(is_choice, *part.args)
        if part.op == "lazy" and not check(is_position, part.args[0]):
            return False
        return part in _INFINITIES or is_operand(part)

    def is_test(part: Term) -> bool:
        if part.op in ("and", "or", "not"):
            return check(is_test, *part.args)
        if part.op in ("lt", "le", "eq"):
            return check(is_choice, *part.args)
        if part.op not in ("ge0", "eq0"):
            return not part.is_data
        offset, weights = linear(part.args[0])
        sides = [atom.args[0] if atom.op == "wrap" else atom for atom in weights]
        is_order = sorted(weights.values()) == [-1, 1] and offset in (0, -(part.op == "ge0"))
        if is_order and all(side.op == "lazy" for side in sides):
            return check(is_choice, *sides)
        return check(is_position, part.args[0])

    def is_position(part: Term) -> bool:
        """An integer that only the outcomes of tests decide."""
        if part.op == "select":
            return check(is_test, part.args[0]) and check(is_position, *part.args[1:])
        is_arithmetic = part.op in ("lin", "wrap", "min", "max")
        return not part.is_data or is_arithmetic and check(is_position, *part.args)

    return is_choice(term)
