"""From a dispatch to the formula of each buffer that it writes."""

from __future__ import annotations

from grammar.diagnostics import Unsupported
from lowering.formula.budget import Budget
from lowering.formula.formulas import Formulas
from lowering.launch.step import Step
from lowering.lift.attempts import Run, attempted
from lowering.lift.loops.plan import Plan


def lift(step: Step, budget: Budget | None = None) -> Formulas:
    formulas = attempted(step, Run.formulas, Plan(), budget)
    if not formulas.outputs:
        message = "unrecognized pattern: the kernel stores nothing to a storage buffer"
        raise Unsupported(
            message, step.entry.function.span, help="check its sizes and its dispatch"
        )
    return formulas
