"""Questions about a loop with no closed form: which states it needs, and whether it unrolls."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.formula.contexts import arrays_behind, arrays_in, definition
from lowering.formula.core.arrays import Array, Recurrence, State
from lowering.formula.core.nodes import Load
from lowering.formula.core.terms import walk

_MOST_TURNS = 256
_MOST_TERMS = 16_000  # of all turns together


def reachable(*wanted: State) -> list[State]:
    """The states of one loop that are needed to compute the `wanted` ones."""
    seen: set[Array] = set(wanted)
    stack: list[Array] = list(wanted)
    while stack:
        for term in walk(*(term for term, _ in definition(stack.pop()))):
            if isinstance(term, Load) and term.cell.array not in seen:
                seen.add(term.cell.array)
                stack.append(term.cell.array)
    return [state for state in wanted[0].loop.states if state in seen]


def can_unroll(loop: Recurrence, states: Sequence[State]) -> bool:
    """Is it arithmetic on floats, for a number of turns that is known and modest?

    A turn must compute no array on its way, as an inner loop or a scatter would.
    """
    carried = [state for state in states if state is not loop.states[0]]
    values = [state.following.value for state in carried if state.following]
    terms = [term for term in walk(*values) if term.is_data]
    others = [t for array in arrays_in(values) if array not in states for t, _ in definition(array)]
    return (
        loop.turns is not None
        and loop.turns <= _MOST_TURNS
        and loop.turns * len(terms) <= _MOST_TERMS
        and all(state.kind == "float" for state in carried)
        and any(term.op in ("add", "mul") for term in terms)
        and arrays_behind(others).keys().isdisjoint(loop.states)
    )
