"""Takes the formula of a weight apart by how often each part changes.

In: a float term, and a test for the *coarse* terms, which stay the same along a block.
Out: (level + shift) * scale + offset, of which only the level is not coarse.

    d * s * q - d * s * 32     level q,                     shift -32,  scale d * s
    select(bit, d, -d)         level select(bit, 1, -1),                scale d
    d * table[q] + m           level table[q],                          scale d,  offset m

The level may be any formula at all: `levels.py` goes by its values.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from grammar.frozen import frozen
from lowering.formula.core.linear import minus, part_of
from lowering.formula.core.logic import all_of, any_of
from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.ranges import EXACT_IN_FLOAT, bounds, within
from lowering.formula.core.rewrite import spelled_out
from lowering.formula.core.scalar import apply, branches, is_index_choice, select
from lowering.formula.core.terms import REAL_ONE, REAL_ZERO, TRUE, Term
from lowering.formula.floats.algebra import factors, product


@frozen
class Scaled:
    """(level + shift) * scale + offset. A coarse term is all offset."""

    level: Term
    shift: Term = REAL_ZERO
    scale: Term = REAL_ONE
    offset: Term = REAL_ZERO

    @property
    def coarse_parts(self) -> tuple[Term, Term, Term]:
        return self.shift, self.scale, self.offset

    @property
    def is_coarse(self) -> bool:
        return self.level is REAL_ZERO

    @property
    def has_weights_outside_level(self) -> bool:
        return any(part.is_data for part in self.coarse_parts)


def scaled_form(term: Term, is_coarse: Callable[[Term], bool]) -> Scaled:
    @functools.cache
    def split(part: Term) -> Scaled:
        if is_coarse(part):
            return Scaled(REAL_ZERO, offset=part)
        found = _form_of_operation(part, split, is_coarse)
        return found if found and found.has_weights_outside_level else Scaled(part)

    return split(term)


def _form_of_operation(
    term: Term, split: Callable[[Term], Scaled], is_coarse: Callable[[Term], bool]
) -> Scaled | None:
    match term.op:
        case "add":
            return _sum_of_forms(*map(split, term.args))
        case "mul":
            return _product_of_forms(*map(split, term.args))
        case "neg":
            return _with_coarse_parts(split(term.args[0]), lambda part: apply("neg", part))
        case "divide" if is_coarse(divisor := term.args[1]):
            return _with_coarse_parts(split(term.args[0]), lambda x: apply("divide", x, divisor))
        case "select":
            condition, forms = term.args[0], list(map(split, term.args[1:]))
            found = None if is_coarse(condition) else _choice_of_level(condition, *forms)
            if found or condition.is_data and not is_coarse(condition):
                return found
            return _choice_of_each_part(condition, *forms)
        case "reduce" if is_reduction(term, "add"):  # a short one, such as over planes of bits
            return split(spelled_out(term))
        case "to_float":
            floats = _in_floats(term.args[0], is_coarse)
            return None if floats in (None, term) else split(floats)
    return None


def _in_floats(whole: Term, is_coarse: Callable[[Term], bool]) -> Term | None:
    """The outermost step of an integer formula as one on floats, where that is exact."""
    if whole.op == "lin":
        fine = part_of(whole, lambda atom: not is_coarse(atom))
        op, operands = "add", (fine, minus(whole, fine))
        if not operands[1].is_data:
            return None
    elif whole.op == "mul":
        op, operands = "mul", (whole.args[0], whole.args[1])
    else:
        return None
    if not all(within(bounds(part), EXACT_IN_FLOAT) for part in (whole, *operands)):
        return None
    return apply(op, *(apply("to_float", part) for part in operands))


def _with_coarse_parts(form: Scaled, times: Callable[[Term], Term]) -> Scaled:
    offset = REAL_ZERO if form.offset is REAL_ZERO else times(form.offset)
    return replace(form, scale=times(form.scale), offset=offset)


def _product_of_forms(first: Scaled, second: Scaled) -> Scaled:
    if first.is_coarse or second.is_coarse:
        factor, form = (first, second) if first.is_coarse else (second, first)
        return _with_coarse_parts(form, lambda part: apply("mul", part, factor.offset))
    first, second = _without_offset(first), _without_offset(second)
    level = apply("mul", first.level, second.level)
    return Scaled(level, scale=apply("mul", first.scale, second.scale))


def _without_offset(form: Scaled) -> Scaled:
    """A level times a scale, and no more."""
    level = apply("add", form.level, form.shift)
    if form.offset is REAL_ZERO:
        return Scaled(level, scale=form.scale)
    return Scaled(apply("add", apply("mul", level, form.scale), form.offset))


def _sum_of_forms(first: Scaled, second: Scaled) -> Scaled | None:
    if first.is_coarse or second.is_coarse:
        term, form = (first.offset, second) if first.is_coarse else (second.offset, first)
        shift = _struck_out(term, form.scale) if form.offset is REAL_ZERO else None
        if shift is None:
            return replace(form, offset=apply("add", form.offset, term))
        return replace(form, shift=apply("add", form.shift, shift))
    if (both := _on_one_scale(first, second)) is None:
        return None
    first, second = both
    return Scaled(
        apply("add", first.level, second.level),
        apply("add", first.shift, second.shift),
        first.scale,
        apply("add", first.offset, second.offset),
    )


def _choice_of_each_part(condition: Term, then: Scaled, otherwise: Scaled) -> Scaled:
    if then.is_coarse:
        then = replace(then, level=otherwise.level, scale=REAL_ZERO)
    elif otherwise.is_coarse:
        otherwise = replace(otherwise, level=then.level, scale=REAL_ZERO)
    elif then.scale is not otherwise.scale:
        then, otherwise = _with_bare_scale(then), _with_bare_scale(otherwise)
    pairs = zip(then.coarse_parts, otherwise.coarse_parts, strict=True)
    parts = (_with_cases_joined(select(condition, *pair)) for pair in pairs)
    return Scaled(select(condition, then.level, otherwise.level), *parts)


def _with_cases_joined(term: Term) -> Term:
    """Selects by position, with one test for each result: even and odd columns may share one."""
    cases: dict[Term, list[Term]] = {}
    waiting = [(TRUE, term)]
    while waiting:
        path, part = waiting.pop()
        if is_index_choice(part):
            waiting += ((all_of(path, test), value) for test, value, _ in branches(part))
        else:
            cases.setdefault(part, []).append(path)
    result, *others = cases
    for part in others:
        result = select(any_of(*cases[part]), part, result)
    return result


def _choice_of_level(condition: Term, then: Scaled, otherwise: Scaled) -> Scaled | None:
    if (both := _on_one_scale(then, otherwise)) is None:
        return None
    then, otherwise = both
    if then.offset is not otherwise.offset:
        return None
    if then.shift is not otherwise.shift:
        then, otherwise = (
            replace(form, level=apply("add", form.level, form.shift), shift=REAL_ZERO)
            for form in both
        )
    return replace(then, level=select(condition, then.level, otherwise.level))


def _on_one_scale(first: Scaled, second: Scaled) -> tuple[Scaled, Scaled] | None:
    """The two forms with one scale, if they read the same weights for theirs."""
    first, second = (
        Scaled(REAL_ONE, scale=form.offset) if form.is_coarse else form for form in (first, second)
    )
    if first.scale is REAL_ZERO:
        first = replace(first, level=REAL_ZERO, shift=REAL_ZERO, scale=second.scale)
    elif second.scale is REAL_ZERO:
        second = replace(second, level=REAL_ZERO, shift=REAL_ZERO, scale=first.scale)
    elif first.scale is not second.scale:
        first, second = _with_bare_scale(first), _with_bare_scale(second)
    return (first, second) if first.scale is second.scale else None


def _with_bare_scale(form: Scaled) -> Scaled:
    """The factors of the scale that are not weights, such as 1/16 for a high nibble, move out."""
    number, *sides = factors(form.scale)
    known = product(number, *([f for f in side if not f.is_data] for side in sides))
    weights = (sorted((f for f in side if f.is_data), key=lambda f: f.serial) for side in sides)
    level, shift = (apply("mul", part, known) for part in (form.level, form.shift))
    return Scaled(level, shift, product(1, *weights), form.offset)


def _struck_out(term: Term, divisor: Term) -> Term | None:
    """term / divisor, if that only strikes out factors."""
    (number, *own), (other_number, *others) = factors(term), factors(divisor)
    left = [Counter(mine) for mine in own]
    if abs(other_number) != 1 and not (other_number and (number / other_number).is_integer()):
        return None
    for mine, theirs in zip(left, others, strict=True):
        mine.subtract(theirs)
    if any(count < 0 for mine in left for count in mine.values()):
        return None
    return product(number / other_number, left[0].elements(), left[1].elements())
