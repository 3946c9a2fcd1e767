"""Scalar operations and selects. Operands stay in source order, so that lanes stay alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from lowering.formula.core.evaluate import fold, identity_value
from lowering.formula.core.float_formats import is_whole
from lowering.formula.core.float_indices import as_index, as_index_test
from lowering.formula.core.index import extreme, multiply
from lowering.formula.core.linear import affine, linear, minus, plus, shifted
from lowering.formula.core.logic import all_of, any_of, choose, negate
from lowering.formula.core.nodes import Signed
from lowering.formula.core.ranges import Facts
from lowering.formula.core.terms import (
    FALSE,
    REAL_ONE,
    REAL_ZERO,
    TRUE,
    Const,
    Kind,
    Operation,
    Term,
    boolean,
    constant,
    node,
    real,
)

COMMUTATIVE = ("add", "mul", "min", "max")
STEPS = ("floor", "ceil", "round", "to_int", "lt", "le", "eq")  # a last bit may decide these
LOG2_OF_E = real(1 / math.log(2))
_FLOAT_UNITS = {op: real(identity_value(op, "float")) for op in COMMUTATIVE}
_RESULT_KINDS: dict[str, Kind] = {"lt": "bool", "le": "bool", "eq": "bool", "to_float": "float"}


def identity(op: str, kind: Kind) -> Term:
    if kind == "tuple":
        return node(Operation, (), "nothing", kind)
    return constant(identity_value(op, kind), kind)


def folded(term: Term) -> Term:
    """`term`, or its value if its operands are constants."""
    if not term.is_data and all(arg.op == "const" for arg in term.args):
        return constant(fold(term), term.kind)
    return term


def apply(op: str, *args: Term) -> Term:
    """A float operation or comparison, or the conversion `to_float`."""
    first, last = args[0], args[-1]
    if (unit := _FLOAT_UNITS.get(op)) in args:
        return last if first is unit else first
    term = folded(node(Operation, args, op, _RESULT_KINDS.get(op, "float")))
    if term.op == "const":
        return term
    if term.kind == "bool" and not term.is_data and (test := as_index_test(op, first, last)):
        return test
    for padded, number in (args, args[::-1]) if term.kind == "bool" else ():
        if number.op == "const" and _is_padded(padded):  # a test of padding is known
            test, *cases = padded.args
            outcomes = (apply(op, *(x if arg is padded else arg for arg in args)) for x in cases)
            return choose(test, *outcomes)
    match op:
        case "mul" if REAL_ZERO in args:  # or else the kernel has NaN, which binds no model
            return REAL_ZERO
        case "min" | "max" if first is last:
            return first
        case "lt" if first is last:  # `x == x` is a test for NaN, and stays
            return FALSE
        case "eq" | "le" if first is last and not first.is_data:
            return TRUE
        case "lt" | "le" if isinstance(first, Const) and last.op == "neg":
            return apply(op, last.args[0], real(-first.value))
        case "neg" if first.op == "neg":
            return first.args[0]
        case "divide" if last is REAL_ONE:
            return first
        case "exp2" if first.is_data and is_whole(first):
            return apply("pow", real(2), first)
        case "exp2" if first.is_data:
            return apply("exp", apply("mul", first, real(math.log(2))))
        case "log2" if first.is_data:
            return apply("mul", apply("log", first), LOG2_OF_E)
        case "pow" if term.is_data:
            return _power(first, last) or term
        case "to_float" if first.op == "select" and all(x.op == "const" for x in first.args[1:]):
            return select(first.args[0], *(apply(op, x) for x in first.args[1:]))
    return term


def _is_padded(term: Term) -> bool:
    return is_index_choice(term) and term.args[1].op == "load" and term.args[2].op == "const"


def _power(base: Term, exponent: Term) -> Term | None:
    is_exact = base is real(2) and is_whole(exponent)  # which EXP would not be
    if isinstance(base, Const) and base.value > 0 and not is_exact:
        return apply("exp", apply("mul", exponent, real(math.log(base.value))))
    match exponent.value if isinstance(exponent, Const) else None:
        case 1.0:
            return base
        case 2.0:
            return apply("mul", base, base)
        case 3.0:
            return apply("mul", apply("mul", base, base), base)
        case 0.5:
            return apply("sqrt", base)
        case -0.5:
            return apply("rsqrt", base)
        case -1.0:
            return apply("divide", REAL_ONE, base)
    return None


def subtract(left: Term, right: Term) -> Term:
    return apply("add", left, apply("neg", right))


def to_int(value: Term, signed: bool, facts: Facts | None = None) -> Term:
    """Towards zero, saturating."""
    term = folded(node(Signed, (value,), "to_int", signed))
    return term if term.op == "const" else as_index(term, facts) or term


def join(op: str, left: Term, right: Term, facts: Facts | None = None) -> Term:
    """Two values combined by the operation of a reduction."""
    if left.kind == "float":
        return apply(op, left, right)
    if left.kind == "bool":
        return (all_of if op == "and" else any_of)(left, right)
    unit = identity(op, left.kind)
    if unit in (left, right):
        return right if left is unit else left
    if left.kind == "int" and op in COMMUTATIVE:
        if op in ("min", "max"):
            return extreme(op, left, right, facts)
        return (plus if op == "add" else multiply)(left, right)
    return folded(node(Operation, (left, right), op, left.kind))


def join_all(op: str, terms: Iterable[Term]) -> Term:
    """From left to right. There is at least one."""
    return functools.reduce(functools.partial(join, op), terms)


def branches(choice: Term) -> list[tuple[Term, Term, Term]]:
    """(test, what a select gives where that holds, what it gives elsewhere), both ways round."""
    if choice.op != "select":
        return []
    test, then, otherwise = choice.args
    return [(test, then, otherwise), (negate(test), otherwise, then)]


def is_index_choice(term: Term) -> bool:
    return term.op == "select" and not term.args[0].is_data


def guarded(term: Term, fill: Term) -> tuple[Term, Term]:
    """(guard, value) such that `term` is `fill` wherever the guard fails."""
    return next(((test, x) for test, x, other in branches(term) if other is fill), (TRUE, term))


def select(condition: Term, then: Term, otherwise: Term) -> Term:
    if condition.op == "const" or then is otherwise:
        return otherwise if condition is FALSE else then
    if then.kind == "bool":
        return choose(condition, then, otherwise)
    if condition.op == "not":
        return select(condition.args[0], otherwise, then)
    if then.op == "select" and then.args[2] is otherwise:
        return select(all_of(condition, then.args[0]), then.args[1], otherwise)
    if otherwise.op == "select" and otherwise.args[1] is then:
        return select(any_of(condition, otherwise.args[0]), then, otherwise.args[2])
    for rule in (_select_as_extreme, _select_of_update):
        found = rule(condition, then, otherwise) or rule(negate(condition), otherwise, then)
        if found is not None:
            return found
    return node(Operation, (condition, then, otherwise), "select", then.kind)


def _select_as_extreme(condition: Term, then: Term, otherwise: Term) -> Term | None:
    """select(a > b, a, b) == max(a, b), however ties and other tests are spelled."""
    if then.kind == "int":
        if condition.op != "ge0":
            return None
        for op, gap in (("max", minus(then, otherwise)), ("min", minus(otherwise, then))):
            if condition.args[0] in (gap, shifted(gap, -1)):
                return extreme(op, otherwise, then)
        return None
    if then.kind != "float" or not condition.is_data:
        return None
    outcome = [when_ordered(condition, *pair) for pair in ((otherwise, then), (then, otherwise))]
    if outcome == [TRUE, FALSE] or outcome == [FALSE, TRUE]:
        return apply("max" if outcome[0] is TRUE else "min", otherwise, then)
    return None


def when_ordered(condition: Term, smaller: Term, larger: Term, is_tie: bool = False) -> Term:
    """What is left of `condition` once two floats are known to be in this order, or equal."""
    match condition.op:
        case "lt" | "le" | "eq" if set(condition.args) == {smaller, larger}:
            if is_tie:
                return boolean(condition.op != "lt")
            return boolean(condition.op != "eq" and condition.args[0] is smaller)
        case _ if not condition.is_data:
            return condition
        case "not":
            return negate(when_ordered(condition.args[0], smaller, larger, is_tie))
        case "and" | "or":
            parts = tuple(when_ordered(part, smaller, larger, is_tie) for part in condition.args)
            if parts != condition.args:
                return (all_of if condition.op == "and" else any_of)(*parts)
    return condition


def _select_of_update(condition: Term, then: Term, otherwise: Term) -> Term | None:
    """select(c, old + x, old) == old + select(c, x, 0): a guarded update mentions `old` once."""
    if then.kind == "int" and otherwise.is_data and then.op == "lin":
        old, new = linear(otherwise)[1], linear(then)[1]
        if all(new.get(atom) == k for atom, k in old.items()):
            return plus(otherwise, select(condition, minus(then, otherwise), affine(0, {})))
    if then.op in COMMUTATIVE and otherwise.is_data:
        change = update_of(then, otherwise, then.op)
        if change is not None:
            return join(then.op, otherwise, select(condition, change, identity(then.op, then.kind)))
    return None


def update_of(term: Term, old: Term, op: str) -> Term | None:
    """`change` such that term == op(old, change), if `old` is one of its operands."""
    if term is old:
        return identity(op, term.kind)
    if term.op == "lin" and op == "add":
        return minus(term, old) if linear(term)[1].get(old) == 1 else None
    if term.op != op or term.serial < old.serial:
        return None
    left, right = term.args
    if (change := update_of(left, old, op)) is not None:
        return join(op, change, right)
    if (change := update_of(right, old, op)) is not None:
        return join(op, left, change)
    return None
