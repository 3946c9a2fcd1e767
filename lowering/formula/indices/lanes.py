"""Undoes vector lanes that cut across the rows of a broadcast.

A kernel that adds a row of 18 to each row of a matrix, four elements at a time, lifts to one case
for each lane. The addresses of all lanes are tabulated, and fitted to the element's number.

    y[i<9, j<4] = select(j >= 2, a[4i + j] + b[4i + j - 18 * ((2i + 1) // 9)], ...)
    y[n<36]     = a[n] + b[n % 18]
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.formula.core.arrays import Cell
from lowering.formula.core.linear import volume
from lowering.formula.core.nodes import Binder, Div, Load, loads_of
from lowering.formula.core.rewrite import at_each_point, rebuild, transform
from lowering.formula.core.terms import ZERO, Term, variable, walk
from lowering.formula.indices.tabulate import in_digits, table_of

_MOST_LANES = 4
_MOST_POINTS = 1 << 23
_MOST_DIGITS = 6
_MOST_TERMS = 200


def without_lanes(axes: Sequence[Term], value: Term) -> tuple[Term, Term] | None:
    """One axis for all of `axes`, and `value` over it, if its lanes differ only in addresses."""
    cut = next((n for n in range(1, len(axes)) if volume(axes[n:]) <= _MOST_LANES), None)
    if cut is None or volume(axes) > _MOST_POINTS:
        return None
    terms = list(walk(value))
    if len(terms) > _MOST_TERMS or value.is_lazy or not value.free <= set(axes):
        return None
    if any(isinstance(term, Binder) for term in terms):
        return None
    if not any(isinstance(term, Div) and term.free for term in terms):
        return None
    cases = [at(value) for at in at_each_point(axes[cut:])]
    columns: dict[Cell, list[np.ndarray]] = {}
    for case in cases:
        loads = loads_of(case)
        if len({load.cell for load in loads}) < len(loads) or any(x.args[0].is_data for x in loads):
            return None
        for load in loads:
            columns.setdefault(load.cell, []).append(table_of(load.args[0], axes[:cut]))
    templates = {_readdressed(case, dict.fromkeys(columns, ZERO)) for case in cases}
    if len(templates) > 1 or any(template.free for template in templates):
        return None
    number, addresses = variable(volume(axes)), {}
    for cell, tables in columns.items():
        if len(tables) < len(cases) or not (
            fit := _in_digits(np.stack(tables, -1).ravel(), number)
        ):
            return None
        addresses[cell] = fit
    return number, _readdressed(cases[0], addresses)


def _readdressed(value: Term, addresses: dict[Cell, Term]) -> Term:
    return transform(
        value, lambda t: rebuild(t, (addresses[t.cell],)) if isinstance(t, Load) else None
    )


def _in_digits(values: np.ndarray, number: Term) -> Term | None:
    """values[number], as an affine form in its digits. The first digit need not come out even."""
    rest, sizes = values, list[int]()
    while len(rest) > 1 and len(sizes) < _MOST_DIGITS:
        breaks = np.flatnonzero(np.diff(rest, 2))
        sizes.insert(0, int(breaks[0]) + 2 if breaks.size else len(rest))
        rest = rest[:: sizes[0]]
    return in_digits(values, number, sizes)
