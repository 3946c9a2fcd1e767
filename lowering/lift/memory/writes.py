"""One store by many invocations, and neighbouring stores as the lanes of one."""

from __future__ import annotations

import math
from dataclasses import replace

from grammar.diagnostics import Span
from grammar.frozen import frozen
from lowering.formula.core import bits
from lowering.formula.core.linear import linear
from lowering.formula.core.scalar import join
from lowering.formula.core.terms import Term, walk
from lowering.formula.reductions.rerolling import Pattern, roll
from lowering.lift.recurrences.slots import Update


@frozen
class Write:
    """For each point of `axes` (loops outermost first) where `guard` holds, store `value`.

    With an `op`, `value` is combined into the cell instead, as an `Update` is. `update` is the one
    that a plain write amounts to, and `old` the term for what the cell held.
    """

    axes: tuple[Term, ...]
    guard: Term
    address: Term
    value: Term
    span: Span
    op: str | None = None
    signed: bool | None = None
    update: Update | None = None
    old: Term | None = None
    epoch: int = 0

    def combined(self, old: Term, change: Term) -> Term:
        assert self.op
        old = Update(self.op, change, self.signed).start(bits.as_kind(old, change.kind))
        return join(self.op, old, change)


def as_lanes(lanes: list[tuple[Write, Pattern]]) -> list[Write]:
    writes = [write for write, _ in lanes]
    rolled = roll([pattern for _, pattern in lanes]) if len(lanes) > 1 else None
    if rolled is None or not rolled.is_affine:
        return writes
    if any(term.op == "table" for term in walk(rolled.guard)):
        guards = dict.fromkeys(write.guard for write in writes)
        if 1 < len(guards) < len(writes) - 1:  # such as whole vectors, and a tail
            return [
                w for g in guards for w in as_lanes([lane for lane in lanes if lane[0].guard is g])
            ]
    first, (address, value, change) = writes[0], rolled.terms
    update = first.update and replace(first.update, change=change)
    axes = (*first.axes, *rolled.axes)
    return [
        replace(
            first,
            axes=axes,
            guard=rolled.guard,
            address=address,
            value=value,
            update=update,
            old=None,
        )
    ]


def stay_apart(write: Write, gap: int) -> bool:
    """Whether two stores `gap` cells apart, each in a loop of its own, never meet."""
    return write.op is not None or abs(gap) < math.gcd(*linear(write.address)[1].values())
