"""WGSL's operators and built-in functions, on terms and on tuples of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from grammar.types import BOOL, U32, Array, Atomic, Matrix, Scalar, Struct, Type, Vector
from lowering.launch.assume.terms import Term, Trace

Value = Any
"""A Term or a tuple of values. An array of one value stands for all of its elements."""

MOST_SEPARATE_ELEMENTS = 8


def leaves(value: Value) -> Iterator[Term]:
    if isinstance(value, Term):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from leaves(part)


def lanewise(function: Callable[..., Term], *values: Value) -> Value:
    """`function` on each scalar. A single value goes with every part of a composite."""
    if all(isinstance(value, Term) for value in values):
        return function(*values)
    parts = [value if isinstance(value, tuple) else (value,) for value in values]
    return tuple(
        lanewise(function, *(part[index % len(part)] for part in parts))
        for index in range(max(map(len, parts)))
    )


def filled(type_: Type | None, make: Callable[[Scalar], Term]) -> Value:
    match type_:
        case Scalar():
            return make(type_)
        case Atomic():
            return make(type_.element)
        case Vector() | Matrix() | Array():
            count = type_.count or 1
            kept = count if count <= MOST_SEPARATE_ELEMENTS else 1
            return tuple(filled(type_.element, make) for _ in range(kept))
        case Struct():
            return tuple(filled(member.type, make) for member in type_.members)
    return ()


class Operators:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def const(self, number: Any, scalar: Scalar = U32) -> Term:
        return self.trace.term("const", scalar, value=number)

    def literal(self, value: Any, type_: Type | None) -> Value:
        if isinstance(type_, Struct):
            return tuple(self.literal(v, m.type) for v, m in zip(value, type_.members, strict=True))
        if isinstance(type_, Vector | Matrix | Array) and len(value) <= MOST_SEPARATE_ELEMENTS:
            return tuple(self.literal(part, type_.element) for part in value)
        return self.const(value, type_) if isinstance(type_, Scalar) else self.other(type_, ())

    def other(self, type_: Type | None, arguments: Value) -> Value:
        """A value of `type_` that depends on `arguments` in a way that is not followed."""
        operands = tuple(leaves(arguments))
        return filled(type_, lambda scalar: self.trace.term("other", scalar, *operands))

    def unary(self, op: str, operand: Term) -> Term:
        if op == "-":
            return self.binary("-", self.const(0, operand.scalar), operand)
        return self.trace.term("!" if op == "!" else "other", operand.scalar, operand)

    def binary(self, op: str, left: Term, right: Term) -> Term:
        """Comparisons become `<` and `==`, with `!`."""
        match op:
            case ">":
                return self.binary("<", right, left)
            case ">=":
                return self.unary("!", self.binary("<", left, right))
            case "<=":
                return self.unary("!", self.binary("<", right, left))
            case "!=":
                return self.unary("!", self.binary("==", left, right))
            case "&" | "|" if left.scalar == BOOL:
                op = "&&" if op == "&" else "||"
        return self.trace.term(op, BOOL if op in ("<", "==") else left.scalar, left, right)

    def convert(self, operand: Term, scalar: Scalar) -> Term:
        if scalar == BOOL and operand.scalar != BOOL:
            return self.binary("!=", operand, self.const(0, operand.scalar))
        if operand.scalar == BOOL and scalar != BOOL:
            return self.select(self.const(0, scalar), self.const(1, scalar), operand)
        is_exact = scalar.is_float == operand.scalar.is_float
        return self.trace.term("same" if is_exact else "convert", scalar, operand)

    def select(self, otherwise: Term, then: Term, condition: Term) -> Term:
        if then is otherwise:
            return then
        return self.trace.term("select", then.scalar, otherwise, then, condition)

    def pick(self, index: Term, choices: Sequence[Value]) -> Value:
        if len(choices) == 1:
            return choices[0]
        if index.op == "const":
            return choices[min(max(index.value, 0), len(choices) - 1)]
        return lanewise(lambda *t: self.trace.term("pick", t[0].scalar, index, *t), *choices)

    def builtin(self, name: str, type_: Type | None, arguments: Sequence[Value]) -> Value:
        def pair(op: str) -> Callable[[Term, Term], Term]:
            return lambda left, right: self.binary(op, left, right)

        match name, *arguments:
            case "min" | "max", left, right:
                return lanewise(pair(name), left, right)
            case "abs", value if not next(leaves(value)).scalar.is_float:
                return lanewise(lambda x: self.binary("max", x, self.unary("-", x)), value)
            case "clamp", value, low, high:
                return lanewise(pair("min"), lanewise(pair("max"), value, low), high)
            case "select", otherwise, then, condition:
                self.trace.tests += leaves(condition)
                return lanewise(self.select, otherwise, then, condition)
            case "all" | "any", value:
                return reduce(pair("&&" if name == "all" else "||"), leaves(value))
            case "dot", left, right:
                return reduce(pair("+"), lanewise(pair("*"), left, right))
            case "floor" | "ceil", value:
                return lanewise(lambda term: self.trace.term(name, term.scalar, term), value)
        return self.other(type_, tuple(arguments))
