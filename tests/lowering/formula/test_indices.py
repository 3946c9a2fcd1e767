"""Index arithmetic and conditions agree with Python's integers at every point."""

import numpy as np

from lowering.formula.core import index, logic
from lowering.formula.core.linear import combine, row_major, scaled, shifted
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import FALSE, TRUE, integer, variable
from lowering.formula.indices import tabulate
from tests.support.terms import for_seeds, low_bits


@for_seeds(200)
def test_nested_divisions_extremes_and_selects(draw):
    draw.check(*draw.integer(3))


@for_seeds(200)
def test_conditions(draw):
    draw.check(*draw.condition())


@for_seeds(200)
def test_bounds_hold_every_value_where_the_facts_do(draw):
    (term, values), premise = draw.integer(), draw.premise()
    low, high = bounds(term)
    assert low <= values.min() and values.max() <= high
    facts, reached = Facts().given(premise.term), values[premise.values]
    low, high = bounds(term, facts)
    assert low <= reached.min() and reached.max() <= high
    low, high = tabulate.extremes(term, facts)
    assert low <= reached.min() and reached.max() <= high


@for_seeds(200)
def test_operations_under_facts_are_right_where_the_facts_hold(draw):
    a, b, n, premise = draw.integer(1), draw.integer(1), draw.divisor(), draw.premise()
    facts = Facts().given(premise.term)
    for term, expected in [
        (index.floor_divide(a.term, n, facts), a.values // n),
        (index.modulo(a.term, n, facts), a.values % n),
        (index.extreme("min", a.term, b.term, facts), np.minimum(a.values, b.values)),
        (index.wrap(a.term, False, facts), a.values % 2**32),
        (logic.less(a.term, b.term, facts), a.values < b.values),
        (logic.equal(a.term, b.term, facts), a.values == b.values),
        (logic.in_range(a.term, n, facts), (a.values >= 0) & (a.values < n)),
    ]:
        draw.check(term, expected, premise.values)


@for_seeds(200)
def test_wrapping_and_comparing_what_has_wrapped(draw):
    term, values = draw.integer(1)
    for _ in range(2):
        factor = draw.random.choice([1, 1, -1, 2**20 + 1, 2**16])
        offset = draw.random.choice([0, -5, 2**31 - 9, 2**32 - 7, -(2**31)])
        signed = draw.random.random() < 0.5
        term = index.wrap(combine(offset, [(term, factor)]), signed)
        values = low_bits(values * factor + offset, 32, signed)
        draw.check(term, values)
        edge = draw.random.choice(values.ravel())
        draw.check(logic.less(term, integer(edge)), values < edge)


@for_seeds(200)
def test_substitution(draw):
    term, values = draw.integer()
    inner, size = draw.affine(), draw.shape[0]
    replaced = substitute(term, {draw.axes[0]: index.modulo(inner.term, size)})
    draw.check(replaced, np.take_along_axis(values, (inner.values % size).astype(int), 0))


@for_seeds(200)
def test_decisions_on_tables(draw):
    (term, values), premise = draw.condition(1), draw.premise()
    draw.check(tabulate.decided(term, Facts().given(premise.term)), values, premise.values)
    point = tabulate.witness(term)
    assert (point is not None) == values.any()
    if point is not None:
        assert values[tuple(point.get(axis, 0) for axis in draw.axes)]


@for_seeds(100)
def test_a_term_fitted_to_a_table_has_its_values(draw):
    values = draw.integer().values.astype(np.int64)
    draw.check(tabulate.fitted(values, draw.axes), values)


def test_an_address_comes_apart_into_its_digits_and_back():
    plane, row, column = axes = variable(3), variable(5), variable(7)
    address = row_major(axes)
    assert index.modulo(address, 7) is column
    assert index.modulo(index.floor_divide(address, 7), 5) is row
    assert index.floor_divide(index.floor_divide(address, 7), 5) is plane
    flat = variable(105)
    assert combine(0, [(index.floor_divide(flat, 7), 7), (index.modulo(flat, 7), 1)]) is flat


def test_a_guard_removes_the_wrap_that_it_rules_out():
    i = variable(10)
    before = shifted(i, -1)
    assert index.wrap(before, False) is not before
    assert index.wrap(before, False, Facts().given(logic.less(integer(0), i))) is before


def test_an_unsigned_comparison_is_both_bounds():
    before = shifted(variable(10), -1)
    assert logic.less(index.wrap(before, False), integer(8)) is logic.in_range(before, 8)


def test_opposite_bounds_decide_a_junction_only_if_they_meet():
    i = variable(10)
    below, above = logic.less(i, integer(4)), logic.less(integer(4), i)
    assert logic.all_of(below, above) is FALSE
    assert logic.any_of(below, above) is not TRUE
    assert logic.any_of(logic.less(scaled(i, 2), integer(9)), above) is TRUE
