"""The one traversal: simplifies a term top-down, under what its context makes known."""

from __future__ import annotations

from collections import Counter

from lowering.formula.budget import Budget
from lowering.formula.core.bits import reinterpret
from lowering.formula.core.index import wrap
from lowering.formula.core.linear import minus
from lowering.formula.core.logic import all_of, any_of, choose, negate
from lowering.formula.core.nodes import Binder, Part
from lowering.formula.core.ranges import Facts, conjuncts, is_magnitude
from lowering.formula.core.rewrite import bind, opened, rebuild, reduction
from lowering.formula.core.scalar import guarded, identity, is_index_choice, select
from lowering.formula.core.terms import FALSE, TRUE, Term, located
from lowering.formula.indices.bounds_checks import as_bounds_checks
from lowering.formula.indices.tabulate import decided
from lowering.formula.reductions import monoids
from lowering.formula.reductions.normal_form import Normalizer
from lowering.formula.reductions.pieces import rescaled_inside
from lowering.formula.reductions.rerolling import skeleton

_MOST_CONTEXTS, _MOST_DATA_CONTEXTS = 32, 4
_TREES = ("add", "max", "min", *monoids.MONOIDS)


class Simplifier:
    """`most_points` is the largest table on which a condition is decided."""

    def __init__(self, budget: Budget | None = None, most_points: int = 1 << 12) -> None:
        self.budget = budget or Budget()
        self.no_facts = Facts()
        self._most_points = most_points
        self._done: dict[tuple[Term, Facts, bool], Term] = {}
        self._contexts: Counter[Term] = Counter()

    def __call__(self, term: Term, facts: Facts | None = None) -> Term:
        return self._visit(term, facts or self.no_facts, True)

    def resolve(self, term: Term, facts: Facts) -> Term:
        """What a `lazy` term stands for. Only the lifter has any."""
        return term

    def resolve_tree(self, term: Term, facts: Facts) -> Term | None:
        """What a tree of `lazy` terms stands for, where its leaves make sense only together."""
        return None

    def begin(self, term: Term, facts: Facts) -> Term | None:
        """What to simplify in place of a term, whose operands have not been looked at yet."""
        return None

    def finish(self, term: Term, facts: Facts) -> Term:
        """A last word on each simplified term."""
        return term

    def _visit(self, term: Term, facts: Facts, is_root: bool) -> Term:
        if term.op == "const":
            return term
        facts = facts.about(term)
        found = self._done.get((term, facts, is_root))
        if found is None:
            self.budget.spend(term.span)
            if facts.items and term.is_data:
                self._contexts[term] += 1
                if (fewer := _affordable(term, facts, self._contexts[term])) is not facts:
                    return self._visit(term, fewer, is_root)
            found = located(self.finish(self._simplify(term, facts, is_root), facts), term.span)
            self._done[term, facts, is_root] = found
            if is_root:
                self._done.setdefault((found, facts.about(found), True), found)
        return found

    def _simplify(self, term: Term, facts: Facts, is_root: bool) -> Term:
        op = term.op
        if is_root and term.is_lazy and (whole := self.resolve_tree(term, facts)) is not None:
            return whole
        if op in ("part", "select", "reduce") and (other := self.begin(term, facts)) is not None:
            return self(other, facts)
        if op == "context":  # its condition holds here, and must not be lost for that
            return term
        if op == "select":
            return self._select(term, facts)
        if op in ("and", "or"):
            return self._junction(term, facts)
        if isinstance(term, Binder):
            return self._binder(term, facts)
        result = term
        if term.args:
            args = [
                self._visit(arg, facts, not _continues(term, arg, is_root)) for arg in term.args
            ]
            is_settled = term.kind == "float" and tuple(args) == term.args
            result = term if is_settled else rebuild(term, args, facts)
        if result.op == "mul" and result.height and (rescaled := rescaled_inside(result)):
            return self(rescaled, facts)
        if result.op == "lazy":
            return self.resolve(result, facts)
        if isinstance(result, Part):
            return monoids.part(result.monoid, result.position, result.args[0], result.kind)
        if result.kind == "bool":
            return (
                self._junction(result, facts)
                if result.op in ("and", "or")
                else self._test(result, facts)
            )
        if is_root and result.is_data and (result.op == "lin" or result.op in _TREES):
            tree_op = "add" if result.op == "lin" else result.op
            return Normalizer(tree_op, result.kind, self, facts).regroup(result)
        return result

    def _test(self, test: Term, facts: Facts) -> Term:
        if test in facts.items:
            return TRUE
        if test.op == "const" or not facts.items:
            return test
        opposite = negate(test)
        return FALSE if all(part in facts.items for part in conjuncts(opposite)) else test

    def _junction(self, term: Term, facts: Facts) -> Term:
        """Each member is simplified in the only case in which it matters."""
        if (known := self._test(term, facts)) is not term:
            return known
        is_and = term.op == "and"
        members = list(term.args)
        for position, member in enumerate(members):
            others = members[:position] + members[position + 1 :]
            if len(members) > 12 or member.is_lazy:  # a lazy member never serves an earlier one
                others = [other for other in others if not other.is_lazy][:12]
            context = facts.given(*(others if is_and else map(negate, others)))
            members[position] = self(member, context)
            if members[position] is (FALSE if is_and else TRUE):
                return members[position]
        whole = self._test((all_of if is_and else any_of)(*members), facts)
        return (
            Normalizer(term.op, "bool", self, facts).regroup(whole)
            if sum(m.op in ("lt", "le", "eq", "not") for m in members) > 3
            else whole
        )

    def _select(self, term: Term, facts: Facts) -> Term:
        condition = self.condition(term.args[0], facts)
        if condition.op == "const":
            return self(term.args[1 if condition is TRUE else 2], facts)
        then = self(term.args[1], facts.given(condition))
        otherwise = self(term.args[2], facts.given(negate(condition)))
        result = None
        if not condition.is_data and then.is_data and otherwise.is_data:
            result = (
                self._cases_merged(condition, then, otherwise, facts)
                or self._cases_merged(negate(condition), otherwise, then, facts)
                or self._guards_merged(condition, then, otherwise, facts)
            )
        result = result or select(condition, then, otherwise)
        if contest := monoids.contest_in(result):
            merged = Normalizer("best", "tuple", self, facts).reduce((), TRUE, contest)
            if len(monoids.rivals_in(merged)) == 1:
                return monoids.part("best", 1, merged)
        if result.op == "select" and result.args[0] not in (condition, negate(condition)):
            return select(self.condition(result.args[0], facts), *result.args[1:])
        return result

    def _cases_merged(self, when: Term, special: Term, general: Term, facts: Facts) -> Term | None:
        """One branch may be a special case of the other: a first turn, a tail, an aligned load."""
        if general.is_lazy:
            return None
        known = facts.given(when)
        if _may_agree(special, general, when, known) and _agree(
            self(general, known), special, known
        ):
            return general
        if is_index_choice(special):
            test, tail, rest = special.args
            known = known.given(test)
            if skeleton(tail) == skeleton(general) and _agree(self(general, known), tail, known):
                return select(any_of(negate(when), test), general, rest)
        return None

    def _guards_merged(
        self, condition: Term, then: Term, otherwise: Term, facts: Facts
    ) -> Term | None:
        """One guarded value, loaded in two places that each needed only part of its guard."""
        (first, mine, fill), (second, theirs, other_fill) = _guarded(then), _guarded(otherwise)
        if not (fill or other_fill) or fill and other_fill and fill is not other_fill:
            return None
        fill, value = fill or other_fill, mine if mine is theirs else None
        if value is None and not (
            first.is_data or second.is_data or mine.is_lazy or theirs.is_lazy
        ):
            value = self._either_load(condition, mine, theirs, facts)
        if value is None or fill is None:
            return None
        for own, other, when in ((first, second, condition), (second, first, negate(condition))):
            known = facts.given(when, own)
            if any(decided(self(test, known), known) is not TRUE for test in conjuncts(other)):
                return select(
                    as_bounds_checks(choose(condition, first, second), value), value, fill
                )
        return select(all_of(first, second), value, fill)

    def _either_load(self, when: Term, then: Term, otherwise: Term, facts: Facts) -> Term | None:
        """The one of two loads that is both."""
        if not then.op == otherwise.op == "load":
            return None
        if _agree(then, otherwise, facts.given(when)):
            return otherwise
        return then if _agree(then, otherwise, facts.given(negate(when))) else None

    def condition(self, test: Term, facts: Facts) -> Term:
        """`test`, simplified, with the parts that a table decides taken out."""
        test = self(test, facts)
        if test.op == "const":
            return test
        test = decided(test, facts, self._most_points)
        if test.op == "and":
            return all_of(*(decided(part, facts, self._most_points) for part in test.args))
        return test

    def _binder(self, term: Binder, facts: Facts) -> Term:
        axes, (guard, body, *rest) = opened(term)
        guard = self(guard, facts)
        op = term.name
        if guard is FALSE and term.op == "reduce":
            return identity(op, term.kind)
        body = self(body, facts.given(guard))
        if op == "max" and (size := _float_behind(body)) is not None:
            greatest = self(reduction(op, axes, guard, size), facts)
            exists = self(reduction("or", axes, guard, TRUE), facts)
            as_bits = wrap(reinterpret("float_bits", greatest), True)
            return select(exists, as_bits, identity(op, "int"))
        if term.op != "reduce" or op == "mean":
            return bind(term.op, op, axes, (guard, body, *(self(arg, facts) for arg in rest)))
        return Normalizer(op, term.kind, self, facts).reduce(axes, guard, body)


