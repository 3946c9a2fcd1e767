"""Puts traced terms into the index algebra of `formula`, given values for the unknowns.

With n = 64, the address `4 * (row * n + i)` becomes the sum `256 row + 4 i`, whose leaves stand
for the traced ids. Integers do not wrap here.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

from grammar.types import BOOL, U32
from lowering.formula.core import terms
from lowering.formula.core.index import extreme, floor_divide, multiply
from lowering.formula.core.linear import affine, linear, minus, plus, scaled
from lowering.formula.core.nodes import Div, Signed
from lowering.formula.core.terms import Const, Integer, Operation, integer, node, real, walk
from lowering.launch.assume.terms import Term, Unknown, plain
from lowering.launch.values import Number

Form = terms.Term
LONGEST_SHIFT = 32
ENDLESS = 1 << 256
"""The end of a range that has none."""
_DIVISIONS = {"/": "quotient", "%": "remainder"}


@terms.term_class
class Leaf(Form):
    """An id, a load, or some other traced term whose value is not followed."""

    op, kind, args = "unknown", "int", ()
    origin: Term
    limits: tuple[int, int]

    def __post_init__(self) -> None:
        Form.__post_init__(self)
        self.range = self.limits


def parts(form: Form) -> dict[Form, int]:
    """The atoms of a sum, each with its coefficient."""
    return {} if isinstance(form, Const) else linear(form)[1]


def atoms_in(form: Form) -> list[Form]:
    """Every atom of `form`, operands first."""
    return terms.by_age({part for part in walk(form) if part.op not in ("lin", "const")})


def origins(form: Form) -> list[Term]:
    return [leaf.origin for leaf in walk(form) if isinstance(leaf, Leaf)]


def kind_of(atom: Form) -> str:
    """The traced operation of a leaf, such as `id` or `load`. Otherwise the atom's own."""
    return atom.origin.op if isinstance(atom, Leaf) else atom.op


def divisor_of(atom: Form) -> int | None:
    """The number by which a quotient or a remainder divides."""
    if atom.op == "remainder" and isinstance(atom.args[1], Integer):
        return atom.args[1].value
    return atom.divisor if isinstance(atom, Div) else None


class Forms:
    """The form of each term at `values`. An unknown that has no value is any number."""

    def __init__(self, values: Mapping[Unknown, Number]) -> None:
        self.values = values
        self._forms: dict[Term, Form] = {}

    def of(self, term: Term) -> Form:
        if term not in self._forms:
            self._forms[term] = self._form(term)
        return self._forms[term]

    def number(self, term: Term | None) -> Any:
        """Its value, or None if it has several."""
        form = term and self.of(term)
        return form.value if isinstance(form, Const) else None

    def _leaf(self, term: Term) -> Form:
        count = self.number(term.value.count) if term.op == "id" else None
        if term.op == "carried" and _only_shrinks(term):
            first = self.number(term.operands[0])
            count = None if first is None else first + 1
        least = 0 if term.scalar == U32 else -ENDLESS
        return node(Leaf, term, (least, ENDLESS if count is None else count - 1))

    def _form(self, term: Term) -> Form:
        match term.op:
            case "const":
                return _constant(term, term.value)
            case "unknown" if term.value in self.values:
                return _constant(term, self.values[term.value])
            case "same":
                return self.of(term.operands[0])
            case "carried":
                return self._carried(term)
            case "unknown" | "id" | "load" | "other":
                return self._leaf(term)
        is_whole = term.scalar != BOOL and not term.scalar.is_float
        if term.varies and not is_whole:
            return self._leaf(term)
        operands = [self.of(operand) for operand in term.operands]
        if term.op in ("select", "pick"):
            return _choice(operands.pop(-1 if term.op == "select" else 0), operands)
        numbers = [operand.value for operand in operands if isinstance(operand, Const)]
        if len(numbers) == len(operands):
            number = _folded(term, numbers)
            return self._leaf(term) if number is None else _constant(term, number)
        found = _arithmetic(term.op, *operands) if is_whole and len(operands) == 2 else None
        return found or self._leaf(term)

    def _carried(self, term: Term) -> Form:
        if term.value and not term.operands[1].varies and not term.scalar.is_float:
            turn, sign = term.value
            if (step := self.number(term.operands[1])) is not None:
                return plus(self.of(term.operands[0]), scaled(self.of(turn), sign * step))
        return self._leaf(term)


def _only_shrinks(carried: Term) -> bool:
    """As the stride of a tree does, which each turn halves."""
    updates = carried.operands[1:]
    return (
        carried.scalar == U32
        and not carried.value
        and all(
            update.op in (">>", "/") and plain(update.operands[0]) is carried for update in updates
        )
    )


def _constant(term: Term, number: Number) -> Form:
    return real(number) if term.scalar.is_float else integer(int(number))


def _choice(chooser: Form, choices: list[Form]) -> Form:
    if isinstance(chooser, Const):
        return choices[min(max(int(chooser.value), 0), len(choices) - 1)]
    first, *others = dict.fromkeys(choices)
    for other in others:
        first = node(Operation, (chooser, other, first), "select", "int")
    return first


def _arithmetic(op: str, left: Form, right: Form) -> Form | None:
    number = right.value if isinstance(right, Integer) else -1
    if op in ("<<", ">>") and 0 <= number < LONGEST_SHIFT:
        op, number = "*" if op == "<<" else "/", 1 << number
    elif op == "&" and number > 0 and not number & (number + 1):
        op, number = "%", number + 1
    right = integer(number) if number >= 0 else right
    match op:
        case "+":
            return plus(left, right)
        case "-":
            return _remainder(left, right) or minus(left, right)
        case "*":
            return multiply(left, right)
        case "min" | "max":
            return extreme(op, left, right)
        case "/" if number > 0:
            return floor_divide(left, number)
        case "%" if number > 0:
            # One atom, as a digit of an index is. The lifter's `x - m * (x // m)` would be two.
            offset, atoms = linear(left)
            left = affine(offset, {atom: k for atom, k in atoms.items() if k % number})
            if isinstance(left, Integer):
                return integer(offset % number)
    return node(Signed, (left, right), _DIVISIONS[op], False) if op in _DIVISIONS else None


def _remainder(left: Form, right: Form) -> Form | None:
    """x - x / m * m is x % m."""
    size = max(parts(right).values(), default=0)
    if size > 1 and right is scaled(floor_divide(left, size), size):
        return _arithmetic("%", left, integer(size))
    return None


def _folded(term: Term, numbers: list[Any]) -> Number | None:
    """The value of an operation on constants. None where there is no telling."""
    if not all(isinstance(number, int) or math.isfinite(number) for number in numbers):
        return None
    first, last = numbers[0], numbers[-1]
    match term.op:
        case "!":
            return not first
        case "convert" if term.scalar.is_float:
            return float(min(max(first, -(1 << 64)), 1 << 64))
        case "convert":
            return int(first)
        case "floor" | "ceil":
            return float(math.floor(first) if term.op == "floor" else math.ceil(first))
        case "/" | "%" if last == 0:
            return 0
        case "/":
            return first / last if term.scalar.is_float else first // last
        case "<<" | ">>" if not 0 <= last < LONGEST_SHIFT:
            return None
    return _OPERATIONS[term.op](first, last)


_OPERATIONS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "%": operator.mod,
    "<": operator.lt,
    "==": operator.eq,
    "&&": operator.and_,
    "||": operator.or_,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "min": min,
    "max": max,
}
