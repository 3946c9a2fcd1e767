"""From a dispatch to the formula of each buffer that it writes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from grammar.diagnostics import Diagnostic, Unsupported
from lowering.formula.arrays import Array, Final, Input, Mapped, Output, Scattered, State
from lowering.formula.domain import normalize
from lowering.formula.formulas import Formulas
from lowering.formula.frames import framed
from lowering.formula.rewrite import Substitution
from lowering.formula.simplify import TooMuchWork
from lowering.formula.tabulate import extremes
from lowering.formula.terms import Term, extent, walk
from lowering.launch.step import Step
from lowering.lift import state as states
from lowering.lift.accesses import Access, accesses_to, flattened
from lowering.lift.fallback import Recurrences
from lowering.lift.finishing import Finisher
from lowering.lift.forcing import NoClosedForm
from lowering.lift.initial_reads import reads_initial
from lowering.lift.loops import Loops, Plan
from lowering.lift.machine import Machine
from lowering.lift.memory import Memory
from lowering.lift.network_forcing import NetworkForcer
from lowering.lift.outputs import cells_of, output_of, reach_of, unpacked
from lowering.lift.places import Places
from lowering.lift.races import check_races
from lowering.lift.reach import touched

_NEAR_WORKGROUPS, _MOST_INVOCATIONS = 65_535, 1 << 28
_MOST_STEPS_WHEN_UNROLLED = 12_000  # past it, a WHILE is the smaller model too
Result = TypeVar("Result")


class _Run:
    """One attempt: the kernel run on symbols, with its loops treated as `plan` says."""

    def __init__(self, step: Step, plan: Plan) -> None:
        self.state = states.State(states.Grid(step.dispatch, step.entry.local_size))
        self.places = Places(step, self.state, self._measure)
        self.recurrences = Recurrences(lambda memory: reads_initial(memory, self.state.events))
        self.forcer, self._last_pass, self._finisher = NetworkForcer(), NetworkForcer(), Finisher()
        self._last_pass.is_last_pass = True
        machine = Machine(step, self.state, self.places, Loops(plan, self.recurrences))
        if plan.recurrent:
            machine.most_statements = _MOST_STEPS_WHEN_UNROLLED
            for forcer in (self.forcer, self._last_pass, self._finisher):
                forcer.most_steps = _MOST_STEPS_WHEN_UNROLLED
        self._finished: set[Array] = set()
        machine.run()

    def _measure(self, memory: Memory, buffer: Input) -> int:
        if (size := cells_of(buffer)) is not None:
            return size
        reach = reach_of(accesses_to(memory, self.state.events), buffer, NetworkForcer())
        return max(reach[1] + 1, 1) if reach else 1

    def formulas(self) -> Formulas:
        self.recurrences.finish()
        check_races(self.state.events, self.state.grid, self.forcer)
        outputs: list[Output] = []
        warnings: list[Diagnostic] = []
        for memory, buffer in self.places.results.items():
            writes = [a for a in accesses_to(memory, self.state.events) if a.value is not None]
            if writes and (
                found := output_of(self.state.versions[memory], buffer, writes, self.forcer)
            ):
                axes, value = self._settled(found[0].axes, found[0].value)
                outputs.append(unpacked(replace(found[0], axes=axes, value=value), self._finisher))
                warnings += found[1]
        roots = [(output.value, self._finisher.no_facts) for output in outputs]
        self.recurrences.require_independent_turns(roots)
        return Formulas(tuple(self.places.inputs), tuple(outputs), touched(roots), tuple(warnings))

    def _settled(self, axes: tuple[Term, ...], value: Term) -> tuple[tuple[Term, ...], Term]:
        """With nothing left lazy, here or in the arrays that `value` reads."""
        axes, value = framed(axes, value, self.forcer)
        if value.is_lazy:
            axes, value = framed(axes, value, self._last_pass)
        axes, value = framed(axes, value, self._finisher)
        for term in walk(value):
            if term.op == "lazy":
                raise term.attr.version.failure()
            if term.op == "load":
                self._finish(term.attr.array)
        return axes, value

    def _finish(self, array: Array | None) -> None:
        if array is None or array in self._finished:
            return
        self._finished.add(array)
        match array:
            case Mapped():
                array.axes, array.value = self._settled(array.axes, array.value)
            case Final():
                self._finish(array.state)
            case State():
                self._finish(array.initial)
                self._finish(array.following)
                assert array.loop.condition is not None
                array.loop.condition = self._settled((), array.loop.condition)[1]
            case Scattered():
                self._finish(array.base)
                self._finish_scatter(array)

    def _finish_scatter(self, array: Scattered) -> None:
        domain = normalize(
            array.axes, array.guard, (array.address, array.value), self.forcer.no_facts
        )
        place = Substitution(domain.mapping)
        array.axes, array.guard = domain.axes, self._settled((), domain.guard)[1]
        array.address, array.value = (
            self._settled((), place(x))[1] for x in (array.address, array.value)
        )


def lift(step: Step) -> Formulas:
    formulas = _attempted(step, _Run.formulas)
    if not formulas.outputs:
        message = "unrecognized pattern: the kernel stores nothing to a storage buffer"
        raise Unsupported(
            message, step.entry.function.span, help="check its sizes and its dispatch"
        )
    return formulas


def _attempted(step: Step, finish: Callable[[_Run], Result]) -> Result:
    """A loop that turns out to have no closed form is noted, and the lift starts again."""
    plan = Plan()
    while True:
        try:
            return finish(_Run(step, plan))
        except NoClosedForm as failure:
            if failure.loop in plan.generic:
                message = f"unrecognized pattern: {failure.reason}"
                raise Unsupported(message, failure.loop.span) from None
            plan.demote(failure)
        except TooMuchWork:
            if not plan.recurrent:
                raise
            plan.stop_unrolling()


def smallest_dispatch(step: Step) -> tuple[int | None, int | None, int | None]:
    """The workgroups along each axis that its guards let store: None if any number would."""
    counts: list[int | None] = [None, None, None]
    for position, lanes in enumerate(step.entry.local_size):
        # One axis at a time, and a near horizon first, so that ids do not overflow.
        for horizon in (_NEAR_WORKGROUPS, _MOST_INVOCATIONS // lanes):
            x, y, z = (horizon if n == position else counts[n] or 1 for n in range(3))
            count = functools.partial(_workgroups_that_store, position)
            counts[position] = _attempted(replace(step, dispatch=(x, y, z)), count)
            if counts[position]:
                break
    return counts[0], counts[1], counts[2]


def _workgroups_that_store(position: int, run: _Run) -> int | None:
    group, count, is_used = run.state.grid.groups[position], 1, False
    for event in flattened(run.state.events):
        if isinstance(event, Access) and event.value and event.memory.space == "storage":
            facts = run.forcer.no_facts.given(run.forcer(event.path))
            telling = [event.address, *([event.value] if event.is_atomic else [])]
            tests = [test for test in facts.ordered if event.is_atomic or not test.is_data]
            is_used |= any(group in run.forcer(term).free for term in (*telling, *tests))
            reach = extremes(group, facts)
            count = max(count, reach[1] + 1 if reach else 1)
    return 1 if not is_used else count if count < extent(group) else None
