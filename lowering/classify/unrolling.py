"""A recurrence of a known length, as one copy of its body for each turn. No NPU takes a WHILE.

    next h[j] = tanh(sum{k} W[j, k] * x[turn, k] + sum{k} U[j, k] * h[k])

What needs no state, as the first sum here, is computed for all turns at once. A state of which
each turn writes one row, such as the sequence of outputs, is kept as rows and joined at the end.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.movement.selects import box_of
from lowering.classify.placed_rows import PlacedRows
from lowering.formula.core import bits
from lowering.formula.core.arrays import Array, Mapped, Recurrence, Scattered, State
from lowering.formula.core.bits import read
from lowering.formula.core.index import coordinates, lookup
from lowering.formula.core.linear import exact_quotient, linear, plus, row_major, shifted, volume
from lowering.formula.core.logic import in_range
from lowering.formula.core.nodes import Binder, Load, is_reduction, loads_of
from lowering.formula.core.ranges import bounds
from lowering.formula.core.rewrite import at_each_point, bind, opened, substitute, transform
from lowering.formula.core.scalar import guarded, select
from lowering.formula.core.terms import (
    REAL_ZERO,
    TRUE,
    ZERO,
    Term,
    by_age,
    extent,
    integer,
    variable,
    walk,
)
from lowering.formula.recurrences import placed_store
from lowering.formula.reductions.rerolling import as_function, skeleton
from lowering.graph.ir import Tensor

_MOST_HOISTED = 1 << 22  # elements


@dataclass(eq=False)
class _Contents:
    """A state between two turns. Turn t writes `update` over `short`, from `starts[t]` on `axis`.

    `rows` has what has been written so far, by its start. Elsewhere the state is as it began.
    """

    state: State
    axes: tuple[Term, ...]
    axis: Term
    starts: list[int]
    short: dict[Term, Term]
    update: Term
    rows: dict[int, Mapped] = field(default_factory=dict)

    @property
    def height(self) -> int:
        return extent(self.short[self.axis])

    def write(self, turn: int, row: Mapped) -> None:
        self.rows[self.starts[turn]] = row

    def may_write(self, index: Term) -> bool:
        low, high = bounds(coordinates(index, self.axes)[self.axis])
        return any(start <= high and low < start + self.height for start in self.starts)

    def initial(self, point: dict[Term, Term]) -> Term:
        assert self.state.initial
        place = row_major(self.axes, [point[axis] for axis in self.axes])
        first = self.state.initial
        return first.value if first.value.op == "const" else read(first, place)

    def at(self, index: Term) -> Term:
        if self.height == extent(self.axis) and self.rows:
            return read(self.rows[0], index)
        point = coordinates(index, self.axes)
        value, (low, high) = self.initial(point), bounds(point[self.axis])
        for start, row in self.rows.items():
            if start <= high and low < start + self.height:
                within = point | {self.axis: shifted(point[self.axis], -start)}
                place = row_major([*self.short.values()], [within[axis] for axis in self.axes])
                value = select(in_range(within[self.axis], self.height), read(row, place), value)
        return value


class Unroller:
    def __init__(self, lowerer: Lowerer, loop: Recurrence, states: Sequence[State]) -> None:
        assert loop.turns is not None
        self._lowerer, self._loop, self._turn = lowerer, loop, variable(loop.turns)
        self._places: dict[Term, float] = {self._turn: -1}
        self._hoisted = functools.cache(self._for_all_turns)
        self._contents: dict[Array, _Contents | PlacedRows] = {
            state: self._contents_of(state) for state in states if state is not loop.states[0]
        }
        self._carried, self._stacks = list(self._contents.values()), list[_Contents | PlacedRows]()
        for contents in self._carried:
            contents.update = self._with_idle_reads(contents.update)
        stacked = self._stacked_gates()
        for contents in (*self._carried, *self._stacks):
            update = contents.update
            update = transform(update, stacked.get) if contents in self._carried else update
            contents.update = transform(update, self._hoisted)

    def finals(self, wanted: Sequence[State]) -> dict[State, Tensor]:
        for turn in range(extent(self._turn)):
            for group in (self._stacks, self._carried):
                for contents, row in [(each, self._row(each, turn)) for each in group]:
                    contents.write(turn, row)
                    self._lowerer.array(row)
        return {state: self._joined(self._contents[state]) for state in wanted}

    def _contents_of(self, state: State) -> _Contents | PlacedRows:
        assert state.following
        if store := placed_store(state):
            return self._placed(state, store)
        simplify = self._lowerer.simplify
        axes, value = state.following.axes or (ZERO,), self._in_turn(state.following.value)
        axis, starts, height = _rows(state, axes, value, self._turn)
        sizes = {each: height if each is axis else extent(each) for each in axes}
        position = itertools.count()
        short = {a: self._axis(next(position), n) if n > 1 else ZERO for a, n in sizes.items()}
        first = lookup(np.array(starts), self._turn)
        update = simplify(substitute(value, short | {axis: plus(first, short[axis])}))
        return _Contents(state, axes, axis, starts, short, update)

    def _placed(self, state: State, store: Scattered) -> PlacedRows:
        own = (axis for axis in store.axes if axis.op == "var")
        shared = {axis: self._axis(n, extent(axis)) for n, axis in enumerate(own)}
        terms = (substitute(term, shared) for term in (store.guard, store.address, store.value))
        guard, address, value = map(self._in_turn, terms)
        return PlacedRows(state, self._turn, tuple(shared.values()), guard, address, value)

    def _in_turn(self, term: Term) -> Term:
        counter = read(self._loop.states[0], ZERO)
        return self._lowerer.simplify(transform(term, {counter: self._turn}.get))

    def _with_idle_reads(self, term: Term) -> Term:
        """Cells that no turn writes, as inputs in the buffer of the result, are no state."""

        def initial(part: Term) -> Term | None:
            contents = self._contents.get(part.cell.array) if isinstance(part, Load) else None
            if not isinstance(contents, _Contents) or part.args[0].is_data:
                return None if part.is_data else part
            index, first = exact_quotient(part.args[0], 32), contents.state.initial
            if index is None or first is None or contents.may_write(index):
                return part
            own = coordinates(index, first.axes) if first.axes else {}
            is_copy = first.value.op in ("load", "const")
            return bits.as_kind(
                substitute(first.value, own) if is_copy else read(first, index), part.kind
            )

        return transform(term, initial)

    def _stacked_gates(self) -> dict[Term, Term]:
        """Like products with a state, as an LSTM's four, become parts of one. Gives each's part."""
        updates = [contents.update for contents in self._carried]
        reached = walk(*updates, into=lambda term: term.height > 0 and not self._is_gate(term))
        alike: dict[tuple[int, frozenset[Term]], list[Term]] = {}
        for gate in filter(self._is_gate, reached):
            if gate.free - {self._turn}:
                alike.setdefault((skeleton(gate), gate.free), []).append(gate)
        parts: dict[Term, Term] = {}
        for gates in alike.values():
            gates.sort(key=lambda gate: [linear(load.args[0])[0] for load in loads_of(gate)])
            if len(gates) < 2 or (found := as_function(gates)) is None:
                continue
            *rows, units = self._in_order(gates[0].free - {self._turn})
            axes = (*rows, found[0], units)
            self._places[found[0]] = self._places[units] - 0.5
            state = State("gates", self._loop.span, "float", volume(axes), self._loop)
            starts, short = [0] * extent(self._turn), {axis: axis for axis in axes}
            self._contents[state] = _Contents(state, axes, axes[0], starts, short, found[1])
            self._stacks.append(self._contents[state])
            for n, gate in enumerate(gates):
                parts[gate] = read(state, row_major(axes, (*rows, integer(n), units)))
        return parts

    def _is_gate(self, term: Term) -> bool:
        """Is it a sum over a state, with whatever is added to that? Some turns may skip it."""
        parts = walk(term, into=lambda part: part.op == "add" or self._is_skipped(part))
        return any(is_reduction(part, "add") and self._needs_state(part) for part in parts)

    def _is_skipped(self, term: Term) -> bool:
        return term.op == "select" and term.args[0].free == {self._turn} and REAL_ZERO in term.args

    def _axis(self, position: int, size: int) -> Term:
        """States share their axes, so that a value which two of them hold is computed once."""
        known = (a for a, place in self._places.items() if (place, extent(a)) == (position, size))
        axis = next(known, None) or variable(size)
        self._places[axis] = position
        return axis

    def _in_order(self, axes: frozenset[Term]) -> list[Term]:
        return sorted(by_age(axes), key=lambda axis: self._places.get(axis, math.inf))

    def _needs_state(self, term: Term) -> bool:
        return any(load.cell.array in self._contents for load in loads_of(term))

    def _for_all_turns(self, term: Term) -> Term | None:
        """`term` as a row of an array, if it changes with the turn but needs no state."""
        if self._turn not in term.free or term.kind != "float" or term.op == "load":
            return term
        is_plain = not (self._needs_state(term) or any(x.args[0].is_data for x in loads_of(term)))
        if not is_plain or not term.is_data or volume(term.free) > _MOST_HOISTED:
            if not isinstance(term, Binder):
                return None
            bound, args = opened(term)
            return bind(term.op, term.name, bound, [transform(x, self._hoisted) for x in args])
        axes = tuple(self._in_order(term.free))
        return read(Mapped("", self._loop.span, "float", volume(axes), axes, term), row_major(axes))

    def _row(self, contents: _Contents | PlacedRows, turn: int) -> Mapped:
        def current(term: Term) -> Term | None:
            if not isinstance(term, Load) or term.cell.array not in self._contents:
                return None if term.is_data else term
            index = exact_quotient(transform(term.args[0], current), 32)
            assert index is not None and isinstance(term.cell.array, State)
            return bits.as_kind(self._contents[term.cell.array].at(index), term.kind)

        value = transform(substitute(contents.update, {self._turn: integer(turn)}), current)
        axes = contents.axes if isinstance(contents, PlacedRows) else contents.short.values()
        return self._array(contents.state, axes, value)

    def _array(self, state: State, over: Iterable[Term], value: Term) -> Mapped:
        axes = tuple(axis for axis in over if axis.op == "var")
        value = self._lowerer.simplify(value)
        return Mapped(state.name, self._loop.span, "float", volume(axes), axes, value)

    def _joined(self, contents: _Contents | PlacedRows) -> Tensor:
        if isinstance(contents, PlacedRows):
            return contents.joined(self._lowerer)
        builder, axis = self._lowerer.builder, contents.axis
        ends = (start + contents.height for start in contents.rows)
        outer, parts = volume(contents.axes[: contents.axes.index(axis)]), []
        for start, end in itertools.pairwise(sorted({0, extent(axis), *contents.rows, *ends})):
            if (row := contents.rows.get(start)) is None:
                short = contents.short | {axis: variable(end - start)}
                old = contents.initial(short | {axis: shifted(short[axis], start)})
                row = self._array(contents.state, short.values(), old)
            parts.append(builder.reshape(self._lowerer.array(row), (outer, row.length // outer)))
        whole = builder.op("CONCATENATION", *parts, axis=1) if parts[1:] else parts[0]
        return builder.reshape(whole, (whole.size,))


def _rows(
    state: State, axes: Sequence[Term], value: Term, turn: Term
) -> tuple[Term, list[int], int]:
    """(axis, each turn's start on it, height) of the rows outside which `value` keeps `state`."""
    old = read(state, row_major(axes))
    if (written := guarded(value, old)[0]) is not TRUE:
        boxes = [box_of(at(written))[0] for at in at_each_point([turn])]
        for axis in axes:
            spans = [box.get(axis, (0, extent(axis))) for box in boxes]
            heights = {end - start for start, end in spans}
            are_apart = all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(set(spans))))
            if len(heights) == 1 and are_apart and heights != {extent(axis)}:
                return axis, [start for start, _ in spans], heights.pop()
    return axes[0], [0] * extent(turn), extent(axes[0])
