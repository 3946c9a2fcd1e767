"""From a dispatch to the formula of each buffer that it writes."""

from __future__ import annotations

from contextlib import suppress

from grammar.diagnostics import Unsupported
from lowering.formula.budget import Budget
from lowering.formula.contexts import arrays_behind, arrays_in, with_definitions
from lowering.formula.core.arrays import Final, State
from lowering.formula.core.terms import walk
from lowering.formula.formulas import Formulas
from lowering.formula.recurrences import can_unroll, reachable
from lowering.launch.step import Step
from lowering.lift.attempts import Run, attempted
from lowering.lift.loops.plan import Plan

_FEWEST_TURNS, _TERMS_PER_TURN = 3, 3


def lift(step: Step, budget: Budget | None = None) -> Formulas:
    plan = Plan()
    formulas = attempted(step, Run.formulas, plan, budget)
    if _is_spelled_out(formulas, plan):
        plan.stop_unrolling()
        with suppress(Unsupported):
            rolled = attempted(step, Run.formulas, plan, budget)
            formulas = rolled if _has_only_cells(rolled) else formulas
    if not formulas.outputs:
        message = "unrecognized pattern: the kernel stores nothing to a storage buffer"
        raise Unsupported(
            message, step.entry.function.span, help="check its sizes and its dispatch"
        )
    return formulas


def _is_spelled_out(formulas: Formulas, plan: Plan) -> bool:
    """Is each turn of a loop that was unrolled on symbols still there, not merged into a sum?"""
    turns = max((plan.turns[loop] for loop in plan.recurrent), default=0)
    if turns < _FEWEST_TURNS or plan.generic:
        return False
    roots = with_definitions([output.value for output in formulas.outputs])
    return sum(term.kind == "float" for term in walk(*roots)) >= _TERMS_PER_TURN * turns


def _has_only_cells(formulas: Formulas) -> bool:
    """Are its loops recurrent cells, which give a smaller graph if unrolled on whole arrays?

    Such a loop multiplies its state by a matrix, or stores to an output in each turn.
    """
    arrays = arrays_behind(output.value for output in formulas.outputs)
    finals = [array.state for array in arrays if isinstance(array, Final)]
    states = [array for array in arrays if isinstance(array, State)] + finals
    sums = (t for s in states if s.following for t in walk(s.following.value) if t.op == "reduce")
    is_cell = any(state.name in formulas.writes for state in finals) or any(
        isinstance(array, State) and array.kind == "float" for array in arrays_in(sums)
    )
    loops = {state.loop: [s for s in finals if s.loop is state.loop] for state in finals}
    return is_cell and all(can_unroll(loop, reachable(*wanted)) for loop, wanted in loops.items())
