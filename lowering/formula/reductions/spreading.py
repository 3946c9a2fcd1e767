"""A window over an image with gaps between its pixels, which is a transposed convolution.

In goes a multiple of an address, which is affine, and the points at which it is read. Out come the
address itself and its guard. With a stride of 2, twice the address `y - k + 1` is read where it is
even and in range: that is `(y - k + 1) // 2`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.formula.core.index import floor_divide, modulo
from lowering.formula.core.linear import combine, exact_quotient, linear, row_major, shifted, volume
from lowering.formula.core.logic import all_of, in_range, is_zero
from lowering.formula.core.terms import Term, extent
from lowering.formula.indices.tabulate import table_of


def as_spread(
    multiple: Term, factor: int, lanes: Sequence[Term], taps: Sequence[Term], present: np.ndarray
) -> tuple[Term, Term] | None:
    """(`multiple` / `factor`, guard), where the guard holds just where it is `present`."""
    axes, slopes = [*lanes, *taps], linear(multiple)[1]
    sides: list[list[Term]] = []
    for outer, axis in zip([None, *lanes], lanes, strict=False):
        if outer is None or slopes.get(outer) != slopes.get(axis, 0) * extent(axis):
            sides.append([])
        sides[-1].append(axis)
    tests = []
    for side in sides:
        unit = slopes.get(side[-1], 0)
        tap = next((tap for tap in taps if unit and abs(slopes.get(tap, 0)) == unit), None)
        if tap is None or volume(side) <= factor:
            return None
        position = combine(0, ((row_major(side), 1), (tap, slopes[tap] // unit)))
        places = table_of(position, axes)[present]
        position, places = shifted(position, -int(places.min())), places - places.min()
        stride = int(np.gcd.reduce(places)) or 1
        tests += [in_range(position, int(places.max()) + 1), is_zero(modulo(position, stride))]
        pixel = floor_divide(position, stride)
        multiple = combine(0, ((multiple, 1), (position, -unit), (pixel, unit * stride)))
    address, guard = exact_quotient(multiple, factor), all_of(*tests)
    return (address, guard) if address and (table_of(guard, axes) == present).all() else None
