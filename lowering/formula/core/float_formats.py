"""Whether a narrower format, an integer or f16, holds a float term's value exactly."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lowering.formula.core.nodes import Load
from lowering.formula.core.ranges import bounds, within
from lowering.formula.core.terms import Const, Term, walk

_CHOICES = ("neg", "abs", "min", "max", "select")
_WHOLE = ("to_float", "floor", "ceil", "round", "sign")


def is_whole(term: Term) -> bool:
    """Is the term an integer wherever it is finite?"""
    return all(
        x.value % 1 == 0 if isinstance(x, Const) else x.op in _WHOLE
        for x in _sources(term, (*_CHOICES, "add", "mul"))
    )


def is_half(term: Term) -> bool:
    return all(map(_is_plain_half, _sources(term, _CHOICES)))


def _sources(term: Term, through: tuple[str, ...]) -> Iterator[Term]:
    parts = walk(term, into=lambda part: part.kind == "float" and part.op in through)
    return (part for part in parts if part.kind == "float" and part.op not in through)


def _is_plain_half(term: Term) -> bool:
    if isinstance(term, Const):
        with np.errstate(over="ignore"):
            return float(np.float16(term.value)) == term.value
    if (span := _whole_range(term)) is not None:
        return within(span, (-2048, 2048))
    return term.op == "from_half" or isinstance(term, Load) and term.cell.width == 16


def _whole_range(term: Term) -> tuple[int, int] | None:
    """The range of a converted integer, with any whole constant added."""
    if term.op == "to_float":
        return bounds(term.args[0])
    for code, shift in (term.args, term.args[::-1]) if term.op == "add" else ():
        if isinstance(shift, Const) and is_whole(shift) and (span := _whole_range(code)):
            return span[0] + int(shift.value), span[1] + int(shift.value)
    return None
