"""The syntax tree: the program as it is written, before names and types mean anything."""

from __future__ import annotations

from dataclasses import dataclass

from grammar.diagnostics import Span


@dataclass(slots=True, eq=False)
class Node:
    span: Span


@dataclass(slots=True, eq=False)
class Literal(Node):
    text: str


@dataclass(slots=True, eq=False)
class Name(Node):
    """A value, a type or a function, with its template arguments."""

    name: str
    template: tuple[Node, ...] = ()


@dataclass(slots=True, eq=False)
class Call(Node):
    callee: Name
    arguments: tuple[Node, ...]


@dataclass(slots=True, eq=False)
class Index(Node):
    base: Node
    index: Node


@dataclass(slots=True, eq=False)
class Access(Node):
    """A member or a swizzle."""

    base: Node
    name: str


@dataclass(slots=True, eq=False)
class Unary(Node):
    op: str
    operand: Node


@dataclass(slots=True, eq=False)
class Binary(Node):
    op: str
    left: Node
    right: Node


@dataclass(slots=True, eq=False)
class Attribute(Node):
    name: str
    arguments: tuple[Node, ...]


@dataclass(slots=True, eq=False)
class Block(Node):
    statements: tuple[Node, ...]


@dataclass(slots=True, eq=False)
class Assign(Node):
    """`target` is None for `_`. `op` is the `+` of `+=`, and `value` is None for `++`."""

    target: Node | None
    op: str | None
    value: Node | None


@dataclass(slots=True, eq=False)
class Jump(Node):
    """`break`, `continue`, `discard` or `return`."""

    keyword: str
    value: Node | None = None


@dataclass(slots=True, eq=False)
class If(Node):
    condition: Node
    then: Block
    otherwise: Node | None


@dataclass(slots=True, eq=False)
class Clause(Node):
    """None among the `selectors` is `default`."""

    selectors: tuple[Node | None, ...]
    body: Block


@dataclass(slots=True, eq=False)
class Switch(Node):
    selector: Node
    clauses: tuple[Clause, ...]


@dataclass(slots=True, eq=False)
class Loop(Node):
    body: Block


@dataclass(slots=True, eq=False)
class Continuing(Node):
    body: Block


@dataclass(slots=True, eq=False)
class BreakIf(Node):
    condition: Node


@dataclass(slots=True, eq=False)
class For(Node):
    """A `while` too."""

    start: Node | None
    condition: Node | None
    update: Node | None
    body: Block


@dataclass(slots=True, eq=False)
class ConstAssert(Node):
    condition: Node


@dataclass(slots=True, eq=False)
class Directive(Node):
    """`enable`, `requires` or `diagnostic`."""

    keyword: str
    names: tuple[Name, ...]


@dataclass(slots=True, eq=False)
class Declaration(Node):
    """`span` is that of the name."""

    name: str


@dataclass(slots=True, eq=False)
class Value(Declaration):
    """A `var`, `let`, `const` or `override`, whose keyword is at `offset` in the text."""

    keyword: str
    offset: int
    type: Name | None
    initializer: Node | None
    template: tuple[Node, ...] = ()
    attributes: tuple[Attribute, ...] = ()


@dataclass(slots=True, eq=False)
class Member(Declaration):
    """A member of a struct, or a parameter."""

    type: Name
    attributes: tuple[Attribute, ...]


@dataclass(slots=True, eq=False)
class Alias(Declaration):
    type: Name


@dataclass(slots=True, eq=False)
class Struct(Declaration):
    members: tuple[Member, ...]


@dataclass(slots=True, eq=False)
class Function(Declaration):
    parameters: tuple[Member, ...]
    result: Name | None
    body: Block
    attributes: tuple[Attribute, ...]

    def has(self, attribute: str) -> bool:
        return any(one.name == attribute for one in self.attributes)
