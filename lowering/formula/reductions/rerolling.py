"""Re-rolling. Terms that differ only in their indices are one template and a table of points.

The points of unrolled terms, split accumulators, peeled tails and tiled loops are pooled, sorted
and fitted to a box, so the order and the grouping in which a kernel visits them do not matter.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.formula.core.linear import Coefficients, affine, linear, minus, part_of, plus, volume
from lowering.formula.core.logic import all_of, at_least_zero
from lowering.formula.core.nodes import Lin
from lowering.formula.core.ranges import bounds, conjuncts
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import (
    REAL_ONE,
    TRUE,
    Operation,
    Symbol,
    Term,
    located,
    node,
    variable,
    walk,
    with_operands,
)
from lowering.formula.indices.tabulate import box_of, fitted, table_of

MOST_ROWS = 1 << 22


def skeleton(term: Term) -> int:
    """Equal for terms that may share a template: a quick test before the real one."""
    if term.skeleton is None:
        if term.kind == "int" and isinstance(term, Lin):
            parts = [skeleton(atom) for atom in term.args if atom.is_data]
            term.skeleton = parts[0] if len(parts) == 1 else sum(parts)
        elif not term.is_data:
            term.skeleton = 0
        else:
            parts = [skeleton(arg) for arg in term.args]
            if term.op in ("mul", "add", "and", "or"):
                parts.sort()
            label = term.fields[1:] if term.op in ("load", "lazy", "unknown") else None
            term.skeleton = hash((term.op, label, *parts))
    return term.skeleton


class _Abstraction:
    """Replaces the part of each index that depends only on `axes`, or on nothing, by a hole."""

    def __init__(self, axes: Sequence[Term], with_floats: bool) -> None:
        self._axes, self._with_floats = frozenset(axes), with_floats
        self._done: dict[Term, Term] = {}
        self.fillers: list[Term] = []

    def own_part(self, index: Term) -> tuple[Term, Coefficients]:
        others = part_of(index, lambda atom: atom.is_data or not atom.free <= self._axes)
        return minus(index, others), linear(others)[1]

    def _hole(self, filler: Term) -> Term:
        self.fillers.append(filler)
        return node(Symbol, "hole", filler.kind, len(self.fillers) - 1)

    def __call__(self, term: Term) -> Term:
        if term.kind == "int":
            own, others = self.own_part(term)
            args = (self._hole(own), *map(self._atom, others))
            return node(Lin, args, 0, (1, *others.values()))
        if term.op == "const" and term.kind == "float" and self._with_floats:
            return self._hole(term)
        return self._atom(term)

    def _atom(self, term: Term) -> Term:
        if not term.args:
            return term
        if term not in self._done:
            args = tuple(self(arg) for arg in term.args)
            self._done[term] = located(with_operands(term, args), term.span)
        return self._done[term]


@frozen
class Pattern:
    """`template` at each row of `columns`, where form + limit >= 0 for each of `limits`."""

    template: Term
    columns: list[np.ndarray]
    limits: dict[Term, np.ndarray]
    weights: np.ndarray

    @property
    def size(self) -> int:
        return len(self.weights)


def pattern_of(
    axes: Sequence[Term],
    guard: Term,
    terms: Sequence[Term],
    *,
    with_floats: bool = False,
    weight: Term = REAL_ONE,
) -> Pattern | None:
    """The pattern of `terms` over the points of `axes` where `guard` holds, if there are few."""
    if volume(axes) > MOST_ROWS:
        return None
    abstract, variables = _Abstraction(axes, with_floats), frozenset(axes)
    own_tests, other_tests, limits = [], [], []
    for test in conjuncts(guard):
        if not test.is_data and test.free <= variables:
            own_tests.append(test)
            continue
        if test.op == "ge0":
            own, others = abstract.own_part(test.args[0])
            if all(variables.isdisjoint(atom.free) and not atom.is_lazy for atom in others):
                limits.append((affine(0, others), own))
                continue
        other_tests.append(test)
    parts = (
        *map(abstract, terms),
        node(Operation, tuple(map(abstract, other_tests)), "and", "bool"),
    )
    valid = table_of(all_of(*own_tests), axes)
    merged_limits: dict[Term, np.ndarray] = {}
    for form, own in limits:
        column = table_of(own, axes)[valid]
        merged_limits[form] = np.minimum(column, merged_limits.get(form, column))
    tables = {filler: table_of(filler, axes)[valid] for filler in dict.fromkeys(abstract.fillers)}
    columns = [tables[filler] for filler in abstract.fillers]
    return Pattern(
        node(Operation, parts, "bundle", "tuple"),
        columns,
        merged_limits,
        table_of(weight, axes)[valid],
    )


@frozen
class Rolled:
    """`is_regular`: the index that tells the points apart is affine. `is_affine`: all are."""

    axes: list[Term]
    guard: Term
    terms: tuple[Term, ...]
    weight: Term
    is_regular: bool
    is_affine: bool


def roll(
    patterns: Sequence[Pattern],
    *,
    distinct: bool = False,
    shape: Sequence[int] | None = None,
) -> Rolled:
    """Patterns of one template as a single box.

    With `distinct`, repeated points count once. With `shape`, the points keep their order.
    """
    columns = [np.concatenate(parts) for parts in zip(*(p.columns for p in patterns), strict=True)]
    forms = list(dict.fromkeys(form for pattern in patterns for form in pattern.limits))
    # A piece that lacks a limit gets one that always holds.
    limits = [
        np.concatenate([p.limits.get(form, np.full(p.size, -bounds(form)[0])) for p in patterns])
        for form in forms
    ]
    everything = [*columns, *limits, np.concatenate([pattern.weights for pattern in patterns])]
    varying = [c for c in (*columns, *limits) if c.dtype.kind != "f" and (c != c[:1]).any()]
    order = np.arange(sum(pattern.size for pattern in patterns))
    leader = None
    if shape is None:
        leader = max(varying, key=_sorting_power, default=None)
        rows = np.stack(varying or [order * 0], axis=1)
        if leader is not None:
            order = np.lexsort((*rows.T, leader)) if _has_ties(leader) else leader.argsort()
        if distinct:  # limits that always hold do not tell two points apart
            effective = (
                np.minimum(column, -bounds(form)[0])
                for form, column in zip(forms, limits, strict=True)
            )
            keys = np.stack(
                [*(c for c in columns if (c != c[:1]).any()), *effective, order * 0], axis=1
            )
            order = order[np.isin(order, np.unique(keys, axis=0, return_index=True)[1])]
        shape = box_of(rows[order])
    axes = [variable(size) for size in shape]
    fits = [fitted(column[order].reshape(shape), axes) for column in everything]
    holes: dict[Term, Term] = {
        node(Symbol, "hole", fit.kind, n): fit for n, fit in enumerate(fits[: len(columns)])
    }
    *terms, other_tests = substitute(patterns[0].template, holes).args
    bounded = (
        at_least_zero(plus(f, fit)) for f, fit in zip(forms, fits[len(columns) :], strict=False)
    )
    has_table = [any(part.op == "table" for part in walk(fit)) for fit in fits]
    return Rolled(
        axes=axes,
        guard=all_of(*(other_tests.args if other_tests.op == "and" else (other_tests,)), *bounded),
        terms=tuple(terms),
        weight=fits[-1],
        is_regular=not any(t for t, c in zip(has_table, everything, strict=True) if c is leader),
        is_affine=not any(
            t for t, c in zip(has_table, columns, strict=False) if c.dtype.kind != "f"
        ),
    )


def _has_ties(column: np.ndarray) -> bool:
    return len(np.unique(column)) < len(column)


def _sorting_power(column: np.ndarray) -> tuple[int, bool, int]:
    values = np.unique(column)
    steps = np.diff(values)
    return len(values), bool((steps == steps[0]).all()), int(values[-1] - values[0])


def as_function(cases: Sequence[Term]) -> tuple[Term, Term] | None:
    """(k, f) with f at k = n being `cases[n]`, if the cases share a template."""
    if len({skeleton(case) for case in cases}) > 1:
        return None
    patterns = [pattern_of((), TRUE, (case,), with_floats=True) for case in cases]
    found = [pattern for pattern in patterns if pattern is not None]
    if len({pattern.template for pattern in found}) > 1:
        return None
    rolled = roll(found, shape=(len(cases),))
    return (rolled.axes[0], rolled.terms[0]) if rolled.is_affine else None
