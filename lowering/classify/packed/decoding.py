"""The values of a constant matrix, from its formula and the bytes of its weights.

In: a term over some row axes and column axes, which loads only weights. Out: its values, a few
rows at a time, so that a large matrix is never held as floats or as 64-bit integers.

    levels[w.u4[256 * row + column]]

depends on nothing but one small integer, its *key*. Such a term is evaluated once for each of the
16 keys, and the matrix is then a look-up in that table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from grammar.frozen import frozen
from lowering.classify.packed.cells import (
    Address,
    Weights,
    evaluator,
    read,
    read_runs,
    run_length,
    widened,
)
from lowering.formula.core.evaluate import OPERATIONS
from lowering.formula.core.linear import Coefficients, linear, minus, part_of, volume
from lowering.formula.core.nodes import Binder, Div, Lin, Load
from lowering.formula.core.ranges import bounds
from lowering.formula.core.terms import Term, extent, walk
from lowering.graph.lazy import deferred, release

Axes = tuple[Term, ...]
Point = dict[Term, np.ndarray]
Conversion = Callable[[np.ndarray], np.ndarray]

AT_ONCE = 1 << 15
"""So many elements, and what is made of them, stay in the processor's cache."""
MOST_KEYS = 1 << 16
_LONGEST_SUM = 32


@frozen
class Line:
    """The rows of a matrix, or its columns: the points of `axes` at these row-major positions."""

    axes: Axes
    positions: np.ndarray

    @staticmethod
    def along(axes: Axes) -> Line:
        return Line(tuple(axis for axis in axes if axis.free), np.arange(volume(axes)))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: slice | np.ndarray) -> Line:
        return replace(self, positions=self.positions[index])

    def point(self) -> Point:
        shape = [extent(axis) for axis in self.axes] or [1]
        return dict(zip(self.axes, np.unravel_index(self.positions, shape), strict=False))

    def values(self, term: Term, weights: Weights) -> np.ndarray:
        """Those of a term that varies only along this line."""
        return np.broadcast_to(evaluator(self.point(), weights)(term), len(self))


class Runs:
    """How slowly terms vary along a line, whatever the other axes are."""

    def __init__(self, line: Line, weights: Weights) -> None:
        self._line, self._weights, self._axes = line, weights, frozenset(line.axes)
        self._known: dict[Term, int] = {}

    def length(self, *terms: Term) -> int:
        """The terms change only at multiples of this. It is 0 if they never do."""
        for term in terms:
            if term not in self._known:
                self._known[term] = self._length(term)
        return math.gcd(*(self._known[term] for term in terms))

    def _length(self, term: Term) -> int:
        if self._axes.isdisjoint(term.free):
            return 0
        if term.free <= self._axes:
            return run_length(self._line.values(term, self._weights))
        if isinstance(term, Lin):
            own, others = self._parts(term)
            return self.length(own, *others)
        if isinstance(term, Div):  # (g * r + c) // (g * n) depends on r and on c // g
            own, others = self._parts(term.args[0])
            coarse = self._line.values(own, self._weights) // math.gcd(
                term.divisor, *others.values()
            )
            return math.gcd(run_length(coarse), self.length(*others))
        return self.length(*term.args)

    def _parts(self, index: Term) -> tuple[Term, Coefficients]:
        others = part_of(index, lambda atom: not atom.free <= self._axes)
        return minus(index, others), linear(others)[1]


@frozen
class Matrix:
    term: Term
    rows: Line
    columns: Line
    weights: Weights

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def values(self, convert: Conversion = np.asarray, dtype: str = "float32") -> np.ndarray:
        """`convert`, which works element by element, of every value."""
        result = np.empty(self.shape, dtype)
        with np.errstate(all="ignore"):
            for place, strip in self._strips():
                for rows, values in strip.converted(convert, dtype):
                    result[rows, place] = values
        release(*self.weights.values())
        return result

    def lazy(self, convert: Conversion = np.asarray, dtype: str = "float32") -> np.ndarray:
        """`values`, as a recipe if it is large."""

        def decoded(*_: np.ndarray) -> np.ndarray:
            return self.values(convert, dtype)

        return deferred(decoded, *self.weights.values(), shape=self.shape, dtype=dtype)

    def occurring(self) -> Iterator[np.ndarray]:
        """Arrays that between them hold every value. A caller may stop at any of them."""
        for _, strip in self._strips():
            yield from strip.occurring()
        release(*self.weights.values())

    def _strips(self) -> Iterator[tuple[slice | np.ndarray, _Strip]]:
        """A select by column is not evaluated: each branch is, in its own columns."""
        waiting = [(self.term, np.arange(len(self.columns)))]
        while waiting:
            term, place = waiting.pop()
            columns = self.columns[place]
            if term.op == "select" and term.args[0].free.issubset(columns.axes):
                holds = columns.values(term.args[0], self.weights)
                branches = (term.args[1], place[holds]), (term.args[2], place[~holds])
                waiting += [branch for branch in branches if branch[1].size]
            else:
                where = place if len(place) < len(self.columns) else slice(None)
                yield where, _Strip(replace(self, term=term, columns=columns), _key_of(term))


