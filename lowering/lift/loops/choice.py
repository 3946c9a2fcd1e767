"""A loop's body runs once, on a counter; failing that it is unrolled, or becomes a WHILE."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from grammar import ir
from grammar.diagnostics import Unsupported
from lowering.formula.core.logic import all_of
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import FALSE, Term, extent, integer
from lowering.formula.indices.tabulate import may_hold
from lowering.lift.lazy_loads import NoClosedForm
from lowering.lift.loops.bisection import turns_of_any_outcome
from lowering.lift.loops.effects import effects_of
from lowering.lift.loops.plan import MOST_UNROLLED_TURNS, Plan
from lowering.lift.loops.searches import run_search
from lowering.lift.loops.shapes import Shape, shape_of
from lowering.lift.loops.summary import summarize
from lowering.lift.loops.turns import assign, exits_to, forget, run_turn, scalars_of, undone
from lowering.lift.machine.cooperation import found_in_cell
from lowering.lift.machine.machine import Machine
from lowering.lift.machine.state import Arrival
from lowering.lift.machine.values import Pointer, Value, zero
from lowering.lift.memory.versions import Memory

MOST_CONCRETE_TURNS = 64
_MOST_TURNS_LOOKED_AT = 16
_MOST_UNROLLED_SEARCH = 4


class Loops:
    def __init__(
        self, plan: Plan, as_recurrence: Callable[[Machine, ir.Loop, Shape, NoClosedForm], None]
    ) -> None:
        self._plan, self._as_recurrence = plan, as_recurrence
        self._is_inside = False

    def __call__(self, machine: Machine, loop: ir.Loop) -> None:
        frame, registers = machine.frame, machine.state.registers
        keys, memories = self._carried(machine, loop)
        if effects_of(loop).returns:
            registers[frame.has_returned] = FALSE
            keys.append(frame.has_returned)
            if frame.function.result is not None:
                registers.setdefault(frame, zero(frame.function.result))
                keys.append(frame)
        if machine.trial:
            if machine.trial.enters_loops:
                self._look_inside(machine, loop)
            forget(machine, keys, memories)
        else:
            self._run(machine, loop, keys, memories)
        if effects_of(loop).returns and machine.state.path is not FALSE:
            returned = machine.state.registers[frame.has_returned]
            assert isinstance(returned, Term)
            if not returned.is_data:
                returned = machine.state.simplify(returned, machine.state.facts)
            machine.branch(returned, machine.leave_function, lambda: None)
            machine.state.registers[frame.has_returned] = FALSE

    def _look_inside(self, machine: Machine, loop: ir.Loop) -> None:
        """Run the first turn for its reads, and of the outermost such loop all that surely run."""
        path, is_nested = machine.state.path, self._is_inside
        self._is_inside = True
        with undone(machine), exits_to(machine, []):
            for _ in range(1 if is_nested else _MOST_TURNS_LOOKED_AT):
                run_turn(machine, loop)
                if machine.state.path is not path:
                    break
        self._is_inside = is_nested

    def _carried(self, machine: Machine, loop: ir.Loop) -> tuple[list[Hashable], list[Memory]]:
        variables = []
        for root in effects_of(loop).written:
            pointer: Value = machine.values[root] if isinstance(root, ir.Symbol) else Pointer(root)
            assert isinstance(pointer, Pointer)
            variables.append(pointer.variable)
        variables = list(dict.fromkeys(variables))
        keys: list[Hashable] = [v for v in variables if machine.places.is_register(v)]
        return keys, [memory for v in variables for memory in machine.places.memories(v)]

    def _run(
        self, machine: Machine, loop: ir.Loop, keys: list[Hashable], memories: list[Memory]
    ) -> None:
        if effects_of(loop).retries:
            _exchange_once(machine, loop, [key for key in keys if key in effects_of(loop).guesses])
            return
        plan, shape = self._plan, shape_of(machine, loop, keys, memories)
        turns = shape.turns
        plan.turns[loop] = max(plan.turns.get(loop, 0), turns or 0)
        if turns == 0:
            return
        _refuse_if_endless(loop, shape, machine.state.path)
        can_unroll = shape.is_concrete if turns is None else turns <= MOST_UNROLLED_TURNS
        if loop in plan.generic:
            self._as_recurrence(machine, loop, shape, plan.generic[loop])
        elif turns and turns > 1 and shape.is_complete and loop not in plan.recurrent:
            summarize(machine, loop, shape, plan)
        elif shape.hit and turns and turns > _MOST_UNROLLED_SEARCH and loop not in plan.recurrent:
            run_search(machine, loop, shape, lambda part: summarize(machine, loop, part, plan))
        elif turns is None and (most := turns_of_any_outcome(machine, loop, shape)):
            plan.recurrent.setdefault(loop, _unbounded(loop))
            _unroll(machine, loop, most, is_bound=True)
        elif can_unroll:
            if not shape.is_complete and not shape.is_concrete:
                plan.recurrent.setdefault(loop, _unbounded(loop))
            _unroll(machine, loop, turns or MOST_CONCRETE_TURNS, is_bound=turns is not None)
        else:
            self._as_recurrence(machine, loop, shape, _unbounded(loop))


def _exchange_once(machine: Machine, loop: ir.Loop, guesses: list[Hashable]) -> None:
    """A compare-exchange loop, as its one turn that succeeds."""
    # A constant is only a first guess, which the retries replace with what the cell holds.
    first = scalars_of(machine, guesses)
    seen = [found_in_cell(loop.span, x.kind) if x.op == "const" else x for x in first]
    assign(machine, guesses, seen)
    machine.is_retrying = True
    _unroll(machine, loop, 1)
    machine.is_retrying = False


def _refuse_if_endless(loop: ir.Loop, shape: Shape, path: Term) -> None:
    if shape.turns is None and shape.is_complete:
        last = extent(shape.counter) - 1
        still_running = all_of(path, substitute(shape.guard, {shape.counter: integer(last)}))
        if not still_running.is_data and may_hold(still_running):
            message = f"this loop never ends, or runs for more than {last:,} turns"
            raise Unsupported(message, loop.span, help="check its condition and its step")


def _unbounded(loop: ir.Loop) -> NoClosedForm:
    return NoClosedForm(loop, "loop/data-dependent-length", "its number of turns depends on data")


def _unroll(machine: Machine, loop: ir.Loop, most: int, is_bound: bool = False) -> None:
    """With `is_bound`, no turn after the first `most` has any effect."""
    exits: list[Arrival] = []

    def turns() -> None:
        for _ in range(most):
            run_turn(machine, loop)
            if machine.state.path is FALSE:
                return
        if is_bound:
            return
        if machine.is_retrying:  # the exchange has succeeded, so only the loop's test runs again
            machine.block(loop.body[:1])
        else:
            run_turn(machine, loop)
        if machine.state.path is not FALSE:
            raise _unbounded(loop)

    with exits_to(machine, exits):
        machine.landing(exits, turns)
