"""The most turns of a loop whose integers start as constants, and in which data only chooses.

    var lo = 0u; var hi = 50u;
    while (lo < hi) { let m = (lo + hi) / 2; if (x[m] <= v) { lo = m + 1; } else { hi = m; } }

Every state that any outcome of the tests on data can lead to is followed. Here none is left after
six turns, so the loop can be unrolled.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from grammar import ir
from grammar.walk import closure
from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.logic import without
from lowering.formula.core.terms import DATA_SOURCES, Integer, Term, walk
from lowering.lift.loops.plan import MOST_UNROLLED_TURNS
from lowering.lift.loops.shapes import Shape
from lowering.lift.loops.turns import forget, run_turn_to_its_end, scalars_of, undone
from lowering.lift.machine.machine import Machine, Trial

_MOST_TESTS = 3
_MOST_STATES = 1 << 18


def turns_of_any_outcome(machine: Machine, loop: ir.Loop, shape: Shape) -> int | None:
    """None if some outcome takes too many turns to unroll, or if data has no say in the exit."""
    if shape.memories:
        return None
    start = machine.state.path
    with undone(machine):
        forget(machine, shape.keys, [])
        unknowns, machine.trial = scalars_of(machine, shape.keys), Trial([], lambda: None, False)
        goes_on = without(run_turn_to_its_end(machine, loop), start)
        following = dict(zip(unknowns, scalars_of(machine, shape.keys), strict=True))
        machine.trial = None
    first = {
        x: n.value for x, n in zip(unknowns, shape.initial, strict=True) if isinstance(n, Integer)
    }
    while lost := [x for x in first if _open_tests([following[x]], first) is None]:
        del first[lost[0]]
    needed = closure([goes_on], lambda term: (following[x] for x in walk(term) if x in first))
    first = {x: first[x] for x in walk(*needed) if x in first}
    steps = [following[x] for x in first]
    tests = _open_tests([goes_on, *steps], first)
    if not first or not tests or len(tests) > _MOST_TESTS:
        return None
    states = np.array([list(first.values())])
    for turn in range(1, MOST_UNROLLED_TURNS + 1):
        reached = []
        for outcome in itertools.product((np.False_, np.True_), repeat=len(tests)):
            evaluate = Evaluator(dict(zip((*first, *tests), (*states.T, *outcome), strict=True)))
            stays, *columns, _ = np.broadcast_arrays(
                *map(evaluate, (goes_on, *steps)), states[:, 0]
            )
            reached.append(np.stack(columns, axis=1)[stays])
        states = np.unique(np.concatenate(reached), axis=0)
        if not 0 < len(states) <= _MOST_STATES:
            return None if len(states) else turn
    return None


def _open_tests(roots: Sequence[Term], known: Collection[Term]) -> list[Term] | None:
    """The tests that `known` does not decide. None if `roots` depend on more than those."""

    def is_open(term: Term) -> bool:
        return term not in known and (term.op in DATA_SOURCES or term.op == "var")

    def is_test(term: Term) -> bool:
        is_atom = term.kind == "bool" and term.op not in ("and", "or", "not")
        numbers = walk(term, into=lambda part: part is term or part.kind != "bool")
        return is_atom and any(map(is_open, numbers))

    parts = list(walk(*roots, into=lambda term: not is_test(term)))
    if any(is_open(part) and not is_test(part) for part in parts):
        return None
    return list(filter(is_test, parts))
