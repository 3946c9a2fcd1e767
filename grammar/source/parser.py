"""Tokens to a syntax tree, which is built as Lark reduces each rule."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from lark import Lark, Transformer, UnexpectedToken, v_args

from grammar.diagnostics import InvalidSource, Span
from grammar.source import syntax
from grammar.source.syntax import Attribute, Block, Member, Name, Node
from grammar.source.tables import build_parser
from grammar.source.tokens import TERMINALS, Token

Attributes = tuple[Attribute, ...]

# What to ask for when a terminal would have been taken, most telling first.
_EXPECTATIONS = (
    ("FN", "a declaration"),
    ("RETURN", "a statement or `}`"),
    ("NUMBER", "an expression"),
    ("NAME", "a name"),
    ("CASE", "`case` or `default`"),
)
_CLOSERS = ("=", ";", ")", "]", "{", "}", ",", ":")


def parse(tokens: list[Token]) -> tuple[Node, ...]:
    """The directives and declarations of a module."""
    if not tokens:
        return ()
    parser: Any = _parser().parse_interactive()
    previous = tokens[0]
    for token in [*tokens, Token("$END", "", _after(tokens[-1].span), 0)]:
        try:
            tree = parser.feed_token(token)
        except UnexpectedToken:
            raise _syntax_error(token, previous, parser.accepts()) from None
        previous = token
    return tree


@cache
def _parser() -> Lark:
    return build_parser(_TreeBuilder())


def _syntax_error(token: Token, previous: Token, accepted: set[str]) -> InvalidSource:
    found = f"`{token.text}`" if token.text else "the end of the file"
    wanted = [phrase for terminal, phrase in _EXPECTATIONS if terminal in accepted][:1]
    wanted = wanted or [f"`{text}`" for text in _CLOSERS if TERMINALS[text] in accepted]
    wanted = wanted or [f"`{text}`" for text, name in TERMINALS.items() if name in accepted]
    message = f"syntax error: expected {' or '.join(wanted) or '`>`'}, found {found}"
    if "`;`" in wanted and token.span.line != previous.span.line:
        return InvalidSource(message, _after(previous.span), help="end the statement with `;`")
    if "NAME" in accepted and token.text.isidentifier():
        return InvalidSource(message, token.span, help=f"{found} is a keyword")
    if wanted == ["`{`"]:
        return InvalidSource(message, token.span, help="a body needs braces, however short it is")
    return InvalidSource(message, token.span)


def _after(span: Span) -> Span:
    return replace(span, column=span.column + span.length, length=1)


def _cover(first: Span, last: Span, fallback: Span | None = None) -> Span:
    """From `first` to `last`, if they are on one line."""
    if first.line != last.line or first.file != last.file:
        return fallback or first
    length = max(last.column + last.length - first.column, first.length)
    return Span(first.file, first.line, first.column, length, first.text)


class _Enclosed(NamedTuple):
    """Arguments in brackets, and the place of the closing one."""

    items: tuple[Node, ...]
    end: Span


@v_args(inline=True)
class _TreeBuilder(Transformer):
    """One method for each rule of `wgsl.lark`."""

    def sequence(self, *items: Any) -> tuple[Any, ...]:
        return items

    start = sequence

    def enclosed(self, *items: Any) -> _Enclosed:
        return _Enclosed(items[1:-1], items[-1].span)

    def directive(self, keyword: Token, *names: Name) -> Node:
        return syntax.Directive(keyword.span, keyword.text, names)

    def diagnostic(self, keyword: Token, *_: Any) -> Node:
        return syntax.Directive(keyword.span, keyword.text, ())

    def global_value(self, attributes: Attributes, value: syntax.Value) -> Node:
        return replace(value, attributes=attributes)

    def alias(self, _: Token, name: Token, type_: Name) -> Node:
        return syntax.Alias(name.span, name.text, type_)

    def struct(self, _: Token, name: Token, _brace: Token, *members: Member) -> Node:
        return syntax.Struct(name.span, name.text, members)

    def function(self, attributes: Attributes, _: Token, name: Token, *rest: Any) -> Node:
        _, parameters, _, result, body = rest
        return syntax.Function(name.span, name.text, parameters, result, body, attributes)

    def member(self, attributes: Attributes, name: Token, type_: Name) -> Node:
        return Member(name.span, name.text, type_, attributes)

    def result(self, _: Attributes, type_: Name) -> Node:
        return type_

    def attribute(self, name: Token, arguments: _Enclosed | None) -> Node:
        return Attribute(name.span, name.text, arguments.items if arguments else ())

    def variable(self, keyword: Token, template: _Enclosed | None, *rest: Any) -> Node:
        return replace(self.value(keyword, *rest), template=template.items if template else ())

    def value(
        self, keyword: Token, name: Token, type_: Name | None, initializer: Node | None
    ) -> syntax.Value:
        return syntax.Value(name.span, name.text, keyword.text, keyword.offset, type_, initializer)

    def const_assert(self, keyword: Token, condition: Node) -> Node:
        return syntax.ConstAssert(_cover(keyword.span, condition.span), condition)

    def block(self, _: Attributes, brace: Token, statements: tuple[Node, ...]) -> Node:
        return Block(brace.span, statements)

    def assign(self, target: Node, value: Node) -> Node:
        return syntax.Assign(_cover(target.span, value.span), target, None, value)

    def compound_assign(self, target: Node, op: Token, value: Node) -> Node:
        return syntax.Assign(_cover(target.span, value.span), target, op.text[:-1], value)

    def step(self, target: Node, op: Token) -> Node:
        return syntax.Assign(_cover(target.span, op.span), target, op.text[0], None)

    def discard_value(self, underscore: Token, value: Node) -> Node:
        return syntax.Assign(_cover(underscore.span, value.span), None, None, value)

    def call_statement(self, call: Node) -> Node:
        return call

    def jump(self, keyword: Token, value: Node | None = None) -> Node:
        return syntax.Jump(keyword.span, keyword.text, value)

    def if_(
        self, _: Attributes, keyword: Token, condition: Node, then: Block, otherwise: Node | None
    ) -> Node:
        return syntax.If(_cover(keyword.span, condition.span), condition, then, otherwise)

    def else_(self, _: Token, body: Node) -> Node:
        return body

    def switch(self, _: Attributes, keyword: Token, selector: Node, *rest: Any) -> Node:
        _, _, *clauses = rest
        return syntax.Switch(_cover(keyword.span, selector.span), selector, tuple(clauses))

    def clause(self, keyword: Token, selectors: tuple[Node | None, ...], body: Block) -> Node:
        return syntax.Clause(keyword.span, selectors, body)

    def default_clause(self, keyword: Token, body: Block) -> Node:
        return syntax.Clause(keyword.span, (None,), body)

    def default_selector(self, _: Token) -> None:
        return None

    def loop(self, _: Attributes, keyword: Token, body: Block) -> Node:
        return syntax.Loop(keyword.span, body)

    def continuing(self, keyword: Token, body: Block) -> Node:
        return syntax.Continuing(keyword.span, body)

    def break_if(self, keyword: Token, _: Token, condition: Node) -> Node:
        return syntax.BreakIf(_cover(keyword.span, condition.span), condition)

    def for_(self, _: Attributes, keyword: Token, *rest: Any) -> Node:
        _, start, condition, update, closer, body = rest
        return syntax.For(_cover(keyword.span, closer.span), start, condition, update, body)

    def while_(self, _: Attributes, keyword: Token, condition: Node, body: Block) -> Node:
        return syntax.For(_cover(keyword.span, condition.span), None, condition, None, body)

    def binary(self, left: Node, op: Token, right: Node) -> Node:
        return syntax.Binary(_cover(left.span, right.span, op.span), op.text, left, right)

    def prefix(self, op: Token, operand: Node) -> Node:
        return syntax.Unary(_cover(op.span, operand.span), op.text, operand)

    def literal(self, token: Token) -> Node:
        return syntax.Literal(token.span, token.text)

    def parenthesized(self, opener: Token, inner: Node, closer: Token) -> Node:
        inner.span = _cover(opener.span, closer.span, inner.span)
        return inner

    def index(self, base: Node, index: Node, closer: Token) -> Node:
        return syntax.Index(_cover(base.span, closer.span), base, index)

    def access(self, base: Node, name: Token) -> Node:
        return syntax.Access(_cover(base.span, name.span), base, name.text)

    def call(self, callee: Name, arguments: _Enclosed) -> Node:
        return syntax.Call(_cover(callee.span, arguments.end), callee, arguments.items)

    def reference(self, name: Token, template: _Enclosed | None) -> Node:
        if template is None:
            return Name(name.span, name.text)
        return Name(_cover(name.span, template.end), name.text, template.items)
