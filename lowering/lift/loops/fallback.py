"""The generic form of a loop: all invocations as one tensor, with a mask of those still running."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from grammar import ir
from lowering.formula.core import bits
from lowering.formula.core.arrays import Final, Recurrence, State
from lowering.formula.core.linear import plus, row_major, scaled, shifted, volume
from lowering.formula.core.logic import all_of, less
from lowering.formula.core.rewrite import reduction, substitute
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import TRUE, ZERO, Kind, Term, constant, integer, variable
from lowering.lift.lazy_loads import NoClosedForm
from lowering.lift.loops.shapes import Shape
from lowering.lift.loops.turns import assign, run_turn_to_its_end, scalars_of
from lowering.lift.machine.machine import Machine
from lowering.lift.memory.versions import Contents, Memory, Version, as_array, from_cell

_UNBOUNDED_TURNS = 1 << 24


class Recurrences:
    """The size of a storage buffer is known last, so the states are completed by `finish`.

    `reads_initial` says whether the kernel reads what a memory held before the dispatch.
    """

    def __init__(self, reads_initial: Callable[[Memory], bool]) -> None:
        self._reads_initial = reads_initial
        self._unfinished: list[Callable[[], None]] = []

    def finish(self) -> None:
        for complete in self._unfinished:
            complete()

    def __call__(self, machine: Machine, loop: ir.Loop, shape: Shape, why: NoClosedForm) -> None:
        state = machine.state
        if state.turns and any(memory.space == "storage" for memory in shape.memories):
            raise NoClosedForm(state.turns[-1].loop, why.key, why.reason)
        recurrence, start, context = (
            Recurrence(loop.span, why.reason, why.key),
            state.path,
            state.context,
        )
        most = shape.turns or _UNBOUNDED_TURNS
        counter = _Carried(recurrence, "turn", "int", (), (0, most))
        counter.define(ZERO, shifted(counter.current, 1))
        within = less(counter.current, integer(most))
        guard = all_of(within, substitute(shape.guard, {shape.counter: counter.current}))
        alive = (
            None
            if shape.turns and shape.is_complete
            else _Carried(recurrence, "running", "bool", context)
        )
        active = all_of(start, guard, alive.current if alive else TRUE)

        scalars = [
            _Carried(recurrence, "carried", initial.kind, context) for initial in shape.initial
        ]
        current = [shape.induction(n, counter.current) or s.current for n, s in enumerate(scalars)]
        assign(machine, shape.keys, current)
        before = {memory: state.versions[memory] for memory in shape.memories}
        arrays = {
            memory: _Carried(recurrence, memory.name, memory.kind, state.instance(memory))
            for memory in before
        }
        state.versions.update((m, array.contents(m, array.state)) for m, array in arrays.items())
        state.path = active

        going_on = run_turn_to_its_end(machine, loop)

        state.path = start
        for scalar, initial, new in zip(
            scalars, shape.initial, scalars_of(machine, shape.keys), strict=True
        ):
            scalar.define(
                select(start, initial, constant(0, initial.kind)),
                select(active, new, scalar.current),
            )
        assign(machine, shape.keys, [scalar.last for scalar in scalars])
        for memory, array in arrays.items():
            self._unfinished.append(
                functools.partial(self._complete, array, before[memory], state.versions[memory])
            )
            state.versions[memory] = array.contents(memory, array.final)
        recurrence.condition = within
        recurrence.turns = None if alive or shape.guard.is_data else shape.turns
        if alive:
            alive.define(
                start, select(less(counter.current, shape.skipped), alive.current, going_on)
            )
            recurrence.condition = all_of(within, reduction("or", context, TRUE, alive.current))

    def _complete(self, array: _Carried, before: Version, after: Version) -> None:
        cell = variable(before.memory.measure())
        array.axes = (*array.axes, cell)
        array.define(before.at(cell, not self._reads_initial(before.memory)), after.at(cell))


class _Carried:
    def __init__(
        self,
        loop: Recurrence,
        name: str,
        kind: Kind,
        axes: Sequence[Term],
        limits: tuple[int, int] | None = None,
    ) -> None:
        self.axes, self._kind = tuple(axes), kind
        self.state = State(
            name,
            loop.span,
            "float" if kind == "float" else "int",
            volume(axes),
            loop,
            limits=limits,
        )
        kind, length = self.state.kind, self.state.length
        self.final = Final(name, loop.span, kind, length, self.state, scope=self.axes)
        self.current, self.last = (self._read(a, row_major(axes)) for a in (self.state, self.final))
        loop.states.append(self.state)

    def _read(self, array: State | Final, index: Term) -> Term:
        return from_cell(bits.read(array, index), self._kind)

    def contents(self, memory: Memory, array: State | Final) -> Version:
        first = scaled(row_major(self.axes), memory.measure()) if self.axes else ZERO
        return Contents(memory, lambda cell, _: self._read(array, plus(first, cell)), first.free)

    def define(self, initial: Term, following: Term) -> None:
        state = self.state
        state.length = self.final.length = volume(self.axes)
        state.initial, state.following = (
            as_array(state.name, state.loop.span, self.axes, x) for x in (initial, following)
        )
