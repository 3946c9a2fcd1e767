"""Whether a place in the kernel can be reached, and the range of a value there.

Where it cannot tell, the answer is that the place can be reached and the range is wide.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from grammar.types import U32
from lowering.launch.assume.linear import Atom, Forms, Linear, linear
from lowering.launch.assume.terms import Path, Term, plain

Range = tuple[float, float]
EVERYTHING: Range = (-math.inf, math.inf)
DEEPEST_CONDITION = 12


@dataclass(slots=True)
class Region:
    """What a path's conditions say. `limits` has the range of sums with no constant or factor.

    `bounding` has the sources of the conditions behind `limits`. Each condition that cannot hold
    adds the sources that are to blame to `failures`, and nothing to `limits`.
    """

    forms: Forms
    limits: dict[Linear, Range] = field(default_factory=dict)
    bounding: int = 0
    failures: tuple[int, ...] = ()
    _atoms: dict[Atom, Range] = field(default_factory=dict)

    @property
    def is_possible(self) -> bool:
        return not self.failures

    def _failed(self, blame: int) -> Region:
        return replace(self, failures=(*self.failures, blame))

    def _copy(self, bounding: int = 0) -> Region:
        return Region(self.forms, dict(self.limits), self.bounding | bounding, self.failures)

    def given(self, condition: Term, truth: bool = True, depth: int = 0) -> Region:
        """This region, where `condition` is also `truth`."""
        term = plain(condition)
        if depth > DEEPEST_CONDITION:
            return self
        if term.op == "!":
            return self.given(term.operands[0], not truth, depth)
        if term.op in ("&&", "||"):
            return self._joined(term, truth, depth + 1)
        value = self.forms.of(term)
        if not value.parts:
            return self if bool(value.constant) == truth else self._failed(term.sources)
        if term.op not in ("<", "==") or term.operands[0].scalar.is_float:
            return self
        left, right = map(self.forms.of, term.operands)
        region = self._copy(term.sources)
        if term.op == "<":
            can_hold = region.limit(left - right, (-math.inf, -1) if truth else (0, math.inf))
        elif truth:
            can_hold = region.limit(left - right, (0, 0))
        else:
            can_hold = self.range(left - right) != (0, 0)
        return region if can_hold else self._failed(region.bounding)

    def _joined(self, term: Term, truth: bool, depth: int) -> Region:
        left, right = term.operands
        if (term.op == "&&") == truth:
            return self.given(left, truth, depth).given(right, truth, depth)
        regions = [self.given(side, truth, depth) for side in (left, right)]
        possible = [region for region in regions if region.failures == self.failures]
        if possible:
            return possible[0] if len(possible) == 1 else self
        return self._failed(regions[0].failures[-1] | regions[1].failures[-1])

    def limit(self, form: Linear, allowed: Range) -> bool:
        """Note that `form` is within `allowed`, and what follows. False if it cannot be."""
        low, high = _common(self.range(form), allowed)
        if low > high or not form.parts:
            return low <= high
        factor = math.gcd(*(c for _, c in form.parts)) * (1 if form.parts[0][1] > 0 else -1)
        key = linear((atom, c // factor) for atom, c in form.parts)
        ends = sorted(((low - form.constant) / factor, (high - form.constant) / factor))
        low, high = _whole(ends[0], math.ceil), _whole(ends[1], math.floor)
        self.limits[key] = low, high
        self._atoms.clear()
        (atom, _), *others = key.parts
        if others:
            return all(self._limit_part(key, Linear((part,))) for part in key.parts)
        if atom.op == "/" and not atom.operands[1].parts and atom.operands[1].constant > 0:
            dividend, divisor = atom.operands[0], atom.operands[1].constant
            return self.limit(dividend, (low * divisor, high * divisor + divisor - 1))
        return low <= high

    def _limit_part(self, key: Linear, part: Linear) -> bool:
        (low, high), (rest_low, rest_high) = self.limits[key], self.range(key - part)
        return self.limit(part, (low - rest_high, high - rest_low))

    def range(self, form: Linear) -> Range:
        """That of the atoms summed, narrowed by a limit on a sum that `form` contains."""
        whole = self._summed(form)
        if len(form.parts) < 2:
            return whole
        coefficients = dict(form.parts)
        for key, known in self.limits.items():
            times, odd = divmod(coefficients.get(key.parts[0][0], 0), key.parts[0][1])
            if len(key.parts) < 2 or odd or not times:
                continue
            if all(coefficients.get(atom) == times * c for atom, c in key.parts):
                rest = self.range(form - key * times)
                return _common(whole, _sum(rest, _product(known, (times, times))))
        return whole

    def _summed(self, form: Linear) -> Range:
        total = form.constant, form.constant
        for atom, coefficient in form.parts:
            total = _sum(total, _product(self.of_atom(atom), (coefficient, coefficient)))
        return total

    def of_atom(self, atom: Atom) -> Range:
        if atom not in self._atoms:
            known = self.limits.get(Linear(((atom, 1),)), EVERYTHING)
            self._atoms[atom] = _common(self._natural(atom), known)
        return self._atoms[atom]

    def _natural(self, atom: Atom) -> Range:
        if atom.op == "id":
            return 0, self._last(atom.term.value.count)
        lows, highs = zip(*[self.range(o) for o in atom.operands] or [EVERYTHING], strict=True)
        match atom.op:
            case "either":
                return min(lows), max(highs)
            case "min":
                return min(lows), min(highs)
            case "max":
                return max(lows), max(highs)
            case "*":
                return _product((lows[0], highs[0]), (lows[1], highs[1]))
            case "/" if 0 < lows[1] == highs[1]:
                return _whole(lows[0] / lows[1], math.floor), _whole(highs[0] / lows[1], math.floor)
            case "%" if highs[1] > 0:
                return 0, min(highs[0] if lows[0] >= 0 else math.inf, highs[1] - 1)
        return (0, math.inf) if atom.term.scalar == U32 else EVERYTHING

    def _last(self, count: Term | None) -> float:
        form = count and self.forms.of(count)
        return form.constant - 1 if form and not form.parts else math.inf

    def settled(self, form: Linear, rows: int) -> Region:
        """With an end to each value in `form` that has none.

        An id gets one workgroup, and an index that is read from a buffer gets `rows` values.
        """
        region = self._copy()
        for atom in atoms_in(form):
            low, high = region.of_atom(atom)
            if math.isfinite(high - low):
                continue
            last = self._last(atom.term.value.usual) if atom.op == "id" else math.inf
            first = low if math.isfinite(low) else min(high, 0)
            if not math.isfinite(last):
                last = first + (rows - 1 if atom.op == "load" else 0)
            region.limits[Linear(((atom, 1),))] = first, min(high, max(first, last))
            region._atoms.clear()
        return region


class Regions:
    """The region of each path, each made from that of the path one shorter."""

    def __init__(self, forms: Forms) -> None:
        self.forms = forms
        self._known: dict[Path, Region] = {(): Region(forms)}

    def at(self, path: Path) -> Region:
        if path not in self._known:
            self._known[path] = self.at(path[:-1]).given(path[-1])
        return self._known[path]


def atoms_in(form: Linear, seen: set[Atom] | None = None) -> Iterator[Atom]:
    """Every atom of `form`, operands first."""
    seen = set() if seen is None else seen
    for atom, _ in form.parts:
        if atom not in seen:
            seen.add(atom)
            for operand in atom.operands:
                yield from atoms_in(operand, seen)
            yield atom


def _common(first: Range, second: Range) -> Range:
    return max(first[0], second[0]), min(first[1], second[1])


def _sum(first: Range, second: Range) -> Range:
    return first[0] + second[0], first[1] + second[1]


def _product(first: Range, second: Range) -> Range:
    corners = [a * b if a and b else 0 for a in first for b in second]
    return min(corners), max(corners)


def _whole(number: float, rounding: Callable[[float], int]) -> float:
    return rounding(number) if math.isfinite(number) else number
