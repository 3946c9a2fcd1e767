"""What is known of a float term's values, whatever its inputs hold.

Each question is answered True only if that is proved, except for `may_be_mask`, which is False
only if that is. They are the conditions of the rewrites that do not hold for all floats.
"""

from __future__ import annotations

import math

import numpy as np

from lowering.formula.core.arrays import Input
from lowering.formula.core.evaluate import OPERATIONS
from lowering.formula.core.linear import volume
from lowering.formula.core.nodes import Binder, Load, Lookup, is_reduction
from lowering.formula.core.ranges import bounds
from lowering.formula.core.rewrite import opened
from lowering.formula.core.terms import Const, Operation, Term, extent, walk
from lowering.formula.floats.algebra import SENTINEL, factors
from lowering.formula.indices.tabulate import MOST_POINTS, table_of

_MASK_SIZE = SENTINEL**0.5  # the product of two smaller factors is no sentinel
_SMALL = ("to_float", "tanh", "sin", "cos", "sign")
_FINITE_OPS = (
    "add", "mul", "neg", "abs", "min", "max", "floor", "round", "sign", "tanh", "sin", "cos",
    "select", "reduce",
)  # fmt: skip


def is_promised_finite(load: Load) -> bool:
    return isinstance(load.cell.array, Input) and load.cell.array.is_finite


def stays_finite(term: Term) -> bool:
    """Is the term finite at every index at which the cells that it loads are?"""

    def leads_on(part: Term) -> bool:
        return part.kind == "float" and part.op not in ("load", "const", "to_float", "table")

    for part in walk(term, into=leads_on):
        is_scaling = (
            part.op == "divide" and isinstance(part.args[1], Const) and part.args[1].value != 0
        )
        if leads_on(part) and part.op not in _FINITE_OPS and not is_scaling:
            return False
    return True


def is_finite(term: Term) -> bool:
    """Is the term finite at every index, also where the kernel would not have read it?"""
    parts = walk(term, into=lambda part: part.kind == "float")
    loads = (part for part in parts if isinstance(part, Load) and part.kind == "float")
    return stays_finite(term) and all(map(is_promised_finite, loads))


def may_be_mask(term: Term) -> bool:
    """Can the term be as far out as a sentinel, or infinite?

    Masks come from buffers and from constants. A dot product is none, nor is a scalar's factor.
    """

    def leads_on(part: Term) -> bool:
        return part.kind == "float" and part.op not in _SMALL and not _is_dot_product(part)

    scales = set[Term]()
    for part in walk(term, into=leads_on):
        if not leads_on(part):
            continue
        match part:
            case Const():
                is_far = abs(part.value) >= _MASK_SIZE
            case Lookup():
                is_far = bool((np.abs(part.table.values) >= _MASK_SIZE).any())
            case Load():
                is_far = not is_promised_finite(part) and part not in scales
            case Operation(op="mul" | "divide"):
                scales.update(arg for arg in part.args if not arg.free and part.free)
                is_far = False
            case _:
                is_far = part.op not in (*_FINITE_OPS, "sqrt", "rsqrt", "ceil", "from_half")
        if is_far:
            return True
    return False


def _is_dot_product(term: Term) -> bool:
    if not is_reduction(term, "add"):
        return False
    axes = frozenset(term.variables)
    return sum(f.is_data and not axes.isdisjoint(f.free) for f in factors(term.args[1])[1]) > 1


def interval_of(term: Term, depth: int = 12) -> tuple[float, float]:
    """The least and the greatest value but NaN, from clamps and integers, to a sum's rounding."""
    if isinstance(term, Const):
        return term.value, term.value
    if term.op == "to_float":
        return bounds(term.args[0])
    if isinstance(term, Lookup):
        return float(term.table.values.min()), float(term.table.values.max())
    if depth and is_reduction(term, "add"):
        return _interval_of_sum(term, depth - 1)
    is_scaling = term.op == "mul" and any(arg.op == "const" for arg in term.args)
    is_scaling |= term.op == "divide" and term.args[1].op == "const"
    if depth and (is_scaling or term.op in ("add", "min", "max", "floor", "round")):
        ends = np.meshgrid(*(np.array(interval_of(arg, depth - 1), "f") for arg in term.args))
        with np.errstate(all="ignore"):
            corners = OPERATIONS[term.op](*ends)
        if not np.isnan(corners).any():
            return float(corners.min()), float(corners.max())
    return -np.inf, np.inf


def _interval_of_sum(term: Binder, depth: int) -> tuple[float, float]:
    """Its terms are one bounded value each, times a weight that depends on the tap alone."""
    axes, (_, body) = opened(term)
    scale, above, below = factors(body)
    taps = [factor for factor in above if not factor.is_data and factor.free.issubset(axes)]
    values = [factor for factor in above if factor not in taps]
    if below or len(values) != 1 or volume(axes) > MOST_POINTS:
        return -np.inf, np.inf
    ends = interval_of(values[0], depth)
    if not np.isfinite(ends).all():
        return -np.inf, np.inf
    weights = math.prod((table_of(tap, axes) for tap in taps), start=np.ones([*map(extent, axes)]))
    corners = np.multiply.outer([0, *ends], scale * weights)  # a guard may leave a term out
    return float(corners.min(0).sum()), float(corners.max(0).sum())
