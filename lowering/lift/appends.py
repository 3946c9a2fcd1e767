"""Tells a store that appends, at a place that a position chooses at run time, from other stores.

`cache[position * 64 + i] = x[i]` appends, and so does `if (row == position) { cache[...] = ...; }`.
A scatter, `y[index[i]] = x[i]`, does not; nor does `if (i < length) { y[i] = x[i]; }`.
"""

from __future__ import annotations

from collections.abc import Mapping

from lowering.formula.core.arrays import Input
from lowering.formula.core.linear import linear
from lowering.formula.core.nodes import Load
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.terms import BINDERS, Term, walk
from lowering.lift.lazy_loads import Lazy


def appends(address: Term, path: Term) -> bool:
    strides = linear(address)[1]
    lengths, starts = set[Term](), set[Term]()
    for test in conjuncts(path):
        if test.op not in ("ge0", "eq0"):
            continue
        parts = linear(test.args[0])[1]
        signs = {
            n > 0 for atom, n in parts.items() if not atom.is_data and atom.free & address.free
        }
        for atom, factor in parts.items():
            if len(signs) == 1 and not atom.free and _is_given(atom):
                if test.op == "eq0" or (True in signs and factor < 0):
                    starts.add(atom)
                elif factor > 0 and False in signs:
                    lengths.add(atom)
    return bool(starts) or any(_is_position(atom, strides) for atom in strides.keys() - lengths)


def _is_given(term: Term) -> bool:
    """Is it made of integers that the caller gives, rather than found by a search or a sum?"""
    parts = list(walk(term))
    loads = [part.cell for part in parts if isinstance(part, Load)]
    is_plain = not any(part.op in BINDERS or isinstance(part, Lazy) for part in parts)
    return is_plain and {(isinstance(c.array, Input), c.kind) for c in loads} == {(True, "int")}


def _is_position(atom: Term, strides: Mapping[Term, int]) -> bool:
    """One for the whole dispatch, or one for each sequence of a batch that places a row in it."""
    if not _is_given(atom):
        return False
    outer = {v for a, n in strides.items() if n > strides[atom] and not a.is_data for v in a.free}
    has_row = any(0 < stride < strides[atom] for stride in strides.values())
    return not atom.free or (atom.free <= outer and has_row)
