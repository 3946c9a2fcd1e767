"""The values that a loop carries from one turn to the next, and the forms of their updates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grammar.frozen import frozen
from grammar.walk import closure
from lowering.formula.core.index import wrap
from lowering.formula.core.linear import coefficient_of, minus, plus
from lowering.formula.core.logic import all_of, any_of, less, negate, without
from lowering.formula.core.nodes import Signed
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import rebuild, reduction, substitute, transform
from lowering.formula.core.scalar import identity, join, select, update_of
from lowering.formula.core.terms import (
    BINDERS,
    FALSE,
    TRUE,
    Operation,
    Term,
    extent,
    located,
    node,
    variable,
    walk,
)
from lowering.formula.floats.algebra import addends, without_addends
from lowering.lift.lazy_loads import Lazy, Resolver, Turn, lazy, no_known_reduction

_OPS = {
    "float": ("add", "max", "min", "mul"),
    "int": ("add", "max", "min", "mul", "bit_or", "bit_and", "bit_xor"),
    "bool": ("or", "and"),
}


@dataclass(eq=False)
class Slot:
    """One scalar that a loop carries. Its terms are over `scope`, which has the loop's counter.

    `before` is its value at the top of a turn, and `after` its value when the loop has ended.
    """

    turn: Turn
    scope: tuple[Term, ...]
    initial: Term
    following: Term = FALSE
    before: Term | None = None
    after: Term | None = None
    op: str = ""
    takes_first: bool = False  # `initial` is only a stand-in, which any first value replaces
    cells: int | None = (
        0  # of a local array, whose index is first in `scope`; None for shared memory
    )

    @functools.cached_property
    def term(self) -> Term:
        return lazy(self, self.scope, self.initial.kind)

    def resolve(self, args: Sequence[Term], resolver: Resolver, facts: Facts) -> Term | None:
        if resolver.is_frozen(self.turn):
            return None
        with resolver.inside(self) as is_cycle:
            if is_cycle or self.before is None:
                raise no_known_reduction(self.turn.loop, self.initial.kind)
            return resolver(
                substitute(self.before, dict(zip(self.scope, args, strict=True))), facts
            )

    def settle(self, closed: functools.partial[Term]) -> None:
        """`closed(guard)` is the value after the turns at which the guard holds."""
        self.before, self.after = before_and_after(self.turn, closed)


def before_and_after(turn: Turn, closed: Callable[[Term], Term]) -> tuple[Term, Term]:
    """`closed` of a guard for the turns before this one, and of the guard for all of them."""
    counter, now = turn.counter, variable(extent(turn.counter))
    after = closed(turn.guard)
    return substitute(closed(all_of(turn.guard, less(counter, now))), {now: counter}), after


def reads_in(term: Term, turn: Turn) -> dict[Term, Slot]:
    """Each read in `term` of a value that the loop carries, with its slot."""
    lazies = (part for part in walk(term, into=lambda part: part.is_lazy) if isinstance(part, Lazy))
    reads = {x: x.source for x in lazies if isinstance(x.source, Slot)}
    return {x: slot for x, slot in reads.items() if slot.turn.counter is turn.counter}


def slots_in(term: Term, turn: Turn) -> list[Slot]:
    return list(reads_in(term, turn).values())


def needed_by(slot: Slot) -> list[Slot]:
    """`slot`, and each slot that its next value depends on."""
    return closure([slot], lambda member: slots_in(member.following, slot.turn))


def mentions(term: Term, part: Term) -> bool:
    return any(found is part for found in walk(term, into=lambda found: found.is_data))


def with_plain_extremes(term: Term) -> Term:
    """`if (is_valid && v > best) { best = v; }` as max(best, select(is_valid, v, -infinity))."""

    @functools.cache
    def visit(part: Term) -> Term:
        if not part.is_lazy or part.op == "lazy" or part.op in BINDERS:
            return part
        args = tuple(map(visit, part.args))
        part = part if args == part.args else rebuild(part, args)
        if part.op == "select" and part.kind == "float" and part.args[2].is_lazy:
            condition, value, held = part.args
            for test in conjuncts(condition):
                inner = select(test, value, held)
                if inner.op in ("max", "min") and inner.args == (held, value):
                    nothing = identity(inner.op, "float")
                    return join(inner.op, held, select(without(condition, test), value, nothing))
        return part

    return visit(term)


def change_of(following: Term, old: Term, op: str) -> Term | None:
    """`change` such that following == op(old, change), where `change` does not mention `old`."""
    change: Term | None
    if following.kind == "bool" and following is not old:
        others = [part for part in following.args if part is not old]
        is_update = following.op == op and len(others) < len(following.args)
        change = (all_of if op == "and" else any_of)(*others) if is_update else None
    elif following.op == "select" and not mentions(following.args[0], old):
        then, otherwise = (change_of(branch, old, op) for branch in following.args[1:])
        change = then and otherwise and select(following.args[0], then, otherwise)
    else:
        change = update_of(following, old, op)
    if change is None and op == "add" and following.op == "add" and mentions(following, old):
        weights = addends(following)[1]
        change = without_addends(following, {old}) if weights.get(old) == 1 else None
    return None if change is None or mentions(change, old) else change


@frozen
class Update:
    """The next value is op(old, change). An integer `min` or `max` says how it reads `old`."""

    op: str
    change: Term
    signed: bool | None = None

    def start(self, old: Term) -> Term:
        return old if self.signed is None else wrap(old, self.signed)


def as_reduction(following: Term, old: Term) -> Update | None:
    for op in _OPS[following.kind]:
        if (change := change_of(following, old, op)) is not None:
            return Update(op, change)
    parts = walk(following, into=lambda part: part.is_data) if old.kind == "int" else ()
    for exact in [p for p in parts if isinstance(p, Signed) and (p.op, p.args) == ("wrap", (old,))]:
        compared = transform(following, {exact: exact, old: exact}.get)
        for op in ("max", "min"):
            if (change := change_of(compared, exact, op)) is not None and not mentions(change, old):
                return Update(op, change, exact.signed)
    return None


def assignment(following: Term, old: Term) -> tuple[Term, Term] | None:
    """(when, value) such that following == select(when, value, old), where `value` is new."""
    if following is old:
        return FALSE, old
    if following.op == "select":
        condition = following.args[0]
        then, otherwise = (assignment(branch, old) for branch in following.args[1:])
        if then and otherwise:
            when = select(condition, then[0], otherwise[0])
            values = [value for test, value in (then, otherwise) if test is not FALSE]
            return when, select(condition, values[0], values[-1])
    if following.op == "lin" and coefficient_of(following, old) == 1:
        step = minus(following, old)  # how a guarded integer update is kept
        if step.op == "select":
            branches = (plus(old, branch) for branch in step.args[1:])
            return assignment(node(Operation, (step.args[0], *branches), "select", "int"), old)
    return None if mentions(following, old) else (TRUE, following)


def only_where(term: Term, test: Term, otherwise: Term) -> Term | None:
    """`value` such that term == select(test, value, otherwise)."""
    if test is TRUE:
        return term
    for value in term.args[1:] if term.op == "select" else ():
        if term in (select(test, value, otherwise), select(negate(test), otherwise, value)):
            return value
    return None


def reduced(turn: Turn, update: Update, initial: Term, guard: Term) -> Term:
    whole = located(reduction(update.op, (turn.counter,), guard, update.change), turn.loop.span)
    return located(join(update.op, update.start(initial), whole), turn.loop.span)


def last_written(turn: Turn, initial: Term, when: Term, value: Term, guard: Term) -> Term:
    counter, guard = turn.counter, all_of(guard, when)
    last = substitute(value, {counter: reduction("max", (counter,), guard, counter)})
    return select(reduction("or", (counter,), guard, TRUE), last, initial)
