"""Terms as sums of atoms, once every unknown has a value. Integers do not wrap here."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from grammar.types import BOOL
from lowering.launch.assume.terms import Term, Unknown
from lowering.launch.values import Number

LONGEST_SHIFT = 32


@dataclass(frozen=True, slots=True, eq=False)
class Atom:
    """A value that is no sum: an `id`, a `load`, some `other` term, or `op` on `operands`."""

    number: int
    op: str
    term: Term
    operands: tuple[Linear, ...]


@dataclass(frozen=True, slots=True)
class Linear:
    """`constant` plus each atom times its coefficient. Only a constant may be a float."""

    parts: tuple[tuple[Atom, int], ...] = ()
    constant: Any = 0

    def __add__(self, other: Linear) -> Linear:
        parts = dict(self.parts)
        for atom, coefficient in other.parts:
            parts[atom] = parts.get(atom, 0) + coefficient
        return linear(parts.items(), self.constant + other.constant)

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def __mul__(self, factor: int) -> Linear:
        return linear(((atom, c * factor) for atom, c in self.parts), self.constant * factor)


def linear(parts: Iterable[tuple[Atom, int]], constant: Any = 0) -> Linear:
    return Linear(tuple(sorted((p for p in parts if p[1]), key=lambda p: p[0].number)), constant)


class Forms:
    """The linear form of each term at `values`. An unknown that has no value is any number."""

    def __init__(self, values: Mapping[Unknown, Number]) -> None:
        self.values = values
        self._forms: dict[Term, Linear] = {}
        self._atoms: dict[Any, Atom] = {}

    def of(self, term: Term) -> Linear:
        if term not in self._forms:
            self._forms[term] = self._form(term)
        return self._forms[term]

    def _atom(self, term: Term, op: str = "", *operands: Linear) -> Linear:
        key = (op, operands) if op else term
        if key not in self._atoms:
            kind = op or (term.op if term.op in ("id", "load") else "other")
            self._atoms[key] = Atom(len(self._atoms), kind, term, operands)
        return Linear(((self._atoms[key], 1),))

    def _form(self, term: Term) -> Linear:
        match term.op:
            case "const":
                return Linear((), term.value)
            case "unknown" if term.value in self.values:
                return Linear((), self.values[term.value])
            case "same":
                return self.of(term.operands[0])
            case "carried":
                return self._carried(term)
            case "unknown" | "id" | "load" | "other":
                return self._atom(term)
        if term.varies and (term.scalar.is_float or term.scalar == BOOL):
            return self._atom(term)
        operands = [self.of(operand) for operand in term.operands]
        if term.op in ("select", "pick"):
            return self._choice(term, operands)
        if not any(operand.parts for operand in operands):
            number = _folded(term, [operand.constant for operand in operands])
            return self._atom(term) if number is None else Linear((), number)
        if len(operands) != 2 or term.scalar == BOOL or term.scalar.is_float:
            return self._atom(term)
        return self._arithmetic(term, *operands)

    def _carried(self, term: Term) -> Linear:
        if term.value and not term.operands[1].varies and not term.scalar.is_float:
            turn, sign = term.value
            first, step = map(self.of, term.operands)
            if not step.parts:
                return first + self.of(turn) * (sign * step.constant)
        return self._atom(term)

    def _choice(self, term: Term, operands: list[Linear]) -> Linear:
        chooser = operands.pop(-1 if term.op == "select" else 0)
        if not chooser.parts:
            return operands[min(max(int(chooser.constant), 0), len(operands) - 1)]
        choices = list(dict.fromkeys(operands))
        return choices[0] if len(choices) == 1 else self._atom(term, "either", *choices)

    def _arithmetic(self, term: Term, left: Linear, right: Linear) -> Linear:
        op, number = term.op, None if right.parts else right.constant
        if op in ("<<", ">>") and number is not None and 0 <= number < LONGEST_SHIFT:
            op, number = "*" if op == "<<" else "/", 1 << number
        if op == "&" and number is not None and number > 0 and not number & (number + 1):
            op, number = "%", number + 1
        if op == "+":
            return left + right
        if op == "-":
            return self._remainder(term, left, right) or left - right
        if op == "*" and (number is not None or not left.parts):
            return right * left.constant if number is None else left * number
        if op in ("/", "%") and number is not None and number > 0:
            return self._divided(term, op, left, number)
        return self._atom(term, op, left, right)

    def _divided(self, term: Term, op: str, left: Linear, divisor: int) -> Linear:
        whole = linear(((atom, c // divisor) for atom, c in left.parts if not c % divisor))
        rest = left - whole * divisor
        if not rest.parts:
            quotient, remainder = divmod(rest.constant, divisor)
            return whole + Linear((), quotient) if op == "/" else Linear((), remainder)
        atom = self._atom(term, op, rest, Linear((), divisor))
        return whole + atom if op == "/" else atom

    def _remainder(self, term: Term, left: Linear, right: Linear) -> Linear | None:
        """x - x / m * m is x % m."""
        if len(right.parts) == 1 and not right.constant:
            ((atom, coefficient),) = right.parts
            if atom.op == "/" and atom.operands == (left, Linear((), coefficient)):
                return self._atom(term, "%", *atom.operands)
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
