"""A reduction tree's levels as tables: who writes each cell, and which lanes feed a reader."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from grammar.frozen import frozen, frozen_by_identity
from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.index import lookup
from lowering.formula.core.linear import combine, minus, plus, volume
from lowering.formula.core.logic import all_of, at_least_zero, index_tests, without
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import Substitution
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import TRUE, Term, by_age, extent, variable, walk
from lowering.formula.indices.tabulate import box_of, fitted, table_of
from lowering.lift.memory.carried import Closed, Head
from lowering.lift.memory.versions import Reader, Store, Version, version_read

MOST_READERS = 1 << 12


class NoTree(Exception):
    pass


@frozen
class Lanes:
    """Each reader's set of lanes: `lane` at the points of `axes` where `guard` holds."""

    axes: list[Term]
    guard: Term
    lane: Term


class Readers:
    """Every point at which an address is read, as far as the facts allow it."""

    def __init__(self, reader: Reader) -> None:
        self.axes = by_age(reader.address.free)
        if reader.address.is_data or volume(self.axes) > MOST_READERS:
            raise NoTree
        tests = [t for t in reader.facts.ordered if not t.is_data and t.free <= reader.address.free]
        self._valid = table_of(all_of(*tests), self.axes)
        self._features = [
            *dict.fromkeys(
                (*self.axes, *(t for t in walk(reader.address, *tests) if t.op == "div"))
            )
        ]
        self.addresses = table_of(reader.address, self.axes)[self._valid]

    @property
    def pairs(self) -> np.ndarray:
        return np.stack([np.arange(len(self.addresses)), self.addresses])

    def fit(self, values: np.ndarray) -> Term:
        """A term that has one of `values` for each reader."""
        if not self._valid.all():
            for features in ([], self.axes, self._features):
                columns = [
                    np.ones_like(values),
                    *(table_of(f, self.axes)[self._valid] for f in features),
                ]
                matrix = np.stack(columns, axis=1)
                weights = np.rint(np.linalg.lstsq(matrix, values, rcond=None)[0]).astype(int)
                if (matrix @ weights == values).all():
                    return combine(
                        int(weights[0]), zip(features, map(int, weights[1:]), strict=True)
                    )
        latest = np.maximum(np.cumsum(self._valid) - 1, 0)
        return fitted(values[latest].reshape(self._valid.shape), self.axes)

    def lanes(self, origins: np.ndarray, lanes: np.ndarray) -> Lanes:
        """The lanes of each reader, from the (reader, lane) pairs."""
        lanes = lanes[np.lexsort((lanes, origins))]
        counts = np.bincount(origins, minlength=len(self.addresses))
        if (counts == counts[0]).all():
            rows = lanes.reshape(len(counts), -1)
            if (rows - rows[:, :1] == rows[0] - rows[0, 0]).all():
                shape = box_of(rows[0][:, None])
                axes = [variable(size) for size in shape]
                pattern = fitted((rows[0] - rows[0, 0]).reshape(shape), axes)
                return Lanes(axes, TRUE, plus(self.fit(rows[:, 0]), pattern))
        # Otherwise each reader has a run of lanes, less any cells that are there only as padding.
        used, places = np.unique(lanes, return_inverse=True)
        if used[-1] - used[0] < len(used):
            used, places = np.arange(used[-1] + 1), lanes
        starts = np.cumsum(counts) - counts
        first = np.append(places, places[-1] + 1)[starts]
        if (places - np.repeat(first - starts, counts) != np.arange(len(places))).any():
            raise NoTree
        place = variable(len(used))
        bounds = (minus(place, self.fit(first)), minus(self.fit(first + counts - 1), place))
        return Lanes([place], all_of(*map(at_least_zero, bounds)), lookup(used, place))


def shared_read(term: Term) -> Version | None:
    version = version_read(term)
    return version if version and version.memory.space == "workgroup" else None


@frozen_by_identity
class Level:
    """A store on a table: `writers[cell]` is the row-major point that wrote the cell, or -1.

    `value` has the parts of the guard that depend on data folded in.
    """

    store: Store
    axes: tuple[Term, ...]
    writers: np.ndarray
    value: Term
    guard: Term

    @property
    def cells(self) -> np.ndarray:
        return np.flatnonzero(self.writers >= 0)

    @functools.cached_property
    def reads(self) -> list[Term]:
        return [t for t in walk(self.value, into=lambda t: t.op != "lazy") if t.op == "lazy"]

    def points(self, positions: np.ndarray) -> dict[Term, Any]:
        shape = [extent(axis) for axis in self.axes] or [1]
        return dict(zip(self.axes, np.unravel_index(positions, shape), strict=False))

    def knows(self, index: Term) -> bool:
        return not index.is_data and index.free.issubset(self.axes)

    def at(self, index: Term, positions: np.ndarray) -> np.ndarray:
        """The values of a term that it `knows`, at these row-major points."""
        return np.broadcast_to(Evaluator(self.points(positions))(index), positions.shape)

    def source(self, read: Term, reader: Reader) -> Version:
        """The workgroup memory that `read` sees. In a loop over rows, what the loop found there."""
        version, address = shared_read(read), read.args[0] if read.args else read
        if version is None or not self.knows(address):
            raise NoTree
        if not isinstance(version, Head) or version.turn.counter not in self.axes:
            if version.scope != read.args[1:] or not set(version.scope).isdisjoint(self.axes):
                raise NoTree
            return version
        place = Substitution({version.memory.cell: address})
        facts = reader.resolver.no_facts.given(self.guard)
        if not version.is_untouched(replace(reader, address=address, place=place, facts=facts)):
            raise NoTree
        return version.previous


def level_of(store: Store, reader: Reader) -> Level:
    write = store.write
    axes = tuple(axis for axis in write.axes if axis.op == "var")
    static = index_tests(write.guard, axes)
    if write.address.is_data or not write.address.free.issubset(axes) or volume(axes) > 1 << 16:
        raise NoTree
    place, dynamic = Substitution(reader.scope), []
    for test in conjuncts(without(write.guard, static)):
        if test.is_data and not test.free.isdisjoint(axes):
            dynamic.append(test)
        elif not test.free.isdisjoint(axes) or reader.resolved(place(test)) is not TRUE:
            raise NoTree
    points = np.flatnonzero(table_of(static, axes))
    cells = table_of(write.address, axes).reshape(-1)[points]
    writers = np.full(store.memory.measure(), -1)
    if ((cells < 0) | (cells >= len(writers))).any() or len(np.unique(cells)) < len(cells):
        raise NoTree
    writers[cells] = points
    old = write.old or store.previous.at(write.address)
    value = write.combined(old, write.value) if write.op else write.value
    return Level(store, axes, writers, select(all_of(*dynamic), value, old), write.guard)


def open_version(version: Version) -> Version:
    if isinstance(version, Closed):
        version = version.as_stores or version
    return version.rolled if isinstance(version, Store) else version