class _Strip:
    """Evaluates a matrix. What depends only on the column is worked out once."""

    def __init__(self, matrix: Matrix, key: Term | None = None) -> None:
        self._matrix, self._key, self._root = matrix, key, key or matrix.term
        self._point = {axis: index[:, None] for axis, index in matrix.rows.point().items()}
        self._known: dict[Term, Any] = {**matrix.columns.point()}
        self._loads: dict[Load, tuple[np.ndarray, Address]] = {}
        self._slower: dict[Term, tuple[_Strip, int]] = {}  # parts that repeat along a row
        by_column, columns = evaluator(self._known, matrix.weights), matrix.columns
        runs, axes = Runs(columns, matrix.weights), {*matrix.rows.axes, *columns.axes}

        def is_left_to_do(term: Term) -> bool:
            if term.free.issubset(columns.axes):
                self._known[term] = by_column(term)
            elif not term.is_data or not term.free <= axes:
                return True
            elif isinstance(term, Load) and (parts := _by_row_and_column(term, matrix)):
                starts = matrix.rows.values(parts[0], matrix.weights)
                self._loads[term] = starts, Address(by_column(parts[1]))
            elif (length := runs.length(term)) > 1 and len(columns) % length == 0:
                slower = replace(matrix, term=term, columns=columns[::length])
                self._slower[term] = _Strip(slower), length
            return not (term in self._known or term in self._loads or term in self._slower)

        for _ in walk(self._root, into=is_left_to_do):
            pass

    def converted(self, convert: Conversion, dtype: str) -> Iterator[tuple[slice, np.ndarray]]:
        if self._key is None:
            return ((rows, convert(values)) for rows, values in self._chunks())
        table, low = convert(self._table()).astype(dtype), bounds(self._key)[0]
        if table.dtype == np.int8 and (np.diff(table) == 1).all():  # quicker than a look-up
            step = np.int64(int(table[0]) - low).astype(np.int8)
            return ((rows, keys.astype(np.int8) + step) for rows, keys in self._chunks())
        return ((rows, table.take(_less(keys, low), mode="clip")) for rows, keys in self._chunks())

    def occurring(self) -> Iterator[np.ndarray]:
        if self._key is None:
            yield from (values for _, values in self._chunks())
            return
        table, low = self._table(), bounds(self._key)[0]
        is_even = len(table) <= 256 and len(np.unique(np.diff(table))) == 1
        seen = np.zeros(len(table), bool)
        for _, keys in self._chunks():
            before = seen.copy()
            seen.put(_less(keys, low), True, mode="clip")
            seen |= is_even and seen.sum() > 16  # these need a byte, and the rest fit it too
            yield table[seen & ~before]
            if seen.all():
                return

    def _table(self) -> np.ndarray:
        assert self._key is not None
        low, high = bounds(self._key)
        keys = {self._key: np.arange(low, high + 1)}
        return np.asarray(evaluator(keys, self._matrix.weights)(self._matrix.term))

    def _chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The keys, or else the values, of a few rows at a time."""
        is_bytes = self._key in self._loads and self._loads[self._key][1].run > 1
        step = max(AT_ONCE * (8 if is_bytes else 1) // len(self._matrix.columns), 1)
        for first in range(0, len(self._matrix.rows), step):
            yield (rows := slice(first, first + step)), self._evaluated(rows)

    def _evaluated(self, rows: slice) -> np.ndarray:
        weights = self._matrix.weights
        known = self._known | {axis: index[rows] for axis, index in self._point.items()}
        for load, (by_row, by_column) in self._loads.items():
            start = Address(by_row[rows, None])
            cells = read_runs(weights, load, start, by_column)
            cells = read(weights, load, start + by_column) if cells is None else cells
            known[load] = cells if load is self._key else widened(cells)
        for term, (strip, length) in self._slower.items():
            known[term] = strip._evaluated(rows).repeat(length, axis=1)
        return np.asarray(evaluator(known, weights)(self._root))


def _less(keys: np.ndarray, low: int) -> np.ndarray:
    return np.subtract(keys, low, dtype=np.intp) if low else keys


def _key_of(term: Term) -> Term | None:
    """The innermost integer of a small range through which `term` depends on its axes."""

    def is_key(part: Term) -> bool:
        if part.kind != "int" or part.free != term.free or not part.is_data:
            return False
        low, high = bounds(part)
        others = walk(term, into=lambda other: other is not part)
        return high - low < MOST_KEYS and all(other.op != "var" for other in others)

    if not term.free or term.height:
        return None
    found = list(filter(is_key, walk(term, into=lambda part: part.free == term.free)))
    return found[-1] if found else None


def _by_row_and_column(load: Load, matrix: Matrix) -> tuple[Term, Term] | None:
    """The address as the sum of a part for the row and one for the column, if it is one."""
    by_row = part_of(load.args[0], lambda atom: not atom.free.issubset(matrix.columns.axes))
    is_apart = by_row.free and by_row.free.issubset(matrix.rows.axes)
    return (by_row, minus(load.args[0], by_row)) if is_apart else None


def can_decode(term: Term) -> bool:
    """`Evaluator` has no softmax or argmax, and a sum within each element must be short."""
    binders = [part for part in walk(term) if isinstance(part, Binder)]
    return all(
        part.op == "reduce" and part.name in OPERATIONS and volume(part.variables) <= _LONGEST_SUM
        for part in binders
    )
