"""Questions about index terms that are answered by looking at every point."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from lowering.formula.core.evaluate import Evaluator, grid
from lowering.formula.core.index import floor_divide, lookup, modulo
from lowering.formula.core.linear import affine, combine, linear, row_major, scaled, shifted, volume
from lowering.formula.core.logic import all_of
from lowering.formula.core.nodes import Load
from lowering.formula.core.ranges import Facts, Range, conjuncts
from lowering.formula.core.rewrite import substitute, transform
from lowering.formula.core.terms import (
    DATA_SOURCES,
    FALSE,
    TRUE,
    Term,
    by_age,
    constant,
    extent,
    variable,
    walk,
)

MOST_POINTS = 1 << 18
_SAMPLES = 1 << 14
_MOST_DIGITS = 4
_MOST_PARTS = 256


def table_of(term: Term, axes: Sequence[Term]) -> np.ndarray:
    """The values of an index term, with one dimension for each of `axes`."""
    shape = [extent(axis) for axis in axes]
    values = Evaluator(grid(axes) if term.free else {})(term)
    return np.broadcast_to(values, shape) if shape else np.asarray(values)


def components(
    terms: Iterable[Term], common: frozenset[Term] = frozenset()
) -> list[tuple[frozenset[Term], list[Term]]]:
    """`terms` in groups that share no variable but `common` ones, each with its other variables."""
    groups: list[tuple[frozenset[Term], list[Term]]] = []
    for term in terms:
        touching = [group for group in groups if not group[0].isdisjoint(term.free)]
        groups = [group for group in groups if group[0].isdisjoint(term.free)]
        variables = (term.free - common).union(*(group[0] for group in touching))
        groups.append((variables, [*(member for group in touching for member in group[1]), term]))
    return groups


def with_limits_as_variables(terms: Sequence[Term]) -> list[Term]:
    """Run-time scalars with stated limits become variables, which can be tabulated."""
    stand_ins: dict[Term, Term] = {}

    def stand_in(term: Term) -> Term | None:
        if isinstance(term, Load) and not term.free and (limits := term.cell.array.limits):
            if term not in stand_ins:
                stand_ins[term] = shifted(variable(limits[1] - limits[0] + 1), limits[0])
            return stand_ins[term]
        return None if term.is_data else term

    return [transform(term, stand_in) for term in terms]


def _has_limits(term: Term) -> bool:
    """Is all the data in `term` run-time scalars with stated limits?"""
    for part in walk(term, into=lambda part: part.is_data and not isinstance(part, Load)):
        is_limited = isinstance(part, Load) and not part.free and part.cell.array.limits
        if part.op in DATA_SOURCES and not is_limited:
            return False
    return True


def extremes(term: Term, facts: Facts) -> Range | None:
    """The least and greatest value under `facts`: exact where tables are small, else bounds.

    None means that the facts hold nowhere.
    """
    outer = facts.bounds(term)
    term, *conditions = with_limits_as_variables([term, *filter(_has_limits, facts.ordered)])
    offset, coefficients = linear(term)
    low = high = offset
    for variables, members in components([*coefficients, *conditions]):
        part = affine(0, {m: coefficients[m] for m in members if m.kind == "int"})
        holds = all_of(*(member for member in members if member.kind == "bool"))
        if part.op == "const":
            continue
        is_plain = holds is TRUE and all(member.op == "var" for member in members)
        if part.is_data or is_plain or volume(variables) > MOST_POINTS:
            least, most = facts.given(holds).bounds(part)
        else:
            axes = by_age(variables)
            values = table_of(part, axes)[table_of(holds, axes)]
            if not values.size:
                return None
            least, most = int(values.min()), int(values.max())
        low, high = low + least, high + most
    return max(low, outer[0]), min(high, outer[1])


def witness(condition: Term) -> dict[Term, int] | None:
    """A point where an index condition holds, if one is found. None proves nothing."""
    point: dict[Term, int] = {}
    for variables, members in components(conjuncts(condition)):
        axes = by_age(variables)
        points = grid(axes) if volume(axes) <= MOST_POINTS else _sample(axes)
        holds, *columns = np.broadcast_arrays(Evaluator(points)(all_of(*members)), *points.values())
        if not holds.any():
            return None
        first = np.unravel_index(holds.argmax(), holds.shape)
        point.update({axis: int(column[first]) for axis, column in zip(axes, columns, strict=True)})
    return point


def may_hold(condition: Term) -> bool:
    """Is there a point where an index condition holds? False is proved, by ranges or on tables."""
    groups = (all_of(*members) for _, members in components(conjuncts(condition)))
    return witness(condition) is not None or all(map(_may_hold, groups))


def _may_hold(condition: Term) -> bool:
    """Halves the longest axis until each part simplifies to FALSE, or fits a table."""
    parts = [condition]
    for _ in range(_MOST_PARTS):
        if not parts:
            return False
        part = parts.pop()
        axes, facts = by_age(part.free), Facts().given(part)
        if volume(axes) <= MOST_POINTS:
            if table_of(part, axes).any():
                return True
        elif not any(t.op == "ge0" and facts.bounds(t.args[0])[1] < 0 for t in conjuncts(part)):
            axis = max(axes, key=extent)
            half = extent(axis) // 2
            halves = variable(half), shifted(variable(extent(axis) - half), half)
            parts += [substitute(part, {axis: each}) for each in halves]
    return True


def _sample(axes: Sequence[Term]) -> dict[Term, np.ndarray]:
    random = np.random.default_rng(0)
    points = {}
    for axis in axes:
        size = extent(axis)
        edges = np.clip([0, 0, 1, size - 2, size - 1], 0, size - 1)
        anywhere = random.integers(0, size, _SAMPLES)
        points[axis] = np.where(
            random.random(_SAMPLES) < 0.5, random.choice(edges, _SAMPLES), anywhere
        )
    return points


def decided(condition: Term, facts: Facts, most_points: int = MOST_POINTS) -> Term:
    """TRUE or FALSE if every point where `facts` hold agrees on an index condition, else itself."""
    if condition.is_data or condition.op == "const":
        return condition
    related = [fact for fact in facts.about(condition).ordered if not fact.is_data]
    variables = condition.free
    usable = []
    for fact in sorted(related, key=lambda fact: volume(fact.free - condition.free)):
        if volume(variables | fact.free) <= most_points:
            variables |= fact.free
            usable.append(fact)
    if volume(variables) > most_points:
        return condition
    axes = by_age(variables)
    values = table_of(condition, axes)[table_of(all_of(*usable), axes)]
    return FALSE if not values.any() else TRUE if values.all() else condition


def fitted(values: np.ndarray, axes: Sequence[Term]) -> Term:
    """A term with these values over `axes`: affine in each axis that allows it, else a table."""
    if (values == values.flat[0]).all():
        return constant(values.flat[0], "float" if values.dtype.kind == "f" else "int")
    if values.dtype.kind == "f":
        values, axes = where_varying(values, axes)
        return lookup(np.ravel(values), row_major(axes))
    parts: list[tuple[Term, int]] = []
    tangled: list[Term] = []
    rest = values
    for axis in axes:
        position = len(tangled)
        first = rest.take([0], axis=position)
        along = np.moveaxis(rest - first, position, -1).reshape(-1, extent(axis))
        if (along == along[0]).all():
            sizes = box_of(along[0][:, None])
            digits = in_digits(along[0], axis, sizes) if 1 < len(sizes) <= _MOST_DIGITS else None
            parts.append((digits or _tabled(along[0], axis), 1))
            rest = first.squeeze(position)
        else:
            tangled.append(axis)
    return combine(0, [*parts, (_tabled(np.ravel(rest), row_major(tangled)), 1)])


def where_varying(values: np.ndarray, axes: Sequence[Term]) -> tuple[np.ndarray, list[Term]]:
    """`values` and `axes`, without those along which nothing changes."""
    is_nan = np.all(values != values)
    varies = [not is_nan and (values != values.take([0], n)).any() for n in range(values.ndim)]
    kept = values[tuple(slice(None) if is_kept else 0 for is_kept in varies)]
    return kept, list(itertools.compress(axes, varies))


def _tabled(values: np.ndarray, index: Term) -> Term:
    """values[index], with their common factor outside: a table of rows is then a digit."""
    unit = int(np.gcd.reduce(values)) or 1
    return scaled(lookup(values // unit, index), unit)


def box_of(rows: np.ndarray) -> list[int]:
    """The coarsest shape, outermost first, along whose axes each column of `rows` is regular.

    Regular is affine where that can be had, and otherwise the same pattern in every block.
    """
    sizes: list[int] = []
    while len(rows) > 1:
        steps = np.diff(rows, axis=0)
        breaks = np.flatnonzero((steps != steps[0]).any(axis=1)) + 1
        size = math.gcd(len(rows), int(np.gcd.reduce(breaks)))
        if size == 1:
            size = next(n for n in _divisors(len(rows)) if _repeats(rows, n))
        sizes.append(size)
        rows = rows[::size]
    return sizes[::-1]


def _divisors(number: int) -> list[int]:
    small = [n for n in range(2, math.isqrt(number) + 1) if number % n == 0]
    return [*small, *(number // n for n in reversed(small)), number]


def _repeats(rows: np.ndarray, period: int) -> bool:
    blocks = rows.reshape(-1, period, rows.shape[1])
    return bool((blocks - blocks[:, :1] == blocks[0] - blocks[0, 0]).all())


def in_digits(values: np.ndarray, axis: Term, sizes: Sequence[int]) -> Term | None:
    """values[axis], if that is affine in the digits of `axis`, whose `sizes` begin at the top."""
    units = [math.prod(sizes[n + 1 :]) for n in range(len(sizes))]
    digits = (modulo(floor_divide(axis, unit), n) for unit, n in zip(units, sizes, strict=True))
    guess = combine(int(values[0]), zip(digits, (values[units] - values[0]).tolist(), strict=True))
    return guess if (table_of(guess, (axis,)) == values).all() else None


def refitted(index: Term) -> Term:
    """`index`, with its tables and other odd atoms replaced where a plainer form fits them."""
    coefficients = linear(index)[1]
    odd = [atom for atom in coefficients if atom.op != "var" and not atom.is_data]
    for variables, atoms in components(odd):
        is_plain = all(atom.op == "div" for atom in atoms) and len(variables) == 1
        if not variables or is_plain or volume(variables) > MOST_POINTS:
            continue
        part = affine(0, {atom: coefficients[atom] for atom in atoms})
        axes = by_age(variables)
        fit = fitted(table_of(part, axes), axes)
        tables = [volume(term.free) for term in walk(fit) if term.op == "table"]
        if (
            not tables
            or max(tables) < volume(variables)
            and any(t.op == "table" for t in walk(part))
        ):
            index = combine(0, ((index, 1), (part, -1), (fit, 1)))
    return index
