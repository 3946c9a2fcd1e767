"""Scalar promotion: cells of memory that every turn rewrites are solved like the loop's variables.

In `if (x[i] > best[lane]) { best[lane] = x[i]; place[lane] = i; }` neither array has a closed form
alone. Each becomes a `Slot` over its cells, and the rules for variables then see an argmax.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lowering.formula.core.logic import tests_of
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import substitute, transform
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import Term, variable
from lowering.lift.lazy_loads import Resolver
from lowering.lift.memory.carried import Head
from lowering.lift.memory.versions import Memory, Reader, Store, Version, history
from lowering.lift.recurrences.selection import Selection
from lowering.lift.recurrences.slots import Slot, assignment, mentions, slots_in
from lowering.lift.recurrences.solving import solve

_MOST_CELLS = 1 << 31


def is_rewritten(head: Head) -> bool:
    """May different turns store to one cell?"""
    writes, counter = head.writes(), head.turn.counter
    return writes is None or any(counter not in w.address.free or w.address.is_data for w in writes)


def has_contested_store(head: Head) -> bool:
    """Does a search decide whether a store happens, or where a mark is stored?"""
    return any(
        slots_in(write.guard, head.turn) or write.address.is_lazy and write.value.op == "const"
        for write in head.writes() or ()
    )


def solve_promoted(slots: list[Slot], heads: list[Head], facts: Facts) -> dict[Memory, Version]:
    """Solve `slots` and the cells of `heads`. Gives the last contents of those that were solved."""
    turn = heads[0].turn
    for head in filter(is_rewritten, heads):
        head.slot = _slot_of(head)
    resolver = turn.frozen()
    for slot in slots:
        if slot.after is None:
            slot.following = resolver(slot.following, _inside(slot, resolver))
    cells = {head: head.slot for head in heads if head.slot}
    for head, slot in cells.items():
        slot.following = resolver(head.end.at(slot.scope[0]), _inside(slot, resolver))
        own = resolver(slot.term, _inside(slot, resolver))
        slot.following = transform(slot.following, {own: slot.term}.get)
    for slot in cells.values():
        selection = Selection(slot, resolver, _inside(slot, resolver))
        if selection.solve():
            _rewrite(selection.closed, [*slots, *cells.values()], heads, resolver)
    solve([*slots, *cells.values()], facts.none().given(*(s.turn.path for s in cells.values())))
    for head, slot in cells.items():
        head.slot = slot if slot.before is not None else None
    return {
        head.memory: _Solved(head, slot) for head, slot in cells.items() if slot.after is not None
    }


def _rewrite(
    change: Callable[[Term], Term], slots: list[Slot], heads: list[Head], resolver: Resolver
) -> None:
    """Apply `change` to all that a turn leaves behind, in its variables and in its plain stores."""
    for slot in slots:
        slot.following = change(slot.following)
    for head in heads:
        stores = list(history(head.end))
        if head.slot or not stores or stores[-1].previous is not head:
            continue
        end: Version = head
        for store in reversed(stores):
            write = store.write
            guard = resolver(write.guard)
            value = change(resolver(write.value, resolver.no_facts.given(guard)))
            end = Store(end, replace(write, guard=change(guard), value=value, update=None))
        head.ends_with(end)


def _slot_of(head: Head) -> Slot:
    """Its turns are those in which any sharer of the memory runs, so its update has their tests."""
    memory, turn, shared = head.memory, head.turn, frozenset(head.scope)
    cell = variable(_MOST_CELLS if memory.space == "storage" else memory.measure())
    path, guard = (tests_of(x, lambda t: t.free <= shared) for x in (turn.path, turn.guard))
    own_turn = replace(turn, path=path, guard=guard)
    initial = turn.frozen()(head.previous.at(cell))
    cells = memory.measure() if memory.space in ("function", "private") else None
    return Slot(own_turn, (cell, *head.scope), initial, cells=cells)


def _inside(slot: Slot, resolver: Resolver) -> Facts:
    return resolver.no_facts.given(slot.turn.path, slot.turn.guard)


class _Solved(Version):
    """The contents after the loop, from the closed form of `slot`."""

    def __init__(self, head: Head, slot: Slot) -> None:
        assert slot.after is not None
        self._cell, path = slot.scope[0], slot.turn.path
        unwritten = head.previous.at(self._cell, is_result=True)
        # A cell that is only ever assigned is, where no turn does so, one that nobody wrote.
        assigned, last = assignment(slot.following, slot.term), slot.after
        if slot.initial.is_data and assigned and not mentions(assigned[0], slot.term):
            last = transform(last, {slot.initial: unwritten}.get)
        self._values = select(path, slot.after, slot.initial), select(path, last, unwritten)
        super().__init__(head.memory, (self._values[0].free | self._values[1].free) - {self._cell})

    def read(self, reader: Reader) -> Term:
        value = self._values[reader.is_result]
        return reader.resolved(substitute(value, reader.scope | {self._cell: reader.address}))
