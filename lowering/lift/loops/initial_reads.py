"""Whether a kernel that keeps a buffer in a generic loop needs what the buffer held before."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.formula.core.arrays import State
from lowering.formula.core.linear import volume
from lowering.formula.core.logic import all_of
from lowering.formula.core.nodes import Load, loads_of
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.terms import ZERO, Term, by_age, walk
from lowering.formula.indices.tabulate import table_of, with_limits_as_variables
from lowering.lift.memory.accesses import Access, Event, accesses_to
from lowering.lift.memory.versions import Memory

_MOST_POINTS = 1 << 22


def reads_initial(memory: Memory, events: Sequence[Event]) -> bool:
    """False only if tables show that every cell is written before it is read."""
    accesses = accesses_to(memory, events)
    if memory.space != "storage" or any(a.is_atomic for a in accesses):
        return True
    reads = [number for number, access in enumerate(accesses) if access.value is None]
    if not reads:
        return False
    tables = [_touches(access) for access in accesses]
    for number in reads:
        if (read := tables[number]) is None:
            return True
        counter, cells, turns = read
        covered = np.zeros(len(cells), bool)
        for position, write in enumerate(tables):
            if write is None or accesses[position].value is None or not write[1].size:
                continue
            if not _surely_runs(accesses[position], accesses[number]):
                continue
            order = np.lexsort((write[2], write[1]))
            first = order[np.searchsorted(write[1][order], cells).clip(max=len(order) - 1)]
            is_earlier = (
                write[2][first] < turns + (position < number)
                if write[0] is counter
                else position < number
            )
            covered |= (write[1][first] == cells) & is_earlier
        if not covered.all():
            return True
    return False


def _surely_runs(write: Access, read: Access) -> bool:
    """Has `write` no test on data but those that `read` has too, and that never change?"""
    tests = conjuncts(write.path)
    for test, plain in zip(tests, with_limits_as_variables(tests), strict=True):
        loads = (part for part in loads_of(test))
        may_change = test.is_lazy or any(isinstance(x.cell.array, State) for x in loads)
        if plain.is_data and (may_change or test not in conjuncts(read.path)):
            return False
    return True


def _touches(access: Access) -> tuple[Term, np.ndarray, np.ndarray] | None:
    """The counter of the outermost generic loop, and the cell and the turn of each touch."""
    counters = [
        t
        for t in walk(access.path)
        if isinstance(t, Load) and isinstance(t.cell.array, State) and t.cell.array.limits
    ]
    counter = min(counters, key=lambda term: term.serial, default=ZERO)
    turn, address, *tests = with_limits_as_variables(
        [counter, access.address, *conjuncts(access.path)]
    )
    guard = all_of(*(test for test in tests if not test.is_data))
    axes = by_age(turn.free | address.free | guard.free)
    if address.is_data or volume(axes) > _MOST_POINTS:
        return None
    live = table_of(guard, axes)
    return counter, table_of(address, axes)[live], table_of(turn, axes)[live]
