"""Memory that a loop writes: its contents at the top of a turn, and after the last one."""

from __future__ import annotations

import functools
from dataclasses import replace

from lowering.formula.core.linear import minus, shifted, stride_along
from lowering.formula.core.logic import all_of, at_least_zero, less, without
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import Substitution, reduction, substitute
from lowering.formula.core.scalar import join, select
from lowering.formula.core.terms import FALSE, ZERO, Term, extent, variable, walk
from lowering.formula.indices.counting import interval
from lowering.formula.indices.tabulate import may_hold
from lowering.lift.lazy_loads import NoClosedForm, Resolver, Turn, lazy
from lowering.lift.memory.versions import Reader, Store, Version, reads_memory
from lowering.lift.memory.writes import Write
from lowering.lift.recurrences.slots import Slot, as_reduction


class Head(Version):
    """The contents at the top of a turn. `end` is those at its end, once the body has run.

    `slot` stands for the cells, if they are promoted to values that the loop carries.
    """

    def __init__(self, previous: Version, turn: Turn, scope: frozenset[Term]) -> None:
        super().__init__(previous.memory, scope.union(previous.scope, turn.counter.free))
        self.previous, self.turn = previous, turn
        self.end: Version = self
        self.slot: Slot | None = None
        self._writes: list[Write] | None = None

    def ends_with(self, end: Version) -> None:
        self.end, self._writes = end, None

    def writes(self) -> list[Write] | None:
        """One turn's writes in order, with inner loops closed; None if one has no such form."""
        if self._writes is None:
            found: list[Write] = []
            version = self.end
            while version is not self:
                if isinstance(version, Closed):
                    version = version.as_stores or version
                if isinstance(version, Store):
                    version = version.rolled
                if not isinstance(version, Store):
                    return None
                found.append(version.write)
                version = version.previous
            self._writes = [self._as_scan(found[0])] if len(found) == 1 else found[::-1]
        return self._writes

    def _as_scan(self, write: Write) -> Write:
        """`y[i] = y[i - 1] + x[i]` carries its sum in memory: it stores a prefix of the changes."""
        counter, guard = self.turn.counter, self.turn.guard
        turns = interval(counter, guard)
        is_every_turn = (
            turns and turns.first is ZERO and counter not in without(write.guard, guard).free
        )
        if write.op or write.axes != self.memory.sharers or not is_every_turn:
            return write
        if not (slope := stride_along(write.address, counter)):
            return write
        before = shifted(write.address, -slope)
        if (update := as_reduction(write.value, self.at(before))) is None:
            return write
        op, change, earlier = update.op, update.change, variable(extent(counter))
        rename = Substitution({counter: earlier})
        prefix = reduction(op, (earlier,), at_least_zero(minus(counter, earlier)), rename(change))
        first = self.previous.at(substitute(before, {counter: ZERO}))
        return replace(write, value=join(op, update.start(first), prefix), update=None)

    def written_earlier(self, write: Write, address: Term, resolver: Resolver) -> Term:
        """A test that holds if `write` stored to `address` in an earlier turn than this."""
        counter = self.turn.counter

        def as_store() -> tuple[Store, Term]:
            earlier = variable(extent(counter))
            rename = Substitution({counter: earlier})
            guard, target = rename(write.guard), rename(write.address)
            axes = (earlier, *write.axes)
            return Store(
                self.previous, replace(write, axes=axes, guard=guard, address=target)
            ), earlier

        store, earlier = resolver.once((self, write), as_store)
        inverse = store.inverse(resolver)
        if inverse.hit is FALSE:
            return FALSE
        test = all_of(inverse.hit, less(inverse.writer[earlier], counter))
        return substitute(test, {self.memory.cell: address})

    def is_untouched(self, reader: Reader) -> bool:
        """Has no earlier turn written the cell that `reader` asks for?"""
        resolver, writes = reader.resolver, self.writes()
        with resolver.inside((self, "addresses")) as is_cycle:
            if is_cycle or writes is None:
                return False
            for write in writes:
                test = reader.place(self.written_earlier(write, self.memory.cell, resolver))
                if is_possible(test, resolver, reader.facts):
                    return False
        return True

    def read(self, reader: Reader) -> Term | None:
        resolver, counter = reader.resolver, self.turn.counter
        if self.slot:
            return reader.resolved(
                lazy(self.slot, (reader.address, *reader.scope.values()), self.memory.kind)
            )
        if resolver.is_frozen(self.turn):
            return None
        if self.is_untouched(reader):
            return reader.resolved(reader.older(self.previous))
        if not resolver.is_last_pass:  # until then a reader's guard may yet discard a stale value
            return None
        with resolver.inside(self) as is_cycle:
            if is_cycle:
                return None
            cell = self.memory.cell
            just_before = substitute(self.end.at(cell), {counter: shifted(counter, -1)})
            value = select(at_least_zero(shifted(counter, -1)), just_before, self.previous.at(cell))
            return reader.resolved(reader.place(value))

    def failure(self) -> NoClosedForm:
        reason = f"it reads values of `{self.memory.name}` that earlier turns left there"
        return NoClosedForm(self.turn.loop, f"loop/{self.memory.space}-memory-recurrence", reason)


def is_possible(test: Term, resolver: Resolver, facts: Facts) -> bool:
    test = resolver(test, facts)
    if test is FALSE:
        return False
    static = (part for part in (*conjuncts(test), *facts.ordered) if not part.is_data)
    return may_hold(all_of(*static))


class Closed(Version):
    """The contents after the loop."""

    def __init__(self, head: Head) -> None:
        scope = frozenset((*head.scope, *head.end.scope)) - {head.turn.counter}
        super().__init__(head.memory, scope)
        self.head = head

    @functools.cached_property
    def as_stores(self) -> Version | None:
        """The loop's counter as one more axis of each write, where the order allows it."""
        head, turn = self.head, self.head.turn
        writes = head.writes()
        if writes is None:
            return None
        writes = [_accumulating(write) for write in writes]
        resolver = turn.new_resolver(turn.enclosing)
        for position, write in enumerate(writes):
            if not write.op and turn.counter not in write.address.free and self._rereads(write):
                return None
            facts = resolver.no_facts.given(write.guard)
            for later in writes[position + 1 :]:
                if write.op and (write.op, write.signed) == (later.op, later.signed):
                    continue
                if is_possible(
                    head.written_earlier(later, write.address, resolver), resolver, facts
                ):
                    return None
        version = head.previous
        for write in writes:
            version = Store(
                version, replace(write, axes=(turn.counter, *write.axes), update=None, old=None)
            )
        return version

    def _rereads(self, write: Write) -> bool:
        return any(reads_memory(term, self.memory) for term in walk(write.value))

    def read(self, reader: Reader) -> Term:
        if self.as_stores is None:  # the next attempt promotes its cells
            raise self.head.failure()
        return reader.resolved(reader.older(self.as_stores))


def _accumulating(write: Write) -> Write:
    """`m[a] = op(m[a], x)` needs no order between turns."""
    if (update := write.update) is None:
        return write
    return replace(write, op=update.op, value=update.change, signed=update.signed)
