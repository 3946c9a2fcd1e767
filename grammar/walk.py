"""Traversal of the typed program. It is iterative, so depth does not matter."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from grammar import ir

Node = ir.Expression | ir.Statement | ir.Function
Item = TypeVar("Item")


def children(node: Node) -> tuple[Node, ...]:
    """The expressions and statements directly inside `node`, in the order in which they run."""
    match node:
        case ir.Address() | ir.Literal() | ir.Use():  # the commonest, so they are tried first
            return ()
        case ir.Binary():
            return node.left, node.right
        case ir.Load():
            return (node.pointer,)
        case ir.Index():
            return node.base, node.index
        case ir.Field() | ir.Swizzle():
            return (node.base,)
        case ir.Unary() | ir.Convert():
            return (node.operand,)
        case ir.Construct():
            return node.parts
        case ir.Builtin() | ir.Call():
            return node.arguments
        case ir.Let() | ir.Declare() | ir.Evaluate() | ir.Return():
            return () if node.value is None else (node.value,)
        case ir.Store():
            return node.pointer, node.value
        case ir.If():
            return node.condition, *node.then, *node.otherwise
        case ir.Switch():
            return node.selector, *(statement for case in node.cases for statement in case.body)
        case ir.Loop():
            return *node.body, *node.continuing, *([node.break_if] if node.break_if else [])
        case ir.Function():
            return node.body
    return ()


def walk(*roots: Node) -> Iterator[Node]:
    """The roots and all that is inside them, parents first. Called functions are not entered."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(children(node))


def reachable(*roots: Node) -> Iterator[Node]:
    """As `walk`, followed by each function that is called, directly or not, once."""
    pending = list(roots)
    seen = set(roots)
    for root in pending:
        for node in walk(root):
            yield node
            if isinstance(node, ir.Call) and node.function not in seen:
                seen.add(node.function)
                pending.append(node.function)


def closure(roots: Iterable[Item], following: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Of any graph: `roots`, and all that `following` leads to from them, nearest first."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for item in found:
        for other in following(item):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found
