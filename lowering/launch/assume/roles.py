"""What each unknown does in a kernel, from where it is used and never from its name."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, StrEnum, auto
from functools import reduce
from operator import or_

from grammar.frozen import frozen
from grammar.walk import closure
from lowering.launch.assume.terms import LOADED, MOVING, Term, Trace, Unknown, plain


class Role(StrEnum):
    EXTENT = "extent"
    PITCH = "pitch"
    OFFSET = "offset"
    STEP = "step"
    DIVISOR = "divisor"
    MODE = "mode"


class Place(Enum):
    """Where a value is used. `i` stands for anything that varies."""

    POSITION = auto()  # x[i + here]
    COMPARED = auto()  # i + here < n
    BOUND = auto()  # i < here
    SPLIT = auto()  # i / here, i % here
    SCALE = auto()  # x[i * here]
    STRIDE = auto()  # i * here < n
    PHASE = auto()  # i % here == 0
    DIVISOR = auto()  # n / here, 1 << here
    TEST = auto()  # here == 2


@frozen
class Use:
    """`in_sum` marks one of several terms that make up the value in that place.

    It is `beside_unknown` if another of them is no mere number.
    """

    place: Place
    in_sum: bool = False
    beside_unknown: bool = False


@frozen
class Roles:
    """An unknown that is only data has no role. A `margin` is an extent that may be a padding."""

    of: dict[Unknown, Role]
    margins: tuple[Unknown, ...]


def roles_in(trace: Trace) -> Roles:
    uses = _uses(trace)
    of = {unknown: _role(uses[unknown]) for unknown in trace.unknowns() if unknown in uses}
    margins = [u for u, role in of.items() if role is Role.EXTENT and _may_be_zero(uses[u])]
    return Roles(of, tuple(unknown for unknown in margins if not unknown.is_length))


def _role(uses: set[Use]) -> Role:
    """The most telling use decides. One on its own tells more than one as a part of a sum."""
    alone = {use.place for use in uses if not use.in_sum}
    summed = {use.place for use in uses if use.in_sum}
    is_row_length = Place.COMPARED in alone and alone & {Place.SCALE, Place.STRIDE}
    is_digit = Place.SPLIT in alone and Place.PHASE not in alone
    if Place.BOUND in alone or is_digit or is_row_length:
        return Role.EXTENT
    if alone & {Place.STRIDE, Place.PHASE} or {Place.SCALE, Place.DIVISOR} <= alone:
        return Role.STEP
    if summed & {Place.BOUND, Place.SPLIT}:
        return Role.EXTENT
    if Place.SCALE in alone:
        return Role.PITCH
    if summed & {Place.SCALE, Place.STRIDE}:
        return Role.EXTENT
    if Place.DIVISOR in alone | summed:
        return Role.DIVISOR
    return Role.OFFSET if alone & {Place.POSITION, Place.COMPARED} else Role.MODE


def _may_be_zero(uses: set[Use]) -> bool:
    multiplies = {Use(Place.SPLIT), Use(Place.SCALE), Use(Place.STRIDE)}
    return not uses & multiplies and any(
        u.beside_unknown or u.place is Place.POSITION for u in uses
    )


def _uses(trace: Trace) -> dict[Unknown, set[Use]]:
    addresses = [access.address for access in trace.accesses] + trace.indices
    indexing = reduce(or_, (address.sources for address in addresses), 0)
    exits = set(_comparisons(trace.exits))
    pending = [(address, Use(Place.POSITION)) for address in addresses]
    pending += [(count, Use(Place.BOUND)) for count in trace.counts]
    for test in _comparisons(trace.tests):
        if _shapes(test, trace, indexing, test in exits):
            pending += _tested(test)
    uses: dict[Unknown, set[Use]] = {}
    for term, use in closure(pending, lambda item: _operand_uses(*item)):
        if term.op == "unknown":
            uses.setdefault(term.value, set()).add(use)
    return uses


def _comparisons(conditions: list[Term]) -> list[Term]:
    """The conditions that `conditions` join with and, or and not."""
    joins = ("!", "&&", "||", "same", "select", "carried")
    reached = closure(conditions, lambda term: term.operands if term.op in joins else ())
    return [term for term in reached if term.op not in joins]


def _shapes(test: Term, trace: Trace, indexing: int, is_exit: bool) -> bool:
    """Does `test` decide what runs, rather than choose between values?"""
    if any(operand.scalar.is_float for operand in test.operands):
        return is_exit and not test.sources & LOADED
    if test.sources & MOVING or not test.sources & LOADED:
        return True
    buffers = sum(bit for key, bit in trace.bits.items() if isinstance(key, str))
    return test.op == "<" and bool(test.sources & indexing & buffers)


def _tested(test: Term) -> Iterator[tuple[Term, Use]]:
    if test.op not in ("<", "==") or not test.varies:
        yield test, Use(Place.TEST)
        return
    for side in map(plain, test.operands):
        if test.op == "==" and side.op == "%" and not side.operands[1].varies:
            yield side.operands[0], Use(Place.COMPARED)
            yield side.operands[1], Use(Place.PHASE)
        else:
            yield side, Use(Place.BOUND if test.op == "<" and not side.varies else Place.COMPARED)


def _varies(term: Term) -> bool:
    """An element of a table of unknowns counts as one of them, whichever it is."""
    term = plain(term)
    return any(map(_varies, term.operands[1:])) if term.op == "pick" else term.varies


def _operand_uses(term: Term, use: Use) -> list[tuple[Term, Use]]:
    """What each operand of `term` does, given what `term` does."""
    operands = term.operands
    is_additive = use.place in (Place.POSITION, Place.COMPARED)
    factor = Use(Place.SCALE if use.place is Place.POSITION else Place.STRIDE)
    match term.op:
        case "load":
            return []
        case "+" | "-" if not is_additive:
            is_shared = use.beside_unknown or all(operand.sources for operand in operands)
            return [(operand, Use(use.place, True, is_shared)) for operand in operands]
        case "*" if _varies(term):
            return [(operand, use if _varies(operand) else factor) for operand in operands]
        case "carried" if term.value and not operands[1].varies:
            return [(operands[0], use), (operands[1], factor)]
        case "/" | "%":
            splits = _varies(operands[0]) and not term.scalar.is_float
            return [
                (operands[0], use),
                (operands[1], Use(Place.SPLIT if splits else Place.DIVISOR)),
            ]
        case ">>" if operands[0].sources & LOADED and _varies(operands[1]):
            return [(operands[0], use)]  # the count picks a byte of a word, and divides nothing
        case "<<" | ">>":
            return [(operands[0], use), (operands[1], Use(Place.DIVISOR))]
        case "min" if term.varies:
            return [(operand, use if operand.varies else Use(Place.BOUND)) for operand in operands]
        case "select":
            return [(operands[0], use), (operands[1], use)]
        case "pick":
            return [(operand, use) for operand in operands[1:]]
    return [(operand, use) for operand in operands]
