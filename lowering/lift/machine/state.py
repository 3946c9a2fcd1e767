"""The state of all invocations at one point of the kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from grammar.ir import Loop
from lowering.formula.budget import Budget
from lowering.formula.core.linear import combine, row_major
from lowering.formula.core.logic import all_of, either, without
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.terms import FALSE, TRUE, Term, extent, variable
from lowering.formula.simplify import Simplifier
from lowering.lift.lazy_loads import Turn
from lowering.lift.machine.values import Value, chosen
from lowering.lift.memory.accesses import Event
from lowering.lift.memory.versions import Memory, Version

Registers = dict[Hashable, Value]


class Grid:
    """The invocations of a dispatch, as variables for the x, y and z of each id."""

    def __init__(self, dispatch: Sequence[int], local_size: Sequence[int]) -> None:
        self.groups = tuple(map(variable, dispatch))
        self.lanes = tuple(map(variable, local_size))
        self.local_index = row_major(self.lanes[::-1])
        self.global_ids = tuple(
            combine(0, ((group, extent(lane)), (lane, 1)))
            for group, lane in zip(self.groups, self.lanes, strict=True)
        )
        pairs = zip(self.groups[::-1], self.lanes[::-1], strict=True)
        self.everyone = tuple(axis for pair in pairs for axis in pair if axis.op == "var")

    def sharers(self, space: str) -> tuple[Term, ...]:
        """The ids in which the invocations that share a memory differ."""
        if space == "workgroup":
            return tuple(axis for axis in self.everyone if axis in self.lanes)
        return self.everyone if space == "storage" else ()


@frozen
class Arrival:
    """The invocations that jump to some place, with their variables."""

    path: Term
    registers: Registers


@dataclass
class State:
    """`path` holds for the invocations that are here. Memory is guarded by it, never forked."""

    grid: Grid
    simplify: Simplifier
    path: Term = TRUE
    implied: tuple[Term, ...] = ()  # tests that the path implies, in a way that no range shows
    registers: Registers = field(default_factory=dict)
    versions: dict[Memory, Version] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    turns: tuple[Turn, ...] = ()
    loops: dict[Term, Loop] = field(default_factory=dict)  # each that ran once, by its counter
    epoch: int = 0
    promises: dict[Hashable, Diagnostic] = field(default_factory=dict)
    promised: list[tuple[Term, Term]] = field(default_factory=list)  # (path, what holds on it)

    @property
    def budget(self) -> Budget:
        return self.simplify.budget

    @property
    def facts(self) -> Facts:
        return self.simplify.no_facts.given(self.path)

    @property
    def context(self) -> tuple[Term, ...]:
        """Every variable that a value may depend on here."""
        return (*self.grid.everyone, *(turn.counter for turn in self.turns))

    def instance(self, memory: Memory) -> tuple[Term, ...]:
        return tuple(axis for axis in self.context if axis not in memory.sharers)

    def decide(self, condition: Term) -> Term:
        """`condition`, less what the path settles. Tests on data are left as they are."""
        facts = self.facts
        tests = (t if t.is_data else self.simplify(t, facts) for t in conjuncts(condition))
        return without(all_of(*(test for test in tests if test not in self.implied)), self.path)

    def leave(self) -> Arrival:
        arrival = Arrival(self.path, self.registers)
        self.path, self.registers = FALSE, dict(self.registers)
        return arrival

    def gather(self, start: Term, arrivals: Sequence[Arrival], *, is_everyone: bool) -> None:
        """Join paths that parted at `start`. `is_everyone`: none has gone elsewhere."""
        arrivals = [arrival for arrival in arrivals if arrival.path is not FALSE]
        if not arrivals:
            self.path = FALSE
            return
        path, registers = arrivals[-1].path, dict(arrivals[-1].registers)
        for arrival in reversed(arrivals[:-1]):
            condition = without(without(arrival.path, start), path)
            for key, value in arrival.registers.items():
                other = registers.setdefault(key, value)
                if other is not value:
                    registers[key] = chosen(condition, value, other)
            if not is_everyone:
                path = either(arrival.path, path)
            else:
                path = without(path, without(path, arrival.path))
        self.path, self.registers = start, registers
        if not is_everyone:
            self.path = all_of(start, self.decide(path))
