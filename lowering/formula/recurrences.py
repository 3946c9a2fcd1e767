"""Questions about a loop with no closed form: which states it needs, and whether it unrolls."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.formula.contexts import arrays_behind, arrays_in, definition
from lowering.formula.core.arrays import Array, Mapped, Recurrence, Scattered, State
from lowering.formula.core.linear import row_major, scaled, volume
from lowering.formula.core.nodes import Load, loads_of
from lowering.formula.core.terms import walk

_MOST_TURNS = 256
_MOST_TERMS = 16_000  # of all turns together
_MOST_PLACED_CELLS = 1 << 22


def reachable(*wanted: State) -> list[State]:
    """The states of one loop that are needed to compute the `wanted` ones."""
    seen = {*wanted, *arrays_behind(term for state in wanted for term, _ in definition(state))}
    return [state for state in wanted[0].loop.states if state in seen]


def placed_store(state: State) -> Scattered | None:
    """The one store by which a turn changes `state`, if the turn alone says which cells it uses."""
    store = state.following and _copied(state.following)
    if not isinstance(store, Scattered) or _copied(store.base) is not state:
        return None
    values = (other.following.value for other in state.loop.states if other.following)
    reads = [x.args[0] for x in loads_of(store.value, *values) if x.cell.array is state]
    places = [store.guard, store.address, *reads]
    by_turn = all(load.cell.array is state.loop.states[0] for load in loads_of(*places))
    sizes = (state.length, *(volume(place.free) for place in places))
    return store if by_turn and max(sizes) <= _MOST_PLACED_CELLS else None


def _copied(copy: Mapped) -> Array | None:
    value, own_cell = copy.value, scaled(row_major(copy.axes), 32)
    return value.cell.array if isinstance(value, Load) and value.args[0] is own_cell else None


def can_unroll(loop: Recurrence, states: Sequence[State]) -> bool:
    """Is it arithmetic on floats, for a number of turns that is known and modest?

    A turn must compute no array on its way, as an inner loop or a scatter by data would.
    """
    carried = [state for state in states if state is not loop.states[0]]
    values = [(placed_store(s) or s.following).value for s in carried if s.following]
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
