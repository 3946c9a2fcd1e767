"""Proves identities of the real numbers between terms with sums, quotients, `exp` and tests.

A term is brought to a quotient of two polynomials, whose unknowns are the parts that cannot be
expanded. `exp(a + b)` is `exp(a) * exp(b)`, so rescalings cancel. A test is decided by trying each
of its outcomes. For example, this holds in all three orders of `m` and `x`:

    select(x > m, exp(m - x), 1) == exp(m - max(m, x))

"Not proved" does not mean "false": the caller then takes the way that needs no identity.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import field, replace
from fractions import Fraction

from grammar.frozen import frozen
from lowering.formula.core.linear import linear
from lowering.formula.core.nodes import Binder, is_reduction
from lowering.formula.core.rewrite import Substitution
from lowering.formula.core.terms import TRUE, Const, Term, extent, variable, walk
from lowering.formula.floats.algebra import SENTINEL

Monomial = frozenset[tuple[Hashable, Fraction]]
Polynomial = dict[Monomial, Fraction]
Ratio = tuple[Polynomial, Polynomial]

_UNIT: Monomial = frozenset()
_ONE: Polynomial = {_UNIT: Fraction(1)}
_INFINITE = Fraction(2) ** 200
_FAR = Fraction(SENTINEL) / 2**20
_MOST_CASES = 400
_MOST_MONOMIALS = 600
_RATE_BITS = 20  # exp2(x * log2(e)) is exp(x), but for the rounding of the constant


class _TooLarge(Exception):
    pass


class _Undefined(Exception):
    """The kernel divides by zero in this case, so any result will do."""


class _Undecided(Exception):
    def __init__(self, cases: list[_Case]) -> None:
        self.cases = cases


@frozen
class _Unknown:
    """An `exp`, `max`, `sum` or `test` that cannot be expanded, over the variables `free`."""

    op: str
    key: Hashable
    free: frozenset[Term] = field(compare=False)


@frozen
class _Case:
    """`signs` has (p, c, sign of p + c). `equal` gives the unknowns that a tie has fixed."""

    signs: tuple[tuple[Polynomial, Fraction, int], ...] = ()
    equal: tuple[tuple[Hashable, Polynomial], ...] = ()
    tests: tuple[tuple[Term, bool], ...] = ()


def _number(value: float | Fraction) -> Polynomial:
    exact = _INFINITE * (1 if value > 0 else -1) if math.isinf(value) else Fraction(value)
    return {_UNIT: exact} if exact else {}


def _alone(unknown: Hashable) -> Polynomial:
    return {frozenset({(unknown, Fraction(1))}): Fraction(1)}


def _sum(parts: Iterable[tuple[Monomial, Fraction]]) -> Polynomial:
    total: Polynomial = {}
    for monomial, k in parts:
        total[monomial] = total.get(monomial, 0) + k
    if len(total) > _MOST_MONOMIALS:
        raise _TooLarge
    return {monomial: k for monomial, k in total.items() if k}


def _plus(left: Polynomial, right: Polynomial, sign: int = 1) -> Polynomial:
    return _sum([*left.items(), *((monomial, sign * k) for monomial, k in right.items())])


def _merged(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = dict(left)
    for unknown, power in right:
        is_test = isinstance(unknown, _Unknown) and unknown.op == "test"
        powers[unknown] = power if is_test else powers.get(unknown, 0) + power
    return frozenset(item for item in powers.items() if item[1])


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    if left is _ONE or right is _ONE:
        return right if left is _ONE else left
    return _sum((_merged(a, b), j * k) for a, j in left.items() for b, k in right.items())


def _added(left: Ratio, right: Ratio, sign: int = 1) -> Ratio:
    if left[1] == right[1]:
        return _plus(left[0], right[0], sign), left[1]
    top = _plus(_times(left[0], right[1]), _times(right[0], left[1]), sign)
    return top, _times(left[1], right[1])


def _free(unknowns: Iterable[tuple[Hashable, Fraction]]) -> frozenset[Term]:
    return frozenset().union(*(u.free for u, _ in unknowns if isinstance(u, Term | _Unknown)))


def _rounded(rate: Fraction) -> Fraction:
    mantissa, exponent = math.frexp(rate)
    return Fraction(math.ldexp(round(mantissa * 2**_RATE_BITS), exponent - _RATE_BITS))


class Prover:
    """Evaluates terms in one case. Only selects and sums that depend on `state` are opened.

    `live` terms are known to be above every sentinel. With `has_no_masks`, no value equals one.
    """

    def __init__(
        self, case: _Case, state: Collection[Term], live: Collection[Term], has_no_masks: bool
    ) -> None:
        self._case, self._state, self._live, self._has_no_masks = case, state, live, has_no_masks
        self._equal, self._tests = dict(case.equal), dict(case.tests)
        self._operands: dict[Hashable, tuple[Polynomial, Polynomial]] = {}
        self._bound: frozenset[Term] = frozenset()
        self._value = functools.cache(self._expanded)

    def are_equal(self, left: Term, right: Term) -> bool:
        return not _added(self._value(left), self._value(right), -1)[0]

    def compare(self, left: Term, right: Term) -> int:
        """The sign of left - right."""
        top, bottom = _added(self._value(left), self._value(right), -1)
        return self._sign(top) * self._sign(bottom)

    def _unknown(self, unknown: Hashable) -> Ratio:
        return self._equal.get(unknown, _alone(unknown)), _ONE

    def _has_state(self, term: Term) -> bool:
        return any(part in self._state for part in walk(term, into=lambda part: part.is_data))

    def _expanded(self, term: Term) -> Ratio:
        args, value = term.args, self._value
        if isinstance(term, Const):
            return _number(term.value), _ONE
        match term.op:
            case "add":
                return _added(value(args[0]), value(args[1]))
            case "neg":
                return _added(({}, _ONE), value(args[0]), -1)
            case "to_float":
                return value(args[0])
            case "lin":
                offset, coefficients = linear(term)
                parts = ((_times(value(x)[0], _number(k)), _ONE) for x, k in coefficients.items())
                return functools.reduce(_added, parts, (_number(offset), _ONE))
            case "mul" | "divide":
                return self._product(value(args[0]), value(args[1]), term.op == "divide")
            case "exp" if value(args[0])[1] == _ONE:
                return self._power(value(args[0])[0]), _ONE
            case "max" | "min":
                return self._extreme(term)
            case "select":
                return self._chosen(term)
            case "reduce" if is_reduction(term, "add") and self._has_state(args[1]):
                return self._summed(term)
        return self._unknown(term)

    def _product(self, left: Ratio, right: Ratio, divides: bool) -> Ratio:
        top, bottom = right[::-1] if divides else right
        if not bottom:
            raise _Undefined
        if len(bottom) == 1 and bottom is not _ONE:
            ((monomial, k),) = bottom.items()
            top, bottom = _times(top, {frozenset((u, -n) for u, n in monomial): 1 / k}), _ONE
        return _times(left[0], top), _times(left[1], bottom)

    def _power(self, exponent: Polynomial) -> Polynomial:
        """Floats as far out as a sentinel are equal, or so far apart that `exp` gives zero."""
        offset = exponent.get(_UNIT, Fraction(0))
        if abs(offset) >= _FAR and (
            self._known_sign(exponent) == -1 or self._has_no_masks and len(exponent) > 1
        ):
            return {}
        powers = ((_Unknown("exp", m, _free(m)), _rounded(k)) for m, k in exponent.items())
        return {frozenset(powers): Fraction(1)}

    def _extreme(self, term: Term) -> Ratio:
        (left, first), (right, second) = map(self._value, term.args)
        if first != _ONE or second != _ONE:
            return self._unknown(term)
        if (sign := self._known_sign(_plus(left, right, -1))) is not None:
            return left if (sign >= 0) == (term.op == "max") else right, _ONE
        if not any(self._has_state(arg) and arg.height == 0 for arg in term.args) or (
            term.op == "max" and term.kind == "float"
        ):
            key = frozenset(frozenset(side.items()) for side in (left, right))
            unknown = _Unknown(term.op, key, term.free)
            self._operands[unknown] = left, right
            return self._unknown(unknown)
        return left if (self.compare(*term.args) >= 0) == (term.op == "max") else right, _ONE

    def _chosen(self, term: Term) -> Ratio:
        test, then, otherwise = term.args
        if not test.free.isdisjoint(self._bound):
            holds = _alone(_Unknown("test", test, test.free)), _ONE
            gap = _added(self._value(then), self._value(otherwise), -1)
            return _added(self._value(otherwise), self._product(holds, gap, False))
        try:
            return self._value(then if self._holds(test) else otherwise)
        except _Undecided:
            if self._has_state(term):
                raise
            return self._unknown(term)

    def _summed(self, term: Binder) -> Ratio:
        """Each monomial is summed apart, with the factors that do not vary taken out."""
        names = [_bound_name(len(self._bound), n, extent(v)) for n, v in enumerate(term.variables)]
        guard, body = map(Substitution(dict(zip(term.variables, names, strict=True))), term.args)
        outer, self._bound = self._bound, self._bound.union(names)
        top, bottom = self._value(body)
        self._bound = outer
        if any(not _free(monomial).isdisjoint(names) for monomial in bottom):
            return self._unknown(term)
        parts = []
        for monomial, k in top.items():
            inner = frozenset(item for item in monomial if not _free([item]).isdisjoint(names))
            free = (_free(inner) | guard.free).difference(names)
            total = _Unknown("sum", (tuple(names), guard, inner), free)
            parts.append((_merged(monomial - inner, frozenset({(total, Fraction(1))})), k))
        return _sum(parts), bottom

    def _holds(self, test: Term) -> bool:
        match test.op:
            case "const":
                return test is TRUE
            case "not":
                return not self._holds(test.args[0])
            case "and" | "or":
                return (all if test.op == "and" else any)(map(self._holds, test.args))
            case "lt" | "le" | "eq":
                return self.compare(*test.args) in {"lt": (-1,), "le": (-1, 0), "eq": (0,)}[test.op]
            case "eq0":
                return self._sign(self._value(test.args[0])[0]) == 0
            case "ge0":
                form = self._value(test.args[0])[0]
                if form.get(_UNIT, 0) < 0:  # integers: `a - b - 1 >= 0` asks for the sign of a - b
                    return self._sign(_plus(form, _ONE)) > 0
                return self._sign(form) >= 0
        if test not in self._tests:
            tests = ((*self._case.tests, (test, outcome)) for outcome in (True, False))
            raise _Undecided([replace(self._case, tests=each) for each in tests])
        return self._tests[test]

    def _sign(self, form: Polynomial) -> int:
        if (sign := self._known_sign(form)) is not None:
            return sign
        offset, rest = form.get(_UNIT, Fraction(0)), {m: k for m, k in form.items() if m}
        above, below, tie = (
            replace(self._case, signs=(*self._case.signs, (rest, offset, sign)))
            for sign in (1, -1, 0)
        )
        for monomial, k in rest.items():
            if len(monomial) == 1 and (item := next(iter(monomial)))[1] == 1:
                others = {m: -j / k for m, j in form.items() if m != monomial}
                tie = replace(tie, equal=(*tie.equal, (item[0], others)))
                break
        raise _Undecided([above, below, tie])

    def _known_sign(self, form: Polynomial) -> int | None:
        offset, rest = form.get(_UNIT, Fraction(0)), {m: k for m, k in form.items() if m}
        if not rest or abs(offset) >= _INFINITE:
            return (offset > 0) - (offset < 0)
        for side in (1, -1):
            mine, shift = {m: side * k for m, k in rest.items()}, side * offset
            for other, at, sign in self._case.signs:
                if other == mine and (shift == at or sign * (shift - at) >= 0):
                    return side * (sign or (shift > at) - (shift < at))
            if self._is_positive(mine, shift):
                return side
        return None

    def _is_positive(self, rest: Polynomial, offset: Fraction) -> bool:
        if any(k < 0 for k in rest.values()):
            return False
        unknowns = [unknown for monomial in rest for unknown, _ in monomial]
        if all(isinstance(u, Term) and u.op == "var" for u in unknowns):
            return offset > 0
        if all(isinstance(u, _Unknown) and u.op == "exp" for u in unknowns):
            return offset >= 0
        if len(unknowns) > 1:
            return False
        (unknown,), (k,) = unknowns, rest.values()
        if isinstance(unknown, _Unknown) and unknown.op == "max":
            shift = _number(offset / k)
            return any(self._known_sign(_plus(x, shift)) == 1 for x in self._operands[unknown])
        return unknown in self._live and offset >= _FAR


@functools.cache
def _bound_name(depth: int, position: int, size: int) -> Term:
    """Sums that are compared must use the same names for their variables."""
    return variable(size)


def is_proved(
    claim: Callable[[Prover], bool],
    state: Collection[Term],
    *,
    live: Collection[Term] = (),
    has_no_masks: bool = False,
) -> bool:
    """Does `claim` hold for every outcome of the tests that it meets?"""
    pending = [_Case()]
    for _ in range(_MOST_CASES):
        if not pending:
            return True
        try:
            if not claim(Prover(pending.pop(), state, live, has_no_masks)):
                return False
        except _Undecided as undecided:
            pending += undecided.cases
        except _Undefined:
            continue
        except _TooLarge:
            return False
    return False
