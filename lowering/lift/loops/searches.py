"""Loops that stop at the first element which passes a test.

    for (i = 0; i < 50; i++) { if (x[i] == top) { found = i; break; } }

The test needs nothing from earlier turns, so the last turn is `first = min{k | x[k] == top} k`.
The turns before it are a loop with no exit, and that turn, if there is one, is run once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from grammar import ir
from lowering.formula.core.logic import all_of, less, negate
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import Substitution, reduction
from lowering.formula.core.terms import TRUE, variable
from lowering.lift.loops.shapes import Shape
from lowering.lift.loops.turns import assign, run_turn_to_its_end, scalars_of
from lowering.lift.machine.machine import Machine


def run_search(
    machine: Machine, loop: ir.Loop, shape: Shape, summarize: Callable[[Shape], None]
) -> None:
    assert shape.hit is not None and shape.turns is not None
    state, hit, turn = machine.state, shape.hit, variable(shape.turns)
    hits = Substitution({shape.counter: turn})(all_of(shape.guard, hit))
    first = reduction("min", (turn,), hits, turn)
    before = all_of(shape.guard, less(shape.counter, first))
    summarize(replace(shape, guard=before, as_written=conjuncts(negate(hit))))

    def last_turn() -> None:
        scalars = scalars_of(machine, shape.keys)
        assign(machine, shape.keys, [shape.induction(n, first) or x for n, x in enumerate(scalars)])
        implied, at_first = state.implied, Substitution({shape.counter: first})
        known = (*shape.as_written, *conjuncts(hit))
        state.implied = (*implied, *map(at_first, known))
        run_turn_to_its_end(machine, loop)
        state.implied = implied

    machine.branch(reduction("or", (turn,), hits, TRUE), last_turn, lambda: None)
