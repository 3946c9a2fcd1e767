"""Bounds of integer terms, alone and under the conditions that are known to hold."""

from __future__ import annotations

import math
from collections.abc import Callable

from grammar.types import F32
from lowering.formula.core.arrays import Input
from lowering.formula.core.linear import Coefficients, linear, volume
from lowering.formula.core.nodes import (
    Binder,
    Div,
    Field,
    Lin,
    Load,
    Lookup,
    Part,
    Signed,
    is_reduction,
)
from lowering.formula.core.terms import TRUE, Const, Integer, Term, Var, by_age, walk

Range = tuple[int, int]
INT32: Range = (-(2**31), 2**31 - 1)
UINT32: Range = (0, 2**32 - 1)
EXACT_IN_FLOAT: Range = (-(2**24), 2**24)
_ANY_WORD: Range = (INT32[0], UINT32[1])
_FACTS_PER_BOUND = 3
INFINITY_BITS = 0x7F800000


def range_of_bits(width: int, signed: bool) -> Range:
    return (-(1 << width - 1), (1 << width - 1) - 1) if signed else (0, (1 << width) - 1)


def within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def conjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op == "and" else () if condition is TRUE else (condition,)


class Facts:
    """A set of conditions that hold. Sets derived from one root are shared, with their caches."""

    def __init__(
        self,
        items: frozenset[Term] = frozenset(),
        family: dict[frozenset[Term], Facts] | None = None,
    ) -> None:
        self.items = items
        self.ordered = by_age(items)
        self._family = {items: self} if family is None else family
        self._ranges: dict[Term, Range] = {}
        self._atoms: dict[Term, Range] = {}
        self._subsets: dict[tuple[frozenset[Term], bool], Facts] = {}
        self._forms = [linear(fact.args[0]) for fact in self.ordered if fact.op in ("ge0", "eq0")]
        for fact in self.ordered:
            if fact.op == "eq0":
                offset, coefficients = linear(fact.args[0])
                self._forms.append((-offset, {atom: -k for atom, k in coefficients.items()}))

    def _with(self, items: frozenset[Term]) -> Facts:
        found = self._family.get(items)
        if found is None:
            found = self._family[items] = Facts(items, self._family)
        return found

    def given(self, *conditions: Term) -> Facts:
        return self._with(self.items.union(*map(conjuncts, conditions)))

    def none(self) -> Facts:
        return self._with(frozenset())

    def only(self, is_kept: Callable[[Term], object]) -> Facts:
        return self._with(frozenset(filter(is_kept, self.items)))

    def of_indices(self) -> Facts:
        return self.only(lambda fact: not fact.is_data)

    def about(self, term: Term) -> Facts:
        """The facts that can bear on `term`."""
        if not self.items:
            return self
        key = (term.free, term.is_data)
        found = self._subsets.get(key)
        if found is None:
            relevant = (
                fact
                for fact in self.items
                if (term.is_data or not fact.is_data)
                and (not fact.free or not fact.free.isdisjoint(term.free))
            )
            found = self._subsets[key] = self._with(frozenset(relevant))
        return found

    def bounds(self, term: Term) -> Range:
        if not self._forms or term.op == "const":
            return bounds(term)
        found = self._ranges.get(term)
        if found is None:
            offset, coefficients = linear(term)
            negated = {atom: -k for atom, k in coefficients.items()}
            low, high = -self._upper(-offset, negated), self._upper(offset, coefficients)
            step = math.gcd(*coefficients.values())  # no value lies between two steps
            low, high = low + (offset - low) % step, high - (high - offset) % step
            alone = bounds(term)
            found = self._ranges[term] = (max(low, alone[0]), min(high, alone[1]))
        return found

    def _atom_bounds(self, atom: Term) -> Range:
        found = self._atoms.get(atom)
        if found is None:
            self._atoms[atom] = bounds(atom)  # a fact may lead from its operands back to it
            low, high = _structural(atom, self.bounds) if atom.args else bounds(atom)
            for offset, coefficients in self._forms:
                k = coefficients.get(atom, 0) if len(coefficients) == 1 else 0
                if k > 0:
                    low = max(low, -(offset // k))
                elif k < 0:
                    high = min(high, offset // -k)
            found = self._atoms[atom] = (low, high)
        return found

    def _upper(self, offset: int, coefficients: Coefficients) -> int:
        """Add multiples of facts, which are not negative, for as long as the bound falls."""
        best, scale = _box(offset, coefficients, self._atom_bounds)[1], 1
        for _ in range(_FACTS_PER_BOUND):
            chosen = None
            for fact_offset, fact in self._forms:
                if len(fact) == 1:
                    continue
                ratios = {
                    (abs(k) // (g := math.gcd(k, coefficients[atom])), abs(coefficients[atom]) // g)
                    for atom, k in fact.items()
                    if k * coefficients.get(atom, 0) < 0
                }
                for mine, theirs in sorted(ratios):
                    total = {atom: k * mine for atom, k in coefficients.items()}
                    for atom, k in fact.items():
                        total[atom] = total.get(atom, 0) + k * theirs
                    total_offset = offset * mine + fact_offset * theirs
                    bound = _box(total_offset, total, self._atom_bounds)[1] // (scale * mine)
                    if bound < best:
                        best, chosen = bound, (total_offset, total, scale * mine)
            if chosen is None:
                break
            offset, coefficients, scale = chosen
        return best


def bounds(term: Term, facts: Facts | None = None) -> Range:
    if facts is not None:
        return facts.bounds(term)
    if term.range is None:
        term.range = _structural(term, bounds)
    return term.range


def _interval(offset: int, coefficients: Coefficients, of: Callable[[Term], Range]) -> Range:
    low = high = offset
    for atom, k in coefficients.items():
        if k:
            least, most = of(atom)
            low += k * (least if k > 0 else most)
            high += k * (most if k > 0 else least)
    return low, high


def _box(offset: int, coefficients: Coefficients, of: Callable[[Term], Range]) -> Range:
    """Intervals, tightened by x // m == (x - r) / m with 0 <= r < m, which bounds a remainder."""
    low, high = _interval(offset, coefficients, of)
    if len(coefficients) < 2:
        return low, high
    scale, slack_low, slack_high = 1, 0, 0
    while divisions := _entangled_divisions(coefficients):
        division = max(divisions, key=lambda atom: atom.serial)
        divisor, k = division.divisor, coefficients[division]
        inner_offset, inner = linear(division.args[0])
        coefficients = {a: c * divisor for a, c in coefficients.items() if a is not division}
        for atom, c in inner.items():
            coefficients[atom] = coefficients.get(atom, 0) + k * c
        offset, scale = offset * divisor + k * inner_offset, scale * divisor
        slack_low = slack_low * divisor + min(0, -k * (divisor - 1))
        slack_high = slack_high * divisor + max(0, -k * (divisor - 1))
        least, most = _interval(offset, coefficients, of)
        low, high = (
            max(low, -((-least - slack_low) // scale)),
            min(high, (most + slack_high) // scale),
        )
    return low, high


def _entangled_divisions(coefficients: Coefficients) -> list[Div]:
    """A division that shares no variable with another atom is bounded best by its own range."""
    atoms = [atom for atom, k in coefficients.items() if k]
    return [
        atom
        for atom in atoms
        if isinstance(atom, Div)
        and (atom.is_data or any(o is not atom and not o.free.isdisjoint(atom.free) for o in atoms))
    ]


def _structural(term: Term, of: Callable[[Term], Range]) -> Range:
    args = term.args
    if isinstance(term, Lin):
        return _box(*linear(term), of)
    match term:
        case Integer():
            return term.value, term.value
        case Var():
            return 0, term.extent - 1
        case Div():
            low, high = of(args[0])
            return low // term.divisor, high // term.divisor
        case Signed(op="wrap" | "to_int"):
            whole = range_of_bits(32, term.signed)
            return of(args[0]) if term.op == "wrap" and within(of(args[0]), whole) else whole
        case Field():
            return _field(term, of)
        case Load():
            return term.cell.array.limits or range_of_bits(term.cell.width, term.cell.signed)
        case Lookup():
            return int(term.table.values.min()), int(term.table.values.max())
        case Binder():
            return _reduction(term) if term.op == "reduce" else (0, volume(term.variables) - 1)
        case Part():
            states = walk(args[0], into=lambda each: each.kind == "tuple" and each.op != "tuple")
            ends = [end for s in states if s.op == "tuple" for end in bounds(s.args[term.position])]
            return (min(ends), max(ends)) if ends else _ANY_WORD
    match term.op:
        case "select":
            lows, highs = zip(*map(of, args[1:]), strict=True)
            return min(lows), max(highs)
        case "min" | "max":
            lows, highs = zip(*map(of, args), strict=True)
            return (min(lows), min(highs)) if term.op == "min" else (max(lows), max(highs))
        case "mul":
            products = [x * y for x in of(args[0]) for y in of(args[1])]
            return min(products), max(products)
        case "float_bits" if is_magnitude(args[0]):
            return 0, INT32[1]
        case "half_bits":
            return range_of_bits(16, False)
        case "bit_and" | "bit_or" | "bit_xor":
            return _bitwise(term.op, of(args[0]), of(args[1]))
        case "shift_left":
            (low, high), most = of(args[0]), min(of(args[1])[1], 31)
            return min(low, low << max(most, 0)), max(high, high << max(most, 0))
        case "shift_right":
            low, high = of(args[0])
            return min(low, 0), max(high, 0)
        case "quotient" | "remainder":
            return _division(term.op, of(args[0]), of(args[1]))
    return _ANY_WORD


def _field(term: Field, of: Callable[[Term], Range]) -> Range:
    (word, offset), whole = term.args, range_of_bits(term.width, term.signed)
    if not isinstance(offset, Integer):
        return whole
    if (term.width, term.signed) == (31, False) and offset.value == 0 and _is_a_finite_float(word):
        return 0, INFINITY_BITS - 1
    low, high = (end >> offset.value for end in of(word))
    return (low, high) if within((low, high), whole) else whole


def _bitwise(op: str, left: Range, right: Range) -> Range:
    natural = [high for low, high in (left, right) if low >= 0]
    if op == "bit_and" and natural:
        return 0, min(natural)
    reach = 1 << max(abs(end) for end in (*left, *right)).bit_length()
    return (0 if len(natural) == 2 else -reach), reach - 1


def _division(op: str, dividend: Range, divisor: Range) -> Range:
    most = max(map(abs, dividend))
    if op == "remainder":
        most = min(most, max(1, *map(abs, divisor)) - 1)
    natural = dividend[0] >= 0 and (divisor[0] >= 0 or op == "remainder")
    return (0 if natural else -most), most


def _reduction(term: Binder) -> Range:
    op, variables, (guard, body) = term.name, term.variables, term.args
    low, high = bounds(body)
    if op == "add":
        return min(0, low * volume(variables)), max(0, high * volume(variables))
    if op in ("min", "max") and guard is not TRUE:  # over no point it is the identity
        return (low, _ANY_WORD[1]) if op == "min" else (_ANY_WORD[0], high)
    return (low, high) if op in ("min", "max") else (-(2**62), 2**62)


def _is_a_finite_float(word: Term) -> bool:
    array = word.cell.array if isinstance(word, Load) else None
    return isinstance(array, Input) and array.is_finite and array.scalar == F32


def is_magnitude(term: Term) -> bool:
    """Is the float surely not negative?"""
    if term.op == "max":
        return any(map(is_magnitude, term.args))
    if term.op == "select":
        return all(map(is_magnitude, term.args[1:]))
    if is_reduction(term, "max"):
        return term.args[0].op == "const" and is_magnitude(term.args[1])
    return term.op in ("abs", "exp") or isinstance(term, Const) and term.value >= 0
