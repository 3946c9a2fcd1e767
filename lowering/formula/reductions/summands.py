"""Which additions are part of a sum's structure, and which belong to one of its terms.

`sum(x[k] - base)` is not `sum(x[k]) - n * base`: each difference is exact, and the two sums are
not. An addition is taken apart only where that brings out like terms, a partial sum or a product
of matrices.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.terms import Term, walk
from lowering.formula.floats.algebra import factors
from lowering.formula.reductions.rerolling import skeleton


def _bare(term: Term) -> tuple[bool, Term]:
    """(is negated, `term` without its constant factor and its guard)."""
    coefficient, above, below = factors(term)
    if len(above) == 1 and not below and above[0] is not term:
        is_negated, inner = _bare(above[0])
        return is_negated != (coefficient < 0), inner
    if term.op == "select" and any(arg.op == "const" for arg in term.args[1:]):
        return _bare(term.args[1 + (term.args[1].op == "const")])
    return coefficient < 0, term


def _leaves(term: Term) -> list[tuple[bool, Term]]:
    """The signed terms of a sum. A partial sum that is used twice is listed once."""
    found, stack, seen = [], [(False, term)], set()
    while stack:
        is_negated, part = stack.pop()
        flips, part = _bare(part)
        if part.op != "add":
            found.append((is_negated != flips, part))
        elif part not in seen:
            seen.add(part)
            stack += [(is_negated != flips, arg) for arg in part.args]
    return found


def _shape(term: Term) -> int:
    _, above, below = factors(term)
    return sum(skeleton(_bare(factor)[1]) for factor in (*above, *below))


def _data_factors(term: Term) -> list[Term]:
    return [factor for factor in factors(term)[1] if factor.is_data]


def _holds_a_sum(term: Term) -> bool:
    found = (_bare(factor)[1] for factor in _data_factors(term))
    return any(f.op == "lazy" or is_reduction(f, "add") for f in found)


def may_separate(addition: Term, axes: Sequence[Term]) -> bool:
    """May the two operands be summed apart over `axes`, with no more than a reordering's error?"""
    sides = [_leaves(arg) for arg in addition.args]
    leaves = [leaf for side in sides for _, leaf in side]
    moving = [leaf for leaf in leaves if not axes or not leaf.free.isdisjoint(axes)]
    first, second = ({(sign, _shape(leaf)) for sign, leaf in side} for side in sides)
    products = [_data_factors(leaf) for leaf in leaves]
    return (
        any(map(_holds_a_sum, moving))
        or not first.isdisjoint(second)
        or all(len(found) > 1 for found in products)
        or any(
            len(found) > 1 and all(factor.free < leaf.free for factor in found)
            for leaf, found in zip(leaves, products, strict=True)
        )
    )


def repeated_differences(tree: Term) -> frozenset[Term]:
    """The additions in a spelled-out sum that are each one of its terms, as `x[3] - base` is."""

    def is_structure(term: Term) -> bool:
        return term.is_data and term.op in ("add", "neg", "mul", "divide", "select", "reduce")

    pairs = [term for term in walk(tree, into=is_structure) if term.op == "add" and term.is_data]
    pairs = [pair for pair in pairs if any(_bare(arg)[1].op != "add" for arg in pair.args)]
    operands = functools.cache(lambda pair: [_bare(arg)[1] for arg in pair.args])
    shapes = Counter(map(skeleton, pairs))
    pairs = [pair for pair in pairs if shapes[skeleton(pair)] > 1]
    uses = Counter(operand for pair in pairs for operand in operands(pair))

    def is_stencil(pair: Term) -> bool:
        """Taps of one array, none of which is a baseline for the others."""
        left, right = operands(pair)
        return skeleton(left) == skeleton(right) and uses[left] == uses[right] == 1

    return frozenset(p for p in pairs if not may_separate(p, ()) and not is_stencil(p))
