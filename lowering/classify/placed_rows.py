"""The state of an unrolled loop, whose turns store to cells that are known but make up no box.

    y[2 * select(d < 1, turn, 9 - turn) + d, j] = h[d, j]     # both directions of a recurrent cell

Each turn's values are kept as they were computed, as a row. A table says which element of which row
each cell holds by now, and a load is fitted to its part of that table.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.movement.views import view
from lowering.formula.core.arrays import Mapped, State
from lowering.formula.core.bits import read
from lowering.formula.core.linear import volume
from lowering.formula.core.logic import at_least_zero
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import Term, by_age, integer, variable
from lowering.formula.indices.tabulate import box_of, fitted, table_of
from lowering.graph.ir import Tensor

_AS_IT_BEGAN = -1
_MOST_INTERLEAVED = 4


@dataclass(eq=False)
class PlacedRows:
    """Each `turn` stores `update` at `address`, for the points of `axes` where `guard` holds."""

    state: State
    turn: Term
    axes: tuple[Term, ...]
    guard: Term
    address: Term
    update: Term
    rows: list[Mapped] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._sources = np.full(self.state.length, _AS_IT_BEGAN)  # positions in all rows together

    def write(self, turn: int, row: Mapped) -> None:
        stored, cells = (
            table_of(substitute(term, {self.turn: integer(turn)}), self.axes).ravel()
            for term in (self.guard, self.address)
        )
        points = np.flatnonzero(stored & (cells >= 0) & (cells < self.state.length))
        self._sources[cells[points]] = len(self.rows) * row.length + points
        self.rows.append(row)

    def at(self, index: Term) -> Term:
        """The cell at `index`, which needs no data."""
        assert self.state.initial
        first, axes = self.state.initial, by_age(index.free)
        value = first.value if first.value.op == "const" else read(first, index)
        turns, places = np.divmod(
            self._sources.take(table_of(index, axes), mode="clip"), volume(self.axes)
        )
        for number, turn in enumerate(np.unique(turns)):
            if turn >= 0:
                own = read(self.rows[turn], fitted(np.asarray(places), axes))
                is_own = at_least_zero(fitted(np.where(turns == turn, 0, -1), axes))
                value = select(is_own, own, value) if number else own
        return value

    def joined(self, lowerer: Lowerer) -> Tensor:
        assert self.state.initial
        builder, is_written = lowerer.builder, self._sources != _AS_IT_BEGAN
        parts, sources = list(self.rows), self._sources
        if not is_written.all():
            after_rows = len(parts) * volume(self.axes) + np.arange(len(sources))
            sources = np.where(is_written, sources, after_rows)
            parts.append(self.state.initial)
        whole = builder.op("CONCATENATION", *map(lowerer.array, parts), axis=0)
        ends = is_written.argmax(), len(sources) - is_written[::-1].argmax()
        pieces = []
        for piece in filter(len, np.split(sources, ends)):
            shape = _shape_of(piece)
            axes = [variable(size) for size in shape]
            cells = view(lowerer, whole, fitted(piece.reshape(shape), axes), self.state.name)
            pieces.append(builder.reshape(lowerer.layout.spread(cells, axes), piece.shape))
        return builder.op("CONCATENATION", *pieces, axis=0) if pieces[1:] else pieces[0]


def _shape_of(sources: np.ndarray) -> list[int]:
    """A box along whose axes `sources` steps evenly, if need be in a few interleaved runs."""
    if len(sources) == 1:
        return []
    count, *inner = box_of(sources[:, None])
    firsts = sources.reshape(count, -1)[:, 0]
    for runs in range(1, min(_MOST_INTERLEAVED + 1, count)):
        if count % runs == 0 and not np.diff(firsts.reshape(-1, runs), 2, axis=0).any():
            return [size for size in (count // runs, runs, *inner) if size > 1]
    return [count, *inner]
