"""The integer expressions of `#if` and `#elif`, with C's operators and precedence."""

import operator
import re
from collections.abc import Callable

from grammar import limits
from grammar.diagnostics import InvalidSource, Span
from grammar.source.macros import Macros

_DEFINED = re.compile(r"\bdefined\b\s*(?:\(\s*(\w+)\s*\)|(\w+))")
_TOKEN = re.compile(r"\w+|&&|\|\||<<|>>|[<>=!]=|\S")
_NUMBER = re.compile(r"(?:0[xX]([0-9a-fA-F]{1,16})|([0-9]{1,20}))[iuUlL]*")


def _divide(left: int, right: int) -> int:
    """Towards zero. Dividing by zero gives zero, as a guard such as `N && 8 / N` needs."""
    return right and abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {
        "*": operator.mul,
        "/": _divide,
        "%": lambda left, right: right and left - right * _divide(left, right),
    },
)
_BINARY = {op: (level, apply) for level, ops in enumerate(_LEVELS) for op, apply in ops.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "!": operator.not_,
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
}


def holds(condition: str, macros: Macros, span: Span) -> bool:
    """A name that is no macro counts as 0."""
    condition = _DEFINED.sub(lambda use: f" {int((use[1] or use[2]) in macros)} ", condition)
    tokens = _TOKEN.findall(macros.expand_condition(condition, span))
    limits.enforce(len(tokens), limits.TOKENS, "tokens", span)
    reader = _Reader(tokens, span)
    value = reader.expression(0)
    reader.expect("")
    return value != 0


class _Reader:
    def __init__(self, tokens: list[str], span: Span) -> None:
        self._rest = ["", *reversed(tokens)]
        self._span = span

    def expression(self, depth: int, lowest_level: int = 0) -> int:
        value = self._operand(depth)
        while self._rest[-1] in _BINARY and _BINARY[self._rest[-1]][0] >= lowest_level:
            level, apply = _BINARY[self._rest.pop()]
            value = apply(value, self.expression(depth + 1, level + 1))
            value = (value + 2**63) % 2**64 - 2**63
        if lowest_level == 0 and self._rest[-1] == "?":
            self._rest.pop()
            if_true = self.expression(depth + 1)
            self.expect(":")
            if_false = self.expression(depth + 1)
            return if_true if value else if_false
        return value

    def expect(self, token: str) -> None:
        found = self._rest.pop()
        if found != token:
            raise self._unexpected(found)

    def _operand(self, depth: int) -> int:
        limits.enforce(depth, limits.NESTING, "levels of nesting", self._span)
        token = self._rest.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._operand(depth + 1)))
        if token == "(":
            value = self.expression(depth + 1)
            self.expect(")")
            return value
        if number := _NUMBER.fullmatch(token):
            return int(number[1], 16) if number[1] else int(number[2])
        if token.isidentifier():
            return int(token == "true")
        raise self._unexpected(token)

    def _unexpected(self, token: str) -> InvalidSource:
        return InvalidSource(
            f"unexpected `{token}` in this condition" if token else "this condition is incomplete",
            self._span,
            help="a condition takes integers, macros, `defined(NAME)` and C's operators",
        )