def _float_behind(word: Term) -> Term | None:
    """Floats that are not negative are in the order of their bits, as `atomicMax` needs."""
    word = word.args[0] if word.op == "wrap" else word
    return word.args[0] if word.op == "float_bits" and is_magnitude(word.args[0]) else None


def _guarded(term: Term) -> tuple[Term, Term, Term | None]:
    """(guard, value, the constant that `term` is where the guard fails)."""
    fills = [arm for arm in term.args[1:] if arm.op == "const"] if term.op == "select" else []
    return (*guarded(term, fills[-1]), fills[-1]) if fills else (TRUE, term, None)


def _may_agree(special: Term, general: Term, condition: Term, facts: Facts) -> bool:
    if skeleton(special) == skeleton(general):
        return True
    return any(len(set(facts.bounds(axis))) == 1 for axis in condition.free)


def _agree(left: Term, right: Term, facts: Facts) -> bool:
    if left is right:
        return True
    if left.kind == right.kind == "int" and not (left.is_data or right.is_data):
        return facts.bounds(minus(left, right)) == (0, 0)
    if (left.op, left.fields[1:], len(left.args)) != (right.op, right.fields[1:], len(right.args)):
        return False
    return bool(left.args) and all(map(_agree, left.args, right.args, [facts] * len(left.args)))


def _continues(term: Term, operand: Term, is_root: bool) -> bool:
    """Is `operand` more of the same tree? A sum goes on through signs and constant factors."""
    if term.op == "add" or not is_root and _is_scaling(term):
        return operand.op == "add" or _is_scaling(operand)
    return term.op in _TREES and operand.op == term.op


def _is_scaling(term: Term) -> bool:
    return term.op == "neg" or term.op == "mul" and "const" in (arg.op for arg in term.args)


def _affordable(term: Term, facts: Facts, visits: int) -> Facts:
    """Fewer facts for a term that is met again and again, or a chain of selects would explode."""
    if visits > _MOST_CONTEXTS * (8 if term.is_lazy or term.op == "load" else 1):
        return facts.none()
    if visits > _MOST_DATA_CONTEXTS:
        return facts.of_indices()
    return facts
