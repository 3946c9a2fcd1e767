"""Changing variables and simplifying keep every value."""

import numpy as np
import pytest

from lowering.formula.core.arrays import Array, Cell
from lowering.formula.core.bits import load
from lowering.formula.core.evaluate import Evaluator, grid
from lowering.formula.core.index import floor_divide, modulo, wrap
from lowering.formula.core.linear import combine, row_major
from lowering.formula.core.logic import less
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import reduction
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import TRUE, extent, integer, variable
from lowering.formula.indices.domain import normalize
from lowering.formula.simplify import Simplifier
from tests.support.terms import for_seeds


def points(domain, axes):
    """Where the domain's guard holds, in its own order, as values of the original `axes`."""
    at, shape = Evaluator(grid(domain.axes)), [extent(axis) for axis in domain.axes]
    inside = np.broadcast_to(at(domain.guard), shape)
    columns = [np.broadcast_to(at(domain.mapping[axis]), shape)[inside] for axis in axes]
    return np.stack(columns, 1).tolist()


@for_seeds(200)
def test_a_normalized_domain_has_each_point_once(draw):
    guard, address = draw.premise(), draw.integer(1)
    domain = normalize(draw.axes, guard.term, [address.term], Facts())
    assert sorted(points(domain, draw.axes)) == np.argwhere(guard.values).tolist()


@for_seeds(200)
def test_a_box_keeps_its_order_when_asked(draw):
    domain = normalize(draw.axes, TRUE, [draw.integer(1).term], Facts(), keep_order=True)
    assert points(domain, draw.axes) == [list(point) for point in np.ndindex(*draw.shape)]


@pytest.mark.parametrize("scale", [1, 1000])
def test_workgroups_and_lanes_over_a_flat_id_become_rows_and_columns(scale):
    rows, columns = 5 * scale, 37
    axes = variable(-(-rows * columns // 64)), variable(64)
    flat = row_major(axes)
    indices = [floor_divide(flat, columns), modulo(flat, columns)]
    domain = normalize(axes, less(flat, integer(rows * columns)), indices, Facts())
    assert domain.guard is TRUE
    assert [extent(axis) for axis in domain.axes] == [rows, columns]


@for_seeds(200)
def test_simplifying_under_facts(draw):
    premise, simplify = draw.premise(), Simplifier()
    for term, values in (draw.integer(3), draw.condition()):
        draw.check(simplify(term), values)
        draw.check(simplify(term, simplify.no_facts.given(premise.term)), values, premise.values)


@for_seeds(200)
def test_simplifying_a_guarded_reduction(draw):
    guard, body = draw.condition(draw.random.randint(0, 1)), draw.integer(draw.random.randint(0, 2))
    op, function, nothing = draw.random.choice(
        [("add", np.sum, 0), ("add", np.sum, 0), ("max", np.max, -(2**31))]
    )
    over = draw.random.choice([(2,), (1, 2), (0, 1, 2)])
    expected = function(np.where(guard.values, body.values, nothing), over, keepdims=True)
    term = reduction(op, [draw.axes[n] for n in over], guard.term, body.term)
    draw.check(Simplifier()(term), expected)


def test_a_division_beside_a_remainder_does_not_hide_that_nothing_wraps():
    row, k, cell = variable(16), variable(64), Cell(Array("x", None), 32, "float")
    start = wrap(combine(0, ((modulo(row, 4), 64), (floor_divide(k, 4), 4))), False)
    assert start.op != "wrap"
    index = combine(0, ((floor_divide(start, 4), 4), (modulo(k, 4), 1)))
    body = apply("mul", load(cell, index), load(cell, k))
    total = Simplifier()(reduction("add", (k,), TRUE, body))
    x = np.random.default_rng(0).random((4, 64))
    sums = Evaluator({row: np.arange(4, 8)}, lambda _, args: x.flat[args[0]])(total)
    np.testing.assert_allclose(sums, x @ x[0])
