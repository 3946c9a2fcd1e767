"""Runs a kernel on symbols, again and again until every loop has a form that works."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from grammar.diagnostics import Diagnostic, Unsupported
from lowering.formula.budget import MOST_STEPS, Budget, TooMuchWork
from lowering.formula.contexts import arrays_in_a_cycle
from lowering.formula.core.arrays import (
    Array,
    Computed,
    Final,
    Input,
    Mapped,
    Output,
    Scattered,
    State,
)
from lowering.formula.core.nodes import Load
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import Substitution
from lowering.formula.core.terms import Term, walk
from lowering.formula.formulas import Formulas
from lowering.formula.indices.domain import normalize
from lowering.formula.output_axes import framed, with_cases_joined
from lowering.formula.simplify import Simplifier
from lowering.launch.step import Step
from lowering.lift.appends import appends
from lowering.lift.finishing import Finisher
from lowering.lift.lazy_loads import NoClosedForm, no_known_reduction
from lowering.lift.loops.choice import Loops
from lowering.lift.loops.fallback import Recurrences
from lowering.lift.loops.initial_reads import reads_initial
from lowering.lift.loops.plan import Plan
from lowering.lift.machine import state as states
from lowering.lift.machine.machine import Machine
from lowering.lift.machine.places import Places
from lowering.lift.memory.accesses import accesses_to
from lowering.lift.memory.carried import Head
from lowering.lift.memory.versions import Memory, version_read, without_storage_tests
from lowering.lift.outputs import cells_of, output_of, reach_of, unpacked
from lowering.lift.races import check_races
from lowering.lift.reach import touched
from lowering.lift.reduction_trees.load_resolver import TreeResolver

_MOST_STEPS_WHEN_UNROLLED = 12_000  # past it, a WHILE is the smaller model too


Result = TypeVar("Result")


class Run:
    """One attempt: the kernel run on symbols, with its loops treated as `plan` says."""

    def __init__(self, step: Step, plan: Plan, budget: Budget) -> None:
        grid = states.Grid(step.dispatch, step.entry.local_size)
        self.state = states.State(grid, Simplifier(budget))
        self.places = Places(step, self.state, self._measure)
        self.recurrences = Recurrences(lambda memory: reads_initial(memory, self.state.events))
        self.resolver, self._last_pass = TreeResolver(budget), TreeResolver(budget)
        self._last_pass.is_last_pass = True
        self._finisher = Finisher(budget)
        self._finished: set[Array] = set()
        self._sizes: dict[tuple[Memory, int], int] = {}
        Machine(step, self.state, self.places, Loops(plan, self.recurrences)).run()

    def _measure(self, memory: Memory, buffer: Input) -> int:
        if (size := cells_of(buffer)) is not None:
            return size
        accesses = accesses_to(memory, self.state.events)
        key = memory, len(accesses)
        if key not in self._sizes:
            reach = reach_of(accesses, buffer, TreeResolver(self.state.budget))
            self._sizes[key] = max(reach[1] + 1, 1) if reach else 1
        return self._sizes[key]

    def formulas(self) -> Formulas:
        self.recurrences.finish()
        check_races(self.state.events, self.state.grid, self.resolver)
        outputs: list[Output] = []
        warnings: list[Diagnostic] = []
        for memory, buffer in self.places.results.items():
            writes = [a for a in accesses_to(memory, self.state.events) if a.value is not None]
            if writes and (
                found := output_of(self.state.versions[memory], buffer, writes, self.resolver)
            ):
                axes, value = self._settled(found[0].axes, found[0].value)
                axes, value = with_cases_joined(axes, value, self._finisher)
                outputs.append(unpacked(replace(found[0], axes=axes, value=value), self._finisher))
                warnings += found[1]
        roots = [(output.value, self._finisher.no_facts) for output in outputs]
        self._require_no_cycle(roots)
        inputs, promises = tuple(self.places.inputs), tuple(self.state.promises.values())
        read, appended = touched(roots), tuple(self._appended())
        for buffer, (first, end) in read.items():
            read[buffer] = first, max(end, self.places.sizes_end.get(buffer, 0))
        return Formulas(inputs, tuple(outputs), read, tuple(warnings), promises, appended)

    def _appended(self) -> Iterator[str]:
        for memory, buffer in self.places.results.items():
            if any(
                appends(
                    self.resolver(access.address), self.resolver(without_storage_tests(access.path))
                )
                for access in accesses_to(memory, self.state.events)
                if access.value is not None and (access.address.is_data or access.path.is_data)
            ):
                yield buffer.name

    def _require_no_cycle(self, roots: list[tuple[Term, Facts]]) -> None:
        """An array in a loop holds all of its turns at once, so no turn may need the one before.

        The rules for closed forms cannot tell, since they do not look inside arrays.
        """
        cycle = arrays_in_a_cycle(term for term, _ in roots)
        for counter, loop in reversed(self.state.loops.items()):
            for array in cycle:
                if isinstance(array, Computed) and counter in array.scope:
                    raise no_known_reduction(loop, array.kind)
        assert not cycle

    def _settled(self, axes: tuple[Term, ...], value: Term) -> tuple[tuple[Term, ...], Term]:
        """With nothing left lazy, here or in the arrays that `value` reads."""
        axes, value = framed(axes, value, self.resolver)
        if value.is_lazy:
            axes, value = framed(axes, value, self._last_pass)
        axes, value = framed(axes, value, self._finisher)
        for term in walk(value):
            if isinstance(head := version_read(term), Head):
                raise head.failure()
            if isinstance(term, Load):
                self._finish(term.cell.array)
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
            array.axes, array.guard, (array.address, array.value), self.resolver.no_facts
        )
        place = Substitution(domain.mapping)
        array.axes, array.guard = domain.axes, self._settled((), domain.guard)[1]
        array.address, array.value = (
            self._settled((), place(x))[1] for x in (array.address, array.value)
        )


def attempted(
    step: Step, finish: Callable[[Run], Result], plan: Plan, whole: Budget | None
) -> Result:
    """A loop that turns out to have no closed form is noted in `plan`, and the run starts again."""
    while True:
        budget = Budget(_MOST_STEPS_WHEN_UNROLLED if plan.recurrent else MOST_STEPS, whole)
        try:
            return finish(Run(step, plan, budget))
        except NoClosedForm as failure:
            if failure.loop in plan.generic:
                message = f"unrecognized pattern: {failure.reason}"
                raise Unsupported(message, failure.loop.span) from None
            plan.demote(failure)
        except TooMuchWork:
            if not plan.recurrent:
                raise
            plan.stop_unrolling()
