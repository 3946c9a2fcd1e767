"""Reading an address as digits: which of its atoms make up one dimension of the array."""

from __future__ import annotations

import math

from grammar.frozen import frozen
from lowering.formula.core.linear import Coefficients, affine
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.terms import Term
from lowering.formula.indices.tabulate import extremes


@frozen
class Dimension:
    """It adds `unit` * `index` to the address. `index` has no constant, and runs low to high."""

    unit: int
    index: Term
    low: int
    high: int


def dimensions(coefficients: Coefficients, facts: Facts) -> list[Dimension]:
    """The finest grouping, outermost first, in which all inner groups fit within one step."""
    atoms = sorted(coefficients, key=lambda atom: -abs(coefficients[atom]))
    found, start = [], 0
    for end in range(1, len(atoms) + 1):
        unit = math.gcd(*(coefficients[atom] for atom in atoms[start:end]))
        inner = affine(0, {atom: coefficients[atom] for atom in atoms[end:]})
        if _width(bounds(inner)) >= unit and _width(reach_of(inner, facts)) >= unit:
            continue
        index = affine(0, {atom: coefficients[atom] // unit for atom in atoms[start:end]})
        found.append(Dimension(unit, index, *reach_of(index, facts)))
        start = end
    return found


def _width(reach: tuple[int, int]) -> int:
    return reach[1] - reach[0]


def reach_of(term: Term, facts: Facts) -> tuple[int, int]:
    related = facts.about(term)
    if not related.items and all(atom.op == "var" for atom in term.args):
        return bounds(term)
    return extremes(term, related) or bounds(term)
