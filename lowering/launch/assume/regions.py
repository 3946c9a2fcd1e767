"""Whether a place in the kernel can be reached, and the range of a value there.

Where it cannot tell, the answer is that the place can be reached and the range is wide.
"""

from __future__ import annotations

import math
from dataclasses import replace

from grammar.frozen import frozen
from lowering.formula.core.index import WORD
from lowering.formula.core.linear import minus, scaled, shifted
from lowering.formula.core.logic import all_of, at_least_zero
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.terms import FALSE
from lowering.launch.assume.forms import Form, Forms, Leaf, atoms_in, kind_of
from lowering.launch.assume.terms import Path, Term, plain

DEEPEST_CONDITION = 12
_PAST_ANY_END = 1 << 160


@frozen
class Region:
    """What a path's conditions say.

    `bounding` has the sources of the conditions behind `facts`. Each condition that cannot hold
    adds the sources that are to blame to `failures`, and nothing to `facts`.
    """

    forms: Forms
    facts: Facts
    bounding: int = 0
    failures: tuple[int, ...] = ()

    @property
    def is_possible(self) -> bool:
        return not self.failures

    def _failed(self, blame: int) -> Region:
        return replace(self, failures=(*self.failures, blame))

    def given(self, condition: Term, truth: bool = True, depth: int = 0) -> Region:
        """This region, where `condition` is also `truth`."""
        term = plain(condition)
        if depth > DEEPEST_CONDITION:
            return self
        if term.op == "!":
            return self.given(term.operands[0], not truth, depth)
        if term.op in ("&&", "||"):
            return self._joined(term, truth, depth + 1)
        if (value := self.forms.number(term)) is not None:
            return self if bool(value) == truth else self._failed(term.sources)
        if term.op not in ("<", "==") or term.operands[0].scalar.is_float:
            return self
        gap, bounding = minus(*map(self.forms.of, term.operands)), self.bounding | term.sources
        if term.op == "<":
            natural = [shifted(scaled(gap, -1), -1) if truth else gap]
        elif not truth and self.range(gap) == (0, 0):
            return self._failed(bounding)
        else:
            natural = [gap, scaled(gap, -1)] if truth else []
        fact = all_of(*(at_least_zero(each, self.facts) for each in natural))
        if fact is FALSE:
            return self._failed(bounding)
        return Region(self.forms, self.facts.given(fact), bounding, self.failures)

    def _joined(self, term: Term, truth: bool, depth: int) -> Region:
        left, right = term.operands
        if (term.op == "&&") == truth:
            return self.given(left, truth, depth).given(right, truth, depth)
        regions = [self.given(side, truth, depth) for side in (left, right)]
        possible = [region for region in regions if region.failures == self.failures]
        if possible:
            return possible[0] if len(possible) == 1 else self
        return self._failed(regions[0].failures[-1] | regions[1].failures[-1])

    def range(self, form: Form) -> tuple[float, float]:
        low, high = self.facts.bounds(form)
        return (
            -math.inf if low < -_PAST_ANY_END else low,
            math.inf if high > _PAST_ANY_END else high,
        )

    def settled(self, form: Form, rows: int) -> Region:
        """With an end to each value in `form` that has none.

        An id gets one workgroup, and an index that is read from a buffer gets `rows` values.
        """
        region = self
        for atom in sorted(atoms_in(form), key=lambda atom: kind_of(atom) != "id"):
            if kind_of(atom) in ("other", "^", "|", "&") and all(
                map(math.isfinite, region.range(form))
            ):
                continue  # as in `(i ^ 1) % 12`, which may be any of the 12
            low, high = region.range(atom)
            if high - low >= WORD:
                low = low if math.isfinite(low) else min(high, 0)
                last = low + (rows - 1 if kind_of(atom) == "load" else 0)
                if isinstance(atom, Leaf) and kind_of(atom) == "id":
                    last = (self.forms.number(atom.origin.value.usual) or 0) - 1
                high = min(high, max(low, last))
            # As facts of their own, the ends hold also where a bound takes many conditions.
            if (low, high) != bounds(atom):
                ends = shifted(atom, -int(low)), shifted(scaled(atom, -1), int(high))
                region = replace(region, facts=region.facts.given(*map(at_least_zero, ends)))
        return region


class Regions:
    """The region of each path, each made from that of the path one shorter."""

    def __init__(self, forms: Forms) -> None:
        self.forms = forms
        self._known: dict[Path, Region] = {(): Region(forms, Facts())}

    def at(self, path: Path) -> Region:
        if path not in self._known:
            self._known[path] = self.at(path[:-1]).given(path[-1])
        return self._known[path]
